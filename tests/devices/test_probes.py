"""How rates follow from times, how they are remembered, and the check of the host's room."""

import json
import math
from dataclasses import asdict, replace

import pytest

import lowtide
from lowtide.devices import calibration, cards, host, links, pinned, probes
from lowtide.graph import costs
from lowtide.graph.costs import Link, Rates

GIB = 2**30
H100 = cards.named("H100")
DISPATCH = 3e-4


@pytest.fixture
def no_clock(monkeypatch):
    """The programs of these tests return the seconds that they would take."""
    monkeypatch.setattr(probes, "fastest", lambda run: run())


@pytest.fixture
def no_records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})


def test_a_cards_rates_are_found_despite_slow_dispatch_and_a_quick_cache(no_clock):
    real = H100.rates()

    def chain(kernel, count, side, dtype):
        elements, traffic = side**2, 8 * side**2
        work = {
            "product": {"flops": 2 * side**3, "traffic": 0},
            "scale": {"traffic": traffic / 4 if 4 * elements < 3 * H100.cache else traffic},
            "exponentials": {"traffic": traffic, "functions": probes.EXPONENTIALS * elements},
            "draw": {"traffic": traffic, "draws": elements},
        }[kernel]
        return lambda: DISPATCH + count * real.seconds(**{"flops": 0, **work}, dtype=dtype)

    found, expected = asdict(probes.measure_rates(chain)), asdict(real)
    timed, listed = found.pop("by_dtype"), expected.pop("by_dtype")
    for on_a_cpu in "paging", "paged_from", "fused_functions":
        assert found.pop(on_a_cpu) is expected.pop(on_a_cpu) is None
    assert found.pop("convolutions") == expected.pop("convolutions") == {}
    assert {"float32", "float16", "bfloat16"} <= timed.keys()
    assert timed == pytest.approx({dtype: listed[dtype] for dtype in timed}, rel=0.03)
    assert found == pytest.approx(expected, rel=0.03)


def test_a_links_rates_are_found_despite_slow_dispatch(no_clock):
    def copies(elements):
        return lambda: DISPATCH + 4 * elements / 5e10, lambda: DISPATCH + 4 * elements / 4e10

    link = probes.measure_link(copies, H100.rates())
    assert (link.write, link.read) == pytest.approx((5e10, 4e10), rel=1e-3)


@pytest.mark.parametrize("rates", [H100.rates(), replace(costs.HOST_LINK, must_hide=False)])
def test_a_record_comes_back_whole(no_records, rates):
    calibration.remembered_rates("card", lambda: rates, type(rates))
    calibration._known.clear()
    assert calibration.remembered_rates("card", pytest.fail, type(rates)) == rates


@pytest.mark.parametrize(
    "change",
    [
        {"version": 1},
        {"by_dtype": {"float16": 0}},
        {"by_dtype": 3},
        {"flops": None},
        {"bandwidth": False},
        {"launch": {}},
    ],
)
def test_an_old_or_impossible_record_is_measured_again(no_records, tmp_path, change):
    calibration.remembered_rates("card", lambda: costs.CPU, Rates)
    (record,) = (tmp_path / "lowtide").iterdir()
    rates = asdict(costs.CPU) | change
    version = rates.pop("version", calibration.FORMAT_VERSION)
    record.write_text(json.dumps({"version": version, "rates": rates}))
    calibration._known.clear()
    assert calibration.remembered_rates("card", H100.rates, Rates) == H100.rates()


def test_a_card_that_cannot_be_timed_gets_typical_rates_and_no_record(no_records, tmp_path):
    def rates():
        return calibration.measured_or_typical("card", full, costs.ACCELERATOR, MemoryError)

    def full():
        raise MemoryError("out of memory")

    with pytest.warns(lowtide.LowtideWarning, match=r"could not be timed \(out of memory\)"):
        assert rates() == costs.ACCELERATOR
    assert rates() == costs.ACCELERATOR  # a second warning would be an error
    assert not list(tmp_path.iterdir())


def test_a_card_pays_for_the_copies_that_feed_its_disk(tmp_path):
    card, cpu = (links.disk_link(str(tmp_path), on_cpu) for on_cpu in (False, True))
    assert H100.host_link().writing(GIB) < card.overhead(GIB) < math.inf
    assert (card.must_hide, cpu.must_hide, Link(1, 1, 1, 1).must_hide) == (True, False, True)


@pytest.fixture
def free(monkeypatch):
    """The bytes of RAM that are free, as a list of one."""
    room = [10 * GIB]
    monkeypatch.setattr(host, "free_bytes", lambda: room[0])
    monkeypatch.setattr(pinned, "_granted", 0)
    return room


def test_more_than_the_free_ram_is_refused_except_for_a_card_that_is_elsewhere(free):
    with pytest.raises(lowtide.SwapError, match=r'11\.0 GiB.*only 10\.0 GiB of RAM.*swap="disk"'):
        pinned.check_host_room(11 * GIB)
    with cards.assuming(H100):
        pinned.check_host_room(11 * GIB)


def test_what_an_earlier_plan_pinned_is_room_for_the_next(free):
    pinned.check_host_room(8 * GIB)
    free[0] -= 8 * GIB
    pinned.check_host_room(9 * GIB)
    with pytest.raises(lowtide.SwapError, match="RAM"):
        pinned.check_host_room(12 * GIB)


def test_rates_are_measured_once_and_a_damaged_record_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured = []

    def in_a_new_process():
        monkeypatch.setattr(calibration, "_known", {})
        return calibration.remembered_rates(
            "device", lambda: measured.append(1) or costs.CPU, Rates
        )

    assert (in_a_new_process(), in_a_new_process(), len(measured)) == (costs.CPU, costs.CPU, 1)
    (record,) = (tmp_path / "lowtide").iterdir()
    for damage in (
        "",
        "[]",
        '{"version": 1, "rates": []}',
        json.dumps({"version": 1, "rates": {}}),
    ):
        record.write_text(damage)
        assert in_a_new_process() == costs.CPU
    assert len(measured) == 5
