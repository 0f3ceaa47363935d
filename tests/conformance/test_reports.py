"""What a report says about layers, and the forms that it takes."""

import json
import pickle
import sys
from dataclasses import astuple, replace
from itertools import pairwise
from xml.etree import ElementTree

import framework as fw
import keras
import numpy as np
import pytest
from helpers import FEATURES, ROWS, WIDTH, batch, compiled, explain_gradients, sgd, stack
from matplotlib.image import imread

import lowtide
from lowtide.reports.status import headline

pytestmark = pytest.mark.rotates

ACTIVATION = 4 * ROWS * WIDTH


def chain(library):
    hidden = [library.layers.Dense(WIDTH, "tanh", name=f"d{i}") for i in range(9)]
    inner = library.Sequential(hidden[6:], name="inner")
    head = library.layers.Dense(1, name="head")
    model = library.Sequential([library.Input((FEATURES,)), *hidden[:6], inner, head])
    model.compile(sgd(library), "mse")
    return model


def activations(report, column):
    """For each layer that has any, how many tensors of the hidden size the column holds."""
    counts = {row.name: round(getattr(row, column) / ACTIVATION) for row in report.layers}
    return {name: count for name, count in counts.items() if count}


@pytest.fixture(scope="module")
def report():
    return lowtide.explain(chain(keras), *batch(), budget="65%")


def test_layers_say_what_is_kept_and_recomputed(library):
    model, (x, y) = chain(library), batch()
    report = lowtide.explain(lowtide.limit(model, None, cuts=["d2", "d5"]), x, y)
    names = [*(f"d{i}" for i in range(6)), *(f"inner/d{i}" for i in range(6, 9))]
    assert activations(report, "plain").keys() >= set(names)
    assert activations(report, "kept").keys() & set(names[:6]) == {"d2", "d5"}
    assert activations(report, "recomputed").items() >= {(f"d{i}", 1) for i in (0, 1, 3, 4)}
    assert not activations(report, "recomputed").keys() & {"d2", "d5"}
    first = next(row for row in report.layers if row.name == "d0")
    assert (first.kind, first.weights) == ("Dense", 4 * (FEATURES + 1) * WIDTH)
    split = report.plain_breakdown
    assert split.weights == sum(row.weights for row in report.layers) == 4 * model.count_params()
    assert split.optimizer_state == pytest.approx(split.weights, abs=16)
    assert split.batch == x.nbytes + y.nbytes
    # A compiler may overwrite the last, and eager code keeps the loss's tensors too.
    assert round(split.activations / ACTIVATION) in ((10, 11) if fw.has("eager") else (8, 9))
    assert 1 <= round(split.gradients / ACTIVATION) <= 3


def test_layers_say_what_is_swapped(tmp_path):
    model = lowtide.limit(chain(keras), None, swap=tmp_path, recompute=False)
    report = lowtide.explain(model, *batch())
    assert activations(report, "swapped").items() >= {("d0", 1), ("d1", 1)}
    assert sum(row.swapped for row in report.layers) == report.swapped_out
    assert not activations(report, "recomputed")


def test_what_follows_a_recurrent_layer_is_still_an_activation():
    layers = [keras.layers.SimpleRNN(2), *(keras.layers.Dense(WIDTH, "tanh") for _ in range(6))]
    model = keras.Sequential([keras.Input((2, 1)), *layers])
    model.compile("sgd", "mse")
    report = lowtide.explain(model, np.ones((ROWS, 2, 1)), np.ones((ROWS, WIDTH)))
    assert report.plain_breakdown.activations >= 5 * ACTIVATION


def test_the_figures_agree_with_one_another(report):
    assert sum(astuple(report.plain_breakdown)) == report.plain_peak
    assert sum(astuple(report.breakdown)) == report.likely_peak <= report.peak
    assert min(*astuple(report.breakdown), *astuple(report.plain_breakdown)) >= 0
    assert max(report.plain_timeline.held) == report.plain_peak
    assert max(report.timeline.held) == report.likely_peak
    peaks = [point.peak for point in report.curve]
    assert (peaks[0], peaks[-1]) == (report.plain_peak, report.minimum)
    assert report.peak in peaks
    assert all(a > b for a, b in pairwise(peaks))
    assert report.curve[0].extra_time == 0 < report.curve[-1].extra_time
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.needs("accumulation")
def test_a_sliced_step_is_reported_by_its_slice():
    found = lowtide.explain(lowtide.limit(compiled(keras), None, microbatch=ROWS // 4), *batch())
    ratio = found.breakdown.activations / found.plain_breakdown.activations
    assert ratio == pytest.approx(1 / 4, rel=0.3)


def test_text_and_json(report):
    assert all(word in str(report) for word in ("optimizer state", "inner/d6", "this plan"))
    stored = json.loads(report.to_json())
    assert (stored["version"], stored["layers"][0]["name"]) == (1, report.layers[0].name)


def test_the_page_stands_alone_and_names_stay_text(report, tmp_path):
    name = '<img src="x"> & größe'
    odd = replace(report, subject=name, layers=(replace(report.layers[0], name=name),))
    odd.save(tmp_path / "plan.HTML")
    page = (tmp_path / "plan.HTML").read_text(encoding="utf-8")
    assert odd._repr_html_() in page
    assert not any(word in page for word in ("<img", "<script", "<link", "url(", "http"))
    tree = ElementTree.fromstring(f"<body>{odd._repr_html_()}</body>")
    assert name in [cell.text for cell in tree.iter("td")]
    lines = [group.get("class") for group in tree.find(".//svg").iter("g")]
    assert lines == ["plain", "planned", "budget"]


def test_a_plan_that_saves_time_says_so_and_stays_inside_its_charts(report):
    curve = tuple(replace(point, extra_time=-0.3) for point in report.curve)
    quicker = replace(report, extra_time=-0.3, curve=curve)
    assert "-30%" in str(quicker)
    assert headline(2, 1, None, [], quicker.extra_time).endswith("about 30% less time a step")
    assert headline(2, 1, None, [], -0.001).endswith("about 0% more time a step")
    tree = ElementTree.fromstring(f"<body>{quicker._repr_html_()}</body>")
    lines = (line.get("points").replace(",", " ").split() for line in tree.iter("polyline"))
    assert all(0 <= float(place) <= 100 for line in lines for place in line)


def test_pictures(report, tmp_path, monkeypatch):
    report.save(tmp_path / "plan.png")
    report.save(tmp_path / "plan.svg")
    assert imread(tmp_path / "plan.png").std() > 0
    assert {"plain", "planned", "budget"} <= set(
        ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()
    )
    before = (tmp_path / "plan.png").read_bytes()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(lowtide.UnsupportedError, match="pip install matplotlib"):
        report.save(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes() == before


def test_a_function_is_split_by_name_scopes():
    model = stack(keras)
    found = explain_gradients(model, [model], fw.constant(batch()[0]))
    assert activations(found, "plain")[f"{model.name}/{model.layers[0].name}"] == 1
