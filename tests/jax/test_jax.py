"""The JAX backend, against jax.jit."""

import re
import threading

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import added_by

import lowtide
from lowtide import backends
from lowtide.backends.jax.capture.compiler import Compiler
from lowtide.backends.jax.jaxpr.equations import flatten
from lowtide.backends.jax.private import visible_temporaries


def example(rows=256, width=32, depth=6):
    random = np.random.default_rng(0)
    weights = [random.normal(0, width**-0.5, (width, width)) for _ in range(depth)]
    params = [{"w": jnp.asarray(w, jnp.float32), "b": jnp.zeros(width)} for w in weights]
    return params, jnp.asarray(random.normal(size=(rows, width)), jnp.float32)


def dense(layer, x):
    return jnp.tanh(x @ layer["w"] + layer["b"])


def gradients_of(block):
    def loss(params, x):
        for layer in params:
            x = block(layer, x)
        return jnp.mean(x**2)

    return jax.value_and_grad(loss)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    leaves = backends.load("jax").steps.leaves
    for (path, a), (_, b) in zip(leaves(actual), leaves(expected), strict=True):
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6, err_msg=path)
        else:
            np.testing.assert_array_equal(a, b, err_msg=path)


def recomputing(fn, *args):
    planned = lowtide.function(fn, "min")
    report = lowtide.explain(planned, *args)
    assert report.recomputed > 0
    assert report.peak < report.plain_peak
    return planned


@pytest.mark.costly
def test_training_with_dropout_matches_jit():
    def step(params, x, key, rate):
        def loss(params):
            h = x
            for index, layer in enumerate(params):
                keep = jax.random.bernoulli(jax.random.fold_in(key, index), 0.8, h.shape)
                h = jnp.where(keep, dense(layer, h) / 0.8, 0)
            return jnp.mean(h**2)

        value, grads = jax.value_and_grad(loss)(params)
        params = jax.tree.map(lambda p, g: p - rate * g, params, grads)
        return params, jax.random.split(key)[0], {"loss": value}

    params, x = example(depth=4)
    key = jax.random.key(0)
    planned, plain = recomputing(step, params, x, key, 0.1), jax.jit(step)
    actual = expected = params, key
    for rate in (0.1, 0.2, 0.3):
        actual = planned(actual[0], x, actual[1], rate)
        expected = plain(expected[0], x, expected[1], rate)
        assert_same(actual, expected)
    assert len(planned.plans) == 1


@pytest.mark.parametrize("budget", ["min", "auto"])
def test_python_numbers_and_empty_gradients_as_results(budget):
    def step(params, x, count):
        by_count = jax.grad(lambda n: 1.0 * n, allow_int=True)(count)
        return gradients_of(dense)(params, x), count, 2.5, by_count

    args = (*example(), 3)
    assert_same(lowtide.function(step, budget)(*args), jax.jit(step)(*args))


def test_verify_takes_keys_and_numbers():
    def step(params, x, key, scale):
        return gradients_of(dense)(params, scale * x), jax.random.split(key)

    assert lowtide.verify(step, *example(), jax.random.key(0), 0.5).recomputed > 0


@pytest.mark.parametrize("outer", [jax.jit, jax.grad])
@pytest.mark.parametrize("budget", ["min", "50%", 1000])
def test_outer_transformations_are_right_and_warn(outer, budget):
    closed_over = []
    planned = lowtide.function(lambda x: jnp.sin(x * closed_over[-1]), budget)

    def fn(x):
        closed_over.append(x)
        return planned(x)

    with pytest.warns(lowtide.LowtideWarning, match="budget is not kept"):
        results = [outer(lambda x: fn(x))(x) for x in (0.5, 1.5)]
    assert_same(results, [outer(lambda x: jnp.sin(x * x))(x) for x in (0.5, 1.5)])


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (lambda x, n: x if x.sum() > 0 else -x, "if x.sum"),
        (lambda x, n: x[x > 0], "x > 0"),
        (lambda x, n: jnp.zeros(n), "jnp.zeros"),
        (lambda x, n: x[:n], ":n"),
    ],
)
def test_untraceable_code_names_its_line(step, text):
    with pytest.raises(lowtide.TraceError, match=rf'test_jax.py", line \d+\n.*{text}'):
        lowtide.function(step)(jnp.ones(3), 2)


