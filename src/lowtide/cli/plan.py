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
from lowtide.reports.render import tables
from lowtide.reports.render.page import as_page
from lowtide.reports.render.text import aligned
from lowtide.reports.report import Report
from lowtide.runtime import one_program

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
    add("--quick", action="store_true", help="skip the largest batch, which takes more traces")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=_page, metavar="FILE", help="also write it as a page with charts")


def run(arguments: argparse.Namespace) -> None:
    """Print the report. If the budget is too small, report the smallest plan and then raise."""
    if arguments.device:  # or JAX's CUDA plugin complains at length that it finds no GPU
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    card: Card | None = arguments.device
    chosen, refusal = step.prepare(arguments), None
    try:
        report = _explained(chosen, card, arguments.budget)
    except BudgetError as error:
        smallest = _explained(chosen, card, error.minimum, capped=False)
        refusal, report = error, replace(smallest, budget=error.budget)
    if not arguments.json:
        print(report, flush=True)
    if not (arguments.quick or chosen.is_batch_fixed):
        report = replace(report, largest_batch=_largest_batch(chosen, card, report))
        if not arguments.json:
            print(f"\n{aligned(tables.largest_batch(report.largest_batch))}", flush=True)
    if arguments.json:
        print(report.to_json(), flush=True)
    if arguments.html:
        arguments.html.write_text(as_page(report) + "\n", encoding="utf-8")
    if refusal:
        raise refusal


def _explained(
    chosen: TrainingStep, card: Card | None, budget: BudgetLike, capped: bool = True
) -> Report:
    found = _traced(chosen, card, chosen.rows, budget, capped)
    return replace(found.report(), subject=str(chosen))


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


def _largest_batch(chosen: TrainingStep, card: Card | None, report: Report) -> LargestBatch:
    budget, split = report.budget or 0, report.plain_breakdown
    fixed = split.weights + split.optimizer_state if split else 0
    plain = {0: fixed, chosen.rows: report.plain_peak}
    planned = {0: fixed, chosen.rows: report.minimum}
    extra_time = {0: 0.0, chosen.rows: report.extra_time}

    def sample(rows: int, plan: bool = True) -> None:
        with one_program.estimating():
            found = _traced(chosen, card, rows, "min" if plan else "100%", capped=False)
        decision = found.decision
        plain[rows] = decision.plain_peak
        if plan:
            planned[rows] = decision.limit or 0
            best = decision.planner.within(budget) if planned[rows] <= budget else None
            extra_time[rows] = replace(decision, plan=best).extra_time

    most = batches.largest_sampled(planned, budget, sample)
    most_plain = batches.largest_interpolated(plain, budget, lambda rows: sample(rows, plan=False))
    return LargestBatch(most_plain, most, extra_time[most])


def _card(text: str) -> Card:
    try:
        return cards.named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _page(text: str) -> Path:
    """Return the path for `--html`, which is checked before the wait and not after it."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"name a file in a folder that exists, not {text!r}")
    if path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"end the name with .html, unlike {text!r}")
    return path
