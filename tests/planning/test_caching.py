import random
from dataclasses import replace
from itertools import accumulate

import pytest
from random_graphs import chain

from lowtide.devices.segments import allocator_kind
from lowtide.graph import Allocator
from lowtide.planning.allocator import likely_peak, safe_peak
from lowtide.planning.caching import reserved, smallest_cap
from lowtide.planning.ordering import simulate_plain
from lowtide.planning.planner import Planner
from lowtide.planning.simulator import Simulation

MIB = 2**20


def step(*sizes, resident=()):
    """A simulation in MiB, where a negative size frees the oldest live tensor of that size."""
    live, events = [], []
    for name, mebibytes in enumerate([*resident, *sizes]):
        size = round(mebibytes * MIB)
        if size < 0:
            freed = next(each for each in live if each[1] == -size)
            live.remove(freed)
            events.append((freed[0], size))
        else:
            live.append((name, size))
            events.append((name, size))
    peak = max(accumulate(size for _, size in events), default=0)
    return Simulation(peak, 0, 0, 0, 0, [], -1, events[: len(resident)], events[len(resident) :])


BYTE = 1 / MIB
RULES = {
    "nothing": ([0], 0),
    "4096 blocks of 512 bytes fill a small segment": ([BYTE] * 4096, 2),
    "one more needs another": ([BYTE] * 4097, 4),
    "1 MiB is small": ([1, 1], 2),
    "a byte more is large": ([1 + BYTE], 20),
    "the pools share nothing": ([2, 0.5], 22),
    "tensors below 10 MiB share a segment": ([9, 9, 2], 20),
    "10 MiB get their own": ([10], 10),
    "which is rounded to 2 MiB": ([10 + BYTE], 12),
    "the best fit is taken, not the first": ([40, 12, -40, -12, 12, 40], 52),
    "a rest of 1 MiB stays with its block": ([20, -20, 10, 10, -10, 9, -10, 11], 32),
    "a larger rest is split off": ([20, -20, 10, 10, -10, 8.5, -10, 11], 20),
    "a block merges with both neighbours": ([5, 6, 7, -5, -7, -6, 20], 20),
    "segments do not merge": ([12, 12, -12, -12, 24], 48),
}


@pytest.mark.parametrize(("sizes", "expected"), RULES.values(), ids=RULES)
def test_fixed_segments(sizes, expected):
    assert reserved(step(*sizes)) == expected * MIB


EXPANDING = {
    "small pages are 2 MiB": ([1, 1, 1], 4),
    "large pages are 20 MiB": ([21], 40),
    "pages merge": ([20, 20, -20, -20, 60], 60),
    "a hole is preferred to the end": ([12, 3, -12, 4, -3, 16], 20),
    "any rest is split off": ([10, 10, -10, 9, -10, 11], 20),
    "the cap must have room for a whole segment": ([2, 30], 50),
}


@pytest.mark.parametrize(("sizes", "expected"), EXPANDING.values(), ids=EXPANDING)
def test_expandable_segments(sizes, expected):
    assert smallest_cap(step(*sizes), expandable=True) == expected * MIB


def test_free_segments_of_both_pools_are_released_at_the_cap():
    simulation = step(0.5, 30, -30, -0.5, 40)
    assert reserved(simulation) == 72 * MIB
    assert reserved(simulation, cap=72 * MIB) == 72 * MIB
    assert reserved(simulation, cap=71 * MIB) == 42 * MIB  # the next step adds a small segment
    assert reserved(step(0.5, 30, -30, -0.5, 40, -40), cap=40 * MIB) == 40 * MIB


def test_a_tensor_keeps_its_whole_segment_from_being_released():
    simulation = step(100, -100, 2, 120)
    assert simulation.peak == 122 * MIB
    assert smallest_cap(simulation, expandable=False) == 220 * MIB


def test_a_later_step_may_need_more_than_the_first():
    # The first reserves 30 and 20 MiB. The second cuts the 10 from the 20, and needs another 20.
    assert reserved(step(30, -30, 10, 20, 20)) == 70 * MIB


def test_a_cap_is_passed_over_if_higher_ones_fail():
    # Unless the 30 MiB are released at once, the 10 are cut from them and keep them reserved.
    simulation = step(30, -30, 40, 10, -40, 50)
    assert reserved(simulation, cap=60 * MIB) == 60 * MIB
    assert reserved(simulation, cap=70 * MIB) == 80 * MIB
    assert smallest_cap(simulation, expandable=False) == 100 * MIB


def test_the_cap_allows_for_another_order_of_the_weights():
    simulation = step(resident=[8, 12] * 6)
    assert reserved(simulation) == 120 * MIB
    assert smallest_cap(simulation, expandable=False) > 120 * MIB


