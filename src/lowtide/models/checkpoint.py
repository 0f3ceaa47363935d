"""`lowtide.checkpoint`."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from lowtide import backends
from lowtide.backends.protocol import Backend
from lowtide.budget import Budget, BudgetLike
from lowtide.models import jax_modules, kinds
from lowtide.models.keras.detect import has_symbols
from lowtide.models.keras.hooks import disguised
from lowtide.models.taped.call import PlannedCall
from lowtide.models.taped.layer_checkpoints import checkpointed_call, is_one_block, layer_count
from lowtide.models.torch.hooks import outside_compiler, uncompiled
from lowtide.models.traced_block import traced_block
from lowtide.notices import Warner
from lowtide.planning.search.stages import Recompute
from lowtide.runtime.user_code import unconverted
from lowtide.transforms.function import prevent_unwrapping
from lowtide.transforms.options import Options, SwapLike, check_options, decorator_arguments

# A model this small, called by another layer, is a block that its user has marked.
_LARGEST_BLOCK = 16

# Only a plan can be fused, so under torch.compile a block without a budget gets one too.
_AS_A_PLAN = Options(Budget("none"), saves=False)

# `checkpoint(block, budget)(x)` makes a new wrapper at every step, so plans are kept by block.
_planned: dict[tuple[int, str, Options], PlannedCall] = {}


@unconverted
@uncompiled
def checkpoint(
    fn: Callable[..., Any] | BudgetLike = None,
    budget: BudgetLike = None,
    *,
    swap: SwapLike = None,
    recompute: Recompute = True,
    split: bool = True,
) -> Any:
    """Make a block hold less memory under your own tape or jax.grad, with the same gradients.

    Without a budget the block keeps only its inputs and runs again in the backward pass; a whole
    model does so in segments. With one, it is traced and planned. As a decorator, write
    `@checkpoint` or `@checkpoint("200MB")`.

    Example:
        >>> import lowtide, tensorflow as tf
        >>> @lowtide.checkpoint
        ... def block(x):
        ...     return tf.square(tf.square(x))
        >>> x = tf.Variable(2.0)
        >>> with tf.GradientTape() as tape:
        ...     y = block(x)
        >>> float(tape.gradient(y, x))
        32.0

    Args:
        fn: A function, a method, a layer or a model, or a module of Flax NNX or Equinox.
        budget: The most that the block may add to its weights and inputs, in any form that
            `limit` takes.
        swap: Where residuals wait off the device: "host", "disk" or a folder. Without a budget,
            all of them do.
        recompute: Whether a plan may run operations again. "cheap" excludes convolutions and
            products. Any value but True needs a budget or `swap`.
        split: Whether large operations may run slice by slice, where that makes the budget
            reachable or the step quicker.

    Returns:
        A function with the same signature, or for a layer or a module one with the same weights.
    """
    target, budget = decorator_arguments("checkpoint", fn, budget, None)
    checked = check_options(budget, recompute, swap, split)
    options = None if budget is None and swap is None else checked
    if options is None and recompute is not True:
        raise ValueError(
            f"recompute={recompute!r} needs a budget or swap. Without them the whole block "
            "runs again."
        )
    warn = Warner()

    def run(backend: Backend, owner: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if backend.tapes is None:
            is_whole = _is_whole_model(owner)
            return traced_block(backend, call, args, kwargs, owner, options, is_whole, warn)
        if options is not None:
            return _planned_call(backend, owner or call, options)(call, owner, args, kwargs)
        model = owner if _is_whole_model(owner) else None
        if backend.eager and backend.eager.is_compiler_wanted() and is_one_block(model):
            return _planned_call(backend, owner or call, _AS_A_PLAN)(call, owner, args, kwargs)
        return checkpointed_call(backend.tapes, call, args, kwargs, split_by=model)

    def around_layer(layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(_backend_of(call, args, kwargs), layer, call, args, kwargs)

    @unconverted
    def decorate(fn: Callable[..., Any]) -> Any:
        if kinds.is_layer(fn):
            return kinds.kind_of(fn).twin(fn, around_layer)
        if jax_modules.is_module(fn):
            return jax_modules.twin(fn, decorate, key=options)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if has_symbols((args, kwargs)):
                raise TypeError(
                    "In a Functional model a function runs only once, as the model is built. "
                    "Checkpoint a layer or a nested model instead, or mark points with lowtide.cut."
                )
            backend = _backend_of(fn, args, kwargs)
            call = fn if backend.tapes is None else backend.tapes.convertible(fn)
            return run(backend, _layer_of_method(fn, args), call, args, kwargs)

        return prevent_unwrapping(disguised(outside_compiler(wrapper, fn), fn))

    return decorate if target is None else decorate(target)


def _backend_of(fn: Callable[..., Any], args: Any, kwargs: Any) -> Backend:
    """Return the backend of a call's tensors, or without any the one that `fn` uses."""
    name = backends.owner((args, kwargs))
    return backends.load(name) if name else backends.choose(backends.names_used_by(fn))


def _layer_of_method(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Return the layer that `fn` is a method of, whether bound or decorated in its class."""
    is_in_class = "." in getattr(fn, "__qualname__", "").rpartition("<locals>.")[2]
    owner = getattr(fn, "__self__", args[0] if args and is_in_class else None)
    return owner if kinds.is_layer(owner) else None


def _is_whole_model(owner: Any) -> bool:
    """Return whether it is a model that one block around everything would not help."""
    if not kinds.is_model(owner):
        return False
    return kinds.kind_of(owner).is_outermost(owner) or layer_count(owner) > _LARGEST_BLOCK


def _planned_call(backend: Backend, block: Any, options: Options) -> PlannedCall:
    """Return the plans for a layer or a function, which last as long as its object or its code."""
    if not kinds.is_layer(block):
        block = inspect.unwrap(block)
    block = getattr(block, "__self__", None) or getattr(block, "__code__", block)
    key = id(block), backend.name, options
    if key not in _planned:
        _planned[key] = PlannedCall(backend, options, counts_resident=False)
        weakref.finalize(block, _planned.pop, key, None)
    return _planned[key]
