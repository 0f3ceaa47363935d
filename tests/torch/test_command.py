"""`lowtide plan`, `verify` and `gradients` on plain modules."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from processes import code_blocks

import lowtide
from lowtide.cli import main

NETS = """
import torch
from torch import nn

def chain():
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1)) for _ in range(3)]
    return nn.Sequential(*(layer for block in blocks for layer in block)).eval()

class Tagger(nn.Module):
    def __init__(self, words=50):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, 16), nn.Linear(16, words)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None, weight=None, **others):
        logits = self.head(self.embedding(tokens).tanh())
        if labels is None:
            return logits
        losses = nn.functional.cross_entropy(logits.mT, labels, reduction="none").mean(1)
        return {"loss": (losses if weight is None else losses * weight).mean(), "logits": logits}

class Branching(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x

def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)

torch.manual_seed(0)
ready = nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.5)).double()
meta_chain, meta_tagger = (lambda: on_meta(chain)), (lambda: on_meta(Tagger))
huge = lambda: on_meta(nn.Embedding, 2**32, 16)
lazy = lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU())
frozen = lambda: chain().requires_grad_(False)
"""
TOKENS = "--input-shape 8:int64 --input-shape labels=8:int64"


@pytest.fixture(autouse=True)
def _beside_the_file(tmp_path, monkeypatch):
    (tmp_path / "torch_nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("torch_nets", None)


@pytest.fixture
def command(capsys):
    """Runs a command on a name in the file, and returns its status, output and errors."""

    def run(line):
        name, model, *options = line.split()
        return main([name, f"torch_nets.py:{model}", *options]), *capsys.readouterr()

    return run


@pytest.fixture
def plan(command):
    def run(line):
        status, out, err = command(f"plan {line} --json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_plan_agrees_with_explain_on_a_real_batch_in_training_mode(plan):
    module = runpy.run_path("torch_nets.py")["chain"]().train()
    lowtide.limit(module, "min", optimizer=torch.optim.Adam(module.parameters()))
    real = lowtide.explain(module, torch.randn(4096, 32))
    planned = plan("chain --input-shape 32 --batch-size 4096 --budget min --quick")
    assert (planned["plain_peak"], planned["peak"]) == (real.plain_peak, real.peak)
    assert real.peak < real.plain_peak
    assert planned["subject"] == "Sequential on 4096x32, with Adam"


def test_a_batch_that_no_machine_holds_is_planned_for_a_card(command):
    line = f"plan chain --input-shape 32 --batch-size {2**33} --device H100 --no-split --json"
    status, out, err = command(line)
    report = json.loads(out)
    assert (status, report["device"], report["plain_breakdown"]["batch"]) == (1, "H100", 2**40)
    assert "cannot run in" in err


def test_the_largest_batch_is_right(plan):
    line = "chain --input-shape 32 --budget 1GB --no-split"
    plain, planned, _ = plan(f"{line} --batch-size 100000")["largest_batch"].values()
    assert plain < planned
    for rows, figure in ((plain, "plain_peak"), (planned, "minimum")):
        assert 0.9e9 < plan(f"{line} --batch-size {rows} --quick")[figure] <= 1.03e9


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 0), ("RMSprop", 1), ("adamw", 2)])
def test_the_optimizers_state_is_counted_and_shown(plan, optimizer, copies):
    report = plan(f"Tagger {TOKENS} --optimizer {optimizer} --quick")
    split, weights = report["plain_breakdown"], 4 * (50 * 16 + 50)
    assert (split["weights"], split["optimizer_state"]) == (weights, copies * weights)
    assert report["resident"] == (1 + copies) * weights + 2 * 32 * 8 * 8


def test_keywords_bring_the_loss_into_the_step(plan, command):
    bare = plan("Tagger --input-shape 8:int64 --quick")
    labelled = plan(f"Tagger {TOKENS} --input-shape weight=:float32 --quick")
    assert labelled["subject"] == "Tagger on 32x8 and labels 32x8 and weight 32, with Adam"
    assert labelled["plain_peak"] > bare["plain_peak"]
    assert labelled["layers"][0]["name"] == "Tagger"
    status, out, _ = command(f"verify Tagger {TOKENS}")
    assert status == 0
    assert re.search(r"4x8.*\n.*variables agree", out)


@pytest.mark.parametrize(
    ("real", "meta", "inputs"),
    [("chain", "meta_chain", "--input-shape 32"), ("Tagger", "meta_tagger", TOKENS)],
)
def test_a_module_on_the_meta_device_gets_the_same_plan(plan, real, meta, inputs):
    options = f"{inputs} --batch-size 2048 --budget min --quick"
    assert plan(f"{meta} {options}") == plan(f"{real} {options}")


def test_weights_on_the_meta_device_are_never_made(command):
    _, out, _ = command("plan huge --input-shape 1:int64 --batch-size 1 --quick --json")
    assert json.loads(out)["plain_breakdown"]["weights"] == 4 * 16 * 2**32


@pytest.mark.parametrize("line", ["lazy --input-shape 3,8,8", "ready --input-shape 4"])
def test_lazy_layers_and_float64_are_verified(command, line):
    status, out, _ = command(f"verify {line}")
    assert status == 0
    assert "variables agree" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan chain", r"takes \(input\), and declares no shapes.*--input-shape"),
        ("plan chain --input-shape 7", "fails on 32x7.*without the batch size"),
        ("plan lazy --input-shape 7", "fails on 2x7.*without the batch size"),
        ("verify chain --input-shape 32:int64", "fails on 4x32, of int64"),
        ("plan chain --input-shape 32 --input-shape 32", "too many.*one --input-shape for each"),
        pytest.param(
            "plan Tagger --input-shape 8",
            "of float32.*512:int64 for tokens",
            marks=pytest.mark.xfail(torch.__version__ < "2.13", reason="any dtype is an index"),
        ),
        ("plan Tagger --input-shape labels=8:int64", "missing.*'tokens'"),
        ("plan Tagger --input-shape 8:int64 --input-shape label=8:int64", "Did you mean labels"),
        (f"plan Tagger {TOKENS} --input-shape labels=8", "labels twice"),
        ("plan chain --input-shape 32 --loss mse", "have forward return it"),
        ("plan chain --input-shape 32 --optimizer adamm", "adamm is not one of.*AdamW"),
        ("plan frozen --input-shape 32", "no parameter that requires a gradient"),
        ("plan Branching --input-shape 4", r"cannot be traced.*x\.sum\(\) > 0"),
        ("plan on_meta --input-shape 4", "cannot be called without arguments"),
        ("verify meta_chain --input-shape 32", "meta device.*lowtide plan"),
        ("gradients meta_chain rows.npy", "no weights yet"),
        ("gradients chain rows.npy", r"rows of shape \(4,\).*--drop"),
    ],
)
def test_errors_name_their_fix(command, line, cause):
    np.save("rows.npy", np.ones((3, 4)))
    status, out, err = command(line)
    assert (status, out) == (1, "")
    assert re.match(f"lowtide: error: .*{cause}", err, re.DOTALL)
    assert "--debug" not in err


def test_the_manuals_example_runs(tmp_path, capsys):
    (source,) = code_blocks("command.md", "py")
    (line,) = (each for each in code_blocks("command.md", "shell") if "tagger.py" in each)
    (tmp_path / "tagger.py").write_text(source)
    assert main(line.split()[1:]) == 0
    assert "labels 4096x512, with AdamW" in capsys.readouterr().out


def test_a_file_of_weights_names_the_form_that_works(capsys):
    assert main(["plan", "model.pt"]) == 1
    assert "model.py:build" in capsys.readouterr().err


def test_all_three_commands_need_no_other_framework():
    np.save("rows.npy", np.ones((5, 4)))
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['keras', 'tf_keras', 'tensorflow', 'jax']))\n"
        "from lowtide.cli import main\n"
        "sys.exit(any(main(line.split()) for line in sys.argv[1:]))"
    )
    lines = [
        f"plan torch_nets.py:Tagger {TOKENS} --device H100 --quick",
        f"verify torch_nets.py:Tagger {TOKENS}",
        "gradients torch_nets.py:ready rows.npy -o out.npy",
    ]
    done = subprocess.run([sys.executable, "-c", script, *lines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    weight = runpy.run_path("torch_nets.py")["ready"][0].weight.detach().numpy()
    np.testing.assert_array_equal(np.load("out.npy"), weight.repeat(5, axis=0))
