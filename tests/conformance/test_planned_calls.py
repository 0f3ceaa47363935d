"""`checkpoint` with a budget, and `limit` under a tape, against the plain gradient."""

import contextvars
import gc
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import framework as fw
import keras
import numpy as np
import pytest
from helpers import (
    ROWS,
    WIDTH,
    assert_recomputed,
    assert_same,
    each_mode,
    stack,
    state,
    unchanged,
)
from planned_calls import WIDE, X, added, each_planner, gradients, net

import lowtide

pytestmark = pytest.mark.rotates


def warning_under_a_tape(text):
    """Expect a warning where plans outlive a step. Elsewhere each new trace gets a new plan."""
    return pytest.warns(lowtide.LowtideWarning, match=text) if fw.has("tapes") else nullcontext()


@pytest.mark.sample
@each_planner
@pytest.mark.needs("allocator_meter")  # the process would also count the compiler
def test_one_call_keeps_its_budget(library, planned, capsys):
    model = net(library, depth=24)
    expected, budget = gradients(model), added(lambda: gradients(model)) // 2
    model = planned(model, budget)
    assert_same(gradients(model), expected)
    assert_recomputed(capsys)
    assert added(lambda: gradients(model)) <= budget


@pytest.mark.sample
@pytest.mark.costly
@each_planner
def test_a_deleted_model_is_freed(library, planned):
    model = planned(net(library))
    gradients(model, calls=2)
    weight = model.trainable_variables[0]
    references = weakref.ref(model), weakref.ref(fw.storage_of(weight))
    del model, weight
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.sample
@each_planner
def test_an_impossible_budget_changes_nothing_and_its_minimum_works(library, planned):
    def build():
        norm = library.layers.BatchNormalization()
        return net(library, lambda self, x: self.norm(x, training=True), norm=norm)

    model = build()
    before = state(model)
    with pytest.raises(lowtide.BudgetError) as caught:
        gradients(planned(model, 1000))
    assert caught.value.budget == 1000
    assert_same(state(model), before)
    model = planned(model, caught.value.minimum)
    assert_same(gradients(model), gradients(build()), 1e-3)
    if fw.has("allocator_meter"):
        assert added(lambda: gradients(model)) <= caught.value.minimum


@each_planner
def test_numbers_that_a_call_changes_change_on_every_call(planned):
    def alternate(self, x):
        self.turn = (self.turn + 1) % 3
        return x * (1 + self.turn)

    plain, model = (net(keras, alternate, depth=2, turn=0) for _ in range(2))
    model = planned(model)
    assert_same([gradients(model) for _ in range(5)], [gradients(plain) for _ in range(5)])


@pytest.mark.parametrize("what", ["regularizer", "keys", "set"])
@pytest.mark.sample
@each_planner
def test_changes_inside_other_objects_count(what, planned):
    penalty, options, skipped = keras.regularizers.L2(1e-6), {"a": True}, set()

    def between(self, x):
        return x * (1 + ("a" in options) + len(skipped)) + penalty(x)

    plain, model = net(keras, between, depth=2), planned(net(keras, between, depth=2))
    gradients(model)
    if what == "regularizer":
        penalty.l2 = 1e-5
    elif what == "keys":
        options["b"] = options.pop("a")
    else:
        skipped.add(1)
    assert_same(gradients(model), gradients(plain))


def test_closed_over_tensors_may_change_between_steps(library):
    body = net(library)

    def steps(wrap):
        found, scale = [], None
        block = wrap(lambda x: body(x * scale) * shift)

        def forward(given):
            nonlocal scale
            scale = given
            return block(WIDE)

        for value in (0.5, 2.0, 3.0):
            shift = fw.constant(value + 1)
            found.append(fw.with_gradients(forward, [body])(value * fw.ones([WIDTH])))
        return found

    assert_same(steps(lambda fn: lowtide.checkpoint(fn, "min")), steps(lambda fn: fn))


class Settings:
    scale = 1.0


config = types.ModuleType("config")
config.__file__, config.scale = __file__, 1.0


SCALE = 1.0


class Scaled(keras.layers.Layer):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.number, self.tensor, self.array = 1.0, fw.constant(1.0), np.ones(WIDTH, "float32")
        self.table, self._hidden = {"scale": 1.0}, [1.0]
        self.settings, self.activation = Settings(), fw.tanh

    def helper(self, x):
        return x * SCALE

    def call(self, x):
        x = keras.ops.multiply(x, self.array)
        x = x * self.number * self.tensor * self.table["scale"] * self._hidden[0]
        return self.activation(self.helper(x) * self.shared * self.settings.scale * config.scale)


