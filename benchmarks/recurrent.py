"""Step memory and time of Keras's recurrent layers under `limit`, as ratios to the plain step."""

import argparse
from functools import partial

from curves import limited
from harness import ENVIRONMENTS
from shares import budget_for, plain_contender, print_race, share

SHARES = {"lstm": "1/10", "conv-lstm": "1/4", "tagger": "1/3", "scanned": "1/5"}


def build(name):
    import zoo

    return zoo.RECURRENT[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", choices=SHARES)
    add("--backend", choices=ENVIRONMENTS, default="tensorflow")
    add("--shares", nargs="+", type=share, help="of the plain step memory, as in 1/12, or min")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.names:
        model = partial(build, name)
        plain = plain_contender(model, args.backend)
        entries = [
            (f"lowtide {each}", model, partial(limited, budget_for(each, plain)))
            for each in args.shares or [SHARES[name]]
        ]
        print_race(f"{name} on {args.backend}", plain, entries, args.backend, args.rounds)


if __name__ == "__main__":
    main()
