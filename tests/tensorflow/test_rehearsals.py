"""The run that learns a step's sizes counts towards the budget, like the step itself."""

import framework as fw
import keras
import pytest
import tensorflow as tf
from helpers import assert_same, numbers

import lowtide
from lowtide.errors import LowtideWarning

ROWS, STEPS, UNITS = 1024, 40, 128


@pytest.mark.needs("allocator_meter")
@pytest.mark.parametrize("entry", ["function", "checkpoint"])
def test_a_first_step_keeps_the_budget_if_sizes_after_a_loop_depend_on_the_data(entry):
    layer, x = keras.layers.LSTM(UNITS), fw.constant(numbers(ROWS, STEPS, 4))
    layer.build(x.shape)

    def block(x):
        last = layer(x)
        return tf.reduce_sum(tf.sin(tf.boolean_mask(last, last[:, 0] > 0)))

    step = fw.with_gradients(block, [layer])
    expected, budget = step(x), 4 * ROWS * STEPS * UNITS * 4  # the gates alone
    if entry == "function":
        planned = fw.with_gradients(block, [layer], transform=lambda s: lowtide.function(s, budget))
    else:
        planned = fw.with_gradients(lowtide.checkpoint(block, budget=budget), [layer])
    with pytest.warns(LowtideWarning, match="boolean_mask"), lowtide.measure() as first:
        results = planned(x)
    assert_same(results, expected, 1e-4)
    assert first.added <= budget
