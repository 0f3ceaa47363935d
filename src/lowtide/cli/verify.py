"""`lowtide verify`: one plain and one planned step on random data, compared."""

import argparse

from lowtide.cli import step
from lowtide.inspection import verify

_ROWS = 4  # the plain step has to fit this machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    step.add_arguments(parser, _ROWS)


def run(arguments: argparse.Namespace) -> None:
    chosen = step.prepare(arguments)
    args, kwargs = chosen.example(chosen.rows)
    with chosen.advising():
        print(f"{chosen}:\n{verify(chosen.model, *args, **kwargs)}")
