"""Equinox with Optax, against eqx.filter_jit."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_recomputed
from jax_libraries import (
    DEPTH,
    OPTIMIZER,
    STEPS,
    WIDTH,
    X,
    assert_recomputes,
    assert_repeats_layers,
    assert_same,
    loss_of,
)

import lowtide

KEY = jax.random.key(1)


def network(key):
    layers = []
    for each in jax.random.split(key, DEPTH):
        layers += [eqx.nn.Linear(WIDTH, WIDTH, key=each)]
        layers += [eqx.nn.BatchNorm(WIDTH, "batch", mode="batch")]
        layers += [eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.2)]
    return eqx.nn.Sequential(layers)


def fresh():
    model, state = eqx.nn.make_with_state(network)(jax.random.key(0))
    return model, state, OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))


def forward(model, state, x, key):
    def one(row, state, key):
        return model(row, state, key=key)

    keys = jax.random.split(key, len(x))
    return jax.vmap(one, (0, None, 0), (0, None), axis_name="batch")(x, state, keys)


def step_with(forward):
    def step(model, state, moments, x, key):
        def loss(model):
            y, new = forward(model, state, x, key)
            return loss_of(y), new

        (value, state), gradients = eqx.filter_value_and_grad(loss, has_aux=True)(model)
        updates, moments = OPTIMIZER.update(gradients, moments)
        return eqx.apply_updates(model, updates), state, moments, value

    return step


def train(step):
    carried, losses = fresh(), []
    for index in range(STEPS):
        *carried, loss = step(*carried, X, jax.random.fold_in(KEY, index))
        losses.append(loss)
    return carried, losses


@pytest.fixture(scope="module")
def expected():
    return train(eqx.filter_jit(step_with(forward)))


def test_function(expected):
    planned = lowtide.function(step_with(forward), "min", donate_argnums=(0, 1, 2))
    assert_recomputes(planned, *fresh(), X, KEY)
    assert_same(train(planned), expected)
    assert len(planned.plans) == 1


@pytest.mark.costly
def test_verify_leaves_the_state_usable():
    given = fresh()
    assert lowtide.verify(step_with(forward), *given, X, KEY).recomputed > 0
    assert_same(given, fresh())


@pytest.mark.parametrize("budget", [None, "min"])
def test_checkpoint_around_the_batch(expected, budget, capsys):
    step = eqx.filter_jit(step_with(lowtide.checkpoint(forward, budget)))
    assert_same(train(step), expected)
    if budget:
        assert_recomputed(capsys)
    else:
        assert_repeats_layers(step, *fresh(), X, KEY)


def test_checkpoint_of_a_module_inside_vmap(expected):
    step = step_with(lambda model, *rest: forward(lowtide.checkpoint(model), *rest))
    assert_same(train(eqx.filter_jit(step)), expected)


def test_a_budget_inside_a_vmap_with_batch_statistics_is_refused():
    step = step_with(lambda model, *rest: forward(lowtide.checkpoint(model, "min"), *rest))
    with pytest.raises(lowtide.UnsupportedError, match=r"axis 'batch' .* around the jax\.vmap"):
        train(eqx.filter_jit(step))


def test_a_model_can_hold_a_checkpointed_module():
    def gradients(wrap):
        model = eqx.nn.Sequential([wrap(eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, key=KEY))])
        return eqx.filter_jit(eqx.filter_grad(lambda m: loss_of(jax.vmap(m)(X))))(model)

    assert_same(gradients(lowtide.checkpoint), gradients(lambda module: module))


def test_a_modules_settings_are_static_and_a_bare_number_is_not():
    def step(layer, scale):
        return layer, scale * layer(X[0], key=KEY), "done"

    planned = lowtide.function(step)
    layers = [eqx.nn.Dropout(0.5), eqx.nn.Dropout(0.25), eqx.nn.inference_mode(eqx.nn.Dropout())]
    for layer in layers:
        for scale in (1.0, 2.0):
            assert_same(planned(layer, scale), eqx.filter_jit(step)(layer, scale))
    assert len(planned.plans) == len(layers)


def test_a_module_is_returned_from_the_program_that_many_shapes_share():
    planned = lowtide.function(lambda layer, x: (layer, x + 1), "1GB")
    for rows in range(1, 11):
        assert planned(eqx.nn.Dropout(0.5), X[:rows])[0] == eqx.nn.Dropout(0.5)
    assert len(planned.plans) < 10


def test_a_planned_method_is_explained():
    class Head(eqx.Module):
        weight: jax.Array

        @lowtide.function(static_argnums=1)
        def first(self, count):
            return self.weight[:count]

    assert_same(Head(X).first(2), X[:2])
    assert lowtide.explain(Head(X).first, 2).fits


def test_a_result_that_hides_arrays_is_refused():
    record = dataclasses.make_dataclass("Record", ["x"])
    for step in (lambda x: record(x), lambda x: lambda: x):
        with pytest.raises(TypeError, match="holds arrays, but is no pytree"):
            lowtide.function(step)(X)
