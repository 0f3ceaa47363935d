"""A plan as one program: its fusion, its barriers, and the compiler's last word."""

import random
import sys
from collections import Counter
from dataclasses import replace

import pytest
from random_graphs import UNIT, Builder, chain, interpret, training_step

from lowtide.graph.compilation import Compilation, read_compilation
from lowtide.graph.costs import Link, Rates
from lowtide.graph.passes.donation import with_donations
from lowtide.graph.passes.priority_fusion import fused_by_priority
from lowtide.planning import archive
from lowtide.planning.allocator import peak_with
from lowtide.planning.barriers import Barrier, with_barriers
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import Step
from lowtide.runtime.one_program import Stager
from lowtide.transforms.fitting import Fitter

RATES = Rates(flops=1e12, bandwidth=1e9, launch=1e-6, functions=1e12, draws=1e9)


def elementwise(builder, inputs, size, kind="elementwise", work=0.0):
    traffic = size + sum(builder.values[value].size for value in inputs)
    return builder.op(inputs, [size], kind=kind, cost=RATES.seconds(0, traffic) + work)


def existing(graph):
    return {value for op in fused_by_priority(graph, RATES).ops for value in op.outputs}


def test_wide_copies_of_logits_are_fused_away():
    builder = Builder()
    logits = builder.op([builder.input(UNIT)], [8 * UNIT], kind="product")
    powers = elementwise(
        builder, [elementwise(builder, [logits], 16 * UNIT)], 16 * UNIT, "division"
    )
    total = elementwise(builder, [powers], 64, "reduce")
    gradient = elementwise(builder, [elementwise(builder, [powers, total], 16 * UNIT)], 8 * UNIT)
    result = builder.op([gradient], [UNIT], kind="product")
    assert existing(builder.graph([result])) == {logits, total, gradient, result}


def test_a_random_draw_is_not_made_again_for_each_user():
    builder = Builder()
    x = builder.input(4 * UNIT)
    mask = elementwise(builder, [builder.input(8)], UNIT, "random", work=1.0)
    results = [elementwise(builder, [x, mask], 4 * UNIT) for _ in range(2)]
    assert mask in existing(builder.graph(results))


def test_a_sum_is_kept_instead_of_its_terms_while_a_product_runs():
    builder = Builder()
    x = builder.input(UNIT)
    terms = [builder.op([x], [UNIT], kind="product") for _ in range(2)]
    total = elementwise(builder, terms, UNIT)
    result = elementwise(builder, [total, builder.op([x], [UNIT], kind="product")], UNIT)
    assert total in existing(builder.graph([result]))


def fusing_step(seed):
    rng, graph = random.Random(seed), training_step(seed)

    def marked(op):
        if op.effect or op.heavy or op.scratch or len(op.outputs) != 1:
            return op
        kinds = ["opaque", "view", "elementwise", "transcendental", "reduce"]
        kind = "view" if graph.is_view(op) else rng.choice(kinds)
        return replace(op, kind=kind, cost=op.cost * 1e-4)

    return replace(graph, ops=tuple(map(marked, graph.ops)))


@pytest.mark.parametrize("seed", range(60))
def test_the_program_computes_what_the_graph_does(seed):
    graph = fusing_step(seed)
    stager = Stager(graph, RATES)
    link = Link(1e9, 1e9, 1e12, 0) if seed % 3 == 0 else None
    plan = Planner(stager.graph, link=link).smallest()
    steps = [each for each in stager.instructions(plan) if not isinstance(each, Barrier)]
    plain = [Step("run", index) for index in range(len(graph.ops))]
    assert interpret(graph, steps) == interpret(graph, plain)


