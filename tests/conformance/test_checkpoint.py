"""`checkpoint` without a budget, against the same code without it."""

import gc
import pickle
import weakref

import framework as fw
import keras
import pytest
from checkpoint_forms import (
    FORMS,
    X,
    built,
    decorated_call,
    decorated_layers,
    functional_model,
    functions,
    layers,
    methods,
    nested,
    replaced_call,
    sequential_model,
    step_of,
    through,
)
from helpers import (
    ROWS,
    WIDTH,
    added_by,
    assert_same,
    each_mode,
    hidden,
    numbers,
    sgd,
    state,
    unchanged,
)

import lowtide

pytestmark = pytest.mark.rotates


@pytest.mark.parametrize(
    ("form", "transform"),
    [(form, fw.as_usual) for form in FORMS]
    + [
        pytest.param(form, fw.traced, marks=pytest.mark.needs("tapes"))
        for form in (methods, layers, functional_model, decorated_call, nested)
    ],
)
@pytest.mark.sample(every=5)
def test_each_form_saves_memory_with_the_same_gradients(library, form, transform):
    body = built(library, 30)
    groups = [body[start : start + 5] for start in range(0, 30, 5)]
    reference = step_of(lambda x: through(body, x), body, transform)
    step = step_of(form(library, groups, lowtide.checkpoint), body, transform)
    assert_same(step(), reference())
    assert added_by(step).added < 0.65 * added_by(reference).added


@pytest.mark.parametrize("form", [functions, methods, layers, decorated_layers, replaced_call])
@pytest.mark.parametrize("arguments", [(), ("min",)], ids=["no_budget", "budget"])
def test_decorator_with_arguments(form, arguments):
    body = built(keras, 4)
    forward = form(keras, [body[:2], body[2:]], lowtide.checkpoint(*arguments))
    expected = step_of(lambda x: through(body, x), body)()
    assert_same(step_of(forward, body)(), expected)


def test_a_functional_model_with_skips_and_several_outputs(library):
    body, x = built(library, 6), library.Input((WIDTH,))
    early = through(body[:2], x)
    late = library.layers.Add()([through(body[2:5], early), early, early])
    model = library.Model(x, [early, late, body[5](late) * x])

    def step(model):
        return step_of(lambda x: sum(model(model(x)[2])), body)()

    assert_same(step(lowtide.checkpoint(model)), step(model))


def slope(forward, x):
    return fw.value_and_gradient(lambda x: fw.square(forward(x)), x)[1]


@each_mode
def test_second_order(transform):
    body = built(keras, 4)

    def penalty(wrap):
        forward = nested(keras, [[layer] for layer in body], wrap)
        return step_of(lambda x: slope(forward, x), body, transform)()

    assert_same(penalty(lowtide.checkpoint), penalty(unchanged))


@each_mode
def test_second_order_through_a_whole_model(transform):
    body = built(keras, 6)

    def penalty(wrap):
        forward = sequential_model(keras, body, wrap)
        return step_of(lambda x: slope(forward, x), body, transform)()

    assert_same(penalty(lowtide.checkpoint), penalty(unchanged))