def test_a_variable_that_moves_to_a_copy_is_held_once():
    assert reserved(step(-30, 30, 12, resident=[30])) == 42 * MIB


def random_step(dice):
    def size():
        return round(2 ** dice.uniform(8, 27)) / MIB

    sizes, live = [], []
    for _ in range(80):
        if live and dice.random() < 0.45:
            sizes.append(-live.pop(dice.randrange(len(live))))
        else:
            live.append(size())
            sizes.append(live[-1])
    return step(*sizes, resident=[size() for _ in range(8)])


def reserved_by_lists(simulation, cap):
    """The same rules with each segment as a list of [size, holder], searched from end to end."""
    segments, peak = [], 0

    def total():
        return sum(size for _, blocks in segments for size, _ in blocks)

    def take(name, size):
        size = -(-size // 512) * 512
        small = size <= MIB
        fits = [(b, i) for pool, b in segments if pool == small for i in range(len(b))]
        fits = [(b, i) for b, i in fits if b[i][1] is None and b[i][0] >= size]
        if not fits:
            own = -(-size // (2 * MIB)) * 2 * MIB
            new = 20 * MIB if MIB < size < 10 * MIB else own
            if total() + new > cap:
                segments[:] = [s for s in segments if any(n is not None for _, n in s[1])]
            segments.append((small, [[new, None]]))
            fits = [(segments[-1][1], 0)]
        blocks, i = min(fits, key=lambda fit: fit[0][fit[1]][0])
        blocks[i][1], rest = name, blocks[i][0] - size
        if rest >= 512 if small else rest > MIB:
            blocks[i : i + 1] = [[size, name], [rest, None]]

    def free(is_freed):
        for _, blocks in segments:
            merged = []
            for size, name in blocks:
                if name is not None and not is_freed(name):
                    merged.append([size, name])
                elif merged and merged[-1][1] is None:
                    merged[-1][0] += size
                else:
                    merged.append([size, None])
            blocks[:] = merged

    for name, size in simulation.resident:
        take(name, size)
    for _ in range(3):
        for name, size in simulation.allocations:
            take(name, size) if size > 0 else free(name.__eq__)
            if (peak := max(peak, total())) > cap:
                return peak
        free(lambda name: name >= len(simulation.resident))
    return peak


@pytest.mark.parametrize("seed", range(25))
def test_random_steps_run_under_their_cap(seed):
    simulation = random_step(random.Random(seed))
    cap = smallest_cap(simulation, expandable=False)
    assert simulation.peak <= reserved_by_lists(simulation, cap) <= cap
    assert cap <= 1.01 * max(reserved(simulation, layout) for layout in range(3))
    assert all(reserved(simulation, layout, cap) <= cap for layout in range(3))
    for other in (simulation.peak, cap, 2 * cap):
        assert reserved(simulation, cap=other) == reserved_by_lists(simulation, other)


def test_a_budget_is_held_against_the_cap_and_the_slack():
    graph = chain(1, allocator=Allocator("caching", slack=0.5))
    simulation = step(30, -30, 40, -40)
    slack = (40 * MIB - graph.resident) // 2
    assert likely_peak(graph, simulation) == 40 * MIB
    assert safe_peak(graph, simulation) == 40 * MIB + slack
    assert safe_peak(graph, simulation, at_least=99 * MIB) == 99 * MIB
    assert likely_peak(replace(graph, allocator=Allocator("expandable")), step(21)) == 40 * MIB


@pytest.mark.parametrize("kind", ["caching", "expandable"])
def test_a_plan_fits_in_whole_segments(kind):
    graph = chain(40, allocator=Allocator(kind))  # 32 of its tensors fill a small segment
    assert simulate_plain(graph).peak < 3 * MIB
    planner = Planner(graph)
    assert planner.plain_peak == 4 * MIB
    plan = planner.within(3 * MIB)
    assert plan.repeats
    assert plan.simulation.peak <= 2 * MIB <= plan.peak <= 3 * MIB
    assert planner.within(2 * MIB - 1) is None


@pytest.mark.parametrize(
    ("cuda", "general", "kind"),
    [
        (None, None, "caching"),
        ("expandable_segments:True", None, "expandable"),
        (None, "roundup_power2_divisions:[256:1,>:4], expandable_segments : True", "expandable"),
        ("expandable_segments:True,expandable_segments:False", None, "caching"),
        ("max_split_size_mb:64", "expandable_segments:True", "caching"),
    ],
)
def test_the_environment_chooses_the_kind(monkeypatch, cuda, general, kind):
    for name, value in {"PYTORCH_CUDA_ALLOC_CONF": cuda, "PYTORCH_ALLOC_CONF": general}.items():
        monkeypatch.delenv(name, raising=False)
        if value is not None:
            monkeypatch.setenv(name, value)
    assert allocator_kind() == kind
