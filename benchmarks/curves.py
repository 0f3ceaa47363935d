"""Memory against time for each model: plain, tuned by hand, and lowtide over a sweep of budgets.

python benchmarks/curves.py [MODEL ...]   measures, then rewrites the table and plot in docs/
"""

from functools import partial
from pathlib import Path

from harness import Contender, race

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).with_name("curves.json")
ROUNDS = 7

# Budgets, and how many blocks the hand-tuned model recomputes as one.
SWEEPS = {
    "densenet121": (["30%", "20%", "13%"], [1]),
    "densenet-bc-100": (["30%", "17%", "11%"], [1]),
    "resnet50": (["75%", "50%", "35%"], [1]),
    "unet": (["75%", "50%", "35%"], [1]),
    "transformer": (["75%", "50%", "35%", "31%"], [1]),
    "chain": (["50%", "28%", "24.5%"], [14]),
}


def build(name):
    import zoo

    return zoo.MODELS[name]()


def limited(budget, model):
    import lowtide

    return lowtide.limit(model, budget)


def by_hand(stride, remat, model):
    import peers

    return peers.hand_tuned(model, stride, remat)


def measure(name):
    budgets, strides = SWEEPS[name]
    entries = [("plain", "", None)]
    entries += [("tf.recompute_grad", f"{s} block", partial(by_hand, s, False)) for s in strides]
    entries += [("lowtide", budget, partial(limited, budget)) for budget in budgets]
    contenders = [Contender(partial(build, name), prepare) for _, _, prepare in entries]
    results = race(contenders, ROUNDS)
    plain = results[0]
    return [
        {
            "tool": tool,
            "setting": setting,
            "budget": result.budget,
            "peak": result.peak,
            "step_memory": result.step_memory,
            "seconds": round(result.median, 3),
            "time": round(result.median / plain.median, 3),
            "first": round(result.first_seconds / plain.first_seconds, 2),
        }
        for (tool, setting, _), result in zip(entries, results, strict=True)
    ]
