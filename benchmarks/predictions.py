"""How far the peaks that `lowtide plan` predicts are from those that curves.py has measured.

python benchmarks/predictions.py [MODEL ...]   runs no step; fails if one is more than 10% off
"""

import json
import os
import sys
from dataclasses import replace

from curves import RESULTS, SWEEPS, build
from harness import MIB

import lowtide
from lowtide.inspection import inspected

TOLERANCE = 0.1
OPTIONS = {
    "lowtide": {},
    "lowtide, mixed": {"swap": "disk"},
    "lowtide, swap only": {"swap": "disk", "recompute": False},
}


def predictions(name, rows):
    """Each measured row, with the report for its budget. As in `plan`, only one row is real."""
    model, x, y = build(name)
    for tool, options in OPTIONS.items():
        if not (swept := [row for row in rows if row["tool"] == tool]):
            continue
        lowtide.limit(model, None, **options)
        # One trace and one search serve all of a tool's budgets.
        with inspected(model, (x[:1], y[:1]), {}, swept[-1]["budget"], rows=len(x)) as found:
            for row in swept:
                plan = found.decision.planner.within(row["budget"])
                decision = replace(found.decision, plan=plan)
                yield row, replace(found, decision=decision).answer()


def check(name, rows):
    """Prints a table's rows, and returns the errors."""
    found = list(predictions(name, rows))
    cases = [(rows[0], found[0][1].plain_peak, None)]
    cases += [(row, report.likely_peak, report.peak) for row, report in found]
    errors = [likely / row["peak"] - 1 for row, likely, _ in cases]
    for (row, likely, bound), error in zip(cases, errors, strict=True):
        cells = [
            name if bound is None else "",
            f"{row['tool']} {row['setting']}".strip(),
            f"{row['peak'] / MIB:.0f} MiB",
            f"{likely / MIB:.0f} MiB",
            f"{error:+.1%}",
            "" if bound is None else f"{bound / row['peak'] - 1:+.1%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return errors


if __name__ == "__main__":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    measured = json.loads(RESULTS.read_text())
    print("| Model | Step | Measured | Predicted | Error | Error of `peak` |")
    print("|---|---|--:|--:|--:|--:|")
    errors = [error for name in sys.argv[1:] or SWEEPS for error in check(name, measured[name])]
    worst = max(errors, key=abs)
    print(f"The largest error is {worst:+.1%}.")
    sys.exit(abs(worst) > TOLERANCE)
