"""Makes Keras traceable on PyTorch, where it reads tensors in Python and builds as it goes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lowtide.backends.protocol import Tracer
from lowtide.models.keras import private
from lowtide.runtime.patches import patched

Branch = Callable[[], Any]
Watch = Callable[[], AbstractContextManager[None]]
"""Makes a context that raises NotImplementedError if its block changes Python's state."""


def traceable(tracer: Tracer, watch: Watch) -> AbstractContextManager[None]:
    """Hook Keras's seeds, `cond`, names and building of variables, inside a `with` block."""
    sites = private.torch_sites()
    if sites is None:
        return patched([])
    return patched(
        [
            (*sites.generator, partial(_generator, tracer)),
            (*sites.rewording, lambda _: False),  # or a refusal's reason would be hidden
            *((*site, partial(_cond, tracer, watch)) for site in sites.conds),
            *((*site, partial(_untraced, tracer)) for site in sites.builders),
            *((*site, partial(_named, tracer)) for site in sites.named),
        ]
    )


def _generator(tracer: Tracer, plain: Callable[[Any], Any], seed: Any) -> Any:
    return plain(seed) if private.is_symbolic_run() else tracer.generator(private.torch_seed(seed))


def _named(
    tracer: Tracer, call: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with tracer.scope(owner, owner.name):
        return call(owner, *args, **kwargs)


def _untraced(tracer: Tracer, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return tracer.untraced(partial(build, *args, **kwargs))


def _cond(
    tracer: Tracer,
    watch: Watch,
    plain: Callable[..., Any],
    pred: Any,
    true_fn: Branch,
    false_fn: Branch,
) -> Any:
    """Trace both branches, as Keras does on other backends, and pick between their results."""
    keras = private.packages()[0]
    is_in_tensor = keras.ops.is_tensor(pred) or isinstance(pred, keras.Variable)
    if not is_in_tensor or private.is_symbolic_run():
        return plain(pred, true_fn, false_fn)
    is_false = keras.ops.logical_not(pred).reshape(())

    def results_of(branch: Branch, flag: Any) -> Any:
        with watch(), tracer.only_if(flag):
            return branch()

    def picked(if_true: Any, if_false: Any) -> Any:
        if if_true is if_false:
            return if_true
        first, second = (
            each.value if isinstance(each, keras.Variable) else each for each in (if_true, if_false)
        )
        are_tensors = keras.ops.is_tensor(first) and keras.ops.is_tensor(second)
        if not are_tensors or (first.shape, first.dtype) != (second.shape, second.dtype):
            raise NotImplementedError("a cond in it has branches with results of different types")
        # The other branch may have an infinite slope, which a gradient of zero does not cancel.
        if first.requires_grad or second.requires_grad:
            raise NotImplementedError("a gradient in it passes through a cond")
        return second.where(is_false, first)

    results = results_of(true_fn, ~is_false), results_of(false_fn, is_false)
    return keras.tree.map_structure(picked, *results)
