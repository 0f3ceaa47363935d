"""Flax NNX with Optax, against nnx.jit."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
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
from processes import run_python

import lowtide

ROWS = X[:8]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))

    def twice(self, x):
        return self(self(x))


def fresh(wrap=lambda module: module):
    """A model whose last block shares its first one's kernel, and all else that a step changes."""
    rngs = nnx.Rngs(0)
    blocks = [Block(rngs) for _ in range(DEPTH)]
    blocks[-1].linear.kernel = blocks[0].linear.kernel
    model = nnx.Sequential(*map(wrap, blocks))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss")), nnx.Rngs(noise=1)


def step_with(forward=lambda model, x: model(x)):
    def step(model, optimizer, metrics, rngs, x):
        x += 0.1 * jax.random.normal(rngs.noise(), x.shape[1:])
        loss, gradients = nnx.value_and_grad(lambda m: loss_of(forward(m, x)))(model)
        optimizer.update(model, gradients)
        metrics.update(loss=loss)
        return loss

    return step


def train(step, objects):
    losses = [step(*objects, X) for _ in range(STEPS)]
    first, *_, last = objects[0].layers
    assert first.linear.kernel is last.linear.kernel
    return nnx.state(objects), losses


@pytest.fixture(scope="module")
def expected():
    return train(nnx.jit(step_with()), fresh())


@pytest.mark.parametrize("donated", [(), (0, 1, 2, 3)], ids=["kept", "donated"])
@pytest.mark.sample
def test_function(expected, donated):
    planned, objects = lowtide.function(step_with(), "min", donate_argnums=donated), fresh()
    snapshot = nnx.clone(objects)
    assert_recomputes(planned, *objects, X)
    assert_same(train(planned, objects), expected)
    assert len(planned.plans) == 1
    if not donated:
        assert_same(nnx.state(snapshot), nnx.state(fresh()))


@pytest.mark.costly
def test_verify_changes_no_state_and_compares_it():
    objects = fresh()
    checked = lowtide.verify(lowtide.function(step_with(), donate_argnums=(0, 1)), *objects, X)
    assert checked.recomputed > 0
    assert checked.compared > len(jax.tree.leaves(nnx.state(objects[:2])))
    assert_same(nnx.state(objects), nnx.state(fresh()))


def test_state_counts_once_if_it_is_donated_or_unchanged():
    def double(layer):
        layer.kernel[...] *= 2

    layer = nnx.Linear(512, 512, rngs=nnx.Rngs(0))
    steps = double, lowtide.function(double, donate_argnums=0), lambda layer: layer.bias[...] + 1
    peaks = [lowtide.explain(step, layer).plain_peak / layer.kernel[...].nbytes for step in steps]
    assert list(map(round, peaks)) == [2, 1, 1]


FORMS = {
    "function": lambda wrap, model, x: wrap(lambda m, h: m(h))(model, x),
    "method": lambda wrap, model, x: wrap(model.__call__)(x),
    "module": lambda wrap, model, x: wrap(model)(x),
}


@pytest.mark.parametrize(
    ("form", "budget"),
    [("function", None), ("function", "min"), ("method", None), ("module", "min")],
)
@pytest.mark.sample(every=2)
def test_checkpoint(expected, form, budget, capsys):
    step = step_with(partial(FORMS[form], lowtide.checkpoint(budget=budget)))
    assert_same(train(nnx.jit(step), fresh()), expected)
    if budget:
        assert_recomputed(capsys)
    else:
        assert_repeats_layers(nnx.jit(step), *fresh(), X)


@pytest.mark.parametrize("jit", [nnx.jit, lowtide.function])
def test_a_model_can_hold_checkpointed_modules(expected, jit):
    assert_same(train(jit(step_with()), fresh(lowtide.checkpoint)), expected)


def test_a_method_decorated_in_its_class_and_a_teacher_from_outside_the_gradient():
    teacher = Block(nnx.Rngs(1))
    teacher.eval()

    def outcome(wrap):
        class Student(Block):
            @wrap
            def distance(self, teacher, x):
                return jnp.mean((self(x) - teacher(x)) ** 2)

        student = Student(nnx.Rngs(0))
        return nnx.grad(lambda m: m.distance(teacher, ROWS))(student), nnx.state(student)

    assert_same(outcome(lowtide.checkpoint), outcome(lambda method: method))