@pytest.mark.costly
def test_python_state_counts_at_every_step(monkeypatch):
    model = stack(keras, Scaled(), depth=2)
    first, layer = model.layers[0], model.layers[2]
    limited = lowtide.checkpoint(model, "min")
    changes = {
        "nothing": lambda: None,
        "frozen": lambda: setattr(first, "trainable", False),
        "thawed": lambda: setattr(first, "trainable", True),
        "number": lambda: setattr(layer, "number", 0.9),
        "tensor": lambda: setattr(layer, "tensor", fw.constant(0.9)),
        "array": lambda: layer.array.fill(0.9),
        "table": lambda: layer.table.update({"scale": 0.9}),
        "private list": lambda: setattr(layer, "_hidden", [0.9]),
        "settings": lambda: setattr(layer.settings, "scale", 0.9),
        "function": lambda: setattr(layer, "activation", fw.sin),
        "class": lambda: monkeypatch.setattr(Scaled, "shared", 0.9),
        "global": lambda: monkeypatch.setitem(globals(), "SCALE", 0.9),
        "module": lambda: monkeypatch.setattr(config, "scale", 0.9),
    }

    def after(change):
        change()
        return gradients(limited, X), gradients(model, X)

    with warning_under_a_tape("again and again"):
        found = {name: after(change) for name, change in changes.items()}
    for name, (actual, expected) in found.items():
        assert_same({name: actual}, {name: expected})


@pytest.mark.parametrize("generator", [random, np.random], ids=["python", "numpy"])
@pytest.mark.sample
@each_planner
def test_random_numbers_drawn_in_python_are_not_frozen(library, generator, planned):
    def steps(model):
        generator.seed(1)
        return [gradients(model) for _ in range(3)]

    model = net(library, lambda self, x: x * (0.5 + generator.random()))
    expected = steps(model)
    with warning_under_a_tape("(?s)random.*not guaranteed"):
        assert_same(steps(planned(model)), expected)


@each_planner
def test_a_generator_of_the_users_own_is_not_frozen(planned):
    def steps(prepare):
        generator = np.random.default_rng(0)
        model = prepare(net(keras, lambda self, x: x * generator.uniform(0.5, 1.5), depth=1))
        return [gradients(model) for _ in range(3)]

    assert_same(steps(planned), steps(unchanged))


@pytest.mark.sample
@each_planner
def test_several_calls_inside_a_trace(library, planned):
    def step(model):
        return fw.with_gradients(lambda x: model(model(model(x))), [model], fw.traced)(WIDE)

    assert_same(step(planned(net(library))), step(net(library)))


@each_planner
def test_a_mistake_in_the_call_is_not_blamed_on_tracing(planned):
    model = planned(net(keras))
    with pytest.raises(ValueError, match="incompatible"):
        gradients(model, X)
    assert_same(gradients(model), gradients(net(keras)))


@each_mode
@pytest.mark.sample
@each_planner
def test_a_second_order_gradient_points_to_function(planned, transform):
    def penalty(model, transform):
        def squared_slope(x):
            return fw.square(fw.value_and_gradient(model, x)[1])

        return fw.with_gradients(squared_slope, [model], transform)(WIDE)

    expected, model = penalty(net(keras), fw.as_usual), planned(net(keras))
    with pytest.raises(lowtide.UnsupportedError, match=r"lowtide\.function"):
        penalty(model, transform)
    assert_same(penalty(model, lowtide.function("min")), expected)


@pytest.mark.sample
@each_planner
def test_a_call_that_is_traced_itself_is_planned_too(planned, capsys):
    inner = net(keras, depth=24)

    class Traced(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.built = inner, True

        def call(self, x):
            return fw.traced(lambda x: inner(x))(x)

    expected, budget = gradients(inner), 14 * ROWS * WIDTH * 4
    model = planned(Traced(), budget)
    assert_same(gradients(model), expected)
    assert_recomputed(capsys)
    if fw.has("allocator_meter"):
        assert added(lambda: gradients(model)) <= budget


@each_planner
def test_threads_share_a_model(planned):
    model = net(keras, depth=2)
    expected = fw.value_and_gradient(model, WIDE)
    model = planned(model)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: fw.value_and_gradient(model, WIDE), range(6)))
    assert_same(found, [expected] * 6)


GAIN = contextvars.ContextVar("gain", default=1.0)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_block_runs_again_with_the_context_variables_of_its_first_run(budget):
    def step(block):
        def forward(x):
            for gain in (2.0, 3.0):
                token = GAIN.set(gain)
                x = block(x)
                GAIN.reset(token)
            return x

        return fw.value_and_gradient(forward, fw.constant([0.5, 1.5]))

    def block(x):
        return fw.sin(x * GAIN.get())

    assert_same(step(lowtide.checkpoint(block, budget)), step(block))


@pytest.mark.parametrize("budget", [None, "1GB"])
def test_a_checkpointed_function_leaves_only_the_losses_of_its_last_call(library, budget):
    layer = library.layers.ActivityRegularization(l1=1.0)
    block = lowtide.checkpoint(lambda x: layer(x), budget)

    def losses(x):
        block(x)
        return fw.stack(layer.losses)

    for value in (1.0, 2.0, 3.0):
        found, gradient, _ = fw.with_gradients(losses)(value * fw.ones((1, 2)))
        assert_same((found, gradient), (fw.constant([2 * value]), fw.ones((1, 2))))
