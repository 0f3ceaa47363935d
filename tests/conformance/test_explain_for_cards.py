"""`explain` and `lowtide plan` for a card that is not here."""

import json
import queue
from unittest import mock

import framework as fw
import keras
import numpy as np
import pytest
from helpers import ROWS, assert_same, batch, compiled, state

import lowtide
from lowtide.cli import main
from lowtide.devices import cards, deviceless
from lowtide.errors import LowtideWarning
from lowtide.inspection import inspected
from lowtide.runtime import one_program

needs_compiler = pytest.mark.skipif(not deviceless.is_installed(), reason="no CUDA compiler")


@pytest.fixture
def _no_compiler(monkeypatch):
    monkeypatch.setattr(deviceless, "is_installed", lambda: False)


def model():
    """With Keras's default for jit_compile, which is off on TensorFlow without a GPU."""
    return compiled(keras, keras.layers.Dropout(0.1, seed=1), depth=12)


@needs_compiler
@pytest.mark.needs("xla")
@pytest.mark.costly
def test_the_step_is_compiled_for_the_card_and_fits():
    built = model()
    before = state(built)
    with mock.patch.object(deviceless, "compile_for", wraps=deviceless.compile_for) as compiler:
        report = lowtide.explain(built, *batch(16 * ROWS), budget="60%", device="H100")
    assert compiler.call_count <= 5
    assert 0.8 * report.budget <= report.resident + report.compiled.allocated < report.peak
    assert report.minimum < report.peak <= report.budget
    assert report.plain_compiled.allocated > 12 * 16 * ROWS * 32 * 4
    assert report.plain_compiled.kernels < report.compiled.kernels
    assert "H100; XLA compiled the step for it" in str(report)
    assert json.loads(report.to_json())["compiled"]["allocated"] == report.compiled.allocated
    assert_same(state(built), before, 0)
    times = [point.extra_time for point in report.curve]
    assert times == sorted(times)
    assert report.curve[-1].peak == report.minimum


@needs_compiler
@pytest.mark.needs("xla")
@pytest.mark.costly
def test_each_loop_over_slices_makes_its_sums_only_when_it_starts():
    depth, length, width = 10, 4096, 64

    def block(x):
        for _ in range(depth):
            x = keras.ops.matmul(keras.ops.softmax(keras.ops.einsum("qd,kd->qk", x, x)), x)
        return x

    step = lowtide.function(fw.with_gradients(block, transform=lambda step: step), jit_compile=True)
    x = fw.constant(np.zeros((length, width), "float32"))
    with inspected(step, (x,), {}, "min", card=cards.named("H100")) as found:
        decision = found.decision
        assert decision.plan.slices
        estimate = decision.plan.simulation.peak - decision.resident
        assert decision.compiled().allocated < 1.4 * estimate


@needs_compiler
@pytest.mark.needs("xla")
@pytest.mark.costly
def test_a_pooling_after_a_relu_holds_no_zeros_throughout_the_step():
    layers = keras.layers
    stem = layers.Conv2D(32, 3, padding="same"), layers.ReLU(), layers.MaxPooling2D(2)
    rest = [layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(12)]
    built = keras.Sequential([keras.Input((64, 64, 3)), *stem, *rest, layers.Conv2D(1, 1)])
    built.compile("sgd", "mse")
    x, y = np.zeros((64, 64, 64, 3), "float32"), np.zeros((64, 32, 32, 1), "float32")
    report = lowtide.explain(built, x, y, budget="min", device="H100")
    assert report.compiled.allocated < 4 * 64**3 * 32 * 4


@needs_compiler
def test_no_step_is_compiled_while_estimating():
    with one_program.estimating():
        assert lowtide.explain(model(), *batch(), budget="60%", device="H100").compiled is None


@needs_compiler
def test_a_module_that_the_compiler_refuses_gives_a_warning_and_no_figure():
    with pytest.warns(LowtideWarning, match="could not compile this step for the T4"):
        assert deviceless.compile_for(cards.named("T4"), "no module") is None


@needs_compiler
@pytest.mark.needs("own_remat")
@pytest.mark.costly
def test_the_plain_step_keeps_the_users_own_checkpoints():
    import jax

    def block(h):
        for _ in range(6):
            h = fw.tanh(h @ np.eye(32, dtype="float32"))
        return h

    def plain_bytes(block):
        step = jax.grad(lambda h: block(block(block(block(h)))).sum())
        x = np.ones((16 * ROWS, 32), "float32")
        with inspected(step, (x,), {}, None, card=cards.named("H100")) as found:
            return found.decision.compiled().allocated

    assert plain_bytes(jax.checkpoint(block)) < 0.6 * plain_bytes(block)


