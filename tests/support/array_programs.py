"""A framework of a few NumPy operations, in which the slicing pass is tested without a real one."""

import math
import random

import numpy as np

from lowtide.graph import Graph, Op, Value, Work, axes, costs
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.slices import run_in_slices

_REDUCE = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}
_COMBINE = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
_SMOOTH = np.add, np.subtract, np.multiply, np.sin, np.tanh, np.exp
_PADDING = 3


def _noise(positions):
    return np.sin(positions * 12.9898) ** 2


def _is_kept(noise):
    return noise > 0.3


class Program:
    """Builds a graph, and computes each value as it goes. It is also the `Kit` for its loops."""

    def __init__(self, dtype="float64"):
        self.values, self.ops, self.inputs, self.arrays, self._kernels = [], [], [], [], []
        self._dtype, self._numbers = dtype, np.random.default_rng(0)

    def shape(self, value):
        return self.values[value].shape

    def input(self, *shape):
        self.inputs.append(self._value(self._numbers.normal(size=shape).astype(self._dtype)))
        return self.inputs[-1]

    def _value(self, array):
        self.values.append(Value(array.nbytes, array.shape, str(array.dtype)))
        self.arrays.append(array)
        return len(self.values) - 1

    def op(self, name, kind, labels, kernel, inputs, shape=None, **fields):
        """Add an operation. `kernel` takes the result's shape and then the inputs."""
        made = self._value(np.asarray(kernel(shape, *(self.arrays[value] for value in inputs))))
        given = [self.values[value] for value in inputs]
        cost = costs.seconds(kind, fields.get("work", Work()), given, self.values[-1:], costs.CPU)
        self.ops.append(
            Op(
                name,
                tuple(inputs),
                (made,),
                cost,
                kind,
                axes=labels,
                source=len(self.ops),
                **fields,
            )
        )
        self._kernels.append(kernel)
        return made

    def each(self, fn, *inputs, **fields):
        shapes = tuple(map(self.shape, inputs))
        labels = axes.elementwise(shapes, np.broadcast_shapes(*shapes))
        fields["smooth"] = fn in _SMOOTH
        return self.op(fn.__name__, "elementwise", labels, lambda _, *x: fn(*x), inputs, **fields)

    def einsum(self, equation, *inputs):
        shapes = tuple(map(self.shape, inputs))
        made = np.einsum(equation, *map(np.zeros, shapes)).shape
        sizes = dict(zip(filter(str.isalpha, equation), sum(shapes, ()), strict=False))
        work, labels = Work(2 * math.prod(sizes.values())), axes.einsum(equation, shapes, made)

        def kernel(_, *given):
            """Round in a way that depends on the shape, as real kernels do."""
            result = np.einsum(equation, *given)
            return result * (1 + 1e-15 * (hash(result.shape) % 997))

        return self.op(equation, "product", labels, kernel, inputs, work=work)

    def equal(self, x, peaks):
        return self.each(np.equal, x, peaks)

    def sign_of_gap(self, x, peaks):
        return self.each(np.sign, self.each(np.subtract, x, peaks))

    def unpooled(self, x, peaks):
        """Mark the elements of `x` that equal `peaks`, in an operation that returns no mask."""
        labels = axes.elementwise((self.shape(x), self.shape(peaks)), self.shape(x))
        return self.op("unpool", "match", labels, lambda _, x, y: 1.0 * (x == y), [x, peaks])

    def reduce(self, how, x, axis, keep=True):
        labels = axes.reduction(len(self.shape(x)), (axis,), keep, how)
        return self.op(
            how, "reduce", labels, lambda _, x: _REDUCE[how](x, axis, keepdims=keep), [x]
        )

    def reshaped(self, x, *shape):
        labels = axes.reshaped(self.shape(x), shape)
        return self.op("reshape", "view", labels, lambda shape, x: x.reshape(shape), [x], shape)

    def transposed(self, x, *order):
        made = tuple(self.shape(x)[axis] for axis in order)
        labels = axes.placed(self.shape(x), made, tuple(map(order.index, range(len(order)))))
        return self.op("transpose", "view", labels, lambda _, x: x.transpose(order), [x])

    def cumsum(self, x, axis):
        labels = axes.along((len(self.shape(x)),), (axis,))
        return self.op("cumsum", "opaque", labels, lambda _, x: x.cumsum(axis), [x])

    def bordered(self, x, axis, before, after):
        """Pad an axis with threes, or crop it where the numbers are negative."""
        shape = self.shape(x)
        wider = [
            (max(before, 0), max(after, 0)) if a == axis else (0, 0) for a in range(len(shape))
        ]

        def kernel(_, x):
            x = np.pad(x, wider, constant_values=_PADDING)
            return x.take(range(max(-before, 0), x.shape[axis] + min(after, 0)), axis)

        border = axes.Border(0, axis, before, after)
        labels = axes.along((len(shape),), (axis,))._replace(border=border)
        return self.op("border", "opaque", labels, kernel, [x])

    def triangle(self, x):
        (letters,) = axes.filled(len(self.shape(x))).outputs
        labels = axes.Axes((letters,), (letters,), by_position=letters[-2:])
        return self.op("triangle", "opaque", labels, lambda _, x: np.tril(x), [x])

    def ones(self, *shape):
        labels = axes.filled(len(shape))
        return self.op("ones", "view", labels, lambda shape: np.ones(shape, self._dtype), [], shape)

    def noise(self, *shape, stateful=False):
        def kernel(shape):
            return _noise(np.arange(math.prod(shape))).reshape(shape)

        labels = None if stateful else axes.filled(len(shape))
        return self.op("noise", "random", labels, kernel, [], shape, effect=stateful)

    def mask(self, *shape, stateful=False):
        return self.each(_is_kept, self.noise(*shape, stateful=stateful))

    def unknown(self, x, **fields):
        return self.op("flip", "opaque", None, lambda _, x: np.flip(x), [x], **fields)

    def step(self, *outputs, cotangents=()):
        graph = Graph(tuple(self.values), tuple(self.ops), tuple(self.inputs), outputs)
        return Sliceable(graph, costs.CPU, cotangents=cotangents)

    def results(self, graph):
        """Run a graph that has been made from this program's."""
        arrays = {value: self.arrays[value] for value in graph.inputs}
        for op in graph.ops:
            given = [arrays[value] for value in op.inputs]
            if op.loop:
                made = run_in_slices(op.loop, given, self)
            else:
                made = self.run(op, given, graph.values[op.outputs[0]].shape)
            arrays.update(zip(op.outputs, made, strict=True))
        return [arrays[value] for value in graph.outputs]

    def run(self, op, inputs, shape):
        made = np.asarray(self._kernels[op.source](shape, *inputs))
        assert made.shape == shape, op.name
        return [made]

    def draw(self, op, inputs, shape, window):
        before, length, after, start, rows = window
        positions = np.arange(before * length * after).reshape(before, length, after)
        return _noise(positions[:, start : start + rows]).reshape(shape)

    def run_at(self, op, inputs, shape, span):
        places = list(np.indices(shape))
        places[span.factor.axis] = span.positions(places[span.factor.axis])
        return np.where(places[-1] <= places[-2], inputs[0], 0)

    def pad(self, op, inputs, span):
        rows = np.indices(inputs[0].shape)[span.factor.axis]
        return np.where(span.is_own(rows), inputs[0], _PADDING)

    def pack(self, mask):
        return np.packbits(mask, axis=-1)

    def unpack(self, bits, length):
        return np.unpackbits(bits, axis=-1, count=length).astype(bool)

    reshape, broadcast = staticmethod(np.reshape), staticmethod(np.broadcast_to)

    def cast(self, array, dtype):
        return np.asarray(array).astype(dtype)

    def take(self, array, axis, start, rows):
        return array.take(range(start, start + rows), axis)

    def take_nearest(self, array, axis, start, rows):
        return array.take(range(start, start + rows), axis, mode="clip")

    def put(self, array, axis, start, piece):
        np.moveaxis(array, axis, 0)[start : start + piece.shape[axis]] = np.moveaxis(piece, axis, 0)
        return array

    def full(self, shape, dtype, value):
        return np.full(shape, value, dtype)

    def combine(self, total, part, combine):
        return _COMBINE[combine](total, part)

    def repeat(self, trips, step, carry):
        for trip in range(trips):
            carry = step(trip, carry)
        return carry


