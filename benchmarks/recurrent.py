"""Step memory and time of stock loops under `limit`, as ratios to the plain step.

python benchmarks/recurrent.py MODEL ...   races the plain step against a share of its memory
python benchmarks/recurrent.py growth      measures "min" on ten times the steps
"""

import argparse
from functools import partial

from curves import limited
from harness import ENVIRONMENTS, MIB, Contender, race
from shares import budget_for, plain_contender, print_race, share

SHARES = {"lstm": "1/10", "conv-lstm": "1/4", "tagger": "1/3", "scanned": "1/5"}
LENGTHS = 100, 1000


def build(name, **sizes):
    import zoo

    return zoo.RECURRENT[name](**sizes)


def compare(name, args):
    model = partial(build, name)
    plain = plain_contender(model, args.backend)
    entries = [
        (f"lowtide {each}", model, partial(limited, budget_for(each, plain)))
        for each in args.shares or [SHARES[name]]
    ]
    print_race(f"{name} on {args.backend}", plain, entries, args.backend, args.rounds)


def growth(args):
    for length in LENGTHS:
        model = partial(build, "lstm", length=length)
        (result,) = race([Contender(model, partial(limited, "min"), args.backend)], rounds=1)
        print(f"lstm on {args.backend}, {length} steps: {result.step_memory / MIB:.1f} MiB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="+", choices=[*SHARES, "growth"])
    add("--backend", choices=ENVIRONMENTS, default="tensorflow")
    add("--shares", nargs="+", type=share, help="of the plain step memory, as in 1/12, or min")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "scanned" in args.names and args.backend != "jax":
        parser.error("The model scanned is written with lax.scan. Add --backend jax.")
    for name in args.names:
        if name == "growth":
            growth(args)
        else:
            compare(name, args)


if __name__ == "__main__":
    main()
