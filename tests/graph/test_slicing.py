"""The slicing pass, on programs of NumPy operations."""

import itertools

import numpy as np
import pytest
from array_programs import Program, attention, random_step
from forced_slices import sliced_graph

from lowtide.graph.axes import Factor
from lowtide.graph.cotangents import reach_of
from lowtide.graph.passes.slicing import ever_more_sliced
from lowtide.planning.planner import Planner
from lowtide.planning.slicing.pricing import Pricer


def loops_in(graph):
    return [op for op in graph.ops if op.loop]


def assert_same_results(program, graph):
    for value, result in zip(graph.outputs, program.results(graph), strict=True):
        assert result.dtype == program.arrays[value].dtype
        np.testing.assert_allclose(result, program.arrays[value], rtol=1e-8, atol=1e-8)


def largest_made(graph):
    return max(graph.values[value].size for op in graph.ops for value in op.outputs)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs_keep_their_results(first):
    sliced = 0
    for seed in range(first, first + 40):
        program, step = random_step(seed)
        if (graph := sliced_graph(step, count=2 + seed % 5, redraw=seed % 3 == 0)) is None:
            continue
        sliced += 1
        assert_same_results(program, graph)
        Planner(graph).lowest_peak()  # its simulator rejects an order that breaks a rule
        assert sum(op.effect for op in graph.ops) == sum(op.effect for op in step.graph.ops)
        cotangents = dict(enumerate(step.cotangents))
        reach, before = reach_of(graph.ops, cotangents), reach_of(step.graph.ops, cotangents)
        assert all(reach.get(value, 0) == before.get(value, 0) for value in graph.outputs), seed
    assert sliced > 30


@pytest.mark.parametrize("count", [2, 7, 256])
def test_attention_gets_a_forward_and_a_backward_loop_and_no_whole_mask(count):
    program = Program()
    graph = sliced_graph(program.step(*attention(program)), count)
    assert [op.loop.largest.factor for op in loops_in(graph)][:2] == [Factor(1)] * 2
    assert largest_made(graph) == 2 * 256 * 4 * 8
    for loop in (op.loop for op in loops_in(graph)):
        counts = [loop.pieces[op.outputs[0]].whole.shape for op in loop.ops if op.name == "cumsum"]
        assert set(counts) <= {(256, 1), (1, 256)}
    assert_same_results(program, graph)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_mask_is_drawn_once_and_waits_in_bits(stateful):
    program, length = Program(), 259  # the last byte of each row is not full
    step = program.step(*attention(program, length, stateful=stateful))
    (graph,) = ever_more_sliced(step.graph, redraw=stateful)
    everywhere = [*graph.ops, *(each for op in loops_in(graph) for each in op.loop.ops)]
    assert sum(op.kind == "random" for op in everywhere) == 1
    backward = next(op for op in loops_in(graph) if len(op.outputs) == 3)
    assert (2, length, 33) in [graph.values[value].shape for value in backward.inputs]
    assert "bool" not in [graph.values[value].dtype for value in backward.inputs]
    assert_same_results(program, Pricer(step).counted(graph, lambda _: 7))


def test_a_loss_and_its_gradient_share_one_loop_across_reshapes():
    p = Program()
    hidden, head = p.input(2, 300, 4), p.input(4, 256)
    rows = p.reshaped(hidden, 600, 4)
    weights = p.each(np.exp, p.reshaped(p.einsum("mk,kn->mn", rows, head), 2, 300, 256))
    totals = p.reduce("sum", weights, 2)
    shares = p.reshaped(p.each(np.divide, weights, totals), 600, 256)
    (graph,) = ever_more_sliced(p.step(totals, p.einsum("mk,mn->kn", rows, shares)).graph)
    (op,) = loops_in(graph)
    assert (op.loop.length, op.loop.largest.factor) == (300, Factor(0, outer=2))
    assert sum(each.heavy for each in op.loop.ops) == 2


def test_a_loop_goes_on_through_a_crop_and_the_pad_that_undoes_it():
    p = Program()
    hidden = p.input(600, 4)
    weights = p.each(np.exp, p.bordered(p.einsum("mk,kn->mn", hidden, p.input(4, 256)), 0, 0, -1))
    totals = p.reduce("sum", weights, 1)
    shares = p.bordered(p.each(np.divide, weights, totals), 0, 0, 1)
    step = p.step(totals, p.einsum("mk,mn->kn", hidden, shares))
    (graph,) = ever_more_sliced(step.graph)
    (op,) = loops_in(graph)
    assert (op.loop.length, largest_made(graph)) == (600, 4 * 256 * 8)
    assert_same_results(p, Pricer(step).counted(graph, lambda _: 7))


