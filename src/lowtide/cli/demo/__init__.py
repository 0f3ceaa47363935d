"""`lowtide demo`: one model, trained within a budget and plainly, and the two compared."""

import argparse

import lowtide
from lowtide import backends
from lowtide.cli import values
from lowtide.cli.demo import comparison, frameworks, summary, task
from lowtide.cli.demo.training import Run, Trainer, step_memory, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=values.budget, default="20%", help="default: %(default)s")
    add("--steps", type=values.count(2), default=24, help="of each run; default: %(default)s")
    add(
        "--backend",
        choices=backends.NAMES,
        help="default: KERAS_BACKEND, or else one that is installed and, if possible, sees a GPU",
    )


def run(arguments: argparse.Namespace) -> None:
    """Train four times from the same start, and print the summary. Raise if the results differ."""
    backend = frameworks.choose(arguments.backend)
    print(f"Loading {frameworks.title(backend)}...", flush=True)
    # Two models, so that neither has to be traced twice.
    usual, budgeted = frameworks.trainer_on(backend), frameworks.trainer_on(backend)
    on_host = backends.load(backend).device.is_on_host()
    batches = task.Batches(arguments.steps, task.CPU_ROWS if on_host else task.GPU_ROWS)
    print(summary.introduction(batches, on_host), flush=True)
    start = usual.weights()
    print(f'Measuring memory after lowtide.limit(model, "{arguments.budget}")...', flush=True)
    lowtide.limit(budgeted.model, arguments.budget)
    # The smaller one comes first, since some meters cannot forget an earlier peak.
    smaller = step_memory(budgeted, batches, backend)
    memory = summary.Memory(plain=step_memory(usual, batches, backend), limited=smaller)

    def announced(name: str, trainer: Trainer, weights: list[task.Array]) -> Run:
        print(f"Training {name}...", flush=True)
        return train(trainer, weights, batches)

    limited, plain = announced("limited", budgeted, start), announced("plain", usual, start)
    again = announced(summary.AGAIN, usual, start)
    nudged = announced(summary.NUDGED, usual, comparison.off_by_one_rounding(start))

    compared = comparison.compare(plain, limited, again, nudged)
    print(f"\n{summary.tables(plain, limited, memory, compared)}\n", flush=True)
    compared.check()
    print(summary.conclusion(plain, limited, memory, compared))
