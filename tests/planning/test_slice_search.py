"""How many slices a budget leads to."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from array_programs import Program, attention

from lowtide.graph.passes.slicing import ever_more_sliced
from lowtide.planning.planner import Planner
from lowtide.planning.slicing.pricing import Pricer
from lowtide.planning.slicing.search import SliceSearch


@pytest.fixture(scope="module")
def step():
    program = Program()
    return program.step(*attention(program, length=701))


def search_for(step, **options):
    return SliceSearch(step, lambda g: SimpleNamespace(graph=g), Planner(step.graph), **options)


def counts(graph):
    return [op.loop.count for op in graph.ops if op.loop]


def test_each_loop_gets_the_fewest_slices_that_fit_its_room(step):
    pricer, room = Pricer(step), 3_000_000
    graph = next(ever_more_sliced(step.graph))
    for op in pricer.within(graph, room).ops:
        if op.loop:
            fewer = pricer.counted(graph, lambda _, count=op.loop.count: count - 1)
            assert op.scratch <= room < fewer.ops[fewer.producer[op.outputs[0]]].scratch


@pytest.mark.parametrize("is_fixed", [False, True])
def test_only_scratch_that_depends_on_the_operands_shrinks_with_the_slices(step, is_fixed):
    size = 2**30
    scratch = {"scratch": size, "fixed_scratch": size * is_fixed}
    ops = tuple(replace(op, **scratch) if op.heavy else op for op in step.graph.ops)
    graph = Pricer(step).counted(next(ever_more_sliced(replace(step.graph, ops=ops))), lambda _: 8)
    assert {op.scratch >= size for op in graph.ops if op.loop} == {is_fixed}


def test_a_tighter_budget_takes_more_slices_and_the_minimum_works(step):
    search, whole = search_for(step), Planner(step.graph).lowest_peak()
    minimum = search.smallest.planner.lowest_peak()
    assert minimum < whole / 10
    found = []
    for limit in (whole - 1, whole // 5, minimum):
        form = next(search.within(limit))
        assert form.planner.within(limit).peak <= limit
        found.append(sum(counts(form.trace.graph)))
    assert found == sorted(set(found))


def test_nothing_is_sliced_where_a_quick_plan_fits(step):
    assert search_for(step).better(Planner(step.graph).first_peak()) is None


def test_a_compiler_that_needs_more_gets_thinner_slices(step):
    def doubled(trace):
        ops = tuple(replace(op, scratch=2 * op.scratch) for op in trace.graph.ops)
        trace.graph = replace(trace.graph, ops=ops)

    limit = Planner(step.graph).lowest_peak() // 3
    trusting, told = (
        counts(search_for(step, **options).better(limit).trace.graph)
        for options in ({}, {"measure": doubled})
    )
    assert sum(told) > 1.5 * sum(trusting)
