"""The training step that `plan` and `verify` look at, as their options describe it."""

import argparse
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from lowtide.cli import keras_step, module_step, values
from lowtide.cli.loading import FORMS, load_model
from lowtide.cli.random_batch import Row
from lowtide.models.kinds import is_module, unwrapped
from lowtide.models.limit import limit
from lowtide.transforms.options import check_swap

TrainingStep = keras_step.KerasStep | module_step.ModuleStep

_RECOMPUTE: dict[str, Any] = {"all": True, "cheap": "cheap", "none": False}
_ROW = re.compile(
    r"(?:[(\[]?(?P<sizes>[1-9]\d*(?:[,x][1-9]\d*)*),?[)\]]?|(?=:))"
    r"(?::(?P<dtype>u?int(?:8|16|32|64)|float(?:16|32|64)|bfloat16|bool))?"
)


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
        help="without the batch size, such as 224,224,3 or 512:int32; once for each input. "
        "A PyTorch module also takes keywords, such as labels=512:int64",
    )
    add("--optimizer", metavar="NAME", help="default: the model's own, or adam")
    add("--loss", metavar="NAME", help="for Keras; default: the model's own, or one that suits it")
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
    """Load the model, and limit it."""
    check_swap(arguments.swap)
    shapes = arguments.input_shape
    chosen: TrainingStep
    with redirect_stdout(sys.stderr):  # what the user's module prints is no part of the answer
        model = load_model(arguments.model, input_shape=shapes[0].shape if shapes else None)
        if is_module(model):
            chosen = module_step.prepare(unwrapped(model), arguments)
            optimizer = chosen.optimizer
        else:
            chosen, optimizer = keras_step.prepare(model, arguments), None
    limit(
        chosen.model,
        arguments.budget,
        swap=arguments.swap,
        recompute=_RECOMPUTE[arguments.recompute],
        split=not arguments.no_split,
        optimizer=optimizer,
    )
    return chosen


def _row(text: str) -> Row:
    name, equals, shape = map(str.strip, text.rpartition("="))
    match = _ROW.fullmatch(re.sub(r"\s*([,x:()\[\]])\s*", r"\1", shape.lower()))
    if match is None or (equals and not name.isidentifier()):
        raise argparse.ArgumentTypeError(
            "give sizes without the batch size, such as 224,224,3 or 512:int32, or :int64 for one "
            f"number a row, not {text!r}"
        )
    sizes = re.split("[,x]", match["sizes"]) if match["sizes"] else []
    return Row(tuple(map(int, sizes)), match["dtype"], name)
