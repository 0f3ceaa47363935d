"""The demo's verdict and its choice of a framework."""

import importlib.util
import shutil
from dataclasses import replace

import numpy as np
import pytest

from lowtide import MismatchError, UnsupportedError
from lowtide.cli.demo import frameworks, summary
from lowtide.cli.demo.comparison import compare, off_by_one_rounding
from lowtide.cli.demo.training import Run
from lowtide.transforms.measure import Measurement

EVERYTHING = "torch tensorflow jax keras scipy"


def run(loss=0.0, weight=0.0):
    """Return a run whose last loss and one weight are off by these shares."""
    weights = [np.ones((2, 2)), np.array([2.0, 2 * weight])]
    return Run([2.0, 1 + loss], weights, 0.1)


NOISY = run(1e-6, 1e-6)
MEMORY = summary.Memory(Measurement("allocator", 0, 100), Measurement("allocator", 0, 20))


@pytest.mark.parametrize(
    ("limited", "again", "nudged", "how"),
    [
        (run(), run(), NOISY, "bit for bit"),
        (run(), run(), run(0.1, 0.1), "bit for bit"),
        (run(5e-6, 5e-6), run(), NOISY, "up to rounding"),
        (run(5e-6, 5e-6), NOISY, run(), "up to rounding"),
        (run(2e-7, 2e-7), run(), run(), "up to rounding"),
    ],
)
def test_differences_like_plains_own_pass(limited, again, nudged, how):
    compared = compare(run(), limited, again, nudged)
    compared.check()
    assert how in summary.conclusion(run(), limited, MEMORY, compared)


@pytest.mark.parametrize(
    "limited", [run(loss=2e-5), run(weight=2e-5), run(loss=np.nan), run(weight=np.nan)]
)
def test_larger_differences_fail(limited):
    with pytest.raises(MismatchError, match="NOT the same"):
        compare(run(), limited, run(), NOISY).check()


@pytest.mark.parametrize("nudged", [run(loss=0.01), run(weight=np.nan)])
def test_plain_runs_that_diverge_excuse_nothing(nudged):
    with pytest.raises(MismatchError, match="too far apart"):
        compare(run(), NOISY, run(), nudged).check()


def test_a_nudge_moves_every_weight_to_a_neighbour():
    weights = np.linspace(-3, 3, 50, dtype="float32")
    (nudged,) = off_by_one_rounding([weights])
    assert set(nudged.view("int32") - weights.view("int32")) == {-1, 1}


def test_a_bound_on_memory_is_not_shown_as_a_measurement():
    limited, memory = run(), MEMORY._replace(limited=Measurement("upper bound", 0, 20))
    compared = compare(run(), limited, run(), NOISY)
    assert "at most" in summary.tables(run(), limited, memory, compared)
    assert "in at most 20 B" in summary.conclusion(run(), limited, memory, compared)


@pytest.fixture
def machine(monkeypatch):
    """Pretend that some packages are installed, and that some of them see a GPU."""

    def pretend(installed, variable="", with_gpu=None):
        monkeypatch.setenv("KERAS_BACKEND", variable)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in installed.split())
        monkeypatch.setattr(shutil, "which", lambda name: with_gpu is not None)
        for name, framework in frameworks._FRAMEWORKS.items():
            checked = replace(framework, gpu_check=f"assert {name == with_gpu}")
            monkeypatch.setitem(frameworks._FRAMEWORKS, name, checked)

    return pretend


@pytest.mark.parametrize(
    ("installed", "variable", "with_gpu", "asked", "chosen"),
    [
        ("torch", "", None, None, "torch"),
        ("tensorflow keras", "", None, None, "tensorflow"),
        ("jax keras scipy", "", None, None, "jax"),
        (EVERYTHING, "", None, None, "torch"),
        (EVERYTHING, "", "jax", None, "jax"),
        (EVERYTHING, "", "none of them", None, "torch"),
        (EVERYTHING, "tensorflow", "jax", None, "tensorflow"),
        (EVERYTHING, "openvino", None, None, "torch"),
        (EVERYTHING, "tensorflow", None, "jax", "jax"),
    ],
)
def test_the_choice_of_a_framework(machine, installed, variable, with_gpu, asked, chosen):
    machine(installed, variable, with_gpu)
    assert frameworks.choose(asked) == chosen


@pytest.mark.parametrize(
    ("installed", "variable", "asked", "message"),
    [
        ("", "", None, r"(?s)pip install torch.*pip install tensorflow keras.*pip install jax"),
        ("jax", "", None, "pip install jax keras scipy"),
        ("torch", "jax", None, "KERAS_BACKEND asks for .* pip install jax keras scipy"),
        ("tensorflow keras", "", "torch", "--backend asks for PyTorch.* pip install torch"),
    ],
)
def test_a_missing_framework_names_the_fix(machine, installed, variable, asked, message):
    machine(installed, variable)
    with pytest.raises(UnsupportedError, match=message):
        frameworks.choose(asked)
