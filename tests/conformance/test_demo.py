"""The demo on each backend, with a smaller model."""

import re

import pytest
from framework import BACKEND

import lowtide
from lowtide.cli import main
from lowtide.cli.demo import task
from lowtide.devices import heap


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(task, "BLOCKS", 4)
    # Later tests measure this process too.
    monkeypatch.setattr(heap, "USUAL_THRESHOLD", heap.SMALL_THRESHOLD)


def test_it_saves_memory_learns_and_finds_the_same_results(capsys):
    assert main(["demo", "--backend", BACKEND, "--steps", "3", "--budget", "70%"]) == 0
    out = capsys.readouterr().out
    assert int(re.search(r"Same results, .* in (\d+)% of the memory", out)[1]) < 80
    first, *_, last = map(float, re.findall(r"loss at step \d+ +([\d.]+)", out))
    assert last < first


@pytest.mark.costly
def test_it_fails_if_the_limited_run_trains_otherwise(capsys, monkeypatch):
    def set_dropout(model, rate):
        for layer in model.modules() if BACKEND == "torch" else model.layers:
            if type(layer).__name__ == "Dropout":
                layer.p = layer.rate = rate
        vars(model)["train_function"] = None

    monkeypatch.setattr(lowtide, "limit", lambda model, _: set_dropout(model, 1.01 * task.DROPOUT))
    assert main(["demo", "--steps", "2"]) == 1
    out, err = capsys.readouterr()
    assert "Largest relative difference" in out
    assert "Same results" not in out
    assert "NOT the same" in err
