"""Compares the extra time that lowtide announces with the one that is measured.

python benchmarks/estimates.py [MODEL ...] [--backend jax]

Each model gets the tightest share of its plain step memory that the other benchmarks give it.
"""

import argparse
import statistics
from functools import partial

import recurrent
import slicing
from curves import limited
from harness import ENVIRONMENTS, Contender, race
from shares import budget_for, plain_contender, start

LEAST_SECONDS = 20  # short steps get more rounds
WHOLE = {
    "densenet121": "1/10",
    "densenet-bc-100": "1/6",
    "resnet50": "1/4",
    "unet": "1/4",
    "transformer": "1/4",
    "chain": "1/11",
}
# The estimates were not tuned on these.
UNTUNED = "Xception", "InceptionV3", "EfficientNetB0"
APPLICATIONS = dict.fromkeys(["MobileNetV2", "ResNet50V2", *UNTUNED], "1/3")


def build(name):
    import zoo

    return zoo.application(name, batch=8) if name in APPLICATIONS else zoo.MODELS[name]()


CASES = {
    **{name: (partial(build, name), share) for name, share in (WHOLE | APPLICATIONS).items()},
    **{
        f"sliced-{n}": (partial(slicing.build, n, {}), s[0]) for n, (s, _) in slicing.SWEEPS.items()
    },
    **{n: (partial(recurrent.build, n), share) for n, share in recurrent.SHARES.items()},
}


def compare(name, backend, rounds):
    model, share = CASES[name]
    plain = plain_contender(model, backend)
    prepare = partial(limited, budget_for(share, plain))
    if backend != "tensorflow":  # whose meter costs no time
        plain.close()
        plain = Contender(model, None, backend, is_metered=False)
    planned = start(name, model, prepare, backend, is_metered=False)
    if planned is None:
        plain.close()
        return
    before, after = race([plain, planned], rounds, seconds=LEAST_SECONDS)
    extras = [ours / theirs - 1 for ours, theirs in zip(after.seconds, before.seconds, strict=True)]
    low, measured, high = statistics.quantiles(extras, method="inclusive")
    times = f"{after.announced:.0%} | {measured:z.0%} | {low:z.0%} to {high:z.0%}"
    error = 100 * (after.announced - measured)
    used = after.step_memory / (after.budget - after.resident)
    print(f"| {name} | {share} | {used:.0%} | {times} | {error:+z.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"among: {', '.join(CASES)}")
    parser.add_argument("--backend", choices=ENVIRONMENTS, default="tensorflow")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Model | Step memory | Used | Estimated | Measured | Quartiles | Error in points |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.names or [n for n in CASES if n != "scanned" or args.backend == "jax"]:
        compare(name, args.backend, args.rounds)


if __name__ == "__main__":
    main()
