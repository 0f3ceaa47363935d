"""A recurrent layer's loop over its cell, with the results of Keras's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from lowtide import backends
from lowtide.budget import Budget
from lowtide.models.keras.scans import traceable_step
from lowtide.runtime.loops import choices
from lowtide.transforms import scan as loops
from lowtide.transforms.context import is_in_rolled_loop
from lowtide.transforms.options import Options
from lowtide.transforms.scan import Named

AUTO = Options(Budget("auto"))

Stock = Callable[..., Any]
"""The function of Keras that a hook stands in for."""
Results = tuple[Any, Any, Any]
"""The last output, all outputs in the order of the steps, and the last states."""


def replacing() -> choices.Loops | None:
    """Return the step's loops if a layer's own is to give way to a planned one."""
    found = None if is_in_rolled_loop() else choices.current()
    return found if found and found.may_replace("recurrent layers") else None


@dataclass(frozen=True)
class Recurrence:
    """How a layer goes through a sequence."""

    backend: str
    ops: Any
    tree: Any
    """These two have the functions of `keras.ops` and `keras.tree`."""
    go_backwards: bool
    return_sequences: bool
    zero_output_for_mask: bool
    for_shapes: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The scope for a run of the cell that only shows the shapes of its results."""

    def scan(self, step: Callable[..., Any], start: Named, xs: Any) -> tuple[Named, Named]:
        """Run a planned loop over the second axis of `xs`."""
        backend = backends.load(self.backend)

        def traceable(carry: Named, item: Any) -> Any:
            with traceable_step(backend):
                return step(carry, item)

        return loops.scan(backend, traceable, start, xs, AUTO, reverse=self.go_backwards, axis=1)

    def in_order_of_steps(self, ys: Any) -> Any:
        """Return the loop's stacked results with the batch first, in the order of its steps."""
        return self.ops.swapaxes(self.ops.flip(ys, 0) if self.go_backwards else ys, 0, 1)


def on_steps(how: Recurrence, cell: Stock, sequences: Any, states: Any, mask: Any) -> Results:
    """Run `cell(item, states)` on one step at a time."""
    ops, tree, is_jax = how.ops, how.tree, how.backend == "jax"

    def run_cell(item: Any, flat_states: list[Any]) -> tuple[Any, list[Any]]:
        given = tree.pack_sequence_as(states, flat_states)
        output, after = cell(item, given if is_jax else tuple(given))
        return output, tree.flatten(after)

    def masked_output(carry: Named) -> Any:
        """Keras's backends differ in what they take for the output of the step before."""
        if how.zero_output_for_mask:
            return zeros
        if not is_jax:
            return carry["output"]
        before = tree.pack_sequence_as(states, carry["states"])
        return before[-1][0] if tree.is_nested(before[0]) else before[0]

    def step(carry: Named, given: Any) -> tuple[Named, Named]:
        item, is_kept = given
        output, after = run_cell(item, carry["states"])
        if is_kept is not None:

            def choose(new: Any, old: Any) -> Any:
                return ops.where(ops.reshape(is_kept, (-1, *[1] * (len(new.shape) - 1))), new, old)

            output = tree.map_structure(choose, output, masked_output(carry))
            after = list(map(choose, after, carry["states"]))
        last = output if carries_output else None
        return {"states": after, "output": last}, {"y": output if how.return_sequences else None}

    # On TensorFlow, Keras too runs the cell once more for its output's shape, with any effects.
    with how.for_shapes():
        example, example_states = run_cell(sequences[:, 0], tree.flatten(states))
    zeros = tree.map_structure(ops.zeros_like, example)
    repeats_output = mask is not None and not (is_jax or how.zero_output_for_mask)
    # An output that is also a state need not be in every snapshot twice.
    twin = next(
        (i for i, each in enumerate(example_states) if each is example and mask is None), None
    )
    carries_output = repeats_output or not (how.return_sequences or twin is not None)
    start = {"states": tree.flatten(states), "output": zeros if carries_output else None}
    flags = None if mask is None else ops.cast(mask, "bool")
    carry, ys = how.scan(step, start, (sequences, flags))
    final = tree.pack_sequence_as(states, carry["states"])
    if not how.return_sequences:
        last = carry["output"] if twin is None else carry["states"][twin]
        return last, last, final
    outputs = tree.map_structure(how.in_order_of_steps, ys["y"])
    return tree.map_structure(lambda y: y[:, -1], outputs), outputs, final
