"""The stretches of a schedule that are compiled: what they compute, and what they hold."""

from dataclasses import replace
from itertools import chain

import pytest
from random_graphs import UNIT, Builder, interpret, training_step

from lowtide.planning.planner import Planner
from lowtide.planning.schedule import with_frees
from lowtide.planning.simulator import simulate
from lowtide.planning.stretches import stretches, tied_sources
from lowtide.runtime.stretches import Fused

LARGE = 16 * UNIT


def is_cheap(op):
    return op.kind in ("elementwise", "view")


def in_order(graph):
    return with_frees(graph, range(len(graph.ops)))


def cheap(builder, *inputs):
    return builder.op(inputs, [LARGE], kind="elementwise", reuses=inputs)


class Uncompiled:
    def layout(self, array):
        return None

    def compiled(self, fn, inputs, room):
        return fn


def test_a_stretch_that_cannot_overwrite_its_input_needs_room_for_its_result():
    builder = Builder()
    product = builder.op([builder.input(16)], [LARGE], kind="product")
    graph = builder.graph([cheap(builder, cheap(builder, product))])
    assert not list(stretches(graph, in_order(graph), is_cheap, spare=LARGE - 1))
    (found,) = stretches(graph, in_order(graph), is_cheap, spare=LARGE)
    assert (found.members, found.inputs, found.outputs) == ((1, 2), (product,), graph.outputs)


def test_a_draw_runs_ahead_and_a_view_behind():
    builder = Builder()
    x = builder.input(LARGE)
    first, mask = cheap(builder, x), builder.op([], [LARGE], kind="random")
    second = cheap(builder, first, mask)
    view = builder.op([second], [LARGE], base=second, kind="view")
    graph = builder.graph([view, cheap(builder, view)])
    (found,) = stretches(graph, in_order(graph), is_cheap, spare=LARGE)
    assert (found.ahead, found.members, found.behind) == ((1,), (0, 2, 3, 4), (3,))
    assert found.outputs == (second, graph.outputs[1])


def test_small_operations_are_not_worth_compiling():
    builder = Builder()
    first = builder.op([builder.input(16)], [16], kind="elementwise")
    graph = builder.graph([builder.op([first], [16], kind="elementwise")])
    assert not list(stretches(graph, in_order(graph), is_cheap, spare=LARGE))


def test_only_repeats_that_lead_to_a_maximum_are_tied():
    builder = Builder()
    once = builder.op([builder.input(LARGE)], [LARGE], source=0)
    twice = builder.op([once], [LARGE], source=1)
    largest = builder.op([twice], [16], source=2, name="max")
    graph = builder.graph([builder.op([twice, largest], [LARGE], source=3)])
    schedule = with_frees(graph, [0, 1, 2, 3, 1, 3])
    assert tied_sources(graph, schedule, lambda op: op.name == "max") == {1}


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)])
def test_stretches_compute_what_their_steps_do_within_the_peak(seeds):
    count = 0
    for seed in seeds:
        graph = training_step(seed)
        kinds = (op.kind if op.heavy else "elementwise" for op in graph.ops)
        ops = (replace(op, kind=kind) for op, kind in zip(graph.ops, kinds, strict=True))
        graph = replace(graph, ops=tuple(replace(op, source=i) for i, op in enumerate(ops)))
        schedule = Planner(graph).smallest().schedule
        simulation = simulate(graph, schedule)
        for stretch in stretches(graph, schedule, lambda op: is_cheap(op) and op.source % 5):
            _check_results(graph, schedule, stretch)
            first = (graph.ops[index].outputs for index in stretch.ahead)
            made = sum(graph.footprint[value] for value in chain(stretch.outputs, *first))
            before = sum(step.action == "run" for step in schedule[: stretch.start])
            assert simulation.held[before] + made <= simulation.peak
            count += 1
    assert count >= len(seeds) // 2


def _check_results(graph, schedule, stretch):
    def held_after(stop):
        held = dict.fromkeys(graph.inputs)
        for action, target in schedule[:stop]:
            if action == "free":
                del held[target]
            else:
                held.update(dict.fromkeys(graph.ops[target].outputs))
        hashes = interpret(replace(graph, outputs=tuple(held)), schedule[:stop])[0]
        return dict(zip(held, hashes, strict=True))

    def apply(op, given):
        return [hash((value, (op.source, None, *given))) for value in op.outputs]

    values = held_after(stretch.start)
    assert Fused(stretch, graph.ops, Uncompiled()).run(values, apply)
    kept = {value: each for value, each in values.items() if value not in stretch.freed}
    assert kept == held_after(stretch.stop)
