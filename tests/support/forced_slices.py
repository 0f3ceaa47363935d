"""Slices a step wherever that is legal, whether or not it helps."""

from unittest import mock

from lowtide.graph.passes.slicing import ever_more_sliced
from lowtide.planning.slicing.pricing import Pricer

_PASS = "lowtide.graph.passes.slicing"


def sliced_graph(step, count=3, redraw=True):
    """Return the graph of a `Sliceable` in that many slices, or None if nothing can be sliced."""
    with (
        mock.patch(f"{_PASS}.SMALLEST_BYTES", 1),
        mock.patch(f"{_PASS}.loops._is_worthwhile", return_value=True),
    ):
        graphs = list(ever_more_sliced(step.graph, cotangents=step.cotangents, redraw=redraw))
    return Pricer(step).counted(graphs[-1], lambda _: count) if graphs else None


def sliced_trace(trace, count=3):
    step = trace.sliceable()
    # About half of all steps keep their random masks in bits.
    graph = step and sliced_graph(step, count, redraw=len(step.graph.ops) % 2 == 0)
    return trace.sliced(graph) if graph else trace


def force_slices(monkeypatch):
    """Make every plan one of a sliced step. A step that needs no plan still runs as it is."""
    from lowtide.transforms import fitting
    from lowtide.transforms.function import PlannedFunction
    from lowtide.transforms.joint_traces import JointTraces

    # The estimate is now of the sliced step, so only a compiler knows whether the plain one fits.
    monkeypatch.setattr(fitting.Fitter, "is_close", lambda *_: True)
    trace, trace_joint = PlannedFunction.trace, JointTraces._trace_joint
    monkeypatch.setattr(PlannedFunction, "trace", lambda *a, **k: sliced_trace(trace(*a, **k)))
    monkeypatch.setattr(JointTraces, "_trace_joint", lambda *a: sliced_trace(trace_joint(*a)))
