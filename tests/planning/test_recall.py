"""Plans that come from an earlier run, or from inputs of other sizes."""

import gzip
import json
from dataclasses import replace

import pytest
from random_graphs import UNIT, chain

from lowtide.planning import archive, ladder
from lowtide.planning.planner import Planner
from lowtide.planning.precedents import Precedents

DEPTH = 40


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Archives small graphs too. Returns a function that lists the files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(archive, "_FEWEST_OPERATIONS", 0)
    return lambda: sorted(tmp_path.glob("lowtide/plans/*"))


@pytest.fixture
def searches(monkeypatch):
    started, make_problem = [], ladder.make_problem
    monkeypatch.setattr(ladder, "make_problem", lambda *a: started.append(a) or make_problem(*a))
    return started


def answers(graph):
    planner = Planner(graph)
    return planner.within(16 * UNIT), planner.within(2 * UNIT), planner.smallest()


def resized(graph, factor):
    return replace(graph, values=tuple(replace(v, size=int(v.size * factor)) for v in graph.values))


def test_a_second_run_gets_the_same_plans_without_a_search(entries, searches):
    first = answers(chain(DEPTH))
    assert (first[0].repeats > 0, first[1], len(searches)) == (True, None, 1)
    assert answers(chain(DEPTH)) == first
    assert len(searches) == 1


@pytest.mark.parametrize(
    "other",
    [
        lambda graph: Planner(graph, "cheap").within(16 * UNIT),
        lambda graph: Planner(graph).within(17 * UNIT),
        lambda graph: Planner(resized(graph, 1.1)).within(16 * UNIT),
        lambda g: Planner(replace(g, ops=(replace(g.ops[0], cost=9.0), *g.ops[1:]))).smallest(),
    ],
    ids=["means", "budget", "sizes", "device"],
)
def test_another_question_is_searched(entries, searches, other):
    answers(chain(DEPTH))
    other(chain(DEPTH))
    assert len(searches) == 2


def test_another_version_searches_again(entries, searches, monkeypatch):
    answers(chain(DEPTH))
    monkeypatch.setattr(archive, "_source", lambda: "changed")
    answers(chain(DEPTH))
    assert len(searches) == 2


def edited(change):
    def damage(content):
        record = json.loads(gzip.decompress(content))
        change(record)
        return gzip.compress(json.dumps(record).encode())

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: content[:40] + bytes([content[40] ^ 1]) + content[41:],
        lambda content: gzip.compress(b"[1]"),
        edited(lambda record: record.update(version=0)),
        edited(lambda record: record["answer"].update(peak=UNIT)),
        edited(lambda record: record["answer"].update(peak=99 * UNIT)),
        edited(lambda record: record["answer"]["schedule"].pop(0)),
        edited(lambda record: record["answer"]["schedule"].append(["run", 10**6])),
        edited(lambda record: record["answer"]["schedule"].append(["fly", 1])),
    ],
)
def test_a_damaged_entry_is_planned_again_and_replaced(entries, searches, damage):
    expected = Planner(chain(DEPTH)).within(16 * UNIT)
    (path,) = entries()
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert Planner(chain(DEPTH)).within(16 * UNIT) == expected
        assert len(searches) == 2


def test_old_entries_make_room(entries, monkeypatch):
    Planner(chain(DEPTH)).within(16 * UNIT)
    (first,) = entries()
    monkeypatch.setattr(archive, "_MOST_BYTES", 3 * first.stat().st_size)
    for units in range(17, 25):
        Planner(chain(DEPTH)).within(units * UNIT)
    assert 2 <= len(entries()) <= 3
    assert not first.exists()


def test_planning_needs_no_archive(entries, tmp_path, monkeypatch):
    (tmp_path / "lowtide").write_text("in the folder's way")
    expected = answers(chain(DEPTH))
    (tmp_path / "lowtide").unlink()
    monkeypatch.setenv("LOWTIDE_KEEP_PLANS", "0")
    assert answers(chain(DEPTH)) == expected
    assert entries() == []


def test_a_schedule_serves_slightly_smaller_inputs(searches):
    precedents, graph = Precedents(), chain(DEPTH)
    first = Planner(graph, precedents=precedents).within(16 * UNIT)
    second = Planner(resized(graph, 0.9), precedents=precedents).within(16 * UNIT)
    assert (second.schedule, len(searches)) == (first.schedule, 1)
    assert second.peak == pytest.approx(0.9 * first.peak, rel=1e-3)


@pytest.mark.parametrize("factor", [0.5, 1.2])
def test_a_schedule_that_wastes_time_or_does_not_fit_is_not_taken(factor):
    precedents, graph = Precedents(), chain(DEPTH)
    Planner(graph, precedents=precedents).within(16 * UNIT)
    other = resized(graph, factor)
    assert Planner(other, precedents=precedents).within(16 * UNIT) == Planner(other).within(
        16 * UNIT
    )


def test_a_budget_that_failed_is_not_searched_for_larger_inputs(searches):
    precedents, graph = Precedents(), chain(DEPTH)
    found = [
        Planner(resized(graph, factor), precedents=precedents).within(4 * UNIT) is not None
        for factor in (1, 2, 0.25)
    ]
    assert (found, len(searches)) == ([False, False, True], 2)
