"""The loop interpreter on NumPy, against the chain rule written out."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lowtide.graph.loop_body import Sources
from lowtide.planning.loops import Footprint, plan_with_snapshots, plan_within
from lowtide.runtime.loops.interpreter import Gradient, Stepped, fixed_interpreter, snapshot_slots
from lowtide.runtime.loops.stores import ArrayStore

LENGTH, START, GAIN = 23, np.float64(0.3), np.float64(1.1)
XS = np.linspace(-1, 1, LENGTH)
OF_CARRY, OF_YS = np.float64(2), np.cos(np.arange(LENGTH))
FOOTPRINT = Footprint(0, 0, snapshot=1, taped=3)
PLANS = {
    "all taped": plan_within(LENGTH, FOOTPRINT, 1000),
    "several taped": plan_within(LENGTH, FOOTPRINT, 14),
    "fixed slots": plan_within(LENGTH, replace(FOOTPRINT, slots=True), 14),
    "one snapshot": plan_with_snapshots(LENGTH, FOOTPRINT, 1),
    "every snapshot": plan_with_snapshots(LENGTH, FOOTPRINT, LENGTH),
}
each_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


def while_loop(test, body, state):
    while test(*state):
        state = body(*state)
    return state


def put(array, at, item):
    array = array.copy()
    array[at] = item
    return array


ARRAYS = SimpleNamespace(
    while_loop=while_loop,
    integers=np.int32,
    slots=lambda count, like: np.zeros((count, *like.shape), like.dtype),
    zeros_like=np.zeros_like,
    item=np.take,
    put=put,
    where=np.where,
    add=np.add,
)


class StrictStack:
    """Fails unless it is used only at its top, which is all that a list can do."""

    def __init__(self):
        self.most = 0

    def empty(self):
        return ()

    def write(self, contents, slot, record):
        assert slot == len(contents)
        self.most = max(self.most, slot + 1)
        return (*contents, record)

    def read(self, contents, slot, remove):
        assert slot == len(contents) - 1
        return contents[:-1] if remove else contents, contents[-1]


class Rollout:
    """The step is h = sin(h * gain + x), and y is the h before it."""

    def __init__(self, plan, lists):
        self.runs, self.first_runs, self.reversed = 0, [], []
        snapshots = ArrayStore(ARRAYS, snapshot_slots(plan), [START])
        self.interpreter = fixed_interpreter(
            ARRAYS, plan, self.run, snapshots, [START, START], from_end=False
        )
        if lists:
            self.interpreter = replace(
                self.interpreter,
                snapshots=StrictStack(),
                tape=StrictStack(),
                cond=lambda condition, then, otherwise: then() if condition else otherwise(),
            )

    def run(self, at, state, first, taped):
        self.runs += 1
        if first:
            self.first_runs.append(at)
        (h,) = state
        inner = h * GAIN + XS[at]
        return Stepped([np.sin(inner)], [h] if first else [], [h, inner] if taped else [])

    def forward(self):
        return self.interpreter.forward([START], ArrayStore(ARRAYS, LENGTH, [START]))

    def backward(self, progress, of_ys=OF_YS, truncate=None, stop=None):
        def reverse(at, residuals, carried):
            self.reversed.append(at)
            h, inner = residuals
            slope = carried[0] * np.cos(inner)
            return {0: slope * GAIN + of_ys[at], 1: slope, 2: slope * h}

        gradient = Gradient(
            reverse=reverse,
            sources=Sources(carried=[0], summed=[2], stacked=[1], live=0b11),
            arguments=[START, XS, GAIN],
            cotangents={0: OF_CARRY},
            items=ArrayStore(ARRAYS, LENGTH, [START]),
            truncate=truncate,
            stop=stop,
        )
        found = self.interpreter.backward(progress, gradient)
        return np.array([found[0], *found[1], found[2]])


def states():
    found = [START]
    for x in XS:
        found.append(np.sin(found[-1] * GAIN + x))
    return found


def chain_rule(of_ys=OF_YS, truncate=None):
    hs, of_h, of_xs, of_gain = states(), OF_CARRY, np.zeros(LENGTH), 0
    for at in reversed(range(LENGTH)):
        of_xs[at] = of_h * np.cos(hs[at] * GAIN + XS[at])
        of_gain += of_xs[at] * hs[at]
        is_cut = truncate and at and at % truncate == 0
        of_h = 0 if is_cut else of_xs[at] * GAIN + of_ys[at]
    return np.array([of_h, *of_xs, of_gain])


@each_plan
@pytest.mark.parametrize("lists", [False, True], ids=["arrays", "lists"])
@pytest.mark.parametrize("truncate", [None, 5])
def test_results_and_gradients_with_as_many_runs_as_planned(plan, lists, truncate):
    rollout = Rollout(plan, lists)
    (final,), (ys,), kept = rollout.forward()
    assert [*ys, final] == states()
    found = rollout.backward(rollout.interpreter.resumed(kept), truncate=truncate)
    assert found == pytest.approx(chain_rule(truncate=truncate), rel=1e-12)
    assert rollout.first_runs == rollout.reversed[::-1] == list(range(LENGTH))
    assert rollout.runs == plan.runs


@each_plan
def test_a_backward_pass_from_the_initial_state_alone(plan):
    rollout = Rollout(plan, lists=True)
    found = rollout.backward(rollout.interpreter.afresh([START]))
    assert found == pytest.approx(chain_rule(), rel=1e-12)
    assert not rollout.first_runs
    assert rollout.interpreter.snapshots.most == snapshot_slots(plan)


@each_plan
def test_nothing_is_reversed_before_the_stop(plan):
    rollout, no_ys = Rollout(plan, lists=True), np.zeros(LENGTH)
    progress = rollout.interpreter.resumed(rollout.forward()[2])
    found = rollout.backward(progress, no_ys, truncate=10, stop=20)
    assert found == pytest.approx(chain_rule(no_ys, truncate=10), rel=1e-12)
    assert rollout.reversed == [22, 21, 20]