@pytest.mark.parametrize(
    "mode",
    [
        "graph",
        "run_eagerly",
        pytest.param("jit_compile", marks=pytest.mark.needs("xla")),
        "limited",
        "whole_limited",
    ],
)
@pytest.mark.sample
def test_under_fit(library, mode):
    def fitted(wrap, limit):
        body = built(library, 4)
        form = sequential_model if "whole" in mode else layers
        model = form(library, [body[:2], [library.layers.BatchNormalization(), *body[2:]]], wrap)
        model.compile(sgd(library), "mse", **({mode: True} if mode[:3] in ("run", "jit") else {}))
        model = limit(model) if "limited" in mode else model
        model.fit(X, X, batch_size=ROWS // 2, shuffle=False, verbose=0)
        return state(model), step_of(model, [model])()

    limited = fitted(lowtide.checkpoint, lambda model: lowtide.limit(model, "min"))
    assert_same(limited, fitted(unchanged, unchanged))


def test_a_model_that_holds_checkpointed_layers_saves_as_if_it_did_not(library, tmp_path):
    def build(wrap):
        library.utils.set_random_seed(0)
        inner = library.Sequential([library.Input((WIDTH,)), *hidden(library, 2)])
        x = library.Input((WIDTH,))
        return library.Model(x, wrap(library.layers.Dense(1))(wrap(inner)(x)))

    model = build(lowtide.checkpoint)
    assert "lowtide" not in model.to_json()
    model.save(tmp_path / "model.keras")
    copies = (
        library.models.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
        pickle.loads(pickle.dumps(lowtide.checkpoint(model))),
        lambda x: model.predict(x, ROWS, 0),
    )
    assert_same([copy(X) for copy in copies], [build(unchanged)(X)] * len(copies))


@each_mode
def test_a_deleted_model_is_freed(library, transform):
    model = sequential_model(library, built(library, 4), lowtide.checkpoint)
    step_of(model, [model], transform)()
    weight = model.trainable_variables[0]
    reference = weakref.ref(fw.storage_of(weight))
    del model, weight
    for _ in range(3):
        gc.collect()
    assert reference() is None


def test_mistakes_are_explained(library):
    with pytest.raises(TypeError, match="Functional model"):
        lowtide.checkpoint(fw.sin)(library.Input((WIDTH,)))
    with pytest.raises(ValueError, match="needs a budget"):
        lowtide.checkpoint(fw.sin, recompute="cheap")
    with pytest.raises(TypeError, match="something to call"):
        lowtide.checkpoint(3, "1GB")


@each_mode
def test_a_block_that_calls_a_traced_function(transform):
    body = built(keras, 2)
    inner = fw.traced(lambda x: through(body, x))

    def step(wrap):
        return step_of(wrap(lambda x: fw.sin(inner(x))), body if fw.has("tapes") else (), transform)

    assert_same(step(lowtide.checkpoint)(), step(unchanged)())


@each_mode
def test_a_branch_inside_a_block(transform):
    first, second = body = built(keras, 2)

    def block(x):
        return fw.cond(fw.mean(x) > 0, lambda: first(x), lambda: second(x))

    def step(wrap, x):
        return fw.nest.flatten(step_of(wrap(block), body, transform)(x))

    for x in (X + 1, X - 1):
        assert_same(step(lowtide.checkpoint, x), step(unchanged, x))


@each_mode
def test_a_block_inside_a_loop(transform):
    body = built(keras, 2)

    def result(wrap):
        block = wrap(lambda x: through(body, x))
        return step_of(lambda x: fw.repeat(3, block, x), body, transform)()

    assert_same(result(lowtide.checkpoint), result(unchanged))


@each_mode
def test_the_jacobian_of_a_whole_model(transform):
    body = built(keras, 4)

    def jacobian(wrap):
        model = sequential_model(keras, body, wrap)
        return transform(lambda x: fw.jacobian(lambda x: model(x)[:, :2], x))(X[:3])

    assert_same(jacobian(lowtide.checkpoint), jacobian(unchanged))


@each_mode
@pytest.mark.parametrize("budget", [None, "min"])
def test_a_block_with_results_that_are_integers_or_none(transform, budget):
    def step(wrap):
        block = wrap(lambda x: (fw.sin(fw.sin(x)), fw.argmax(x), None))
        return fw.with_gradients(block, transform=transform)(X)

    assert_same(step(lowtide.checkpoint(budget=budget)), step(unchanged))


def two_layers(x, w):
    return fw.tanh(fw.tanh(x @ w) @ w)


@pytest.mark.parametrize(
    "fn",
    [
        lowtide.checkpoint(two_layers),
        lowtide.checkpoint(two_layers, budget="min"),
        pytest.param(
            lambda x, w: lowtide.scan(lambda h, _: (fw.tanh(h @ w), None), x, length=2)[0],
            marks=pytest.mark.needs("loops"),
        ),
    ],
    ids=["block", "planned block", "scan"],
)
def test_a_traced_function_that_is_differentiated_by_each_argument_in_turn(fn):
    x, w = numbers(8, 4), numbers(4, 4, seed=1)

    def gradients(fn):
        loss = fw.traced(lambda x, w: fw.total(fn(x, w)))
        by_x, by_w = (lambda x: loss(x, w), x), (lambda w: loss(x, w), w)
        return [fw.value_and_gradient(*each) for each in (by_x, by_w, by_x)]

    assert_same(gradients(fn), gradients(two_layers))
