"""The lowtide command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import lowtide
from lowtide.cli.noise import frameworks_muted
from lowtide.errors import LowtideError
from lowtide.notices import say

_COMMANDS = {
    "plan": "show where the memory of a training step goes and what would fit, without running it",
    "verify": "run one plain and one planned step on random data, and compare the results",
    "gradients": "write d(output)/d(input) of a model for every row of a data set",
    "demo": "train a small model within a budget and plainly, and compare memory, time and results",
}
_STYLES = re.compile(r"\x1b\[\d+m")  # Keras puts some of its messages in bold


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    arguments = _parser(words).parse_args(words)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # its allocator is the one with a meter
    try:
        with nullcontext() if arguments.debug else frameworks_muted():
            arguments.run(arguments)
    except Exception as error:
        if arguments.debug:
            raise
        say(f"error: {_message(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _message(error: Exception) -> str:
    text = _STYLES.sub("", str(error)).strip()
    if isinstance(error, LowtideError | ValueError | TypeError | OSError):
        return text
    return f"{type(error).__name__}: {text}\nAdd --debug to see where it came from."


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """Return the parser. Only the command that `words` name is imported, so help comes at once."""
    parser = argparse.ArgumentParser(prog="lowtide", description=lowtide.__doc__)
    parser.add_argument("--version", action="version", version=f"lowtide {lowtide.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    chosen = next((word for word in words if word in _COMMANDS), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument(
                "--debug", action="store_true", help="show tracebacks and the frameworks' logs"
            )
            command.set_defaults(run=module.run)
    return parser
