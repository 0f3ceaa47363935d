import copy
import csv

import framework as fw
import pytest
from helpers import ROWS, batch, compiled

import lowtide

pytestmark = pytest.mark.rotates

MIB = 2**20


def test_it_can_be_used_again_after_a_fit_that_failed(library):
    model, callback = lowtide.limit(compiled(library, depth=1), "1KB"), lowtide.log_peak()
    with pytest.raises(lowtide.BudgetError):
        model.fit(*batch(), ROWS, callbacks=[callback], verbose=0)
    fw.allocate(256 * MIB)
    with lowtide.measure() as around:
        history = lowtide.unlimit(model).fit(*batch(), ROWS, callbacks=[callback], verbose=0)
    assert 0 < history.history["peak_bytes"][0] <= around.peak


def test_each_epoch_has_its_own_peak_in_every_log(library, tmp_path):
    def spike(epoch, logs):
        if epoch == 0:
            fw.allocate(64 * MIB)

    callbacks = [
        copy.deepcopy(lowtide.log_peak()),  # as Keras Tuner does
        library.callbacks.LambdaCallback(on_epoch_begin=spike),
        library.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    model = compiled(library, depth=2)
    history = model.fit(*batch(), ROWS, epochs=2, callbacks=callbacks, verbose=0).history
    first, second = history["peak_bytes"]
    assert 32 * MIB < first - second < 160 * MIB
    assert second > MIB
    with open(tmp_path / "log.csv") as file:
        assert [float(row["peak_bytes"]) for row in csv.DictReader(file)] == [first, second]


def test_a_limited_model_logs_and_reports_measurements_beside_estimates(library, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # conftest.py has that in effect
    model, (x, y) = lowtide.limit(compiled(library), "80%"), batch()
    assert lowtide.explain(model, x, y).measured is None
    history = model.fit(x, y, ROWS, epochs=3, callbacks=[lowtide.log_peak()], verbose=0).history
    report = lowtide.explain(model, x, y)
    assert history["estimated_peak_bytes"] == [report.peak] * 3
    assert history["estimated_step_seconds"] == [report.step_seconds] * 3
    assert report.resident < report.measured.peak < 2 * report.peak
    assert 0 < report.measured.step_seconds <= max(history["step_seconds"])
    assert "measured time" in str(report)
    assert lowtide.explain(model, x, y, budget="90%").measured is None
