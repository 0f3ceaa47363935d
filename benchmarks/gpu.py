"""Checks results, budgets and host swapping on this machine's GPU, or small on its CPU.

python benchmarks/gpu.py [--backend tensorflow|jax] [--small]

Prints a table, and fails if a result differs, a budget is exceeded or a swap saves nothing.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

from curves import limited
from harness import ENVIRONMENTS, MIB, Contender, race

# The builder in zoo.py and its arguments, and a budget.
LARGE = {
    "transformer": (("transformer", {"batch": 16}), "40%"),
    "resnet50": (("application", {"name": "ResNet50", "batch": 64}), "40%"),
}
SMALL = {"chain": (("chain", {"batch": 8192, "depth": 20, "width": 64}), "60%")}


def build(recipe, xla):
    import zoo

    model, x, y = getattr(zoo, recipe[0])(**recipe[1])
    model.jit_compile = xla
    return model, x, y


def gpus():
    import keras

    return [name for name in keras.distribution.list_devices() if name.startswith("gpu")]


def verdict(builder, prepare):
    import lowtide

    model, x, y = builder()
    try:
        return f"same ({lowtide.verify(prepare(model), x, y).largest_difference:.0e})"
    except lowtide.MismatchError:
        return "DIFFERENT"


def in_fresh_process(fn, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def check(name, builder, ways, backend):
    """Prints a row for each way, and returns whether all passed.

    A framework takes most of a GPU's memory for itself, so only one process lives at a time.
    """

    def run(prepare):
        return race([Contender(builder, prepare, backend)], rounds=5)[0]

    plain, passed = run(None), True
    print(f"| {name} | plain | {plain.step_memory / MIB:.0f} MiB | | {plain.median:.3f} s | | |")
    for way, prepare in ways.items():
        result, same = run(prepare), in_fresh_process(verdict, builder, prepare)
        holds = result.peak <= result.budget and result.step_memory < plain.step_memory
        passed &= holds and same != "DIFFERENT"
        cells = [
            way,
            f"{result.step_memory / MIB:.0f} MiB",
            f"1/{plain.step_memory / result.step_memory:.1f}",
            f"{result.median / plain.median:.2f}x",
            f"{result.peak / result.budget:.0%}{'' if holds else ' FAILED'}",
            same,
        ]
        print(f"| | {' | '.join(cells)} |", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    installed = [name for name in ENVIRONMENTS if find_spec(name)]
    parser.add_argument("--backend", choices=installed, default=next(iter(installed), None))
    parser.add_argument("--small", action="store_true", help="the default without a GPU")
    options = parser.parse_args()
    backend = options.backend or parser.error("install TensorFlow or JAX")
    os.environ.update(ENVIRONMENTS[backend], TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="1")
    found = in_fresh_process(gpus)
    if found:  # the compiler's trial runs would count towards a peak that JAX cannot reset
        os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    place = "host" if found else "disk"  # a CPU has no host to swap to
    print(f"{backend} on {found[0] if found else 'the CPU'}\n")
    print("| Model | Way | Step memory | Of plain | Step time | Peak / budget | Results |")
    print("|---|---|--:|--:|--:|--:|---|")
    passed = True
    for name, (recipe, budget) in (LARGE if found and not options.small else SMALL).items():
        ways = {
            f"recompute, {budget}": partial(limited, budget),
            f"swap to {place}, {budget}": partial(limited, budget, swap=place, recompute=False),
        }
        for xla in (False, True) if backend == "tensorflow" else (True,):
            passed &= check(name + ", XLA" * xla, partial(build, recipe, xla), ways, backend)
    return passed


if __name__ == "__main__":
    sys.exit(not main())
