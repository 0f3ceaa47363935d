"""`checkpoint` on a backend with `blocks`, where a model's state has to leave the block's trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Backend
from lowtide.budget import Budget
from lowtide.models import cuts, kinds
from lowtide.models.keras.added_losses import AddedLosses
from lowtide.models.keras.call_state import masks_of, set_masks
from lowtide.models.keras.recurrent import loops_planned
from lowtide.models.keras.stateless import CarriedVariables
from lowtide.notices import Warner
from lowtide.runtime.loops.choices import Choice, traced_with
from lowtide.transforms.blocks import BlockPlanning
from lowtide.transforms.context import is_planning, planning
from lowtide.transforms.options import Options

# One block around a whole model would save nothing, so that is planned too.
_WHOLE_MODEL = Options(Budget("share", 1 / 3), split=False)
_AS_SCANS = Choice(repeats=1, keeps_kernels=True, is_deferred=True)


def traced_block(
    backend: Backend,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    owner: Any,
    options: Options | None,
    is_whole_model: bool,
    warn: Warner,
) -> Any:
    """Return the result of a call, with a gradient that is planned, or that runs all of it again.

    `owner` is the layer that the call belongs to, if any. `options` is None without a budget.
    """
    blocks = backend.needs(backend.blocks, "lowtide.checkpoint")
    if is_planning() or not blocks.may_differentiate():
        return fn(*args, **kwargs)
    # A Keras layer's state is carried by its variables, also in Keras's NNX mode.
    pure = backend.objects.purified(fn) if backend.objects and owner is None else None
    split = pure.split(args, kwargs) if pure else None
    call = partial(fn, *args, **kwargs)
    if pure and split:
        call = partial(pure.run, *split.args, **split.kwargs)
    is_strict = options is not None
    if options is None and is_whole_model:
        options = _WHOLE_MODEL
    variables, losses = CarriedVariables(backend), AddedLosses()
    outline: structure.Outline = None

    def traced() -> Any:
        nonlocal outline
        with (
            variables.holding() as state,
            losses.taken() as added,
            cuts.marked(kinds.descendants(owner)),
            planning(options is not None),
        ):
            leaves, outline = structure.flatten(call())
        return leaves, masks_of(leaves), state, added

    def with_scans() -> Any:
        """The block's Python has run by the time that it is planned, so it is traced only once."""
        assert options is not None
        with loops_planned():
            return traced_with(_AS_SCANS, options.recompute, traced)[0]

    plan = BlockPlanning(backend, options, warn, is_strict) if options else None
    swap = options.swap if options else None
    leaves, masks, state, added = blocks.checkpoint(
        with_scans if plan else traced, plan, swap, is_strict
    )
    set_masks(leaves, masks)
    variables.write(state)
    losses.restore(added, lambda loss, _: loss)
    result = structure.unflatten(outline, leaves)
    return split.finish(result) if split else result
