"""The table of axes, against the real operations run whole and in slices."""

import pytest
import tensorflow as tf
from axes_checks import assert_axes_hold
from helpers import assert_same

import lowtide

CASES = {
    "broadcast": (tf.maximum, [(3, 1, 5), (4, 5)], "a_c,bc->abc"),
    "bias": (tf.nn.bias_add, [(3, 4), (4,)], "ab,b->ab"),
    "function": (tf.tanh, [(3, 4)], "ab->ab"),
    "sum": (lambda x: tf.reduce_sum(x, (0, -1)), [(3, 4, 5)], "abc->b"),
    "kept maximum": (lambda x: tf.reduce_max(x, 1, True), [(3, 4, 5)], "abc->a_c"),
    "mean": (lambda x: tf.reduce_mean(x, 1), [(3, 4)], "a_->a"),
    "softmax": (tf.nn.softmax, [(3, 4)], "a_->a_"),
    "product": (lambda a, b: tf.matmul(a, b, True, True), [(4, 3), (5, 4)], "km,nk->mn"),
    "batched": (tf.matmul, [(2, 1, 3, 4), (6, 4, 5)], "a_mk,bkn->abmn"),
    "einsum": (
        lambda q, k: tf.einsum("...qhd,...khd->...hqk", q, k),
        [(2, 3, 4, 5), (2, 6, 4, 5)],
        "bqhd,bkhd->bhqk",
    ),
    "diagonal": (lambda x: tf.einsum("ii->i", x), [(3, 3)], None),
    "transpose": (lambda x: tf.transpose(x, (2, 0, 1)), [(3, 4, 5)], "abc->cab"),
    "reshape": (lambda x: tf.reshape(x, (len(x), 20, -1)), [(3, 4, 5, 6)], "a__d->a_d"),
    "new axis": (lambda x: tf.expand_dims(x, 1), [(3, 4)], "ab->a_b"),
    "concatenation": (lambda a, b: tf.concat([a, b], -1), [(3, 4), (3, 5)], "a_,a_->a_"),
    "convolution": (
        lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"),
        [(3, 6, 6, 2), (3, 3, 2, 4)],
        "b___,____->b___",
    ),
    "pooling": (lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"), [(3, 6, 6, 2)], "b___->b___"),
    "unknown": (tf.cumsum, [(3, 4)], None),
}


@pytest.mark.parametrize("case", CASES)
def test_slices_along_each_labelled_axis_give_the_whole_result(case):
    assert_axes_hold("tensorflow", *CASES[case])


@pytest.mark.filterwarnings("ignore::lowtide.errors.LowtideWarning")
def test_a_tensor_of_unknown_rank_in_a_loop_gets_no_axes():
    def step(x):
        y = tf.py_function(lambda x: x, [x], x.dtype)

        def body(count, total):
            product = tf.einsum("abc,abd->cd", y, y)
            product.set_shape((4, 4))
            return count + 1, total + product

        return tf.while_loop(lambda count, _: count < 2, body, (0, tf.zeros((4, 4))))[1]

    x = tf.ones((2, 3, 4))
    assert_same(lowtide.function(step, "min")(x), step(x))
