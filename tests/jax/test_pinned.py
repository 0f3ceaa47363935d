"""What JAX would time and swap on a GPU, as far as a CPU can show it."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import lowtide
from lowtide.backends.jax.kernels import probes as programs
from lowtide.backends.jax.kernels import rates
from lowtide.devices import calibration, cards, host, pinned, probes
from lowtide.graph import costs

H100 = cards.named("H100")
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(0, 0.2, (32, 32)).astype("float32")
X = RANDOM.normal(size=(2048, 32)).astype("float32")


class Gpu:
    platform, device_kind, id = "gpu", "stand-in", 0


@pytest.fixture
def small_probes(tmp_path, monkeypatch):
    """What is meant for a GPU runs on a CPU, at a small size."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(calibration, "_SECONDS_EACH", 0)
    monkeypatch.setattr(rates, "measure_rates", partial(probes.measure_rates, side=16))
    monkeypatch.setattr(rates, "measure_link", partial(probes.measure_link, elements=256))
    cpu = jax.devices()[1]
    monkeypatch.setattr(rates, "chain", lambda _, *given: programs.chain(cpu, *given))
    monkeypatch.setattr(rates, "copies", lambda _, *given: programs.copies(cpu, *given))


def test_the_timed_kernels_do_what_they_are_counted_as():
    def result(kernel, count, dtype="float32"):
        return np.asarray(programs.chain(jax.devices()[0], kernel, count, 16, dtype)())

    assert [result("product", 1, dtype).dtype.name for dtype in probes.DTYPES] == [*probes.DTYPES]
    assert result("product", 3) == pytest.approx(1 / 16)
    assert result("scale", 3) == pytest.approx(0.99**3 / 16)
    assert result("exponentials", 1) == pytest.approx(0.56714, 1e-4)  # where x equals exp(-x)
    assert result("draw", 2).var() == pytest.approx(2 / 12, 0.3)  # twice the same gives 4 / 12


def test_the_timed_copies_go_to_pinned_memory_and_back():
    write, read = programs.copies(jax.devices()[1], 256)
    assert (write().sharding.memory_kind, read().sharding.memory_kind) == ("pinned_host", "device")


def test_a_gpu_is_measured_even_from_inside_a_trace_with_a_mesh(small_probes):
    small, large = ([jax.ShapeDtypeStruct((2**n,), "float32")] for n in (20, 30))
    found = []

    def ask():
        found.extend([rates.for_step(Gpu, None, large), rates.host_link(Gpu, None)])

    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "rows")):
        jax.jit(ask)()
    measured, link = found
    assert set(measured.by_dtype) == {"float16", "bfloat16", "float32", "float64"}
    assert all(0 < rate < math.inf for rate in (*measured.by_dtype.values(), link.write, link.read))
    assert measured is not costs.ACCELERATOR
    assert link is not costs.HOST_LINK
    assert rates.for_step(Gpu, None, small) is costs.ACCELERATOR
    assert rates.for_step(Gpu, None, large) is measured
    assert rates.for_step(Gpu, H100, large) == H100.rates()


def test_only_a_large_step_has_the_cpu_timed(small_probes, monkeypatch):
    monkeypatch.setattr(probes, "_SIDE_ON_A_CPU", 16)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    small, large = ([jax.ShapeDtypeStruct((2**n,), "float32")] for n in (20, 28))
    cpu, found = jax.devices()[0], []
    assert rates.for_step(cpu, None, small) is costs.CPU
    jax.jit(lambda: found.append(rates.for_step(cpu, None, large)))()
    assert found[0].paging_seconds([65535]) == 0 < found[0].paging_seconds([65536])


def of_block(wrap):
    def layers(weight, x):
        for _ in range(6):
            x = jnp.tanh(x @ weight)
        return x

    return jax.grad(lambda weight: jnp.mean(wrap(layers)(weight, X) ** 2))


def of_loop(scan):
    def loss(weight):
        def f(carry, _):
            (key, new), x, count = jax.random.split(carry[0]), *carry[1:]
            return (key, jnp.tanh(x @ weight) * jax.random.uniform(new, (32,)), count + 1), None

        return scan(f, (jax.random.key(0), X, jnp.float32(0)), None, 9)[0][1].mean()

    return jax.grad(loss)


def swapping(kind, swap="host"):
    if kind == "block":
        return of_block(partial(lowtide.checkpoint, swap=swap))
    return of_loop(partial(lowtide.scan, budget="1GB", snapshots=3, swap=swap))


def plain(kind):
    return of_block(lambda fn: fn) if kind == "block" else of_loop(jax.lax.scan)


@pytest.mark.parametrize("kind", ["block", "loop"])
def test_the_program_itself_copies_to_pinned_memory(kind):
    expected = jax.jit(plain(kind))(WEIGHT)
    with cards.assuming(H100):
        traced = jax.jit(swapping(kind)).trace(WEIGHT)
        without_jit = swapping(kind)(WEIGHT)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r'_xla_buffer_placement = "(\w+)"', text)) == {"pinned_host", "device"}
    assert "callback" not in text
    assert "<host>" in str(traced.jaxpr)
    assert_same([traced.lower().compile()(WEIGHT), without_jit], [expected] * 2)


@pytest.mark.parametrize("kind", ["block", "loop"])
def test_swapping_to_the_host_under_vmap(kind):
    weights = np.stack([WEIGHT, WEIGHT.T])
    with cards.assuming(H100):
        actual = jax.jit(jax.vmap(swapping(kind)))(weights)
    assert_same(actual, jax.jit(jax.vmap(plain(kind)))(weights))


def test_a_blocks_last_token_is_used_so_that_xla_keeps_the_order():
    with cards.assuming(H100):
        jaxpr = jax.make_jaxpr(swapping("block"))(WEIGHT).jaxpr
    *_, last = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "optimization_barrier")
    assert any(value is last.outvars[0] for eqn in jaxpr.eqns for value in eqn.invars)


def test_on_a_cpu_a_loop_leaves_its_snapshots_where_a_plan_can_count_them():
    with pytest.warns(lowtide.LowtideWarning, match="already runs in host memory"):
        traced = jax.jit(swapping("loop")).trace(WEIGHT)
    assert "<host>" not in str(traced.jaxpr)
    actual = traced.lower().compile()(WEIGHT)
    assert_same(actual, jax.jit(plain("loop"))(WEIGHT))


def test_a_block_checks_the_hosts_room_and_jaxs_cap(monkeypatch):
    def trace(match):
        stand_in, warns = jax.default_device(jax.devices()[1]), pytest.warns(lowtide.LowtideWarning)
        with stand_in, warns, pytest.raises(lowtide.SwapError, match=match):
            jax.jit(swapping("block")).trace(WEIGHT)

    monkeypatch.setattr(pinned, "_granted", 0)
    with monkeypatch.context() as patch:
        patch.setattr(host, "free_bytes", lambda: X.nbytes)
        trace("of RAM free")
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "0")
    trace("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB to at least 1")


def test_the_disk_without_a_cpu_backend_is_refused_with_the_fix(tmp_path, monkeypatch):
    def only_cuda(**_):
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(jax, "local_devices", only_cuda)
    with pytest.raises(lowtide.SwapError, match="JAX_PLATFORMS=cuda,cpu"):
        jax.jit(swapping("loop", tmp_path)).trace(WEIGHT)
