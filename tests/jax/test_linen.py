"""Flax Linen with Optax, against jax.jit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.training import train_state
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


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(DEPTH):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(WIDTH)(x))
            x = nn.Dropout(0.2, deterministic=not train)(jnp.tanh(x))
        return x


class State(train_state.TrainState):
    batch_stats: dict


def fresh():
    variables = Net().init(jax.random.key(0), X[:1], train=False)
    return State.create(apply_fn=Net().apply, tx=OPTIMIZER, **variables)


def step_with(wrap):
    def step(state, x, key, repeats):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(key, state.step)}
            y, new = wrap(state.apply_fn)(variables, x, True, rngs=rngs, mutable="batch_stats")
            return sum(loss_of(y) for _ in range(repeats)), new

        (value, new), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, **new), value

    return step


def train(step):
    state, losses = fresh(), []
    for _ in range(STEPS):
        state, loss = step(state, X, jax.random.key(1), 1)
        losses.append(loss)
    return state.params, state.batch_stats, state.opt_state, losses


@pytest.fixture(scope="module")
def expected():
    return train(jax.jit(step_with(lambda fn: fn), static_argnums=3))


def test_function_with_a_donated_state_and_a_static_number(expected):
    planned = lowtide.function(step_with(lambda fn: fn), "min", donate_argnums=0, static_argnums=-1)
    assert_recomputes(planned, fresh(), X, jax.random.key(1), 1)
    assert_same(train(planned), expected)


@pytest.mark.parametrize("budget", [None, "min"])
def test_checkpoint_around_apply(expected, budget, capsys):
    step = jax.jit(step_with(lowtide.checkpoint(budget=budget)), static_argnums=3)
    assert_same(train(step), expected)
    if budget:
        assert_recomputed(capsys)
    else:
        assert_repeats_layers(step, fresh(), X, jax.random.key(1), 1)
