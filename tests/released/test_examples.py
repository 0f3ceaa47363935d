"""The examples of the released README and docs run as they were written."""

import shlex
from pathlib import Path

import framework as fw
import keras
import numpy as np
import pytest
from helpers import batch, compiled
from processes import code_blocks, run_page
from public_interface import parser_for

import lowtide
from lowtide.cli import main

EXAMPLES = Path(__file__).parent / "fixtures/examples"

pytestmark = pytest.mark.rotates
on_tensorflow = pytest.mark.skipif(fw.BACKEND != "tensorflow", reason="the page imports it")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands(page):
    lines = [line for block in code_blocks(page, "sh", EXAMPLES) for line in block.splitlines()]
    found = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lowtide ")]
    assert found
    return found


def test_the_readme():
    """It leaves the model to the reader. Its commands take minutes, so they are only parsed."""
    (x, y), model = batch(32), compiled(keras, depth=1)
    run_page("README.md", EXAMPLES, lowtide=lowtide, model=model, x=x, y=y)
    assert int(model.optimizer.iterations) == 2
    for words in commands("README.md"):
        parser_for(words[0]).parse_args(words)


@on_tensorflow
@pytest.mark.slow
def test_the_guide():
    names = run_page("guide.md", EXAMPLES)
    assert names["report"].peak <= names["report"].budget < names["report"].plain_peak
    assert all(gradient is not None for gradient in names["gradients"])


@on_tensorflow
@pytest.mark.costly
def test_the_ways_to_migrate():
    names = run_page("migrating.md", EXAMPLES)
    for name in ("gradients", "graph_gradients", "loop_gradients"):
        assert all(np.any(gradient) for gradient in names[name])


@pytest.mark.needs("blocks")
@pytest.mark.costly
def test_the_page_on_backends(capsys):
    names = run_page("backends.md", EXAMPLES)
    assert "(budget 16.0 MiB)" in capsys.readouterr().err
    assert all(np.any(gradient) for gradient in names["gradients"])


@pytest.mark.needs("input_gradients")
@pytest.mark.costly
def test_the_page_on_input_gradients():
    names = run_page("input-gradients.md", EXAMPLES)
    np.testing.assert_allclose(np.load("grads.npy"), names["grads"], atol=1e-6)
    np.testing.assert_allclose(abs(names["grads"]).mean(axis=0), names["mean"], atol=1e-5)


@pytest.mark.slow
def test_the_page_on_the_command():
    names = run_page("command.md", EXAMPLES)
    assert len(names["history"].history["peak_bytes"]) == 2
    for words in commands("command.md"):
        assert main(words) == 0
    assert {"plan.html", "report.html", "report.png"} <= {path.name for path in Path().iterdir()}
