"""What the planner is told about kernels that are not XLA's own. They are traced, and never run."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_recomputed, assert_same
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental import rnn

import lowtide
from lowtide.backends.jax.capture.lowering import lower
from lowtide.backends.jax.jaxpr.equations import flatten, outline
from lowtide.backends.jax.kernels.arithmetic import flops
from lowtide.backends.jax.kernels.probes import convolution
from lowtide.devices.cards import named
from lowtide.graph import costs

H100 = named("H100").rates()


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(fn, *examples, rates=H100):
    """Each equation's primitive, with its arithmetic and what the planner sees."""
    flat = flatten(jax.make_jaxpr(fn)(*examples))
    graph = lower(flat, SimpleNamespace(rates=rates, on_cpu=False, shardings={}))
    return [
        SimpleNamespace(name=e.source.primitive.name, flops=flops(e.source), op=op)
        for e, op in zip(flat.equations, graph.ops, strict=True)
    ]


def heavy(fn, *examples, **options):
    return [each for each in lowered(fn, *examples, **options) if each.op.heavy]


def with_gradient(fn):
    def both(*arguments):
        result, pull = jax.vjp(fn, *arguments)
        return result, pull(result)

    return both


@pytest.mark.parametrize("form", ["dense", "kernel gradient", "depthwise"])
def test_a_convolution_on_a_cpu_costs_what_its_form_was_timed_at(form):
    timed = {"dense": 3e10, "kernel gradient": 1e10, "depthwise": 1e9}
    rates = replace(costs.CPU, bandwidth=1e30, launch=0, convolutions=timed)
    run, arithmetic = convolution(jax.devices()[0], form)
    (only,) = heavy(run, rates=rates)
    assert only.op.cost == pytest.approx(arithmetic / timed[form])


