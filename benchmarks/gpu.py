"""Races plain training, hand-placed checkpoints and lowtide on this machine's GPU.

python benchmarks/gpu.py [MODEL ...] [--backend tensorflow|jax] [--device CARD] [--small]

Without a GPU, or with --device, the three are compiled for a card instead, and nothing is timed.
It fails if a budget is exceeded or a result differs. --small rehearses the race on any device.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

from curves import limited
from harness import ENVIRONMENTS, MIB, Contender, race

GIB = 2**30
ROUNDS = 20
OTHERS_SHARE = 0.35  # of the plain step's memory, for a model that is not in MODELS
MOST_SHARE = 0.7  # of the plain peak, for lowtide in a race


class Model(NamedTuple):
    builder: str
    """A function of zoo.py."""
    arguments: tuple
    step_mib: int | None = None
    """What a compiled step may add to the weights, the optimizer's state and the batch."""
    policy: str = "float32"
    sliced_mib: int | None = None
    """A second such budget, which only slices can meet."""


MODELS = {
    "GPT": Model("transformer", (8, 1024, 12, 768, 12, 50304), 5000, "mixed_bfloat16", 1050),
    "ResNet50": Model("application", ("ResNet50", 96), 2400),
    "DenseNet121": Model("application", ("DenseNet121", 64), 1000),
}
SMALL = {"Transformer": Model("transformer", (4, 256, 4, 64, 4, 64))}


def build(model):
    import keras
    import zoo

    keras.config.set_dtype_policy(model.policy)
    built, x, y = getattr(zoo, model.builder)(*model.arguments)
    built.jit_compile = True  # Keras's default on a GPU
    return built, x, y


def by_hand(model):
    from peers import hand_tuned

    return hand_tuned(model, 1)


def gpus():
    import keras

    return [name for name in keras.distribution.list_devices() if name.startswith("gpu")]