def peak_in_some_order(graph, instructions, rng):
    """Run a program as a compiler might, which knows only what each instruction reads."""
    latest, nodes = {}, []  # each value's maker and buffer; each node's needs, reads and makes
    for each in instructions:
        is_barrier = isinstance(each, Barrier)
        inputs = each.values if is_barrier else graph.ops[each.target].inputs
        found = [latest[value] for value in inputs if value in latest]
        outputs = () if is_barrier else graph.ops[each.target].outputs
        made = [(len(nodes), value) for value in outputs]
        latest.update((value, (len(nodes), (len(nodes), value))) for value in outputs)
        for value in inputs if is_barrier else ():
            latest[value] = len(nodes), latest.get(value, (0, None))[1]
        nodes.append(({maker for maker, _ in found}, [b for _, b in found if b], made))
    readers = Counter(buffer for _, reads, _ in nodes for buffer in reads)
    readers.update(latest[value][1] for value in graph.outputs)
    done, held, peak = set(), 0, 0
    while ready := [i for i, node in enumerate(nodes) if i not in done and node[0] <= done]:
        done.add(chosen := rng.choice(ready))
        _, reads, made = nodes[chosen]
        held += sum(graph.footprint[value] for _, value in made)
        peak = max(peak, held)
        readers.subtract(reads)
        held -= sum(graph.footprint[b[1]] for b in {*reads, *made} if not readers[b])
    return graph.resident + peak


def branching_step(seed):
    """Layers with skips, and for each a weight's gradient, which a compiler is free to put off."""
    rng, builder = random.Random(seed), Builder()
    forward = [builder.input(UNIT)]
    for _ in range(rng.randint(8, 20)):
        inputs = {forward[-1], rng.choice(forward[-3:])}
        forward.append(builder.op(inputs, [UNIT * rng.choice([1, 2, 4])], cost=1.0))
    gradient, results = forward[-1], []
    for saved in reversed(forward[:-1]):
        results.append(builder.op([builder.op([gradient, saved], [64], cost=1.0)], [64]))
        gradient = builder.op([gradient, saved], [builder.values[saved].size], cost=1.0)
    return builder.graph([gradient, *results])


