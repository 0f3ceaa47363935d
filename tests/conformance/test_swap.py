"""Swapping: results, memory, and what happens when the disk lets a step down."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import framework as fw
import keras
import psutil
import pytest
from helpers import ROWS, added_by, assert_same, batch, compiled, each_mode, stack, state
from swapping import ACTIVATION, DEPTH, X, Y, open_files, step_of, taped

import lowtide
from lowtide.storage.swap_file import SwapFile

pytestmark = pytest.mark.rotates


@pytest.mark.sample
@pytest.mark.costly
def test_swapping_alone_keeps_the_budget_and_repeats_nothing(library, tmp_path):
    plain, model = (compiled(library, depth=DEPTH) for _ in range(2))
    lowtide.limit(model, 8 * ACTIVATION, swap=tmp_path, recompute=False, split=False)
    report = lowtide.explain(model, X, Y)
    before, after = (added_by(lambda m=m: m.train_on_batch(X, Y)) for m in (plain, model))
    assert_same(state(model), state(plain))
    assert report.resident + after.added <= 8 * ACTIVATION < before.added / 2
    assert report.recomputed == 0
    assert after.swapped == report.swapped_out > 8 * ACTIVATION
    assert "of waiting" in str(report)


@each_mode
@pytest.mark.parametrize(
    "entry", [pytest.param(lowtide.limit, marks=pytest.mark.needs("tapes")), lowtide.checkpoint]
)
@pytest.mark.sample
def test_under_the_users_own_gradient(entry, transform, tmp_path):
    model, budget = stack(keras, depth=DEPTH), 8 * ACTIVATION
    expected = taped(model, model)
    forward = entry(model, budget, swap=tmp_path, recompute=False)
    step = step_of(forward, model, transform)
    assert_same(step(), expected)
    measurement = added_by(step)
    assert budget < measurement.swapped
    if fw.has("allocator_meter"):  # the process holds a few pages more than the block
        assert measurement.added <= budget


@pytest.mark.costly
def test_with_cuts_it_is_the_cut_tensors_that_are_swapped(tmp_path):
    plain, model = (compiled(keras, depth=DEPTH) for _ in range(2))
    cuts = [model.layers[index].name for index in (3, 7, 11)]
    lowtide.limit(model, None, cuts=cuts, swap=tmp_path)
    _, after = (added_by(lambda m=m: m.train_on_batch(X, Y)) for m in (plain, model))
    assert_same(state(model), state(plain))
    assert after.swapped in (2 * ACTIVATION, 3 * ACTIVATION)  # the last may be needed at once


def test_weights_are_never_swapped(tmp_path):
    layers = [keras.layers.Dense(1024, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((1024,)), *layers])
    model.compile("adam", "mse")
    x = fw.ones((64, 1024))
    report = lowtide.explain(lowtide.limit(model, None, swap=tmp_path), x, x)
    assert 0 < report.swapped_out <= 5 * 64 * 1024 * 4 < 2 * 1024 * 1024 * 4


def test_host_on_a_cpu_says_that_it_saves_nothing():
    plain, model = compiled(keras), lowtide.limit(compiled(keras), "min", swap="host")
    with pytest.warns(lowtide.LowtideWarning, match='cannot save anything.*swap="disk"'):
        model.train_on_batch(X, Y)
    plain.train_on_batch(X, Y)
    assert_same(state(model), state(plain))


def test_a_missing_folder_or_a_file_is_refused_at_once(tmp_path):
    model, file = compiled(keras), tmp_path / "file"
    file.write_text("")
    with pytest.raises(lowtide.SwapError, match="does not exist"):
        lowtide.limit(model, "1GB", swap=tmp_path / "missing")
    with pytest.raises(lowtide.SwapError, match="is not a folder"):
        lowtide.function(abs, swap=file)
    with pytest.raises(TypeError, match="the path of a folder"):
        lowtide.checkpoint(abs, swap=True)
    assert "make_train_function" not in vars(model)


def test_a_read_only_folder_is_refused_at_once(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # permissions do not stop root
    with pytest.raises(lowtide.SwapError, match=r"Cannot write.*Read-only"):
        lowtide.limit(compiled(keras), "1GB", swap=tmp_path)


def test_too_little_free_space_is_refused_before_the_first_step(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=ACTIVATION)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model = lowtide.limit(compiled(keras), None, swap=tmp_path)
    with pytest.raises(lowtide.SwapError, match=r"has only 2\.00 MiB free"):
        model.train_on_batch(X, Y)
    assert_same(model.get_weights(), compiled(keras).get_weights(), 0)


def test_a_folder_in_ram_gets_a_warning(tmp_path, monkeypatch):
    root = psutil.disk_partitions(all=True)[0]._replace(mountpoint="/", fstype="ext4")
    mounts = [root, root._replace(mountpoint=str(tmp_path.resolve()), fstype="tmpfs")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.warns(lowtide.LowtideWarning, match="held in RAM"):
        lowtide.limit(compiled(keras), swap=tmp_path)


def fill_the_disk(file):
    class Full:
        seek, close = file._file.seek, file._file.close

        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file._file = Full()


FAULTS = {
    "full": ("write", fill_the_disk, "No space left"),
    "truncated": ("read", lambda file: file._file.truncate(0), "cut short"),
    "altered": ("read", lambda file: os.pwrite(file._file.fileno(), b"\xff" * 9, 0), "altered"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sample
def test_a_fault_in_mid_step_changes_no_weight(library, fault, tmp_path, monkeypatch):
    """It hits the last transfer, by when most gradients are ready."""
    method, damage, message = FAULTS[fault]
    plain = compiled(library, depth=8)
    model = lowtide.limit(compiled(library, depth=8), None, swap=tmp_path)
    original, calls, last = getattr(SwapFile, method), [], []

    def transfer(file, *args):
        calls.append(1)
        if [len(calls)] == last:
            damage(file)
        return original(file, *args)

    monkeypatch.setattr(SwapFile, method, transfer)
    model.train_on_batch(X, Y)
    last.append(2 * len(calls))
    before = state(model)
    with pytest.raises(lowtide.SwapError, match=message):
        model.train_on_batch(X, Y)
    for part in ("model", "optimizer"):
        assert_same(state(model)[part], before[part], 0)
    assert not open_files(tmp_path)
    model.train_on_batch(X, Y)
    for _ in range(2):
        plain.train_on_batch(X, Y)
    assert_same(state(model), state(plain))


@pytest.mark.slow
def test_disk_use_is_flat_over_200_steps(tmp_path, monkeypatch):
    sizes, original = [], SwapFile.read

    def read(file, *args):
        sizes.append(os.fstat(file._file.fileno()).st_size)
        return original(file, *args)

    monkeypatch.setattr(SwapFile, "read", read)
    model = lowtide.limit(compiled(keras), None, swap=tmp_path)
    model.fit(*batch(200 * ROWS), ROWS, shuffle=False, verbose=0)
    assert len(sizes) >= 200
    assert max(sizes) == sizes[0]
    assert not open_files(tmp_path)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_another_process_shares_the_folder_and_leaves_nothing(ending, tmp_path):
    code = (
        "import signal, sys; from lowtide.storage.transfers import Stash; import numpy as np\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
        "stash = Stash(sys.argv[1]); stash.start_write(0, np.ones(2**20)); stash.wait(0)\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as other:
        other.stdout.readline()
        assert open_files(tmp_path, other.pid)
        model = stack(keras)
        expected = taped(model, model)
        assert_same(taped(lowtide.checkpoint(model, swap=tmp_path), model), expected)
        other.send_signal(ending)
        assert other.wait(30) == -ending
    assert not list(tmp_path.iterdir())


def test_scalars_and_complex_numbers_come_back(tmp_path):
    def block(y):
        spectrum = fw.rfft(fw.tanh(y / fw.sqrt(fw.total(y * y))))
        return fw.sin(fw.irfft(spectrum * spectrum))

    def gradient(fn):
        return fw.value_and_gradient(fn, fw.constant([1.0, 2.0, 3.0, 5.0]))

    swapping = lowtide.checkpoint(block, swap=tmp_path)
    assert_same([gradient(swapping), gradient(swapping)], [gradient(block)] * 2)


@pytest.mark.filterwarnings("ignore:.*despite recompute=False")
@pytest.mark.parametrize("room", [8, 9, 10])
@pytest.mark.sample
def test_two_calls_in_one_trace(room, tmp_path):
    model = stack(keras, depth=8)
    block = lowtide.checkpoint(model, room * ACTIVATION, swap=tmp_path, recompute=False)

    def gradients(call):
        return step_of(lambda x: call(x) - call(-x), model, fw.traced)()

    assert_same(gradients(block), gradients(model))


def test_a_folder_that_is_removed_between_steps_stops_the_next_and_changes_no_weight(tmp_path):
    folder = tmp_path / "swap"
    folder.mkdir()
    model = lowtide.limit(compiled(keras), None, swap=folder)
    model.train_on_batch(X, Y)
    before = model.get_weights()
    folder.rmdir()
    with pytest.raises(lowtide.SwapError, match="Cannot write"):
        model.train_on_batch(X, Y)
    assert_same(model.get_weights(), before, 0)
