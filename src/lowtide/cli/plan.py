"""`lowtide plan`: where a training step's memory goes, what would fit, and at what price."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from lowtide.budget import BudgetLike
from lowtide.cli import batches, step
from lowtide.cli.step import TrainingStep
from lowtide.devices import cards
from lowtide.devices.cards import Card
from lowtide.errors import BudgetError
from lowtide.inspection import Inspection, inspected
from lowtide.notices import say
from lowtide.reports.parts import LargestBatch
from lowtide.reports.render import text
from lowtide.reports.render.page import as_page
from lowtide.reports.report import Report
from lowtide.runtime import one_program
from lowtide.transforms.other_batches import OtherBatches

_ROWS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    step.add_arguments(parser, _ROWS)
    add = parser.add_argument
    add(
        "--device",
        type=_card,
        metavar="CARD",
        help=f"plan for a GPU that need not be here: {', '.join(c.name for c in cards.CARDS)}",
    )
    add("--quick", action="store_true", help="skip the largest batch")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=_page, metavar="FILE", help="also write it as a page with charts")


def run(arguments: argparse.Namespace) -> None:
    """Print the report. If the budget is too small, report the smallest plan and then raise."""
    if arguments.device:  # or JAX's CUDA plugin complains at length that it finds no GPU
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    card: Card | None = arguments.device
    chosen, refusal = step.prepare(arguments), None
    try:
        found = _traced(chosen, card, chosen.rows, arguments.budget, capped=True)
    except BudgetError as error:
        refusal, found = error, _traced(chosen, card, chosen.rows, error.minimum, capped=False)

    def show(part: str) -> None:
        if not arguments.json:
            print(part, flush=True)

    report = replace(found.answer(), subject=str(chosen))
    report = replace(report, budget=refusal.budget) if refusal else report
    show(text.answer(report))
    with redirect_stdout(sys.stderr):
        report = found.with_other_budgets(report)
    show(f"\n{text.other_budgets(report)}")
    if not (arguments.quick or chosen.is_batch_fixed):
        report = replace(report, largest_batch=_largest_batch(chosen, card, found, report))
        show(f"\n{text.other_batches(report)}")
    if arguments.json:
        print(report.to_json(), flush=True)
    if arguments.html:
        arguments.html.write_text(as_page(report) + "\n", encoding="utf-8")
    if refusal:
        raise refusal


def _traced(
    chosen: TrainingStep, card: Card | None, rows: int, budget: BudgetLike, capped: bool
) -> Inspection:
    if sys.stderr.isatty():
        say(f"tracing a batch of {rows:,}")
    with (
        redirect_stdout(sys.stderr),  # what the model prints is no part of the answer
        chosen.advising(),
        inspected(
            chosen.model, *chosen.example(1), budget, rows=rows, card=card, capped=capped
        ) as found,
    ):
        return found


def _largest_batch(
    chosen: TrainingStep, card: Card | None, found: Inspection, report: Report
) -> LargestBatch:
    """Derive other batch sizes from the trace. Only one that is far from it takes another."""
    budget, split = report.budget or 0, report.plain_breakdown
    fixed = split.weights + split.optimizer_state if split else 0
    plain = {0: fixed, chosen.rows: report.plain_peak}
    planned = {0: fixed, chosen.rows: report.minimum}
    own = OtherBatches(found.decision, found.batch, chosen.rows, report.plain_peak, report.minimum)
    traced = [own]

    def near(rows: int) -> OtherBatches:
        if not any(each.reaches(rows) for each in traced):
            with one_program.estimating():
                other = _traced(chosen, card, rows, "min", capped=False)
            figures = other.decision.plain_peak, other.decision.limit or 0
            traced.append(OtherBatches(other.decision, other.batch, rows, *figures))
        return next(each for each in reversed(traced) if each.reaches(rows))

    with cards.assuming(card):
        most = batches.largest_sampled(planned, budget, lambda rows: near(rows).minimum(rows))
        most_plain = batches.largest_interpolated(plain, budget, lambda n: near(n).plain_peak(n))
        if most in (0, chosen.rows):
            return LargestBatch(most_plain, most, report.extra_time if most else 0.0)
        return LargestBatch(most_plain, most, near(most).extra_time(most, budget))


def _card(name: str) -> Card:
    try:
        return cards.named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _page(name: str) -> Path:
    """Return the path for `--html`, which is checked before the wait and not after it."""
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"name a file in a folder that exists, not {name!r}")
    if path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"end the name with .html, unlike {name!r}")
    return path
