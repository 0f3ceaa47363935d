"""`lowtide.scan` and `lowtide.microbatch`, which add what Keras keeps beside a tensor."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lowtide import backends, structure
from lowtide.budget import BudgetLike
from lowtide.errors import TraceError
from lowtide.models import kinds
from lowtide.models.keras import hooks, scans
from lowtide.models.keras.added_losses import AddedLosses
from lowtide.models.keras.detect import has_symbols
from lowtide.models.keras.scans import masked, with_masks
from lowtide.models.keras.stateless import CarriedVariables, carrying
from lowtide.models.taped.layer_checkpoints import checkpointed_call
from lowtide.notices import Warner
from lowtide.runtime.user_code import unconverted
from lowtide.runtime.variables import is_state
from lowtide.transforms import scan as loops
from lowtide.transforms.function import prevent_unwrapping
from lowtide.transforms.options import SwapLike, check_count, check_options
from lowtide.transforms.scan import Named


@unconverted
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    *,
    budget: BudgetLike = "auto",
    snapshots: int | None = None,
    truncate: int | None = None,
    swap: SwapLike = None,
) -> tuple[Any, Any]:
    """Run a loop whose gradient adds no more than a budget, by running some steps again.

    The results and gradients equal those of::

        carry, ys = init, []
        for x in xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, stack(ys)

    Example:
        >>> import lowtide, tensorflow as tf
        >>> rate = tf.Variable(2.0)
        >>> with tf.GradientTape() as tape:
        ...     last, seen = lowtide.scan(lambda h, _: (h * rate, h), 1.0, length=4, snapshots=2)
        >>> seen.numpy().tolist(), float(last), float(tape.gradient(last, rate))
        ([1.0, 2.0, 4.0, 8.0], 16.0, 32.0)

    Args:
        f: The step, from `(carry, x)` to `(carry, y)`. All three may be nested and may hold None.
        init: The first carry. Later ones keep its shapes and dtypes.
        xs: Inputs, whose first axis counts the steps. Without them, `x` is None.
        length: The number of steps, if there are no `xs`.
        reverse: Go through `xs` from its end. Each y stays in the place of its x.
        budget: The most that the loop and its gradient may add, in any form that `limit` takes.
        snapshots: Keep at most this many carries, and tape one step at a time.
        truncate: Stop the gradient after every so many steps, which changes it.
        swap: Where snapshots wait off the device: "host", "disk" or a folder.

    Returns:
        The final carry, and the stacked ys.
    """
    if not callable(f):
        raise TypeError(f"lowtide.scan needs a function f(carry, x) first, not {f!r}.")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse must be True or False, not {reverse!r}.")
    options = check_options(budget, True, swap)
    snapshots = None if snapshots is None else check_count("snapshots", snapshots)
    truncate = None if truncate is None else check_count("truncate", truncate)
    _refuse_symbols("scan", (init, xs))
    backend = backends.choose((init, xs), backends.names_used_by(f))
    step = backend.needs(backend.loops, "lowtide.scan").converted(f)
    settings = {"length": length, "snapshots": snapshots, "truncate": truncate, "reverse": reverse}
    return scans.scan(backend, step, init, xs, options, **settings)


@unconverted
def microbatch(fn: Callable[..., Any], size: int) -> Any:
    """Make a function or a layer run on slices of its batch, with the same gradients.

    A slice's activations are made again when its turn comes in the backward pass, so any loss on
    the whole result is exact. The results and gradients equal those of::

        concatenate([fn(x[start : start + size]) for start in range(0, len(x), size)])

    Example:
        >>> import lowtide, tensorflow as tf
        >>> square = lowtide.microbatch(tf.square, 2)
        >>> square(tf.range(5.0)).numpy().tolist()
        [0.0, 1.0, 4.0, 9.0, 16.0]

    Args:
        fn: A function, a layer or a model. Every tensor among its arguments is sliced along the
            first axis, and every result is joined along it.
        size: The rows in a slice. The last may have fewer.

    Returns:
        A function with the same signature, or for a layer a layer with the same weights.
    """
    if not callable(fn):
        raise TypeError(f"lowtide.microbatch needs something to call first, not {fn!r}.")
    size, warn = check_count("size", size), Warner()

    def around(layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return _sliced(call, args, kwargs, size, warn)

    if kinds.is_layer(fn):
        return kinds.kind_of(fn).twin(fn, around)
    return in_slices_of(fn, size, warn)


def in_slices_of(fn: Callable[..., Any], size: int, warn: Warner) -> Callable[..., Any]:
    """Return `microbatch(fn, size)` for a function, with the caller's warnings."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _sliced(fn, args, kwargs, size, warn)

    return prevent_unwrapping(hooks.disguised(wrapper, fn))