def attention(program, length=256, width=4, stateful=False):
    """Add causal attention with dropout and its backward pass. Returns the three gradients."""
    p, ones = program, program.ones(length, length)
    queries, keys, contents = (p.input(2, length, width) for _ in range(3))
    mask = p.each(np.greater_equal, p.cumsum(ones, 0), p.cumsum(ones, 1))
    scores = p.einsum("bqd,bkd->bqk", queries, keys)
    weights = p.each(np.multiply, p.each(np.exp, scores), mask)
    shares = p.each(np.divide, weights, p.reduce("sum", weights, 2))
    noise = p.mask(2, length, length, stateful=stateful)
    dropped = p.each(np.multiply, shares, noise)
    upstream = p.unknown(p.einsum("bqk,bkd->bqd", dropped, contents))
    of_dropped = p.einsum("bqd,bkd->bqk", upstream, contents)
    of_shares = p.each(np.multiply, of_dropped, noise, backward=True)
    mean = p.reduce("sum", p.each(np.multiply, of_shares, shares), 2)
    of_scores = p.each(np.multiply, p.each(np.subtract, of_shares, mean), shares)
    return (
        p.einsum("bqk,bkd->bqd", of_scores, keys),
        p.einsum("bqk,bqd->bkd", of_scores, queries),
        p.einsum("bqk,bqd->bkd", dropped, upstream),
    )


