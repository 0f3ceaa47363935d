"""What new memory costs where large tensors get their pages from the system."""

from dataclasses import replace

import pytest
from array_programs import Program, attention

from lowtide.graph import Graph, Op, Value, costs
from lowtide.graph.passes.fusion import fused
from lowtide.graph.passes.slicing import ever_more_sliced
from lowtide.planning.slicing.pricing import Pricer

LARGE = 2**20
PAGED = replace(costs.CPU, paging=1e9, paged_from=LARGE)


def priced(graph, rates):
    times = (costs.seconds_with_memory(op, graph.values, rates, False) for op in graph.ops)
    ops = (replace(op, cost=cost) for op, cost in zip(graph.ops, times, strict=True))
    return replace(graph, ops=tuple(ops))


def chain(size):
    ops = tuple(Op(f"scale{i}", (i,), (i + 1,), kind="elementwise") for i in range(3))
    return Graph((Value(size, (size // 4,), "float32"),) * 4, ops, (0,), (3,))


@pytest.mark.parametrize(
    ("size", "in_place", "paged"), [(LARGE, False, LARGE), (LARGE, True, 0), (LARGE - 4, False, 0)]
)
def test_only_a_large_new_tensor_takes_new_pages(size, in_place, paged):
    graph = chain(size)
    slow, quick = (
        costs.eager_seconds(graph, graph.ops[0], rates, in_place) for rates in (PAGED, costs.CPU)
    )
    assert slow - quick == pytest.approx(paged / PAGED.paging)


def test_tensors_inside_a_fusion_take_no_pages():
    slow, quick = (fused(priced(chain(LARGE), rates), rates) for rates in (PAGED, costs.CPU))
    assert slow.cost - quick.cost == pytest.approx(LARGE / PAGED.paging)


def test_small_slices_save_the_time_for_pages():
    program = Program()
    step = program.step(*attention(program, length=701))

    def loop_seconds(rates, count):
        graph = priced(step.graph, rates)
        pricer = Pricer(replace(step, graph=graph, rates=rates))
        sliced = pricer.counted(next(ever_more_sliced(graph)), lambda _: count)
        return sum(op.cost for op in sliced.ops if op.loop)

    thick, thin = (loop_seconds(PAGED, count) - loop_seconds(costs.CPU, count) for count in (2, 64))
    assert 0 <= thin < thick / 4
