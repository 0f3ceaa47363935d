"""Files that the released code wrote still open, and today's have the same form."""

import importlib
import json
import shutil
from pathlib import Path

import framework as fw
import keras
import numpy as np
import pytest
from gradient_helpers import assert_close, by_hand, rows

import lowtide
from lowtide.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
OWN = FIXTURES / fw.BACKEND

on_a_released_backend = pytest.mark.skipif(not OWN.exists(), reason="it came after the release")


def explained(model, budget):
    model.compile("sgd", "mse")
    return lowtide.explain(model, rows(4096, 8), rows(4096, 32), budget=budget)


def test_a_saved_model_keeps_its_cuts(library):
    model = library.models.load_model(FIXTURES / f"cut.{library.__name__}.keras")
    found = fw.as_numpy(model(rows(2, 8)))
    assert_close(found, np.load(FIXTURES / f"cut.{library.__name__}.npy"))
    report = explained(model, "1GB")
    recomputed = {row.name for row in report.layers if row.recomputed >= 4096 * 32 * 4}
    assert recomputed >= {f"layer{index}" for index in (0, 1, 2, 4, 5, 6)}
    assert not recomputed & {f"layer{index}" for index in range(8, 12)}  # the last block is kept


def loaded(path):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".csv":
        return np.loadtxt(path, delimiter=",")
    return np.column_stack(pytest.importorskip("pyarrow.parquet").read_table(path).columns)


def has_the_released_frameworks():
    versions = json.loads((OWN / "versions.json").read_text())
    return all(importlib.import_module(name).__version__ == versions[name] for name in versions)


@on_a_released_backend
@pytest.mark.parametrize("name", ["out.npy", "out.csv", "out.parquet"])
def test_an_interrupted_job_resumes(name, tmp_path, capfd):
    if name != "out.npy":
        pytest.importorskip("pyarrow")
    for suffix in (".part", ".resume.json"):
        shutil.copy(OWN / f"{name}{suffix}", tmp_path)
    model, data, out = FIXTURES / "mlp.keras", FIXTURES / "rows.npy", tmp_path / name
    assert main(["gradients", str(model), str(data), "-o", str(out)]) == 0
    if has_the_released_frameworks():
        assert "after row 24" in capfd.readouterr().err
    assert_close(loaded(out), by_hand(keras.models.load_model(model).get_weights(), np.load(data)))


def fields(stored, path=""):
    """Return the path and the JSON type of every value."""
    if isinstance(stored, dict):
        return {each for key in stored for each in fields(stored[key], f"{path}.{key}")}
    if isinstance(stored, list):
        return {(path, "list")} | {each for item in stored for each in fields(item, f"{path}[]")}
    return {(path, "number" if type(stored) in (int, float) else type(stored).__name__)}


@on_a_released_backend
def test_a_report_has_the_released_fields_and_facts():
    def facts(report):
        """What does not depend on the plan, which may improve."""
        layers = {row["name"]: (row["kind"], row["weights"]) for row in report["layers"]}
        split = report["plain_breakdown"]
        dense = [layers[f"layer{index}"] for index in range(12)]
        return report["version"], dense, split["weights"], split["batch"]

    released = json.loads((OWN / "report.json").read_text())
    now = json.loads(
        explained(keras.models.load_model(FIXTURES / "cut.keras.keras"), "min").to_json()
    )
    assert fields(now) >= fields(released)
    assert facts(now) == facts(released)
