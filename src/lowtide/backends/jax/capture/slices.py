"""Traces a loop over slices as one equation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowtide.backends.jax.jaxpr.equations import Equation, Flat, evaluate, outline
from lowtide.backends.jax.kernels.axes import resized
from lowtide.graph import MADE, Op, SliceLoop
from lowtide.graph.axes import Combine, Shape
from lowtide.runtime.slices import Span, Window, run_in_slices

_COMBINE = {"sum": jnp.add, "mean": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
_MODES = jax.lax.GatherScatterMode
_WORD = 32
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_INJECTIONS = 5


def loop_equation(op: Op, flat: Flat) -> Equation:
    """Return the equation for a loop. Equal loops share its body, and so compile once."""
    loop = op.loop
    assert loop is not None
    avals = tuple(flat.avals[value] for value in op.inputs)
    key = avals, _outline(loop, flat)
    if key not in flat.loops:

        def sliced(*arrays: Any) -> list[Any]:
            never, arrays = jax.lax.optimization_barrier((np.False_, arrays))
            return run_in_slices(loop, arrays, _Kit(flat, never))

        with jax.core.eval_context():
            (flat.loops[key],) = jax.make_jaxpr(jax.jit(sliced))(*avals).eqns
    return Equation(flat.loops[key], op.inputs, op.outputs, op.name)


def _outline(loop: SliceLoop, flat: Flat) -> Hashable:
    def line(op: Op) -> Hashable:
        if op.source == MADE:
            return op.kind, op.axis, op.inputs, op.outputs
        equation = flat.equations[op.source]
        return outline([equation], equation.inputs, ()), op.inputs, op.outputs

    return replace(loop, ops=()), tuple(map(line, loop.ops))


class _Kit:
    """`never` is a false flag that exists only once the loop's inputs do."""

    def __init__(self, flat: Flat, never: Any = np.False_) -> None:
        self._flat, self._never = flat, never

    def run(self, op: Op, inputs: Sequence[Any], shape: Shape) -> Sequence[Any]:
        if op.source == MADE:
            is_joined = op.kind == "concat"
            return [jax.lax.concatenate(inputs, op.axis) if is_joined else jax.lax.add(*inputs)]
        return self._with_params(op, inputs, resized(self._flat.equations[op.source].source, shape))

    def _with_params(self, op: Op, inputs: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        traced, numbers = self._flat.equations[op.source], iter(range(len(inputs)))
        operands = tuple(next(numbers) if isinstance(o, int) else o for o in traced.operands)
        source = traced.source.replace(params=params)
        outputs = tuple(range(len(inputs), len(inputs) + len(op.outputs)))
        values = evaluate([Equation(source, operands, outputs, "")], dict(enumerate(inputs)))
        return [values[value] for value in outputs]

    def draw(self, op: Op, inputs: Sequence[Any], shape: Shape, window: Window) -> Any:
        """Hash each element's position in the whole array, as threefry's `random_bits` does."""
        (result,) = self._flat.equations[op.source].outputs
        dtype, key = self._flat.avals[result].dtype, jax.random.key_data(inputs[0])
        before, length, after, start, rows = window
        lines, steps, places = jnp.indices((before, rows, after), np.uint32, sparse=True)
        row = _times_plus((jnp.zeros_like(lines), lines), length, steps + jnp.uint32(start))
        first, second = _threefry(key, *_times_plus(row, after, places))
        if dtype == np.uint64:
            return (first.astype(dtype) << _WORD | second.astype(dtype)).reshape(shape)
        return (first ^ second).astype(dtype).reshape(shape)

    def run_at(self, op: Op, inputs: Sequence[Any], shape: Shape, span: Span) -> Any:
        """Gather or scatter the elements that lie in this slice, and drop the others."""
        source: Any = self._flat.equations[op.source].source
        numbers, mode = source.params["dimension_numbers"], source.params["mode"]
        (piece, indices, *updates), axis = inputs, span.factor.axis
        indexed = numbers.scatter_dims_to_operand_dims if updates else numbers.start_index_map
        column, size = indexed.index(axis), source.invars[0].aval.shape[axis]
        # Where bounds are only promised, XLA clips a gather's indices and drops a scatter's.
        clips = mode == _MODES.CLIP or (mode == _MODES.PROMISE_IN_BOUNDS and not updates)
        positions = jnp.clip(indices[..., column], *((0, size - 1) if clips else (-1, size)))
        places, is_inside = span._replace(start=span.start.astype(indices.dtype)).places(positions)
        params = {**source.params, "indices_are_sorted": False, "unique_indices": False}
        given = [piece, indices.at[..., column].set(places), *updates]
        if updates:
            is_inside = jnp.expand_dims(is_inside, numbers.update_window_dims)
            given[2] = jnp.where(is_inside, updates[0], 0)
            return self._with_params(op, given, params)[0]
        (made,) = self._with_params(op, given, params)
        return jnp.where(jnp.expand_dims(is_inside, numbers.offset_dims), made, 0)

    def pad(self, op: Op, inputs: Sequence[Any], span: Span) -> Any:
        piece, axis = inputs[0], span.factor.axis
        literal = self._flat.equations[op.source].operands[1]
        padding = inputs[1] if isinstance(literal, int) else literal.val
        is_own = span.is_own(jax.lax.broadcasted_iota(np.int32, piece.shape, axis))
        return jnp.where(is_own, piece, jnp.asarray(padding, piece.dtype))

    def pack(self, mask: Any) -> Any:
        return jnp.packbits(mask, axis=-1)

    def unpack(self, bits: Any, length: int) -> Any:
        return jnp.unpackbits(bits, axis=-1, count=length).astype(bool)

    def reshape(self, array: Any, shape: Shape) -> Any:
        return jax.lax.reshape(array, shape)

    def broadcast(self, array: Any, shape: Shape) -> Any:
        return jnp.broadcast_to(array, shape)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def take(self, array: Any, axis: int, start: Any, rows: int) -> Any:
        return jax.lax.dynamic_slice_in_dim(array, start, rows, axis, allow_negative_indices=False)

    def take_nearest(self, array: Any, axis: int, start: Any, rows: int) -> Any:
        indices = jnp.clip(start + jnp.arange(rows, dtype=np.int32), 0, array.shape[axis] - 1)
        return jnp.take(array, indices, axis, mode="clip")

    def put(self, array: Any, axis: int, start: Any, piece: Any) -> Any:
        return jax.lax.dynamic_update_slice_in_dim(
            array, piece, start, axis, allow_negative_indices=False
        )

    def full(self, shape: Shape, dtype: str, value: float) -> Any:
        other, own = jnp.asarray(not value, dtype), jnp.asarray(value, dtype)
        return jnp.broadcast_to(jnp.where(self._never, other, own), shape)

    def combine(self, total: Any, part: Any, combine: Combine) -> Any:
        return _COMBINE[combine](total, part)

    def repeat(
        self, trips: int, step: Callable[[Any, list[Any]], list[Any]], carry: list[Any]
    ) -> list[Any]:
        # XLA would inline a single trip, and then merge it with the same work in other loops.
        end = jax.lax.optimization_barrier(np.int32(1)) if trips == 1 else np.int32(trips)
        result: list[Any] = jax.lax.fori_loop(np.int32(0), end, step, carry)
        return result


def _times_plus(number: tuple[Any, Any], factor: int, term: Any) -> tuple[Any, Any]:
    """Return `number * factor + term` in two words, high and low, since int64 may be off."""
    high, low = number
    word = jnp.full_like(low, np.uint32(factor))
    total = low * word + term
    return high * word + jax.lax.mulhi(low, word) + (total < term).astype(np.uint32), total


def _threefry(key: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Hash pairs of words with Threefry-2x32 in 20 rounds (Salmon et al., 2011).

    On a CPU, JAX's own primitive is a loop over whole arrays. That takes several times the memory
    and the time of these operations, which XLA fuses with their user.
    """
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    first, second = first + keys[0], second + keys[1]
    for injection in range(1, _INJECTIONS + 1):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            first += second
            second = (second << np.uint32(bits) | second >> np.uint32(_WORD - bits)) ^ first
        first += keys[injection % 3]
        second += keys[(injection + 1) % 3] + np.uint32(injection)
    return first, second
