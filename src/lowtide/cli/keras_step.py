"""The training step of a Keras model, as the options of `plan` and `verify` describe it."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from lowtide import structure
from lowtide.cli import random_batch
from lowtide.cli.random_batch import Signature


@dataclass(frozen=True)
class KerasStep:
    """The step of `fit`, for a model that is compiled."""

    model: Any
    signature: Signature
    rows: int
    is_batch_fixed: bool

    def example(self, rows: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return random_batch.random_batch(self.model, self.signature, rows), {}

    def advising(self) -> AbstractContextManager[None]:
        """Add nothing, since the inputs have been checked against the model's own."""
        return nullcontext()

    def __str__(self) -> str:
        inputs = structure.flatten(self.signature.inputs)[0]
        shapes = ("x".join(map(str, (self.rows, *x.shape[1:]))) for x in inputs)
        losses = map(random_batch.loss_name, filter(None, structure.flatten(self.model.loss)[0]))
        parts = [type(self.model.optimizer).__name__, *dict.fromkeys(losses)]
        return f"{self.model.name} on {' and '.join(shapes)}, with {' and '.join(parts)}"


def prepare(model: Any, arguments: argparse.Namespace) -> KerasStep:
    """Build and compile a model, as far as it or the options ask for that."""
    if named := [row.name for row in arguments.input_shape if row.name]:
        raise ValueError(
            f"A Keras model's inputs go by their order. Leave {named[0]}= out of --input-shape."
        )
    signature = random_batch.signature(model, arguments.input_shape)
    fixed = random_batch.fixed_batch_size(model)
    if fixed and arguments.batch_size not in (None, fixed):
        raise ValueError(f"The model takes only batches of {fixed}. Leave --batch-size out.")
    optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
    if optimizer is None or arguments.optimizer or arguments.loss:
        loss = loss if optimizer else random_batch.usual_loss(model, signature)
        kept = {"jit_compile": model.jit_compile} if optimizer else {}
        model.compile(arguments.optimizer or optimizer or "adam", arguments.loss or loss, **kept)
    rows = arguments.batch_size or fixed or arguments.usual_rows
    return KerasStep(model, signature, rows, bool(fixed))
