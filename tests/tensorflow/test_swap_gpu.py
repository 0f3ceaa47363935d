"""What TensorFlow would time and run on a GPU, as far as a CPU can show it."""

import math
from functools import partial

import pytest
import tensorflow as tf
from processes import run_python
from tensorflow.python.framework import kernels

import lowtide
from lowtide import backends
from lowtide.backends.tensorflow import devices
from lowtide.backends.tensorflow.graphdef import control_flow
from lowtide.backends.tensorflow.kernels import rates
from lowtide.backends.tensorflow.kernels.probes import chain
from lowtide.devices import calibration, cards, host, pinned, probes
from lowtide.graph import costs

H100 = cards.named("H100")
COPIES = {"_CopyFromGpuToHost", "_CopyFromHostToGpu"}


def test_the_timed_kernels_do_what_they_are_counted_as():
    def result(kernel, count, dtype="float32"):
        return chain(devices.HOST_DEVICE, kernel, count, 16, dtype)().numpy()

    assert result("product", 3, "bfloat16").dtype.name == "bfloat16"
    assert result("product", 3) == pytest.approx(1 / 16)
    assert result("scale", 3) == pytest.approx(0.99**3 / 16)
    assert result("exponentials", 1) == pytest.approx(0.56714, 1e-4)  # where x equals exp(-x)
    assert result("draw", 2).var() == pytest.approx(2 / 12, 0.3)  # twice the same gives 4 / 12


@pytest.mark.costly
def test_a_large_step_on_a_gpu_gets_measured_rates_for_each_dtype(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(calibration, "_SECONDS_EACH", 0)
    monkeypatch.setattr(rates, "measure_rates", partial(probes.measure_rates, side=16))
    gpu, found = devices.Device(devices.HOST_DEVICE, gpu=True, onednn=False), []
    assert rates.for_step(gpu, 2**22, 2**24) is costs.ACCELERATOR
    tf.function(lambda: found.append(rates.for_step(gpu, 2**22, 2**30)), autograph=False)()
    assert found[0] is not costs.ACCELERATOR
    assert set(found[0].by_dtype) == {"float16", "bfloat16", "float32", "float64"}
    assert all(0 < rate < math.inf for rate in found[0].by_dtype.values())
    with cards.assuming(H100):
        assert rates.for_step(devices.current(), 2**22, 2**30) == H100.rates()


@pytest.mark.costly
def test_the_links_programs_send_between_the_devices(tmp_path):
    code = """
        import tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        from tensorflow.python.eager import context
        from lowtide.backends.tensorflow import devices
        from lowtide.backends.tensorflow.kernels import rates

        context.enable_run_metadata()
        rates.host_link(devices.named("CPU:1"))
        for function in context.export_run_metadata().function_graphs:
            for node in (node for part in function.partition_graphs for node in part.node):
                if node.op == "_Send" and "lowtide/swap" in str(function):
                    print(node.device[-5:])
    """
    senders = ["CPU:0"] * 2 + ["CPU:1"] * 2  # a large and a tiny copy each way
    assert sorted(run_python(code, XDG_CACHE_HOME=str(tmp_path)).split()) == senders


@pytest.mark.parametrize("under_a_tape", [False, True])
def test_no_copy_waits_on_a_control_edge_between_the_gpu_and_its_host(under_a_tape):
    weight = tf.Variable(tf.eye(64))

    def layers(x):
        for _ in range(6):
            x = tf.tanh(x @ weight)
        return x

    block = lowtide.checkpoint(layers, swap="host") if under_a_tape else layers

    def step(x):
        with tf.GradientTape() as tape:
            y = block(x)
        return tape.gradient(y, weight)

    with cards.assuming(H100):
        swapping = tf.function(step if under_a_tape else lowtide.function(step, None, swap="host"))
        graph = swapping.get_concrete_function(tf.zeros((4096, 64))).graph.as_graph_def()
    body = [node for function in graph.library.function for node in function.node_def]
    on_host = {node.name for node in body if node.device == devices.HOST_DEVICE}
    edges = [(edge[1:], node.name) for node in body for edge in node.input if edge[0] == "^"]
    assert on_host
    assert on_host.isdisjoint(name for edge in edges for name in edge)
    reads = {node.name for node in body if node.op == "_CopyFromHostToGpu"}
    writes = {node.name for node in body if node.op == "_CopyFromGpuToHost"}
    assert len(reads) == len(writes) >= 4
    assert reads <= {follower for _, follower in edges}
    awaited_last = [name for function in graph.library.function for name in function.control_ret]
    assert writes <= {leader for leader, _ in edges}.union(awaited_last)


@pytest.mark.skipif(not tf.test.is_built_with_gpu_support(), reason="needs the GPU's kernels")
@pytest.mark.parametrize("op", sorted(COPIES))
def test_the_copies_have_gpu_kernels_for_any_dtype_with_one_end_on_the_host(op):
    found = kernels.get_registered_kernels_for_op(op).kernel
    (kernel,) = (each for each in found if each.device_type == "GPU")
    assert not kernel.constraint
    assert list(kernel.host_memory_arg) == ["output" if op.endswith("Host") else "input"]


def trace_scan(**options):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            last, _ = lowtide.scan(
                lambda h, _: (tf.sin(h), None), x, None, 9, budget="1GB", **options
            )
        return tape.gradient(last, x)

    tf.function(gradient, autograph=False).get_concrete_function(tf.TensorSpec([2**20]))


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU is taken for a GPU."""
    gpu = devices.Device(devices.HOST_DEVICE, gpu=True, onednn=False)
    monkeypatch.setattr(devices, "current", lambda: gpu)


def test_a_loop_on_a_gpu_declares_the_time_for_which_its_swaps_block(stand_in, monkeypatch):
    seconds = []
    monkeypatch.setattr(
        control_flow, "declare", lambda _, effort, *__: seconds.append(effort.waiting)
    )
    trace_scan(snapshots=9)
    trace_scan(snapshots=9, swap="host")
    least = 8 * H100.host_link().writing(4 * 2**20)
    assert seconds[2] > seconds[0] + least
    assert seconds[3] > seconds[1] + least


def test_a_loop_checks_the_hosts_room(stand_in, monkeypatch):
    monkeypatch.setattr(host, "free_bytes", lambda: 2**24)
    monkeypatch.setattr(pinned, "_granted", 0)
    with pytest.raises(lowtide.SwapError, match="of RAM free"):
        trace_scan(snapshots=9, swap="host")


GIB = 2**30


def test_tensorflows_cap_on_pinned_memory(monkeypatch):
    backends.load("tensorflow")
    monkeypatch.setattr(host, "free_bytes", lambda: 1000 * GIB)
    monkeypatch.setattr(pinned, "_granted", 0)
    monkeypatch.setenv("TF_GPU_HOST_MEM_LIMIT_IN_MB", "not a number")
    with pytest.raises(lowtide.SwapError, match=r"128 GiB.*TF_GPU_HOST_MEM_LIMIT_IN_MB"):
        pinned.check_host_room(129 * GIB)
    monkeypatch.setenv("TF_GPU_HOST_MEM_LIMIT_IN_MB", "1024")
    pinned.check_host_room(GIB)
    with pytest.raises(lowtide.SwapError, match="at least 2049"):
        pinned.check_host_room(2 * GIB)
