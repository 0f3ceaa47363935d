"""The scripts in examples/, run small. The tuner's is in test_tuner.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest


def run(name, **sizes):
    """The plain step's result and memory, and those of the other ways."""
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    results = script["main"](**sizes)
    return results.pop("plain"), results.values()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("taped_model", {"depth": 5, "rows": 4, "budget": "60%"}),
        ("swap_and_cut", {"depth": 25, "rows": 4096, "width": 32}),
        ("dense_block", {"depths": [7], "rows": 8}),
    ],
)
def test_an_example_gives_the_same_results_in_less_memory(name, sizes):
    (expected, plain), others = run(name, **sizes)
    assert others
    for result, added in others:
        assert np.linalg.norm(result - expected) < 1e-3 * np.linalg.norm(expected)
        assert 0 < added < 0.8 * plain