@pytest.mark.parametrize(
    "make",
    [
        lambda block: partial(lowtide.function(Block.twice), block),
        lambda block: partial(lowtide.function(lambda x, *, m: m["m"].twice(x)), m={"m": block}),
        lambda block: lowtide.function(block.twice),
        lambda block: lowtide.function(partial(Block.twice, block)),
        lambda block: nnx.cached_partial(lowtide.function(Block.twice), block),
    ],
    ids=["argument", "keyword", "method", "partial", "cached partial"],
)
def test_every_way_to_pass_a_module_updates_it(make):
    block, plain = Block(nnx.Rngs(0)), Block(nnx.Rngs(0))
    planned = make(block)
    for _ in range(2):
        assert_same((planned(ROWS), nnx.state(block)), (plain.twice(ROWS), nnx.state(plain)))


def test_train_and_eval_are_followed():
    block, plain = Block(nnx.Rngs(0)), Block(nnx.Rngs(0))
    planned = lowtide.function(block)
    for switch in (Block.train, Block.eval, Block.train, Block.eval):
        switch(block)
        switch(plain)
        assert_same((planned(ROWS), nnx.state(block)), (plain(ROWS), nnx.state(plain)))
    assert len(planned.plans) == 2


def test_a_step_may_change_the_structure_and_return_objects():
    def step(block, x):
        block.mean = nnx.Intermediate(block(x).mean())
        block.eval()
        return block.norm, nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    block, plain = Block(nnx.Rngs(0)), Block(nnx.Rngs(0))
    block.itself, plain.itself = block, plain
    assert lowtide.explain(step, block, ROWS).fits
    assert not block.dropout.deterministic
    norm, new = lowtide.function(step)(block, ROWS)
    assert norm is block.norm
    assert block.dropout.deterministic
    assert_same(nnx.state((block, new)), nnx.state((plain, nnx.jit(step)(plain, ROWS)[1])))


def test_a_split_state_is_a_value_as_for_jax_jit():
    graphdef, state = nnx.split(Block(nnx.Rngs(0)))

    def step(state):
        block = nnx.merge(graphdef, state)
        return block(ROWS), nnx.state(block)

    assert_same(lowtide.function(step)(state), jax.jit(step)(state))
    assert_same(jax.jit(lowtide.checkpoint(step))(state), jax.jit(step)(state))
    assert_same(state, nnx.state(Block(nnx.Rngs(0))))


class Trainer:
    def __init__(self):
        self.model = Block(nnx.Rngs(0))

    def forward(self, x):
        return self.model(x)

    def gradient(self, x):
        return nnx.grad(lambda m: m(x).sum())(self.model)

    def update(self, x):
        nnx.update(self.model, {"linear": {"bias": x[0]}})


@pytest.mark.parametrize("name", ["forward", "gradient", "update"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda method, trainer: lowtide.function(lambda x: method(trainer, x)),
        lambda method, trainer: partial(lowtide.function(method), trainer),
        lambda method, trainer: jax.jit(partial(lowtide.checkpoint(method), trainer)),
    ],
    ids=["closure", "self", "checkpoint"],
)
def test_changing_a_model_that_is_not_given_is_refused(wrap, name):
    trainer = Trainer()
    with pytest.raises(lowtide.UnsupportedError, match=r"(?s)was not given.*as arguments"):
        wrap(getattr(Trainer, name), trainer)(ROWS)
    assert_same(nnx.state(trainer.model), nnx.state(Trainer().model))


def test_a_model_that_is_closed_over_is_never_stale():
    block = Block(nnx.Rngs(0))
    block.eval()
    planned = lowtide.function(lambda x: block(x))
    assert_same(planned(ROWS), block(ROWS))
    block.linear.bias[...] += 1
    with pytest.warns(lowtide.LowtideWarning, match="closes over a Block whose values"):
        assert_same(planned(ROWS), block(ROWS))
    assert len(planned.plans) == 1
    block.train()
    with pytest.raises(lowtide.UnsupportedError, match="was not given"):
        planned(ROWS)


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_that_are_references_are_refused(kind):
    block = nnx.with_vars(Block(nnx.Rngs(0)), **{kind: True})
    with pytest.raises(lowtide.UnsupportedError, match=r"nnx\.with_vars"):
        lowtide.function(Block.twice)(block, ROWS)


def test_a_deleted_model_is_freed():
    block, planned = Block(nnx.Rngs(0)), lowtide.function(Block.twice)
    planned(block, ROWS)
    alive = weakref.ref(block), weakref.ref(block.linear.kernel.get_raw_value())
    del block
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.costly
def test_neither_library_is_imported_for_a_user_who_has_not():
    run_python("""
        import sys, jax, lowtide
        lowtide.function(jax.numpy.sin)(1.0), jax.grad(lowtide.checkpoint(jax.numpy.sin))(1.0)
        assert not {"flax", "equinox"} & set(sys.modules)
    """)