def pooled_points(p, axes, compare):
    """Add two layers for each point, a maximum over some axes, and a weight's gradient."""
    points = p.input(4, 512, 3)
    hidden = p.each(np.tanh, p.einsum("bpi,ih->bph", points, p.input(3, 64)))
    peaks = features = p.einsum("bph,hf->bpf", hidden, p.input(64, 512))
    for axis in axes:
        peaks = p.reduce("max", peaks, axis)
    upstream = p.each(np.multiply, compare(features, peaks), p.unknown(peaks), backward=True)
    of_hidden = p.einsum("bpf,hf->bph", p.each(np.multiply, upstream, features), p.input(64, 512))
    return p.einsum("bpi,bph->ih", points, p.each(np.multiply, of_hidden, hidden))


@pytest.mark.parametrize("compare", ["equal", "unpooled", "sign_of_gap"])
@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1, 2)])
def test_a_maximum_is_sought_in_the_very_tensor_that_it_came_from(axes, compare):
    p = Program()
    step = p.step(pooled_points(p, axes, getattr(p, compare)))
    for graph in ever_more_sliced(step.graph):
        counts = itertools.count(2)  # so that each loop rounds in its own way
        assert_same_results(p, Pricer(step).counted(graph, lambda _, counts=counts: next(counts)))


def test_a_later_loop_finds_its_own_maximum_and_so_keeps_no_tensor():
    p = Program()
    graph = next(ever_more_sliced(p.step(pooled_points(p, (2,), p.sign_of_gap)).graph))
    assert largest_made(graph) == 4 * 512 * 64 * 8  # the hidden layer


def test_an_element_that_a_weighted_sum_picks_does_not_exceed_itself():
    p = Program()
    scores = p.einsum("qd,kd->qk", p.input(512, 4), p.input(512, 4))
    weights = p.each(np.equal, p.cumsum(p.ones(512, 512), 0), p.cumsum(p.ones(512, 512), 1))
    own = p.reduce("sum", p.each(np.multiply, scores, weights), 1)
    above = p.each(np.greater, scores, p.unknown(p.unknown(own)))
    step = p.step(p.reduce("sum", p.each(np.multiply, above, scores), 1))
    counts, (graph,) = itertools.count(2), ever_more_sliced(step.graph)
    assert_same_results(p, Pricer(step).counted(graph, lambda _: next(counts)))


def test_a_loop_is_made_anew_to_take_in_smaller_tensors_around_it():
    p = Program()
    step = p.step(pooled_points(p, (1,), p.equal))
    first, second = ever_more_sliced(step.graph)
    assert largest_made(first) == 4 * 512 * 64 * 8
    assert largest_made(second) == 4 * 512 * 512 // 8  # where the maxima lie, in bits


@pytest.mark.parametrize("recompute", [False, "cheap"])
def test_what_may_not_be_recomputed_is_not_made_again_in_a_later_loop(recompute):
    program = Program()
    graph = program.step(*attention(program)).graph
    assert len(list(ever_more_sliced(graph))) == 1
    assert list(ever_more_sliced(graph, recompute)) == []


def test_a_tensor_that_is_needed_whole_is_left_alone():
    p = Program()
    scores = p.einsum("qd,kd->qk", p.input(512, 4), p.input(512, 4))
    assert list(ever_more_sliced(p.step(p.reduce("sum", p.unknown(scores), 0)).graph)) == []


def test_of_a_draw_that_cannot_be_sliced_only_the_mask_is_kept():
    p = Program()
    draw = p.unknown(p.input(512, 512), effect=True)
    mask = p.each(np.signbit, draw)
    scores = p.each(np.tanh, p.einsum("qd,kd->qk", p.input(512, 4), p.input(512, 4)))
    (graph,) = ever_more_sliced(p.step(p.reduce("sum", p.each(np.multiply, scores, mask), 1)).graph)
    (op,) = loops_in(graph)
    assert mask in op.inputs
    assert draw not in op.inputs


def test_a_sum_over_slices_is_kept_in_float32():
    p = Program("float16")
    ones = p.each(np.sign, p.each(np.abs, p.each(np.add, p.input(4096, 1), p.input(1, 2))))
    graph = sliced_graph(p.step(p.reduce("sum", ones, 0)), count=4096)
    assert loops_in(graph)[0].loop.count == 4096
    (result,) = p.results(graph)
    assert (result.dtype, result.tolist()) == (np.float16, [[4096, 4096]])  # float16 stops at 2048


@pytest.mark.parametrize(
    ("shape", "factor", "other", "expected"),
    [
        ((4, 6, 8), Factor(1), (24, 8), Factor(0, outer=4)),
        ((4, 6, 8), Factor(1), (4, 48), Factor(1, inner=8)),
        ((24, 8), Factor(0, outer=4), (4, 1, 6, 2, 4), Factor(2)),
        ((24, 8), Factor(0), (4, 6, 8), None),
        ((4, 6), Factor(1), (6, 4), None),
    ],
)
def test_a_factor_is_followed_through_a_reshape(shape, factor, other, expected):
    assert factor.regrouped(shape, other) == expected
