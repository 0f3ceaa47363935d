"""The scripts in examples/, run small. The tuner's is in test_tuner.py."""

import runpy

import numpy as np
import pytest
from processes import ROOT


def run(name, **sizes):
    script = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return script["main"](**sizes)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("taped_model", {"depth": 5, "rows": 4, "budget": "60%"}),
        ("swap_and_cut", {"depth": 25, "rows": 4096, "width": 32}),
        ("dense_block", {"depths": [7], "rows": 8}),
    ],
)
@pytest.mark.costly
def test_an_example_gives_the_same_results_in_less_memory(name, sizes):
    others = run(name, **sizes)
    expected, plain = others.pop("plain")
    assert others
    for result, added in others.values():
        assert np.linalg.norm(result - expected) < 1e-3 * np.linalg.norm(expected)
        assert 0 < added < 0.8 * plain


@pytest.mark.costly
def test_the_long_context_example_learns_within_its_budget():
    sizes = {"length": 512, "blocks": 2, "width": 16, "vocabulary": 1024}
    report, losses = run("long_context", **sizes, budget="75%", epochs=2)
    assert report.planned
    assert report.peak <= report.budget < report.plain_peak
    assert losses[1] < losses[0]
