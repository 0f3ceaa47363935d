"""A stock training step in three parts: counts for the batch, a slice's gradients, the update."""

from collections.abc import Callable, Sequence
from typing import Any

from lowtide import backends
from lowtide.models import training
from lowtide.models.hooks import replaced
from lowtide.models.loss_terms import Term, weighed


class Parts:
    """Each takes the whole batch, and holds all variables, so that each plan counts them."""

    def __init__(self, model: Any, around: Callable[[], Any]) -> None:
        self._model, self._around = model, around
        self._sums: dict[int, Any] = {}
        self._reached: set[int] = set()
        self.densifies = False
        """Whether a sparse gradient is added to a dense sum."""

    def prepare(self) -> None:
        import tensorflow as tf

        for weight in self._model.trainable_weights:
            if id(weight) not in self._sums:
                with tf.init_scope():
                    zeros = tf.zeros(weight.shape, _storage(weight).dtype)
                    self._sums[id(weight)] = tf.Variable(zeros, trainable=False)

    def counts(self, data: Any) -> list[Any]:
        """What the whole batch's terms are divided by. Only what leads to them is computed."""
        import tensorflow as tf

        def find(*tensors: Any) -> list[Any]:
            terms: list[Term] = []
            batch = tf.nest.pack_sequence_as(data, _filled(leaves, tensors), True)
            self._step(batch, lambda term: terms.append(term) or 1, lambda *_, **__: None)  # type: ignore[func-returns-value]
            return [term.count for term in terms if term.kind == "counted"]

        self._hold_variables()
        leaves = tf.nest.flatten(data, expand_composites=True)
        return backends.loops().results_only(find, list(filter(tf.is_tensor, leaves)))

    def gather(self, rows: int, size: int, data: Any, start: Any, counts: Sequence[Any]) -> Any:
        """Add the gradients of `rows` rows, in a batch whose other slices have `size`."""
        import tensorflow as tf

        def cut(leaf: Any) -> Any:
            part = None if leaf is None else leaf[start : start + rows]
            return (
                tf.ensure_shape(part, (rows, *leaf.shape[1:]))
                if isinstance(part, tf.Tensor)
                else part
            )

        def weigh(term: Term) -> Any:
            if term.kind == "counted":
                return tf.math.divide_no_nan(term.count, next(totals)) * (
                    training.rows_in(data) / rows
                )
            return tf.constant(
                training.rows_in(data) / rows if term.kind == "sum" else 1, tf.float64
            )

        def add(pairs: Any, **_: Any) -> None:
            for gradient, weight in pairs:
                if gradient is not None:
                    self._reached.add(id(weight))
                    self.densifies |= isinstance(gradient, tf.IndexedSlices)
                    self._add(self._sums[id(weight)], gradient, rows / size)

        totals = iter(counts)
        self._hold_variables()
        return self._step(tf.nest.map_structure(cut, data), weigh, add)

    def update(self, size: int, data: Any) -> None:
        self._hold_variables()
        model, share = self._model, size / training.rows_in(data)
        weights = model.trainable_weights
        gradients = [self._sums[id(w)] * share if id(w) in self._reached else None for w in weights]
        if weights:
            apply = model.optimizer.apply_gradients
            model.distribute_strategy.run(lambda: apply(list(zip(gradients, weights, strict=True))))
        self.clear()
        if training.is_legacy(model):
            model._train_counter.assign_add(1)

    def clear(self) -> None:
        import tensorflow as tf

        for total in self._sums.values():
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)

    def _step(self, data: Any, weigh: Callable[[Term], Any], apply: Callable[..., None]) -> Any:
        model, step = self._model, self._model.train_step
        with (
            self._around(),
            weighed(model, weigh),
            replaced(model.optimizer, "apply_gradients", lambda _, *a, **k: apply(*a, **k)),
        ):
            return (backends.loops().converted(step) if training.is_legacy(model) else step)(data)

    @staticmethod
    def _add(total: Any, gradient: Any, factor: float) -> None:
        import tensorflow as tf

        if isinstance(gradient, tf.IndexedSlices):
            total.scatter_add(tf.IndexedSlices(gradient.values * factor, gradient.indices))
        else:
            total.assign_add(gradient if factor == 1 else gradient * factor, read_value=False)

    def _hold_variables(self) -> None:
        import tensorflow as tf

        slots = self._model.optimizer.variables
        variables = *self._model.variables, *(slots() if callable(slots) else slots)
        for variable in (*variables, *self._sums.values()):
            tf.convert_to_tensor(variable.handle)


def _storage(weight: Any) -> Any:
    """Under mixed precision a weight shows another dtype than it has."""
    return getattr(weight, "_variable", weight)


def _filled(leaves: list[Any], tensors: Sequence[Any]) -> list[Any]:
    import tensorflow as tf

    supply = iter(tensors)
    return [next(supply) if tf.is_tensor(leaf) else leaf for leaf in leaves]
