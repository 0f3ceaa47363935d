"""Option values that argparse checks, before any framework is imported."""

import argparse
from collections.abc import Callable

from lowtide.budget import parse_budget


def budget(text: str) -> str:
    try:
        parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def count(least: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"give a whole number of {least} or more, not {text!r}"
            )
        return int(text)

    return parse
