"""`static_argnums` and `static_argnames` of `lowtide.function`."""

import dataclasses
import gc
import weakref

import framework as fw
import numpy as np
import pytest
from helpers import assert_same

import lowtide

X = np.arange(6, dtype="float32")


def head(x, count, scale=1.0, *, shift=0):
    assert type(count) is int
    return x[:count] * scale + shift


@pytest.mark.parametrize(
    "request_",
    [
        {"static_argnums": 1},
        {"static_argnums": [1]},
        {"static_argnames": "count"},
        {"static_argnames": ("count", "shift")},
        {"static_argnums": 1, "static_argnames": "shift"},
    ],
    ids=str,
)
def test_a_position_and_a_name_imply_each_other(request_):
    planned = lowtide.function(head, **request_)
    for count in (2, 3, 2):
        assert_same(planned(fw.constant(X), count), X[:count])
    assert len(planned.plans) == 2
    assert_same(planned(fw.constant(X), count=4, shift=1), X[:4] + 1)


def test_a_negative_position_counts_from_the_calls_last_argument():
    planned = lowtide.function(lambda *given: given[0][: given[-1]], static_argnums=-1)
    assert_same(planned(fw.constant(X), 2), X[:2])
    assert_same(planned(fw.constant(X), 0.5, 3), X[:3])
    with pytest.raises(ValueError, match="this call has 0 positional"):
        planned()


def test_a_static_argument_may_be_left_to_its_default():
    assert_same(lowtide.function(head, static_argnums=(1, 2))(fw.constant(X), 2), X[:2])


def test_a_method_counts_self_and_does_not_keep_it_alive():
    class Cutter:
        @lowtide.function(static_argnums=(0, 2))
        def head(self, x, count):
            return x[:count]

    cutter = Cutter()
    assert_same(cutter.head(fw.constant(X), 2), X[:2])
    assert lowtide.explain(cutter.head, fw.constant(X), count=3).fits
    alive = weakref.ref(cutter)
    del cutter
    gc.collect()
    assert alive() is None


def test_equal_settings_share_a_plan():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        sizes: tuple

    planned = lowtide.function(lambda x, given: x[: sum(given.sizes)], static_argnums=1)
    for sizes in ((1, 2), (1, 2), (2, 2)):
        assert_same(planned(fw.constant(X), Settings(sizes)), X[: sum(sizes)])
    assert len(planned.plans) == 2


def test_explain_and_verify_follow_them():
    planned = lowtide.function(head, static_argnames="count")
    assert lowtide.explain(planned, fw.constant(X), 2).fits
    assert lowtide.verify(planned, fw.constant(X), count=2).largest_difference == 0


@pytest.mark.parametrize("make", [list, np.asarray, fw.constant])
def test_what_cannot_be_static_is_refused(make):
    planned = lowtide.function(head, static_argnums=1)
    for call in (planned, lambda *given: lowtide.explain(planned, *given)):
        with pytest.raises(ValueError, match=r"static argument 1 is .* frozen dataclass"):
            call(fw.constant(X), make(X))


@pytest.mark.parametrize(
    ("request_", "error", "text"),
    [
        ({"static_argnums": 3}, ValueError, "takes 3 positional"),
        ({"static_argnums": -4}, ValueError, "takes 3 positional"),
        ({"static_argnums": "count"}, TypeError, "whole number"),
        ({"static_argnames": 1}, TypeError, "Positions go in static_argnums"),
        ({"static_argnames": "cuont"}, ValueError, "It takes: x, count, scale, shift"),
        ({"static_argnames": "count", "donate_argnums": 1}, ValueError, "static and donated"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_at_once(request_, error, text):
    with pytest.raises(error, match=text):
        lowtide.function(head, **request_)
