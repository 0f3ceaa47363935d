"""What slicing large operations saves: against the plain step, recomputing alone, and a peer.

python benchmarks/slicing.py MODEL ...   measures step memory and time, as ratios to the plain step
python benchmarks/slicing.py longest     finds the longest sequence that trains in 2 GB
"""

import argparse
import ast
import gc
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

from curves import limited
from harness import ENVIRONMENTS, MIB, race
from shares import budget_for, plain_contender, print_race, share, start

# Shares of the plain step memory, and how many positions the peer takes at once.
SWEEPS = {
    "transformer": (["1/12"], [64]),
    "long-context": (["1/20"], [128]),
    "pointnet": (["1/8"], []),
    "many-classes": (["1/4"], []),
    "additive": (["1/12"], []),
}
LABELS = {"plain": "plain", "recompute": "lowtide, split=False", "sliced": "lowtide"}
OPTIONS = {"plain": {"split": False}, "recompute": {"split": False}, "sliced": {}}
STRIDE = 256
"""The lengths that `longest` tries are multiples of this."""


def build(name, sizes):
    import zoo

    return zoo.SLICEABLE[name](**sizes)


def build_peer(name, sizes, chunk):
    import chunked

    model, x, y = build(name, sizes)
    model = chunked.ChunkedTransformer(model, chunk)
    gc.collect()  # The stock model's weights would otherwise count as step memory.
    return model, x, y


def compare(name, args):
    """Race the contenders on one model, and print their table."""
    shares, chunks = SWEEPS[name]
    model = partial(build, name, args.sizes)
    plain, entries = plain_contender(model, args.backend), []
    if "recompute" not in args.without:
        entries += [("lowtide min, split=False", model, partial(limited, "min", split=False))]
    if "sliced" not in args.without:
        for each in args.shares or shares:
            budget = budget_for(each, plain)
            entries += [(f"lowtide {each}", model, partial(limited, budget))]
            if args.also_whole:
                whole = partial(limited, budget, split=False)
                entries += [(f"lowtide {each}, split=False", model, whole)]
    if chunks and args.backend == "tensorflow" and "peer" not in args.without:
        for chunk in args.chunks or chunks:
            peer = partial(build_peer, name, args.sizes, chunk)
            entries += [(f"by hand, chunks of {chunk}", peer, None)]
    print_race(f"{name} on {args.backend}", plain, entries, args.backend, args.rounds)


def estimate(way, budget, sizes):
    """Return the least memory in which the long-context model should train. No step runs."""
    import lowtide

    model, x, y = build("long-context", sizes)
    limited(None if way == "plain" else budget, model, **OPTIONS[way])
    try:
        report = lowtide.explain(model, x, y)
    except lowtide.BudgetError as error:
        return error.minimum
    return report.plain_peak if way == "plain" else report.minimum


def probe(way, args, length):
    """Run `estimate` in a fresh process, since a process has one Keras backend for life."""
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **ENVIRONMENTS[args.backend]}
    environment["TF_ENABLE_ONEDNN_OPTS"] = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1")
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        need = pool.submit(estimate, way, args.budget, args.sizes | {"length": length}).result()
    print(f"{LABELS[way]}, {length} tokens: an estimated {need / MIB:.0f} MiB", flush=True)
    return need


def search(need, budget, first, most):
    """Return the longest length up to `most` whose `need(length)` fits the budget, or else 0.

    Each guess takes memory to grow as a power of the length, which is fitted to the last two.
    """
    fits, fails = 0, most // STRIDE * STRIDE + STRIDE
    guess, last = first, None
    while fails - fits > STRIDE:
        length = min(max(int(guess) // STRIDE * STRIDE, fits + STRIDE), fails - STRIDE)
        size = need(length)
        fits, fails = (length, fails) if size <= budget else (fits, length)
        power = math.log(size / last[1], length / last[0]) if last else 1.5
        guess, last = length * (budget / size) ** (1 / max(power, 0.25)), (length, size)
    return fits


def confirm(way, args, length):
    """Return the longest length near the estimated one whose measured step fits, and its result."""

    def fitting(length):
        label = f"{LABELS[way]}, {length} tokens"
        model = partial(build, "long-context", args.sizes | {"length": length})
        prepare = None if way == "plain" else partial(limited, args.budget, **OPTIONS[way])
        if not (contender := start(label, model, prepare, args.backend)):
            return None
        result = race([contender], rounds=1)[0]
        print(f"{label}: a measured {result.peak / MIB:.0f} MiB", flush=True)
        return result if result.peak <= args.budget else None

    for tried in range(length, 0, -STRIDE)[:3]:
        if result := fitting(tried):
            break
    else:
        return None
    # No estimate can refuse a plain step, so it gets every length that really fits.
    if way == "plain" and tried == length:
        while tried + STRIDE <= args.up_to and (longer := fitting(tried + STRIDE)):
            tried, result = tried + STRIDE, longer
    return tried, result


def longest(args):
    """Find the longest sequence for each way to train, and print their table."""
    rows, length = [], 2048
    for way in (way for way in LABELS if way not in args.without):
        length = search(partial(probe, way, args), args.budget, length, args.up_to)
        capped = " or more" if length + STRIDE > args.up_to else ""
        row = [LABELS[way], f"{length}{capped}" if length else "none", "", "", ""]
        if length and not args.estimate_only:
            row[2] = "over the budget"
            if found := confirm(way, args, length):
                tokens, result = found
                row[2:] = str(tokens), f"{result.peak / MIB:.0f} MiB", f"{result.median:.1f} s"
        rows.append(row)
    print(f"\nlong-context on {args.backend}, in {args.budget / MIB:.0f} MiB\n")
    print("| Tool | Tokens, estimated | Tokens, confirmed | Measured peak | Step time |")
    print("|---|--:|--:|--:|--:|")
    for row in rows:
        print("|", " | ".join(row), "|")


def size(text):
    name, value = text.split("=")
    return name, ast.literal_eval(value)


def budget(text):
    from lowtide.budget import parse_budget

    parsed = parse_budget(text)
    if parsed.kind != "bytes":
        raise ValueError(text)
    return int(parsed.amount)


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="+", choices=[*SWEEPS, "longest"])
    add("--backend", choices=ENVIRONMENTS, default="tensorflow")
    add("--without", nargs="+", choices=[*LABELS, "peer"], default=[], help="what to leave out")
    add("--sizes", nargs="+", type=size, default=[], help="changes to the model, as in blocks=2")
    add = parser.add_argument_group("for a model").add_argument
    add("--shares", nargs="+", type=share, help="of the plain step memory, as in 1/12, or min")
    add("--also-whole", action="store_true", help="race each share with split=False too")
    add("--chunks", nargs="+", type=int, help="how many positions the peer takes at once")
    add("--rounds", type=int, default=5)
    add = parser.add_argument_group("for longest").add_argument
    add("--budget", type=budget, default="2GB")
    add("--up-to", type=int, default=16384, help="the most tokens to try; time grows as its square")
    add("--estimate-only", action="store_true", help="run no step")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("A race needs at least one round.")
    if "plain" in args.without and args.names != ["longest"]:
        parser.error("Only longest can do without the plain step, on which all ratios rest.")
    args.sizes = dict(args.sizes)
    return args


def main():
    args = arguments()
    for name in args.names:
        if name == "longest":
            longest(args)
        else:
            compare(name, args)


if __name__ == "__main__":
    main()
