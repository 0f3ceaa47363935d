"""The Python loop that defines `scan`, and a network to roll out."""

import framework as fw
from helpers import numbers

from lowtide import structure

X = numbers(12, 6, 4)


def python_loop(f, init, xs=None, length=None, truncate=None, reverse=False, **_):
    carry, ys, order = init, [], -1 if reverse else 1
    for count, i in enumerate(range(length or structure.flatten(xs)[0][0].shape[0])[::order]):
        if truncate and count and count % truncate == 0:
            carry = structure.map_leaves(lambda c: c if c is None else fw.stop_gradient(c), carry)
        carry, y = f(carry, None if xs is None else fw.nest.map_structure(lambda x, i=i: x[i], xs))
        ys.append(structure.flatten(y))
    columns = zip(*(leaves for leaves, _ in ys[::order]), strict=True)
    stacked = [None if column[0] is None else fw.stack(column) for column in columns]
    return carry, structure.unflatten(ys[0][1], stacked)


def network(keras, *middle, width=4, hidden=8):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(hidden, "tanh"), *middle, keras.layers.Dense(width, "tanh")]
    return keras.Sequential([keras.Input((width,)), *layers])