@pytest.mark.parametrize("seed", range(20))
def test_stages_fit_in_every_order_that_their_barriers_allow(seed):
    graph, rng = branching_step(seed), random.Random(seed)
    planner = Planner(Stager(graph, RATES).graph)
    plan = planner.within((planner.smallest().peak + planner.plain_peak) // 2)
    ceiling, small = plan.simulation.peak, 64 * len(graph.ops)
    instructions = with_barriers(graph, plan, ceiling)
    assert max(peak_in_some_order(graph, instructions, rng) for _ in range(20)) <= ceiling + small
    bare = [each for each in instructions if not isinstance(each, Barrier)]
    assert max(peak_in_some_order(graph, bare, rng) for _ in range(20)) > ceiling + small


def test_a_chain_needs_barriers_only_around_its_repeats():
    stager = Stager(chain(64), RATES)
    plan = Planner(stager.graph).within(24 * UNIT)
    assert plan.repeats > 30
    assert 2 <= sum(isinstance(each, Barrier) for each in stager.instructions(plan)) <= 8


def test_no_reader_is_moved_past_the_update_of_a_small_donated_argument():
    builder = Builder()
    weight, forward = builder.input(256), [builder.input(UNIT)]
    for _ in range(12):
        forward.append(builder.op(forward[-1:], [UNIT], cost=1.0))
    early = builder.op([forward[0], weight], [4 * UNIT], cost=0.1)
    new = builder.op([weight], [256])
    gradient = forward[-1]
    for saved in reversed(forward[:-1]):
        gradient = builder.op([gradient, saved], [UNIT], cost=1.0)
    graph = builder.graph([builder.op([gradient, early], [UNIT], cost=1.0), new])
    vars(graph)["large"] = [True] * len(graph.values)  # what counts as large can shift
    donating = with_donations(graph, {weight: new})
    assert not donating.large[weight]
    order = [step.target for step in Planner(donating).smallest().schedule if step.action == "run"]
    assert order.index(graph.producer[early]) < order.index(graph.producer[new])


class Compiler:
    """A trace whose compiler takes `factor` times the memory that was planned, and `extra`."""

    def __init__(self, factor, extra=0):
        self.graph = Stager(chain(100), RATES).graph
        self.factor, self.extra, self.seen = factor, extra, set()

    def refine(self, plan, limit):
        return False

    def plain_peak(self):
        return None

    def sliceable(self):
        return None

    def compiled(self, plan):
        self.seen.add(plan.schedule)
        step = plan.simulation.peak - self.graph.resident
        return Compilation(int(self.factor * step) + self.extra, 0, 0)


@pytest.mark.parametrize(("factor", "extra"), [(0.7, 0), (1, 0), (1.3, 0), (1, 8 * UNIT), (2, 0)])
@pytest.mark.parametrize("units", [30, 45, 60])
def test_the_compilers_figure_fills_the_budget_after_few_compilations(factor, extra, units):
    trace, budget = Compiler(factor, extra), units * UNIT
    plan = Fitter(trace, Planner(trace.graph)).within(budget)
    assert len(trace.seen) <= 3
    assert plan.peak == peak_with(UNIT, trace.compiled(plan).allocated)
    assert 0.8 * budget <= plan.peak <= budget


@pytest.mark.parametrize(("factor", "extra"), [(0.7, 0), (1.5, 0), (0.1, 30 * UNIT)])
def test_the_minimum_is_the_compilers_and_works_as_a_budget(factor, extra):
    trace = Compiler(factor, extra)
    fitter = Fitter(trace, Planner(trace.graph))
    minimum = fitter.minimum()
    assert fitter.within(minimum).peak <= minimum
    assert len(trace.seen) <= 4
    assert fitter.within(minimum - 1) is None
    assert not fitter.within(sys.maxsize).repeats


def test_an_attempt_between_one_that_fits_and_one_that_does_not_fills_the_budget():
    trace, budget = Compiler(1.6, -31 * UNIT), 45 * UNIT
    plan = Fitter(trace, Planner(trace.graph)).within(budget)
    assert len(trace.seen) == 3
    assert 0.85 * budget <= plan.peak <= budget


def with_smaller_values(trace):
    values = (replace(value, size=value.size * 19 // 20) for value in trace.graph.values)
    trace.graph = replace(trace.graph, values=tuple(values))
    return trace


def test_other_sizes_aim_where_the_compiler_has_agreed():
    first, second = Compiler(1.3), with_smaller_values(Compiler(1.3))
    planner, budget = Planner(first.graph), 45 * UNIT
    Fitter(first, planner).within(budget)
    assert Fitter(second, planner.of(second.graph)).within(budget).peak <= budget
    assert len(second.seen) == 1 < len(first.seen)


def test_a_later_run_aims_where_the_compiler_has_agreed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(archive, "_FEWEST_OPERATIONS", 0)
    runs = Compiler(1.3), Compiler(1.3)
    first, second = (Fitter(trace, Planner(trace.graph)).within(45 * UNIT) for trace in runs)
    assert second.schedule == first.schedule
    assert len(runs[1].seen) == 1 < len(runs[0].seen)


def test_one_compiled_plain_step_settles_that_other_sizes_do_not_fit():
    first, second = Compiler(1), with_smaller_values(Compiler(1))
    planner = Planner(first.graph)
    estimate = planner.plain_peak
    assert Fitter(second, planner.of(second.graph)).is_close(estimate)
    first.plain_peak = lambda: 2 * estimate
    Fitter(first, planner).plain(ask=True)
    corrected = Fitter(second, planner.of(second.graph))
    assert not corrected.is_close(estimate)
    assert corrected.plain(ask=False).likely == pytest.approx(1.9 * estimate, rel=0.01)


def test_allowing_a_slow_link_never_gives_a_slower_plan():
    link = Link(UNIT / 20, UNIT / 20, 1e12, 0)
    trace = Compiler(0.5)
    staying = Fitter(trace, Planner(trace.graph))
    budget = staying.minimum()
    allowed = Fitter(trace, Planner(trace.graph, link=link)).within(budget)
    assert allowed.simulation.cost <= staying.within(budget).simulation.cost


def test_kernels_and_their_traffic_are_read_from_the_entry_computation():
    hlo = """HloModule step
%inner (a: f32[8]) -> f32[8] {
  ROOT %c = f32[8]{0} copy(%a)
}

ENTRY %main (x: bf16[4,8]) -> f32[] {
  %x = bf16[4,8]{1,0} parameter(0), metadata={op_name="f(x)"}
  %both = (f32[4]{0}, pred[4,8]{1,0}) fusion(%x), kind=kInput, calls=%inner
  %first = f32[4]{0} get-tuple-element(%both), index=0
  ROOT %sum = f32[] custom-call(%first, /*index=1*/%x), custom_call_target="sum"
}
"""
    assert read_compilation(7, hlo) == Compilation(7, 2, (64 + 16 + 32) + (16 + 64 + 4))
