"""The training step that `plan` and `verify` look at, as their options describe it."""

import argparse
import re
import sys
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from lowtide import structure
from lowtide.cli import random_batch, values
from lowtide.cli.loading import FORMS, load_model
from lowtide.cli.random_batch import Row, Signature
from lowtide.devices.cards import Card
from lowtide.models.limit import limit
from lowtide.transforms.options import check_swap

_RECOMPUTE: dict[str, Any] = {"all": True, "cheap": "cheap", "none": False}
_ROW = re.compile(
    r"[(\[]?(?P<sizes>[1-9]\d*(?:[,x][1-9]\d*)*),?[)\]]?"
    r"(?::(?P<dtype>u?int(?:8|16|32|64)|float(?:16|32|64)|bool))?"
)


class TrainingStep(NamedTuple):
    model: Any
    """Compiled and limited."""
    signature: Signature
    rows: int
    card: Card | None = None

    def example(self, rows: int) -> tuple[Any, Any]:
        return random_batch.random_batch(self.model, self.signature, rows)

    def __str__(self) -> str:
        inputs = structure.flatten(self.signature.inputs)[0]
        shapes = ("x".join(map(str, (self.rows, *x.shape[1:]))) for x in inputs)
        losses = map(random_batch.loss_name, filter(None, structure.flatten(self.model.loss)[0]))
        parts = [type(self.model.optimizer).__name__, *dict.fromkeys(losses)]
        return f"{self.model.name} on {' and '.join(shapes)}, with {' and '.join(parts)}"


def add_arguments(parser: argparse.ArgumentParser, rows: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=FORMS)
    add("--batch-size", type=values.count(), metavar="N", help=f"default: {rows}")
    add(
        "--budget",
        type=values.budget,
        default="auto",
        help="such as 4GB, 50%% or min (default: auto, which is what the device has free)",
    )
    add(
        "--input-shape",
        type=_row,
        action="append",
        default=[],
        metavar="SHAPE",
        help="without the batch size, such as 224,224,3 or 512:int32; once for each input",
    )
    add("--optimizer", metavar="NAME", help="default: the model's own, or adam")
    add("--loss", metavar="NAME", help="default: the model's own, or one that suits its last layer")
    add("--swap", metavar="PLACE", help="let activations wait: host, disk or a folder")
    add(
        "--recompute",
        choices=_RECOMPUTE,
        default="all",
        help="what may run twice; cheap is no convolution or matrix product (default: all)",
    )
    add("--no-split", action="store_true", help="never run large operations in slices")
    parser.set_defaults(usual_rows=rows)


def prepare(arguments: argparse.Namespace) -> TrainingStep:
    check_swap(arguments.swap)
    shapes = arguments.input_shape
    with redirect_stdout(sys.stderr):  # what the user's module prints is no part of the answer
        model = load_model(arguments.model, input_shape=shapes[0].shape if shapes else None)
        signature = random_batch.signature(model, shapes)
    fixed = random_batch.fixed_batch_size(model)
    if fixed and arguments.batch_size not in (None, fixed):
        raise ValueError(f"The model takes only batches of {fixed}. Leave --batch-size out.")
    optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
    if optimizer is None or arguments.optimizer or arguments.loss:
        loss = loss if optimizer else random_batch.usual_loss(model, signature)
        kept = {"jit_compile": model.jit_compile} if optimizer else {}
        model.compile(arguments.optimizer or optimizer or "adam", arguments.loss or loss, **kept)
    recompute, split = _RECOMPUTE[arguments.recompute], not arguments.no_split
    limit(model, arguments.budget, swap=arguments.swap, recompute=recompute, split=split)
    return TrainingStep(model, signature, arguments.batch_size or fixed or arguments.usual_rows)


def _row(text: str) -> Row:
    match = _ROW.fullmatch(re.sub(r"\s*([,x:()\[\]])\s*", r"\1", text.strip().lower()))
    if match is None:
        raise argparse.ArgumentTypeError(
            f"give sizes without the batch size, such as 224,224,3 or 512:int32, not {text!r}"
        )
    return Row(tuple(map(int, re.split("[,x]", match["sizes"]))), match["dtype"])