@pytest.fixture
def attention(monkeypatch):
    """cuDNN's attention, without its checks for a card."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    return cudnn.dot_product_attention


def test_fused_attention_costs_its_products(attention):
    qkv = [array(4, 8192, 16, 64)] * 3
    forward, backward = heavy(with_gradient(attention), *qkv)
    products = heavy(partial(jax.nn.dot_product_attention, implementation="xla"), *qkv)
    assert forward.flops == sum(product.flops for product in products)
    assert backward.flops == 2.5 * forward.flops
    assert forward.op.cost > forward.flops / named("H100").flops["bfloat16"]
    assert not forward.op.effect


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, 1024),
        ({"mask_type": cudnn.MaskType.CAUSAL}, 512),
        ({"mask_type": cudnn.MaskType.CAUSAL, "sliding_window_length": 128}, 128),
        ({"qkv_layout": "BNTH"}, 1024),
    ],
)
def test_fused_attention_pays_for_the_keys_that_a_query_sees(attention, options, keys):
    heads_first = "qkv_layout" in options
    q, kv = (array(2, n, 1024, 64) if heads_first else array(2, 1024, n, 64) for n in (8, 2))
    (kernel,) = heavy(partial(attention, **options), q, kv, kv)
    assert kernel.flops == 4 * 2 * 8 * 1024 * keys * 64


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_fused_dropout_runs_once_and_shares_no_program(attention, rate):
    block = jax.jit(lambda x: attention(x, x, x, dropout_rate=rate))
    flat = flatten(jax.make_jaxpr(lambda x: block(block(x)))(array(2, 128, 4, 64)))
    first, second = (e for e in flat.equations if "attention" in e.source.primitive.name)
    assert first.effect == second.effect == (rate > 0)
    outlines = {outline([e], e.inputs, e.outputs) for e in (first, second)}
    assert len(outlines) == (2 if rate else 1)


def test_a_loop_refuses_to_repeat_fused_dropout(attention):
    def loss(x):
        def step(h, _):
            return attention(h, h, h, dropout_rate=0.1), None

        return lowtide.scan(step, x, jnp.zeros(4))[0].sum()

    with pytest.raises(lowtide.UnsupportedError, match="would not do the same twice"):
        jax.eval_shape(jax.grad(loss), array(2, 128, 4, 64))


def test_a_fused_lstm_costs_its_products_and_its_steps(monkeypatch):
    sizes = SimpleNamespace(compute_rnn_workspace_reserve_space_sizes=lambda *_: (0, 64))
    monkeypatch.setattr(rnn, "gpu_rnn", sizes)
    count = rnn.get_num_params_in_lstm(32, 64, 1, False)
    state = array(1, 8, 64, dtype="float32")

    def layer(x, h, c, w):
        return rnn.lstm(x, h, c, w, jnp.full(8, 100), 32, 64, 1, 0.0, False)

    given = array(8, 100, 32, dtype="float32"), state, state, array(count, dtype="float32")
    forward, backward = heavy(with_gradient(layer), *given)
    assert forward.flops == pytest.approx(2 * 8 * 100 * 4 * 64 * (32 + 64), rel=0.03)
    assert backward.flops == 2 * forward.flops
    assert min(forward.op.cost, backward.op.cost) > 100 * H100.launch


def test_a_ragged_product_and_its_gradients_cost_what_xla_makes_of_them():
    def experts(x, w):
        return jax.lax.ragged_dot(x, w, jnp.full(8, 64))

    given = array(512, 256, dtype="float32"), array(8, 256, 128, dtype="float32")
    products = heavy(with_gradient(experts), *given)
    assert [product.flops for product in products] == [2 * 8 * 512 * 256 * 128] * 3
    counted = jax.jit(experts).lower(*given).compile().cost_analysis()["flops"]
    assert products[0].flops == pytest.approx(counted, rel=0.1)


def test_a_foreign_kernel_is_priced_as_a_product_of_its_arrays():
    given = array(4096, 1024), array(1024, 2048)
    (kernel,) = heavy(jax.ffi.ffi_call("anything", array(4096, 2048)), *given)
    (product,) = heavy(jnp.dot, *given)
    assert kernel.op.cost == pytest.approx(product.op.cost)


@pytest.mark.parametrize("factorize", [jnp.linalg.cholesky, jnp.linalg.eigh, jnp.linalg.inv])
def test_linear_algebra_grows_with_the_cube(factorize):
    small, large = (
        sum(each.op.cost for each in heavy(factorize, array(n, n, dtype="f4"), rates=costs.CPU))
        for n in (2048, 4096)
    )
    assert large > 6 * small > 0


def test_products_and_convolutions_run_at_their_dtypes_rate():
    def convolve(x, kernel):
        return jax.lax.conv(x, kernel, (1, 1), "SAME")

    for fn, shapes in (jnp.dot, [(8192, 8192)] * 2), (convolve, [(512, 512, 3, 3)] * 2):
        for dtype in "bfloat16", "float32":
            (kernel,) = heavy(fn, *(array(*shape, dtype=dtype) for shape in shapes))
            at_peak = kernel.flops / H100.by_dtype[dtype]
            assert at_peak < kernel.op.cost < 1.3 * at_peak


@pytest.mark.parametrize(("groups", "slowdown"), [(4, 1), (64, 4), (256, 16)])
def test_narrow_groups_leave_matrix_units_idle(groups, slowdown):
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)

    given = array(32, 256, 56, 56), array(256, 256 // groups, 7, 7)
    arithmetic = 2 * 32 * 256 * 56 * 56 * 49 * 256 // groups
    for by_dtype, factor in ({"bfloat16": 1.0}, slowdown), ({}, 1):
        rates = costs.Rates(1.0, np.inf, 0.0, 1.0, 1.0, by_dtype)
        kernels = heavy(with_gradient(convolve), *given, rates=rates)
        assert [kernel.op.cost for kernel in kernels] == [factor * arithmetic] * 3


def tiled_product(x, w, trips=None, **options):
    def kernel(x, w, out):
        def product():
            return jnp.dot(x[...], w[...])

        if trips is None:
            out[...] = product()
        else:
            zeros = jnp.zeros(out.shape, out.dtype)
            out[...] = jax.lax.fori_loop(0, trips(), lambda _, total: total + product(), zeros)

    def rows(width):
        return pl.BlockSpec((128, width), lambda i: (i, 0))

    return pl.pallas_call(
        kernel,
        array(x.shape[0], w.shape[1], dtype=x.dtype),
        grid=(x.shape[0] // 128,),
        in_specs=[rows(x.shape[1]), pl.BlockSpec(w.shape, lambda i: (0, 0))],
        out_specs=rows(w.shape[1]),
        **options,
    )(x, w)


def test_a_pallas_kernel_is_pure_and_costs_its_products_on_the_whole_grid():
    given = array(4096, 256), array(256, 512)
    (product,), (kernel,) = heavy(jnp.dot, *given), heavy(tiled_product, *given)
    assert kernel.op.cost == product.op.cost
    assert not kernel.op.effect
    (looping,) = heavy(partial(tiled_product, trips=lambda: 3), *given)
    assert looping.flops == 3 * product.flops
    estimate = pl.CostEstimate(flops=123, transcendentals=0, bytes_accessed=0)
    assert heavy(partial(tiled_product, cost_estimate=estimate), *given)[0].flops == 123


def doubled(x, printing=False):
    def kernel(x, out):
        if printing:
            pl.debug_print("here")
        out[...] = 2 * x[...]

    return pl.pallas_call(kernel, array(*x.shape, dtype=x.dtype))(x)


def test_a_pallas_kernel_without_products_is_light_and_one_that_prints_runs_once():
    (quiet,) = lowered(doubled, array(128, 128))
    (printing,) = lowered(partial(doubled, printing=True), array(128, 128))
    assert (quiet.op.heavy, quiet.op.effect, printing.op.effect) == (False, False, True)


@pytest.mark.costly
def test_pallas_kernels_are_recomputed(capsys):
    @jax.custom_vjp
    def layer(x, w):
        return tiled_product(x, w, interpret=True)

    layer.defvjp(lambda x, w: (layer(x, w), (x, w)), lambda xw, g: (g @ xw[1].T, xw[0].T @ g))

    @jax.grad
    def step(weights, x):
        for weight in weights:
            x = layer(x, weight)
        return jnp.mean(x**2)

    random = np.random.default_rng(0)
    weights = list(random.normal(0, 32**-0.5, (10, 32, 32)).astype("float32"))
    x = random.normal(size=(4096, 32)).astype("float32")
    planned = lowtide.function(step, "min", backend="jax")
    assert_same(planned(weights, x), jax.jit(step)(weights, x))
    assert_recomputed(capsys)
