"""Memory checks that need no quiet machine. Each figure comes from a fresh process.

python benchmarks/memory.py budgets   measured peak against the budget, on keras.applications
python benchmarks/memory.py dense     how a dense block's memory grows with its depth
python benchmarks/memory.py capped    DenseNet121 under an allocator capped at 1.5 GB
python benchmarks/memory.py process   ResNet50 swapping to disk, by the process's resident memory
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
from harness import MIB, Contender, race

APPLICATIONS = ("EfficientNetB0", "InceptionV3", "MobileNetV2", "Xception")
DEPTHS = (12, 24, 48, 96)


def build(name, *args, **kwargs):
    import zoo

    return getattr(zoo, name)(*args, **kwargs)


def limited(budget, options, model):
    import lowtide

    return lowtide.limit(model, budget, **options)


def run(builder, budget=None, **options):
    prepare = budget and partial(limited, budget, options)
    return race([Contender(builder, prepare)], rounds=1)[0]


def budgets(pool):
    cases = [("DenseNet121", share) for share in ("75%", "50%", "35%")]
    cases += [(name, "45%") for name in APPLICATIONS]
    results = pool.map(lambda case: run(partial(build, "application", case[0]), case[1]), cases)
    for (name, share), result in zip(cases, results, strict=True):
        print(
            f"{name} at {share}: {result.peak / MIB:.0f} of {result.budget / MIB:.0f} MiB",
            flush=True,
        )


def dense(pool):
    def step_memory(spelling, budget, depth):
        builder = partial(build, "densenet", (depth,), batch=6, spelling=spelling)
        return run(builder, budget, recompute="cheap").step_memory / MIB

    for spelling in ("pair", "list"):
        for budget in ("min", None):
            sizes = list(pool.map(partial(step_memory, spelling, budget), DEPTHS))
            exponent = np.polyfit(np.log(DEPTHS), np.log(sizes), 1)[0]
            label = "lowtide" if budget else "plain"
            print(
                f"{spelling}, {label}: {np.round(sizes)} MiB, exponent {exponent:.2f}", flush=True
            )


def capped(pool):
    def outcome(budget):
        try:
            result = run(partial(build, "application", "DenseNet121"), budget)
            return f"trains in {result.peak / MIB:.0f} MiB"
        except RuntimeError as error:
            return str(error).partition(":")[0]

    with mock.patch.dict(os.environ, TF_MKL_ALLOC_MAX_BYTES="1500000000"):
        for budget, text in zip((None, "1GB"), pool.map(outcome, (None, "1GB")), strict=True):
            print(f"{budget or 'plain'}: {text}")


def process(pool):
    """Without a pool, the operating system sees every tensor and every buffer."""

    def added(budget):
        builder = partial(build, "application", "ResNet50")
        return run(builder, budget, swap="disk", recompute=False).added / MIB

    with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS="0", MALLOC_MMAP_THRESHOLD_="65536"):
        plain, swapping = pool.map(added, (None, "40%"))
    print(f"a plain step adds {plain:.0f} MiB, and one that only swaps {swapping:.0f} MiB")


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as threads:
        for check in sys.argv[1:] or sys.exit(__doc__):
            {fn.__name__: fn for fn in (budgets, dense, capped, process)}[check](threads)
