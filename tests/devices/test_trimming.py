"""When the heap is trimmed, against a stand-in for the process, and what plans pay for it."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from lowtide.devices import heap, host, trimming
from lowtide.graph import Graph, Op, Value, costs
from lowtide.planning.planner import Planner

ROOM = 1000


class Process:
    """Freed pages stay until a trim."""

    def __init__(self):
        self.used, self.free, self.trims, self.highest, self.watchers = 5000, 3000, 0, 0, []

    def resident_bytes(self):
        return self.used + self.free

    def trim(self):
        self.free, self.trims = 0, self.trims + 1

    @contextmanager
    def polling(self, note):
        self.watchers.append(note)
        yield
        self.watchers.pop()

    def churn(self, times, size=20):
        """Allocate blocks in new places, and free them."""
        for _ in range(times):
            self.free += size
            self.highest = max(self.highest, self.resident_bytes())
            for note in self.watchers:
                note(self.resident_bytes())


@pytest.fixture
def process(monkeypatch):
    process = Process()
    monkeypatch.setattr(heap, "trim", process.trim)
    monkeypatch.setattr(host, "resident_bytes", process.resident_bytes)
    monkeypatch.setattr(host, "polling", process.polling)
    return process


def test_free_pages_do_not_add_up_within_a_step_or_from_one_to_the_next(process):
    trimmer = trimming.Trimmer()
    for times in 500, 30, 30, 30:
        trimmer.whole_step(ROOM, process.churn, times)
    assert process.used + ROOM / 2 < process.highest <= process.used + ROOM


def test_steps_that_stay_in_their_room_keep_their_free_pages(process):
    trimmer = trimming.Trimmer()
    for _ in range(10):
        trimmer.whole_step(ROOM, process.churn, 2)
    assert process.trims == 1


def test_memory_that_the_user_has_taken_since_does_not_shrink_the_room_for_good(process):
    trimmer = trimming.Trimmer()
    trimmer.whole_step(ROOM, process.churn, 1)
    process.used += 10 * ROOM
    trimmer.whole_step(ROOM, process.churn, 10)
    before = process.trims
    trimmer.whole_step(ROOM, process.churn, 40)
    assert process.trims == before + 1


def test_memory_that_the_user_has_freed_since_does_not_add_to_the_room(process):
    trimmer = trimming.Trimmer()
    trimmer.whole_step(ROOM, process.churn, 30)
    process.used, process.highest = process.used - 3 * ROOM, 0
    trimmer.whole_step(ROOM, process.churn, 100)
    assert process.highest <= process.used + ROOM


def test_a_full_room_is_not_trimmed_again_until_there_is_something_to_find(process):
    def hold_everything():
        process.used += ROOM
        process.churn(100, size=0)

    trimming.Trimmer().whole_step(ROOM, hold_everything)
    assert process.trims == 2


def test_the_parts_of_a_step_share_its_room_and_nothing_watches_between_them(process):
    def parts():
        for _ in range(3):
            process.used += 200
            yield process.churn(100)

    trimmer, start = trimming.Trimmer(), process.used
    trimmer.allow(ROOM)
    assert [list(process.watchers) for _ in trimmer.each(parts())] == [[]] * 3
    assert process.highest <= start + ROOM


@pytest.mark.parametrize(
    ("keeps", "size", "pays"), [(True, 2**20, True), (True, 2**25, False), (False, 2**20, False)]
)
def test_a_plan_pays_for_trimming_where_its_tensors_stay_in_the_heap(
    monkeypatch, keeps, size, pays
):
    monkeypatch.setattr(heap, "keeps_freed_arrays", lambda: keeps)
    allocator = trimming.malloc(0.0, replace(costs.CPU, paging=1e9, paged_from=2**25))
    ops = tuple(Op(f"scale{i}", (i,), (i + 1,), cost=1e-3) for i in range(3))
    graph = Graph((Value(size),) * 4, ops, (0,), (3,), allocator)
    assert (Planner(graph).smallest().extra_time(graph) > 0.01) == pays
