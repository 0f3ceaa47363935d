"""How a step's memory is divided among its loops, on plain graphs."""

import itertools
from dataclasses import replace

import pytest

from lowtide.graph import Graph, Op, Value
from lowtide.graph.ir import Trips
from lowtide.planning.loop_options import Offer, pick_within
from lowtide.planning.loops import Footprint, least_budget, plan_within
from lowtide.planning.planner import Planner

MIB, LENGTH = 2**20, 100
FOOTPRINT = Footprint(visible=0, working=0, snapshot=MIB, taped=4 * MIB)
DRAFT = plan_within(LENGTH, FOOTPRINT, least_budget(LENGTH, FOOTPRINT, 1))
OFFER = Offer(LENGTH, FOOTPRINT, DRAFT)


def graph_of(passes, seconds, plans):
    """Each pass is a loop's number, which is negative for its backward pass."""
    values, ops, tapes = [Value(4)], [], {}
    for each in passes:
        number, given = abs(each), len(values) - 1
        plan, step = plans[number], seconds[number]
        trips = Trips(LENGTH, plan.runs - LENGTH, number, is_backward=each < 0)
        if each > 0:
            tapes[number] = len(values)
            values += [Value(plan.held), Value(4)]
            op = Op("forward", (given,), (given + 1, given + 2), LENGTH * step)
        else:
            values.append(Value(4))
            op = Op("backward", (given, tapes[number]), (given + 1,), (plan.runs + LENGTH) * step)
            op = replace(op, scratch=plan.peak - plan.held)
        ops.append(replace(op, trips=trips, effect=True))
    return Graph(tuple(values), tuple(ops), inputs=(0,), outputs=(len(values) - 1,))


def picked(passes, seconds, limit):
    """Return the pick's plans, and the planner for the graph that has them."""
    drafts = dict.fromkeys(seconds, DRAFT)
    planner = Planner(graph_of(passes, seconds, drafts))
    pick = pick_within(planner, dict.fromkeys(seconds, OFFER), limit)
    plans = {number: plan_within(LENGTH, FOOTPRINT, room) for number, room in pick.rooms.items()}
    graph = graph_of(passes, seconds, plans)
    assert pick.cost == pytest.approx(graph.cost)
    assert Planner(graph).within(limit)
    return plans, graph


def test_the_loop_whose_steps_are_dear_keeps_its_tape():
    plans, _ = picked([1, 2, -2, -1], {1: 10.0, 2: 1.0}, 460 * MIB)
    assert plans[1].runs == LENGTH < plans[2].runs


def test_loops_that_never_wait_together_each_get_the_whole_budget():
    plans, _ = picked([1, -1, 2, -2], {1: 1.0, 2: 1.0}, 410 * MIB)
    assert [plan.runs for plan in plans.values()] == [LENGTH, LENGTH]


@pytest.mark.parametrize("limit", [30, 45, 80, 150, 300, 600])
def test_a_pick_is_close_to_the_best_of_all_pairs_of_options(limit):
    passes, seconds = [1, 2, -2, -1], {1: 1.0, 2: 3.0}
    graphs = (
        graph_of(passes, seconds, dict(enumerate(pair, 1)))
        for pair in itertools.product([plan for _, plan in OFFER.options], repeat=2)
        if max(pair[0].peak, pair[0].held + pair[1].peak) < limit * MIB
    )
    assert picked(passes, seconds, limit * MIB)[1].cost <= 1.05 * min(g.cost for g in graphs)


def test_there_is_no_pick_below_the_smallest_options():
    planner = Planner(graph_of([1, -1], {1: 1.0}, {1: DRAFT}))
    assert pick_within(planner, {1: OFFER}, OFFER.options[-1].plan.peak - 1) is None


def test_only_a_few_large_steps_are_worth_unrolling():
    large = replace(FOOTPRINT, one_step=30 * MIB, operations=500)
    assert Offer(24, large, DRAFT).has_large_steps
    assert not Offer(48, large, DRAFT).has_large_steps
    assert not Offer(10_000, replace(large, snapshot=0), DRAFT).has_large_steps
