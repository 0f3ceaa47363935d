"""Whether a model's loss for each row is free of all other rows, so that slices are exact."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from lowtide.models.accumulation.loss_terms import Term, weighed
from lowtide.models.accumulation.parts import rows_in, slices_itself
from lowtide.models.keras import detect, private
from lowtide.runtime.scopes import setting
from lowtide.runtime.user_code import unconverted
from lowtide.transforms.context import planning

_SUMS_OVER_ROWS = ("L1", "L2", "L1L2")


def changed_variables() -> list[str]:
    """Name the variables that the running trace has written so far, other than seeds and sums."""
    from lowtide.backends.tensorflow.accumulation import changed_so_far

    return changed_so_far()


def adds_joint_losses(model: Any) -> bool:
    """Return whether the last call added a loss that is not known to be a mean over rows."""

    def is_known(layer: Any) -> bool:
        # A `call` of the user's own may have added more than the regularizer's loss.
        regularizer = getattr(layer, "activity_regularizer", None)
        return (
            type(regularizer).__name__ in _SUMS_OVER_ROWS
            and detect.is_stock(regularizer, "__call__")
            and detect.is_stock(layer, "call")
        )

    return any(
        private.own_losses(layer) and not is_known(layer)
        for layer in (model, *private.sublayers(model, recursive=True))
    )


def exact_slices(model: Any, data: Any, sizes: Iterable[int]) -> Iterator[int]:
    """Yield each of `sizes` for which slices of a batch like `data` are shown to be exact."""
    from lowtide.backends.tensorflow import rows

    proven = _traced_losses(model, data, rows.ROWS)
    if not proven or rows.mixing_operation(proven):
        return

    @cache
    def holds_for(count: int) -> bool:
        return rows.is_the_same_for(count, _traced_losses(model, data, count), proven)

    whole = rows_in(data)
    for size in sizes:
        if all(holds_for(count) for count in (whole, size, whole % size) if count):
            yield size


def _traced_losses(model: Any, data: Any, rows: int) -> list[Any]:
    """Trace the forward pass and each row's loss for `rows` rows. Empty if that is impossible."""
    import tensorflow as tf

    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    if any(isinstance(leaf, tf.RaggedTensor) for leaf in leaves):
        return []
    terms: list[Term] = []

    def note(term: Term) -> int:
        terms.append(term)
        return 1

    @unconverted
    def losses(*tensors: Any) -> None:
        supply = iter(tensors)
        batch = tf.nest.map_structure(lambda leaf: None if leaf is None else next(supply), data)
        x, y, weights = detect.library(model).utils.unpack_x_y_sample_weight(batch)
        terms.clear()
        with weighed(model, note):
            model.compute_loss(x, y, model(x, training=True), weights)

    specs = [tf.TensorSpec([rows, *leaf.shape[1:]], leaf.dtype) for leaf in leaves]
    try:
        with private.seeds_restored(model), setting(slices_itself, True), planning():
            traced = tf.function(losses).get_concrete_function(*specs)
    except (ValueError, TypeError, tf.errors.OpError):  # the model wants its own number of rows
        return []
    tensors = (tensor for term in terms for tensor in term.tensors)
    return [tensor for tensor in tensors if getattr(tensor, "graph", None) is traced.graph]
