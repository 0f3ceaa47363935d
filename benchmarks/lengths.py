"""Times a whole `fit` over batches of many lengths, with all its tracing and planning.

python benchmarks/lengths.py [--backend jax] [--shares 1/2 1/3]

Each run is a fresh process with nothing cached. A budget is the weights, the optimizer's state and
a share of the step memory that the plain run has measured.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import numpy as np
from harness import ENVIRONMENTS, MIB

BATCH, WORDS = 4, 1000
LENGTHS = np.linspace(200, 512, 40).round().astype(int)


class Run(NamedTuple):
    seconds: float
    resident: int
    added: int
    """The most that a step adds, from one more epoch."""
    loss: float


def batches():
    """Return each length twice, in a random order."""
    random = np.random.default_rng(0)
    lengths = random.permutation([*LENGTHS, *LENGTHS])
    tokens = [random.integers(WORDS, size=(BATCH, length + 1), dtype="int32") for length in lengths]
    return [(each[:, :-1], each[:, 1:]) for each in tokens]


def fit(budget):
    import keras
    import zoo

    import lowtide

    keras.utils.set_random_seed(0)
    model = zoo.language_model(None, blocks=4, width=128, heads=4, vocabulary=WORDS, causal=True)
    if budget:
        lowtide.limit(model, budget)
    data = batches()
    began = time.perf_counter()
    history = model.fit(
        (pair for pair in data), shuffle=False, verbose=0, steps_per_epoch=len(data)
    )
    seconds = time.perf_counter() - began
    added = []

    class Meter(keras.callbacks.Callback):
        def on_train_batch_begin(self, index, logs=None):
            self.block = contextlib.ExitStack()
            self.measured = self.block.enter_context(lowtide.measure(keras.backend.backend()))

        def on_train_batch_end(self, index, logs=None):
            self.block.close()
            added.append(self.measured.added)

    each_once = list({x.shape: (x, y) for x, y in data}.values())
    options = {"shuffle": False, "verbose": 0, "steps_per_epoch": len(each_once)}
    model.fit((pair for pair in each_once), callbacks=[Meter()], **options)
    variables = (*model.variables, *model.optimizer.variables)
    resident = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)
    return Run(seconds, resident, max(added), history.history["loss"][0])


def in_a_fresh_process(backend, budget):
    with tempfile.TemporaryDirectory() as cache:
        environment = {
            **ENVIRONMENTS[backend],
            "XDG_CACHE_HOME": cache,
            "TF_ENABLE_ONEDNN_OPTS": "1",
        }
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
            return pool.submit(fit, budget).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=ENVIRONMENTS, default="tensorflow")
    parser.add_argument("--shares", nargs="+", type=Fraction, default=[Fraction(1, 2)])
    args = parser.parse_args()
    plain = in_a_fresh_process(args.backend, None)
    print("| Tool | Step memory | Whole `fit` | Peak / budget | Mean loss |\n|---|--:|--:|--:|--:|")
    print(f"| plain | {plain.added / MIB:.0f} MiB | {plain.seconds:.0f} s | | {plain.loss:.6f} |")
    for share in args.shares:
        budget = plain.resident + int(share * plain.added)
        run = in_a_fresh_process(args.backend, budget)
        cells = [
            f"lowtide {share}",
            f"{run.added / MIB:.0f} MiB",
            f"{run.seconds / plain.seconds:.2f}x",
            f"{(run.resident + run.added) / budget:.0%}",
            f"{run.loss:.6f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