def test_a_number_that_must_be_static_is_pointed_out():
    with pytest.raises(lowtide.TraceError, match="static_argnums or static_argnames"):
        lowtide.function(jnp.zeros)(2)


def test_disabling_jit_runs_the_python_and_warns():
    with jax.disable_jit(), pytest.warns(lowtide.LowtideWarning, match="budget is not kept"):
        assert lowtide.function(lambda x: -x if x < 0 else x)(jnp.array(-2)) == 2


def test_mutable_references_are_refused():
    state = jax.new_ref(jnp.zeros(3))
    with pytest.raises(lowtide.UnsupportedError, match=r"jax\.Ref"):
        lowtide.function(lambda x: x + state[...])(jnp.ones(3))


@pytest.mark.costly
def test_a_plain_step_that_the_compiler_fuses_far_below_its_estimate_is_not_refused():
    def energy(points):
        return jnp.sum(jnp.sqrt(jnp.sum((points[None] - points[:, None]) ** 2, -1) + 1))

    hessian = jax.jacfwd(jax.jacrev(energy))
    x = jnp.asarray(np.random.default_rng(0).normal(size=(60, 3)), "float32")
    with pytest.raises(lowtide.BudgetError) as refusal:
        lowtide.function(hessian, 1000)(x)
    assert_same(lowtide.function(hessian, refusal.value.minimum)(x), hessian(x))


def test_a_segments_reduction_takes_no_memory_that_the_compiler_does_not_report():
    x = jnp.ones((64, 256, 256))
    lowered = jax.jit(lambda x: x.sum(0)).lower(x)
    program = lowered.compile(visible_temporaries())
    assert added_by(lambda: program(x)).added < x.nbytes / 4


@pytest.mark.parametrize(
    ("axes", "summed"),
    [((0, 1, 2), "320,256"), ((1, 2), "4,80,256"), ((0, 2), None), ((2, 3), None), ((0,), None)],
)
def test_a_segment_merges_the_axes_of_a_column_sum(axes, summed):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8, 10, 256)), "float32")
    flat = flatten(jax.make_jaxpr(lambda x: x.sum(axes))(x))
    compiler = Compiler(flat.avals, jax.devices()[0])
    segment = compiler.compile(flat.equations, flat.arguments, flat.results, is_segment=True)
    np.testing.assert_allclose(segment.run(x)[0], x.sum(axes), atol=1e-3)
    shapes = set(re.findall(r"f32\[(320,256|4,80,256)\]", segment.compiled.as_text()))
    assert shapes == ({summed} if summed else set())


@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (80, 1), (96, 96)])
def test_the_workspace_of_a_convolution_without_padding_is_counted(channels, groups):
    def total(kernel, x):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout, groups)
        return jnp.sin(y).sum()

    given = jnp.ones((3, 3, channels // groups, channels)), jnp.ones((4, 40, 40, channels))
    planned = lowtide.function(jax.grad(total), "1GB", split=False)
    assert added_by(lambda: planned(*given)).added <= lowtide.explain(planned, *given).minimum


def test_a_layer_that_keras_cannot_compile_is_named():
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.RandomCrop(4, 4, name="crop")])
    model.add(keras.layers.GlobalAveragePooling2D())
    model.add(keras.layers.Dense(1))
    model.compile("sgd", "mse")
    with pytest.raises(lowtide.TraceError, match=r"crop: Keras cannot compile .* input pipeline"):
        lowtide.limit(model, "min").train_on_batch(np.ones((2, 8, 8, 1)), np.ones((2, 1)))


def test_segments_compile_off_the_callers_thread_and_keep_its_settings(monkeypatch):
    threads, compile_ = [], jax.stages.Lowered.compile

    def noted(*given):
        threads.append(threading.current_thread())
        return compile_(*given)

    with jax.enable_x64():
        arguments = jax.tree.map(lambda array: array.astype("float64"), example(rows=4096))
        step = gradients_of(dense)
        expected = jax.jit(step)(*arguments)
        monkeypatch.setattr(jax.stages.Lowered, "compile", noted)
        actual = lowtide.function(step, "min")(*arguments)
        assert_same(actual, expected)
    assert actual[0].dtype == "float64"
    assert threads.count(threading.current_thread()) < len(threads) / 2
