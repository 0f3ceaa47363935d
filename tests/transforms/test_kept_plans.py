"""How many plans a function keeps."""

import pytest

import lowtide
from lowtide.backends.protocol import Call
from lowtide.devices import host
from lowtide.transforms.plans import CAPACITY, Plans


def call_with(length):
    return Call("step", ((4, length),), tensors=(), rebuild=None)


def plans_for(lengths):
    plans = Plans()
    for length in lengths:
        plans.add(call_with(length), length)
    return plans


def test_text_that_is_padded_to_multiples_of_eight_is_planned_once():
    lengths = range(8, 513, 8)
    plans = plans_for(lengths)
    assert [plans.get(call_with(length)) for length in lengths] == list(lengths)
    assert not plans.evicted


def test_the_least_recently_used_plan_is_dropped():
    plans = plans_for(range(CAPACITY))
    plans.get(call_with(0))
    plans.add(call_with(CAPACITY), CAPACITY)
    assert [plans.get(call_with(length)) for length in (0, 1, 2)] == [0, None, 2]
    assert plans.evicted == 1


@pytest.mark.parametrize(("room", "kept"), [(7, 7), (0, 4)])
def test_programs_are_dropped_until_there_are_mappings_to_spare(monkeypatch, room, kept):
    plans = plans_for(range(10))
    monkeypatch.setattr(host, "is_short_of_mappings", lambda: len(plans) > room)
    with pytest.warns(lowtide.LowtideWarning, match="vm.max_map_count"):
        plans.add(call_with(10), 10)
    assert list(plans.related(call_with(0)).values()) == list(range(11))[-kept:]


def test_mappings_are_counted_against_the_systems_limit(tmp_path):
    assert not host.is_short_of_mappings(tmp_path)  # as on other systems than Linux
    for folder in ("proc/sys/vm", "proc/self"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/sys/vm/max_map_count").write_text("100\n")
    for count, expected in ((50, False), (90, True)):
        (tmp_path / "proc/self/maps").write_text("7f00-7f01 r-xp 00000000 00:00 0\n" * count)
        assert host.is_short_of_mappings(tmp_path) == expected
