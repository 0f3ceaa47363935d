"""`lowtide plan` and `lowtide verify`."""

import json
import os
import re
import subprocess
import sys

import keras
import pytest
from helpers import FEATURES, ROWS, batch, compiled, stack

import lowtide
from lowtide.cli import main
from lowtide.transforms.function import PlannedFunction

pytestmark = pytest.mark.rotates


@pytest.fixture
def command(tmp_path, capsys):
    """Runs a command on a saved model, and returns its status, output and errors."""

    def run(name, model, *options):
        model.save(tmp_path / "m.keras")
        return main([name, str(tmp_path / "m.keras"), *map(str, options)]), *capsys.readouterr()

    return run


def test_plan_agrees_with_explain_on_a_real_batch(library, command):
    model = compiled(library)
    _, out, _ = command("plan", model, "--batch-size", ROWS, "--budget=min", "--json", "--quick")
    planned, real = json.loads(out), lowtide.explain(model, *batch(), budget="min")
    assert (planned["plain_peak"], planned["peak"]) == (real.plain_peak, real.peak)
    assert planned["largest_batch"] is None


def test_plan_allocates_no_batch_and_its_largest_batches_are_right(command, tmp_path):
    model, rows, page = compiled(keras, depth=8), 2**22, tmp_path / "plan.html"
    options = "--budget=4GB", "--no-split", "--json"
    with lowtide.measure() as measured:
        status, out, _ = command("plan", model, "--batch-size", rows, *options, "--html", page)
    report = json.loads(out)
    assert status == 0
    assert report["plain_peak"] > 4e9 >= report["peak"]
    assert measured.added < report["breakdown"]["batch"] == 4 * rows * (FEATURES + 1)
    plain, planned, _ = report["largest_batch"].values()
    assert plain < rows < planned
    assert f"{planned:,}" in page.read_text()
    for size, figure in ((plain, "plain_peak"), (planned, "minimum")):
        _, out, _ = command("plan", model, "--batch-size", size, *options, "--quick")
        assert 0.9 * 4e9 < json.loads(out)[figure] <= 1.03 * 4e9


@pytest.mark.slow
def test_the_largest_batch_allows_for_slices(command):
    model, options = compiled(keras, depth=8), ("--budget=250MB", "--json")
    _, out, _ = command("plan", model, "--batch-size", 2**18, *options)
    rows = json.loads(out)["largest_batch"]["planned"]
    assert command("plan", model, "--batch-size", rows, *options, "--quick")[0] == 0
    assert command("plan", model, "--batch-size", rows, *options, "--quick", "--no-split")[0] == 1


def test_a_budget_that_is_too_small_fails_after_saying_what_fits(command):
    status, out, err = command(
        "plan", stack(keras, depth=2), "--batch-size", ROWS, "--budget=200KB"
    )
    assert status == 1
    assert "with Adam and mse" in out
    assert "too small; this is the smallest plan" in out
    assert 100 < int(re.search(r"with lowtide +(\d+) ", out)[1]) < ROWS
    assert err.startswith("lowtide: error: This step cannot run in 195 KiB")


def test_named_inputs_and_outputs_get_data_that_suits_their_losses(library, command):
    inputs = {
        "tokens": library.Input((None,), dtype="int32", name="tokens"),
        "age": library.Input((1,), name="age"),
    }
    words = library.layers.GlobalAveragePooling1D()(
        library.layers.Embedding(2, 4)(inputs["tokens"])
    )
    h = library.layers.Concatenate()([words, inputs["age"]])
    heads = [library.layers.Dense(3, "softmax", name="kind"), library.layers.Dense(2, name="size")]
    model = library.Model(inputs, [head(h) for head in heads])
    model.compile("sgd", {"size": "mse", "kind": "sparse_categorical_crossentropy"})
    status, out, _ = command("verify", model, "--input-shape=1", "--input-shape=7")
    assert status == 0
    assert re.search(r"4x7.*\n.*variables agree", out)


def test_a_plan_names_the_models_weights_and_layers(command):
    model = compiled(keras)
    options = "--batch-size=1000000", "--budget=min", "--no-split", "--json", "--quick"
    _, out, _ = command("plan", model, *options)
    report = json.loads(out)
    split = report["plain_breakdown"]
    assert (split["weights"], split["batch"]) == (4 * model.count_params(), 4e6 * (FEATURES + 1))
    assert split["activations"] > split["gradients"] > 0
    recomputed = {row["name"] for row in report["layers"] if row["recomputed"]}
    assert recomputed
    assert recomputed <= {layer.name for layer in model.layers}


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = keras.layers.Embedding(9, 4), keras.layers.Dense(9, "softmax")

    def call(self, tokens):
        return self.head(self.embedding(tokens))


def test_a_subclassed_model_is_built_from_the_given_shape(capsys, monkeypatch):
    monkeypatch.setattr(keras, "chatty", lambda: print("hello") or Subclassed(), raising=False)
    assert main(["plan", "keras:chatty"]) == 1
    assert "--input-shape" in capsys.readouterr().err
    assert main(["plan", "keras:chatty", "--input-shape", "5:int32", "--quick", "--json"]) == 0
    subject = json.loads(capsys.readouterr().out)["subject"]
    assert subject.endswith("32x5, with Adam and sparse_categorical_crossentropy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], r"image has the shape \(None, 3\).*--input-shape"),
        (["--input-shape", "32, 8, 3"], "Leave the batch size out"),
        (["--input-shape=8x3", "--input-shape=8x3"], "inputs are image"),
        (["--input-shape=8,3", "--batch-size=3"], "only batches of 2"),
        (["--input-shape=8,3", "--optimizer=adamm"], "adamm"),
        (["--input-shape=8,3", "--loss=msee"], "msee"),
        (["--swap=no/such/folder"], "no/such/folder"),
    ],
)
def test_errors_name_their_cause(command, options, cause):
    model = keras.Sequential([keras.Input((None, 3), 2, name="image"), keras.layers.Dense(1)])
    status, out, err = command("plan", model, *options)
    assert (status, out) == (1, "")
    assert re.fullmatch(rf"lowtide: error: .*{cause}.*\n", err)


@pytest.mark.costly
def test_an_error_is_one_line_without_the_start_up_logs():
    environment = {name: value for name, value in os.environ.items() if "TF_" not in name}
    command = [sys.executable, "-m", "lowtide", "plan", "ResNet5"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"lowtide: error: .*Did you mean ResNet50.*\n", done.stderr)


def test_other_batch_sizes_come_from_the_one_trace(command, monkeypatch):
    traces, trace = [], PlannedFunction.trace
    monkeypatch.setattr(PlannedFunction, "trace", lambda *a: traces.append(1) or trace(*a))
    model, options = compiled(keras, depth=8), ("--budget=500MB", "--no-split", "--json")
    _, out, _ = command("plan", model, "--batch-size", 2**19, *options)
    assert json.loads(out)["largest_batch"]["planned"] not in (0, 2**19)
    assert len(traces) == 1