def in_fresh_process(fn, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def verdict(model, prepare):
    import lowtide

    built, x, y = build(model)
    try:
        return f"same ({lowtide.verify(prepare(built), x, y).largest_difference:.0e})"
    except lowtide.MismatchError:
        return "DIFFERENT"


def timed(name, model, backend, swap):
    """Print a row for each contender, and return whether all passed.

    lowtide gets the memory that hand-tuning took. A framework takes most of a GPU for itself, so
    only one process lives at a time.
    """

    def run(way, prepare=None, checked=False):
        result = race([Contender(partial(build, model), prepare, backend)], ROUNDS)[0]
        reference = results[0] if results else result
        results.append(result)
        holds = not checked or result.peak <= result.budget
        same = in_fresh_process(verdict, model, prepare) if checked else ""
        print_row(
            name if result is reference else "",
            way,
            f"{result.step_memory / MIB:.0f}",
            f"{result.median * 1e3:.1f}",
            f"{result.median / reference.median:.2f}x",
            f"{1 + result.announced:.2f}x" if checked else "",
            f"{result.first_seconds / reference.first_seconds:.1f}x",
            f"{result.peak / result.budget:.0%}{'' if holds else ' FAILED'}" if checked else "",
            same,
        )
        return holds and same != "DIFFERENT"

    results = []
    run("plain")
    run("by hand", by_hand)
    # Checkpoints by hand save nothing under XLA on a CPU, where this is rehearsed.
    budget = min(results[1].peak, int(MOST_SHARE * results[0].peak))
    ways = {"lowtide": partial(limited, budget)}
    ways[f"and swap={swap}"] = partial(limited, budget, swap=swap)
    if model.sliced_mib:
        tight = results[0].resident + model.sliced_mib * MIB
        ways[f"lowtide in {model.sliced_mib}"] = partial(limited, tight)
    passed = [run(way, prepare, checked=True) for way, prepare in ways.items()]
    return all(passed)


def compiled_by_hand(model, device):
    from lowtide.devices import cards
    from lowtide.inspection import inspected

    built, x, y = build(model)
    with inspected(by_hand(built), (x, y), {}, None, card=cards.named(device)) as found:
        return found.decision.compiled()


def compiled_with_lowtide(model, device):
    """Return the report, and how many compilations it took, the plain step's included."""
    import lowtide
    from lowtide.devices import cards, deviceless
    from lowtide.inspection import inspected

    built, x, y = build(model)
    budget = f"{OTHERS_SHARE:.0%}"
    if model.step_mib:
        with inspected(built, (x, y), {}, None, card=cards.named(device)) as found:
            budget = found.decision.trace.graph.resident + model.step_mib * MIB
    with mock.patch.object(deviceless, "compile_for", wraps=deviceless.compile_for) as compiler:
        return lowtide.explain(built, x, y, budget=budget, device=device), compiler.call_count


def compiled(name, model, device):
    """Print a row for each contender, and return whether lowtide's are within their budgets."""
    models = [model, model._replace(step_mib=model.sliced_mib)] if model.sliced_mib else [model]
    found = [in_fresh_process(compiled_with_lowtide, each, device) for each in models]
    plain, passed = found[0][0].plain_compiled, []

    def figures(program):
        return (
            f"{program.allocated / MIB:.0f}",
            f"{program.kernels} ({program.kernels / plain.kernels:.2f}x)",
            f"{program.bytes_moved / GIB:.1f} ({program.bytes_moved / plain.bytes_moved:.2f}x)",
        )

    print_row(name, "plain", *figures(plain), "", "", "")
    print_row(
        "", "by hand", *figures(in_fresh_process(compiled_by_hand, model, device)), "", "", ""
    )
    for report, count in found:
        total, (step, *work) = report.resident + report.compiled.allocated, figures(report.compiled)
        passed.append(total <= report.budget)
        print_row(
            "",
            f"lowtide in {(report.budget - report.resident) / MIB:.0f}",
            step,
            *(["in loops"] * 2 if report.sliced else work),  # which would count only once
            f"{total / report.budget:.0%}",
            str(count),
            f"{(report.minimum - report.resident) / MIB:.0f}",
        )
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    installed = [name for name in ENVIRONMENTS if find_spec(name)][::-1]
    parser.add_argument("models", nargs="*", help=f"{', '.join(MODELS)} or a keras.application")
    parser.add_argument("--backend", choices=installed, default=next(iter(installed), None))
    parser.add_argument("--device", metavar="CARD", help="default without a GPU: H100")
    parser.add_argument("--small", action="store_true", help="race a small model, on any device")
    options = parser.parse_args()
    backend = options.backend or parser.error("install TensorFlow or JAX")
    os.environ.update(ENVIRONMENTS[backend], TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="1")
    named = {name: MODELS.get(name, Model("application", (name, 64))) for name in options.models}
    models = SMALL if options.small else named or MODELS
    found = [] if options.device else in_fresh_process(gpus)
    if found or (options.small and not options.device):
        print(f"{backend} on {found[0] if found else 'the CPU'}\n")
        columns = "Step MiB", "ms", "Time", "Announced", "First step", "Peak / budget", "Results"
        check = partial(timed, backend=backend, swap="host" if found else "disk")
    else:
        from lowtide.devices import deviceless

        if not deviceless.is_installed():
            parser.error(
                'there is no GPU. Install the CUDA compiler: pip install ".[cuda-compiler]"'
            )
        os.environ["JAX_PLATFORMS"], device = "cpu", options.device or "H100"
        print(f"{backend}, compiled for the {device}\n")
        columns = "Step MiB", "Kernels", "GiB moved", "Total / budget", "Compilations", "Smallest"
        check = partial(compiled, device=device)
    print_row("Model", "Way", *columns)
    print_row("---", "---", *["--:"] * len(columns))
    passed = [check(name, model) for name, model in models.items()]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