@pytest.mark.usefixtures("_no_compiler")
class TestWithoutTheCompiler:
    def test_the_report_is_labelled_an_estimate(self):
        report = lowtide.explain(model(), *batch(), budget="60%", device="nvidia a100")
        assert report.device.startswith("A100")
        assert report.compiled is None
        assert report.planned
        assert "its peaks are estimates, as the step was not compiled for it" in str(report)

    def test_the_model_still_trains_here(self):
        built = lowtide.limit(model(), "60%")
        lowtide.explain(built, *batch(), device="H100")
        assert_same(built.train_on_batch(*batch()), model().train_on_batch(*batch()))

    @pytest.mark.costly
    def test_auto_is_a_share_of_the_cards_memory(self):
        for name in ("T4", "H100"):
            budget = lowtide.explain(model(), *batch(), device=name).budget
            assert 0.5 < budget / cards.named(name).memory < 0.8

    def test_a_budget_that_the_card_does_not_have_is_lowered(self):
        with pytest.warns(LowtideWarning, match="more than the .* GiB that this GPU"):
            report = lowtide.explain(model(), *batch(), budget="40GB", device="T4")
        assert report.budget < cards.named("T4").memory

    @pytest.mark.needs("xla")  # an allocator's allowance can put it above
    def test_the_minimum_is_never_above_the_plain_peak(self):
        report = lowtide.explain(lowtide.limit(model(), recompute=False), *batch(), device="H100")
        assert report.minimum <= report.plain_peak

    def test_verify_takes_no_card(self):
        with pytest.raises(TypeError, match="runs both steps on this machine"):
            lowtide.verify(model(), *batch(), device="H100")

    @pytest.mark.sample
    @pytest.mark.parametrize("budget", ["auto", "min", "100GB", "90%"])
    @pytest.mark.filterwarnings("ignore:.*pool has room")
    @pytest.mark.costly
    def test_the_command_reports_a_step_that_is_too_large_for_the_card(
        self, budget, tmp_path, capsys
    ):
        model().save(tmp_path / "m.keras")
        words = ["plan", str(tmp_path / "m.keras"), "--batch-size", str(2**26), "--json"]
        assert main([*words, "--device", "T4", "--budget", budget, "--no-split"]) != 0
        printed = capsys.readouterr()
        report = json.loads(printed.out)
        assert report["budget"] < cards.named("T4").memory < report["minimum"]
        assert 2**22 < report["largest_batch"]["planned"] < 2**26
        assert "more than this GPU's pool has room for" in printed.err

    def test_an_unknown_name_lists_the_known_ones(self):
        with pytest.raises(ValueError, match=r"'B9000'.*T4.*H200"):
            lowtide.explain(model(), *batch(), device="B9000")

    @pytest.mark.parametrize(
        ("kind", "device", "is_ours"),
        [
            ("named", "H100", False),
            ("named", "cpu", False),
            ("any", "cpu", False),
            ("any", "H100", True),
            ("none", "H100", True),
            ("positional", "H100", True),
        ],
    )
    def test_a_function_keeps_its_own_device_argument(self, kind, device, is_ours):
        seen = queue.SimpleQueue()  # `explain` would take back a change to a list
        functions = {
            "named": lambda x, device=None: seen.put(device) or fw.sin(x),
            "any": lambda x, **rest: seen.put(rest.get("device")) or fw.sin(x),
            "none": lambda x: seen.put(None) or fw.sin(x),
            "positional": lambda x, device: seen.put(None) or fw.sin(x),
        }
        step = lowtide.function(functions[kind], backend=fw.BACKEND)
        arguments = (np.ones(4, "float32"), "own")[: 2 if kind == "positional" else 1]
        report = lowtide.explain(step, *arguments, device=device)
        assert (report.device, seen.get_nowait()) == (("H100", None) if is_ours else ("", device))

    def test_the_command(self, tmp_path, capsys):
        model().save(tmp_path / "m.keras")
        words = ["plan", str(tmp_path / "m.keras"), "--batch-size", str(2**23), "--json"]
        assert main([*words, "--device", "t4"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["device"] == "T4"
        assert report["peak"] <= report["budget"] < report["plain_peak"]
        assert report["budget"] < cards.named("T4").memory
        assert report["largest_batch"]["plain"] < 2**23 < report["largest_batch"]["planned"]
        with pytest.raises(SystemExit):
            main([*words, "--device", "T5"])
        assert "Known: T4" in capsys.readouterr().err