def random_step(seed):
    """Return a program on tensors of two or three axes, and a step of it with one cotangent."""
    rng, p = random.Random(seed), Program()
    sizes = [rng.choice([2, 5, 6, 12]) for _ in range(3)]
    sizes[2] = rng.choice(sizes)  # equal axes can be mistaken for one another
    full = tuple(sizes)
    small = [p.input(*full[:2], 1), p.input(full[0], 1, full[2]), p.input(1, *full[1:])]
    cotangent, large, results = small[2], [p.each(np.add, small[0], small[1])], []
    masks = []

    def any_of(pool):
        return rng.choice(pool[-3:] if rng.random() < 0.7 else pool)

    def add(kind, x, axis):
        if kind == 0:
            large.append(p.each(np.tanh, x, after=rng.choice([(), (rng.randrange(len(p.ops)),)])))
        elif kind in (1, 2):
            large.append(p.each(np.subtract, x, any_of(rng.choice([small, large]))))
        elif kind in (3, 4):
            small.append(p.each(np.sin, p.reduce(rng.choice(list(_REDUCE)), x, axis)))
        elif kind == 5:
            large.append(p.cumsum(rng.choice([x, p.ones(*full)]), axis))
        elif kind == 6:
            masks.append(rng.choice([*masks, p.mask(*full, stateful=rng.random() < 0.3)]))
            large.append(p.each(np.multiply, x, masks[-1], backward=rng.random() < 0.7))
        elif kind == 7:
            flat = p.reshaped(x, full[0] * full[1], full[2])
            large.append(p.reshaped(p.einsum("mk,kn->mn", flat, p.input(*full[2:] * 2)), *full))
        elif kind == 8:
            results.append(p.einsum(rng.choice(["abc,abd->cd", "abc,adc->bd"]), x, any_of(large)))
        elif kind == 9 and full[1] == full[2]:
            large.append(p.transposed(x, 0, 2, 1))
        elif kind == 10:
            pool = rng.choice([small, small, large])
            pool.append(p.unknown(any_of(pool), effect=rng.random() < 0.5))
        elif kind == 11:
            large.append(p.triangle(x))
        elif kind in (12, 13):
            shift(x, axis)
        elif kind == 14:
            peaks = p.reduce("max", x, axis)
            hits = rng.choice([p.unpooled, p.equal, p.sign_of_gap])(x, peaks)
            large.append(p.each(np.multiply, hits, p.unknown(p.each(np.sin, peaks))))

    def shift(x, axis):
        """Crop a row, work on the rest, and pad it again at either end. Or do the reverse."""
        sign, ends = rng.choice([-1, -1, 1]), [(0, 1), (1, 0)]
        x = p.bordered(x, axis, *(sign * rows for rows in rng.choice(ends)))
        other = p.bordered(any_of(large), axis, *(sign * rows for rows in rng.choice(ends)))
        x = p.each(np.subtract, x, rng.choice([other, p.mask(*p.shape(x)), p.input(*p.shape(x))]))
        x = rng.choice([lambda x: p.each(np.sin, x), p.triangle])(x)
        results.append(p.reduce(rng.choice(list(_REDUCE)), x, rng.randrange(3)))
        large.append(p.bordered(x, axis, *(-sign * rows for rows in rng.choice(ends))))

    for _ in range(rng.randint(3, 25)):
        add(rng.randrange(15), any_of(large), rng.randrange(3))
    results += [p.reduce("sum", large[-1], rng.randrange(3)), small[-1], any_of(small + large)]
    return p, p.step(*dict.fromkeys(results), cotangents=[cotangent][: seed % 2])
