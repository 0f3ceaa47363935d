"""The lowtide command."""

import argparse
import sys
from collections.abc import Sequence

import lowtide
from lowtide.budget import parse_budget
from lowtide.errors import LowtideError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowtide", description=lowtide.__doc__)
    parser.add_argument("--version", action="version", version=f"lowtide {lowtide.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a DenseNet, plain and then within a budget")
    demo.add_argument("--budget", type=_budget, default="20%", help="default: %(default)s")
    demo.add_argument("--steps", type=_steps, default=24, help="default: %(default)s")
    arguments = parser.parse_args(argv)

    from lowtide.cli.demo import run_demo

    try:
        run_demo(arguments.budget, arguments.steps)
    except LowtideError as error:
        print(f"lowtide: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _budget(text: str) -> str:
    try:
        parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"give a whole number of 2 or more, not {text!r}")
    return int(text)