def _sliced(fn: Callable[..., Any], args: Any, kwargs: Any, size: int, warn: Warner) -> Any:
    """Run one call in slices: as a traced loop, or if that fails as one checkpoint a slice."""
    _refuse_symbols("microbatch", (args, kwargs))
    backend, losses = backends.choose((args, kwargs), backends.names_used_by(fn)), AddedLosses()
    framework = backend.needs(backend.loops, "lowtide.microbatch")
    arrays = framework.arrays

    def run(call: Callable[..., Any], traced: bool, variables: CarriedVariables) -> Any:
        def on_slice(carry: Named, part: Named) -> tuple[Named, Named]:
            its_args, its_kwargs = masked(part, "args"), masked(part, "kwargs")
            with (
                scans.traceable_step(backend),
                variables.holding(carry["variables"]) as state,
                losses.taken() as added,
            ):
                result = call(*its_args, **its_kwargs)
            rows = next(filter(framework.is_batch, structure.flatten(part)[0]))
            each_row = [arrays.fill_rows(arrays.sum(loss), rows) for loss in added]
            return {"variables": state}, {**with_masks("result", result), "losses": each_row}

        start = {"variables": variables.read()}
        batch = with_masks("args", args) | with_masks("kwargs", kwargs)
        carry, joined, changed = loops.in_slices(framework, on_slice, start, batch, size, traced)
        variables.write(carry["variables"])
        if changed is not None:
            paths = (v.path for v in variables.changed if is_state(v))
            warn_of_state(warn, layers_with_state([*changed, *paths]))
        losses.restore(joined["losses"], lambda each_row, _: arrays.mean(each_row))
        return masked(joined, "result")

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        tapes = backend.needs(backend.tapes, "lowtide.microbatch of code that cannot be traced")
        return checkpointed_call(tapes, fn, args, kwargs)

    try:
        return carrying(backend, partial(run, framework.converted(fn), True))
    except TraceError:
        if framework.eager_scan() is None:
            raise
    return carrying(backend, partial(run, checkpointed, False))


def layers_with_state(changed: Iterable[str]) -> list[str]:
    """Name the layers that own the variables with these names."""
    paths = (name.removesuffix(":0").rpartition("/") for name in changed)
    return list(dict.fromkeys(layer or name for layer, _, name in paths))


def warn_of_state(warn: Warner, layers: list[str]) -> None:
    """Warn that these layers, if there are any, now update themselves from each slice."""
    if layers:
        more = f" and {len(layers) - 5} more" if len(layers) > 5 else ""
        warn(
            "state",
            f"{', '.join(layers[:5])}{more}: a layer that updates itself in training, as "
            "BatchNormalization does, now does so from each micro-batch, so results differ from "
            "the whole batch's. A budget without micro-batches keeps them the same.",
        )


def _refuse_symbols(name: str, arguments: Any) -> None:
    if has_symbols(arguments):
        raise TypeError(
            f"lowtide.{name} cannot run on the tensors of a Functional model that is being built. "
            "Use it inside a layer's call."
        )
