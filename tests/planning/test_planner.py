import os
import subprocess
import sys

import pytest
from random_graphs import UNIT, Builder, chain, donating_step, interpret, training_step

from lowtide.graph.costs import CPU, Link
from lowtide.graph.passes.donation import with_donations
from lowtide.graph.passes.fusion import fused
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import runs, with_frees
from lowtide.planning.simulator import simulate


def budgets(planner, count=8):
    low, high = planner.smallest().peak, planner.within(sys.maxsize).peak
    return [high - (high - low) * step // (count - 1) for step in range(count)]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sample(every=3)
def test_plans_for_random_graphs(seed):
    graph = training_step(seed)
    expected = interpret(graph, with_frees(graph, range(len(graph.ops))))
    planner = Planner(graph)
    peaks = []
    for budget in budgets(planner):
        plan = planner.within(budget)
        assert simulate(graph, plan.schedule).peak <= plan.peak <= budget
        # Equal hashes mean that each effect ran once, and in order for its resource.
        assert interpret(graph, plan.schedule) == expected
        peaks.append(plan.peak)
    assert peaks == sorted(peaks, reverse=True)
    assert planner.within(planner.smallest().peak - 1) is None


def test_most_random_graphs_need_recomputation():
    orders = [runs(Planner(training_step(seed)).smallest().schedule) for seed in range(40)]
    assert sum(len(order) > len(set(order)) for order in orders) >= 25


@pytest.mark.parametrize("seed", range(20))
def test_the_minimum_works_for_a_fresh_planner(seed):
    minimum = Planner(training_step(seed)).smallest().peak
    assert Planner(training_step(seed)).within(minimum).peak == minimum


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("recompute", [False, "cheap"])
def test_restrictions_on_recomputing(seed, recompute):
    graph = training_step(seed)
    order = runs(Planner(graph, recompute).smallest().schedule)
    repeated = [graph.ops[index] for index in set(order) if order.count(index) > 1]
    assert not [op for op in repeated if not graph.is_view(op) and (op.heavy or not recompute)]


def test_a_chain_needs_about_the_square_root_of_its_length():
    graph = chain(100)
    plan = Planner(graph).within(graph.resident + 20 * UNIT)
    assert plan.simulation.cost <= graph.cost + 100


def test_nothing_is_repeated_when_there_is_room():
    graph = chain(10)
    assert sorted(runs(Planner(graph).within(20 * UNIT).schedule)) == list(range(len(graph.ops)))


def test_an_empty_graph():
    builder = Builder()
    graph = builder.graph([builder.input(UNIT)])
    assert Planner(graph).smallest().peak == UNIT


def test_plans_do_not_depend_on_hash_order():
    code = (
        "from random_graphs import training_step; from lowtide.planning.planner import Planner;"
        "print([Planner(training_step(s)).smallest().schedule for s in range(10)])"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], env={**environment, "PYTHONHASHSEED": s}
        )
        for s in "12"
    )
    assert first == second


@pytest.mark.parametrize("seed", range(40))
def test_no_schedule_is_illegal_with_donated_weights_and_early_updates(seed):
    graph, successors = donating_step(seed)
    fusing = [lambda graph: graph, lambda graph: fused(graph, CPU)][seed % 2]
    graph = with_donations(fusing(graph), successors)
    planner = Planner(graph)
    expected = interpret(graph, with_frees(graph, range(len(graph.ops))))
    smallest = planner.smallest()
    for plan in (smallest, planner.within((smallest.peak + 2 * planner.first_peak()) // 3)):
        assert interpret(graph, plan.schedule) == expected


@pytest.mark.parametrize("seed", range(20))
def test_no_schedule_is_illegal_where_small_graphs_swap(seed):
    graph = with_donations(*donating_step(seed, most=8))
    plan = Planner(graph, link=Link(UNIT, UNIT, 1e12, 0)).smallest()
    expected = interpret(graph, with_frees(graph, range(len(graph.ops))))
    assert interpret(graph, plan.schedule) == expected
