"""The table of axes, against the real operations run whole and in slices."""

import pytest
from axes_checks import assert_axes_hold
from jax import lax

CASES = {
    "broadcast": (lax.max, [(3, 1, 5), (1, 4, 5)], "a_c,_bc->abc"),
    "literal": (lambda x: x * 2.0, [(3, 4)], "ab->ab"),
    "function": (lax.tanh, [(3, 4)], "ab->ab"),
    "sum": (lambda x: lax.reduce_sum(x, (0, 2)), [(3, 4, 5)], "abc->b"),
    "minimum": (lambda x: lax.reduce_min(x, (1,)), [(3, 4)], "ab->a"),
    "product": (
        lambda q, k: lax.dot_general(q, k, (((3,), (3,)), ((0, 2), (0, 2)))),
        [(2, 3, 4, 5), (2, 6, 4, 5)],
        "bqhd,bkhd->bhqk",
    ),
    "spread": (lambda x: lax.broadcast_in_dim(x, (7, len(x), 5), (1, 2)), [(3, 1)], "a_->_a_"),
    "transpose": (lambda x: lax.transpose(x, (2, 0, 1)), [(3, 4, 5)], "abc->cab"),
    "reshape": (lambda x: x.reshape(len(x), 20, -1), [(3, 4, 5, 6)], "a__d->a_d"),
    "concatenation": (lambda a, b: lax.concatenate([a, b], 1), [(3, 4), (3, 5)], "a_,a_->a_"),
    "convolution": (
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
        [(3, 2, 6, 6), (4, 2, 3, 3)],
        "b___,____->b___",
    ),
    "unknown": (lax.cumsum, [(3, 4)], None),
}


@pytest.mark.parametrize("case", CASES)
def test_slices_along_each_labelled_axis_give_the_whole_result(case):
    assert_axes_hold("jax", *CASES[case])
