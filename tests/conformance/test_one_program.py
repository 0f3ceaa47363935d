"""A planned step in the form that it has on a GPU, run on the CPU."""

import framework as fw
import keras
import numpy as np
import pytest
from helpers import ROWS, assert_recomputed, assert_same, batch, compiled, precision, state

import lowtide
from lowtide.planning.barriers import Barrier
from lowtide.planning.segments import Segmenter
from lowtide.runtime.one_program import Stager

pytestmark = [pytest.mark.needs("xla"), pytest.mark.usefixtures("one_program")]


@pytest.fixture
def emitted(monkeypatch):
    """The instructions of each plan that became one program. Those in segments are None."""
    found, instructions, steps = [], Stager.instructions, Segmenter.steps

    def noting(self, plan):
        found.append(instructions(self, plan))
        return found[-1]

    monkeypatch.setattr(Stager, "instructions", noting)
    monkeypatch.setattr(Segmenter, "steps", lambda *given: found.append(None) or steps(*given))
    return found


def has_barriers(instructions):
    return any(isinstance(each, Barrier) for each in instructions)


def model(*middle, **options):
    noise = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1, name="dropout")
    return compiled(keras, *noise, *middle, depth=6, jit_compile=True, **options)


def trained(model):
    history = model.fit(*batch(3 * ROWS), ROWS, shuffle=False, verbose=0).history
    return history, state(model)


@pytest.fixture(scope="module")
def expected():
    return trained(model())


def test_fit_gives_the_plain_results(expected, emitted, capsys):
    assert_same(trained(lowtide.limit(model(), "min")), expected)
    assert_recomputed(capsys)
    assert None not in emitted
    assert has_barriers(emitted[-1])


@pytest.mark.parametrize("kind", ["loss scaling", "accumulation", "clipping"])
@pytest.mark.sample
@pytest.mark.costly
def test_updates_under_control_flow_are_part_of_the_program(kind, emitted):
    def fresh():
        options = {
            "accumulation": {"gradient_accumulation_steps": 2},
            "clipping": {"global_clipnorm": 0.1},
        }
        return model(optimizer=keras.optimizers.SGD(0.02, 0.9, **options.get(kind, {})))

    with precision(keras, "mixed_float16" if kind == "loss scaling" else "float32"):
        tolerance = 2e-2 if kind == "loss scaling" else 1e-4
        assert_same(trained(lowtide.limit(fresh(), "min")), trained(fresh()), tolerance)
    assert None not in emitted
    assert has_barriers(emitted[-1])


@pytest.mark.costly
def test_a_disk_is_used_only_if_one_program_does_not_fit(expected, emitted, tmp_path):
    least = lowtide.explain(model(), *batch(), budget="min").peak
    assert_same(trained(lowtide.limit(model(), least, swap=tmp_path)), expected)
    assert None not in emitted
    with lowtide.measure() as measured:
        results = trained(lowtide.limit(model(), "min", swap=tmp_path, recompute=False))
    assert_same(results, expected)
    assert emitted[-1] is None
    assert measured.swapped


@pytest.mark.costly
def test_the_minimum_counts_what_swapping_in_segments_reaches(tmp_path):
    staying = lowtide.limit(model(), "100%", recompute=False)
    swapping = lowtide.limit(model(), "100%", recompute=False, swap=tmp_path)
    minimum = lowtide.explain(swapping, *batch()).minimum
    assert minimum < lowtide.explain(staying, *batch()).minimum
    assert lowtide.explain(swapping, *batch(), budget=minimum).swapped_out


@pytest.mark.needs("host_memory")
def test_copies_to_the_host_are_inside_the_program(expected, emitted):
    import jax

    with jax.default_device(jax.devices()[1]), pytest.warns(UserWarning, match="in host memory"):
        results = trained(lowtide.limit(model(), None, swap="host"))
    assert_same(results, expected)
    assert {"swap_out", "swap_in"} <= {each[0] for each in emitted[-1]}


@pytest.mark.needs("strings")
def test_a_step_that_xla_cannot_take_whole_runs_in_segments_and_says_so(emitted):
    import tensorflow as tf

    weights = [tf.constant(np.eye(32, dtype="float32") * 0.9)] * 8

    def step(x):
        def loss(h):
            for weight in weights:
                h = tf.tanh(h @ weight)
            return tf.reduce_sum(h)

        value, gradient = fw.value_and_gradient(loss, x)
        return tf.strings.length(tf.strings.as_string(value, precision=0)), gradient

    x = tf.random.stateless_uniform((ROWS, 32), (1, 2))
    with pytest.warns(lowtide.errors.LowtideWarning, match="as one program.*AsString"):
        assert_same(lowtide.function(step, "70%", jit_compile=True)(x), step(x))
    assert emitted[-1] is None


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.sample
def test_a_pooling_after_a_relu_has_the_plain_gradient(padding):
    def trained(prepare):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Conv2D(8, 3, activation="relu") for _ in range(3)]
        layers.insert(2, keras.layers.MaxPooling2D((3, 2), 2, padding))
        model = keras.Sequential([keras.Input((21, 20, 3)), *layers])
        model.compile("sgd", "mse", jit_compile=True)
        x = np.random.default_rng(0).normal(size=(64, 21, 20, 3)).astype("float32")
        prepare(model).train_on_batch(x, np.ones((64, *model.output_shape[1:]), "float32"))
        return model.get_weights()

    assert_same(trained(lambda model: lowtide.limit(model, "min")), trained(lambda model: model))
