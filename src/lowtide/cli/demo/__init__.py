"""`lowtide demo`: one model, trained within a budget and plainly, and the two compared."""

import argparse

import lowtide
from lowtide import backends
from lowtide.cli import values
from lowtide.cli.demo import comparison, frameworks, summary, task
from lowtide.cli.demo.training import Run, release_freed_memory, train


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
    release_freed_memory()
    trainer = frameworks.trainer_on(backend)
    on_host = backends.load(backend).device.is_on_host()
    batches = task.Batches(arguments.steps, task.CPU_ROWS if on_host else task.GPU_ROWS)
    print(summary.introduction(batches, on_host), flush=True)

    def announced(name: str, start: list[task.Array], *, metered: bool = False) -> Run:
        print(f"Training {name}...", flush=True)
        return train(trainer, start, batches, backend if metered else None)

    start = trainer.weights()
    # The smaller run comes first, since some meters cannot forget an earlier peak.
    lowtide.limit(trainer.model, arguments.budget)
    limited = announced(f'after lowtide.limit(model, "{arguments.budget}")', start, metered=True)
    lowtide.unlimit(trainer.model)
    plain = announced("plain", start, metered=True)
    again = announced(summary.AGAIN, start)
    nudged = announced(summary.NUDGED, comparison.off_by_one_rounding(start))

    compared = comparison.compare(plain, limited, again, nudged)
    print(f"\n{summary.tables(plain, limited, compared)}\n", flush=True)
    compared.check()
    print(summary.conclusion(plain, limited, compared))
