"""The training step of a PyTorch module, as the options of `plan` and `verify` describe it."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lowtide import backends
from lowtide.cli.loading import suggestion
from lowtide.cli.random_batch import Row
from lowtide.errors import TraceError
from lowtide.models.torch import calls

_EXAMPLE = (
    "as in --input-shape 3,224,224 for images, --input-shape 512:int64 for tokens, or "
    "--input-shape labels=512:int64 for a keyword"
)
# The one needs a closure and the other sparse gradients, so neither fits a usual step.
_UNUSUAL_OPTIMIZERS = "Optimizer", "LBFGS", "SparseAdam"


@dataclass(frozen=True)
class ModuleStep:
    """A module's call and its backward pass."""

    model: Any
    inputs: Sequence[Row]
    """Each has a dtype."""
    optimizer: Any
    rows: int
    is_batch_fixed = False

    def example(self, rows: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _example(self.model, self.inputs, rows)

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Say of a call that fails whether other options could mend it."""
        try:
            yield
        except TraceError as error:
            if not _is_about_inputs(error.__cause__):
                raise TraceError(
                    f"{type(self.model).__name__} cannot be traced: {error}\nName a function "
                    "that returns the part of the model which can."
                ) from error
            raise ValueError(_refused(self.model, self.inputs, self.rows, error)) from error
        except RuntimeError as error:  # only a real run checks that dtypes go together
            if not _is_about_inputs(error) or backends.is_out_of_memory(error):
                raise
            raise ValueError(_refused(self.model, self.inputs, self.rows, error)) from error

    def __str__(self) -> str:
        name, optimizer = type(self.model).__name__, type(self.optimizer).__name__
        return f"{name} on {_shapes(self.inputs, self.rows)}, with {optimizer}"


def prepare(module: Any, arguments: argparse.Namespace) -> ModuleStep:
    """Put a module in training mode, and make its optimizer."""
    torch = sys.modules["torch"]
    if arguments.loss:
        raise ValueError(
            "--loss is for Keras models. To count a module's loss, have forward return it, and "
            "give the targets as one more --input-shape."
        )
    real = calls.dtype_name(calls.float_type(module.parameters()) or torch.get_default_dtype())
    inputs = [row._replace(dtype=row.dtype or real) for row in arguments.input_shape]
    _check_inputs(module, inputs)
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        _build(module, inputs)
    if any(each.is_meta for each in (*module.parameters(), *module.buffers())):
        if arguments.command != "plan":
            raise ValueError(
                f"{type(module).__name__} is on the meta device, so it has no values to compute "
                "with. Build it on a real device, or use lowtide plan."
            )
        _stand_in_for_weights(module)
    weights = [each for each in module.train().parameters() if each.requires_grad]
    if not weights:
        raise ValueError(
            f"{type(module).__name__} has no parameter that requires a gradient, so it has no "
            "training step. Call requires_grad_() on those that you train."
        )
    optimizer = _optimizer_class(arguments.optimizer or "adam")(weights)
    return ModuleStep(module, inputs, optimizer, arguments.batch_size or arguments.usual_rows)


def _check_inputs(module: Any, inputs: Sequence[Row]) -> None:
    signature = calls.signature_of(module)
    parameters = signature.parameters.values()
    known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes = f"{type(module).__name__}.forward takes ({', '.join(known) or '...'})"
    if not inputs:
        raise ValueError(f"{takes}, and declares no shapes. Give them, {_EXAMPLE}.")
    names = [row.name for row in inputs if row.name]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"--input-shape names {name} twice. Give it once.")
        # A forward with **kwargs would swallow a misspelt name, and the plan would lack its loss.
        if name not in known and (hint := suggestion(name, known, closeness=0.8)):
            raise ValueError(f"{takes}, and no {name}.{hint}")
    try:
        signature.bind(*(row for row in inputs if not row.name), **dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(
            f"{takes}, which the inputs do not match: {error}. Give one --input-shape for each, in "
            "that order or as NAME=SHAPE."
        ) from None


def _build(module: Any, inputs: Sequence[Row]) -> None:
    """Have lazy layers make their parameters."""
    args, kwargs = _example(module, inputs, 2)
    try:
        with sys.modules["torch"].no_grad():
            module(*args, **kwargs)
    except RuntimeError as error:
        raise ValueError(_refused(module, inputs, 2, error)) from error


def _stand_in_for_weights(module: Any) -> None:
    """Replace the tensors on the meta device by ones that a trace takes, with next to no memory."""
    torch, backend = sys.modules["torch"], backends.load("torch")
    eager = backend.needs(backend.eager, "lowtide plan")

    @cache  # tied weights stay tied
    def replacement(tensor: Any) -> Any:
        if tensor.dim() < 2:  # a linear layer picks its kernel by its bias's real strides
            plain = torch.zeros_like(tensor, device="cpu")
        else:
            plain = eager.stand_in(torch.empty(0, dtype=tensor.dtype), tensor.shape)
        if not isinstance(tensor, torch.nn.Parameter):
            return plain
        parameter = torch.nn.Parameter(plain, tensor.requires_grad)
        vars(parameter).update(vars(plain))
        return parameter

    for layer in module.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*layer.named_parameters(**own), *layer.named_buffers(**own)]:
            if tensor.is_meta:
                setattr(layer, name, replacement(tensor))


def _example(
    module: Any, inputs: Sequence[Row], rows: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments. Whole numbers are 0 or 1, which any embedding takes."""
    torch = sys.modules["torch"]
    generator, device = torch.Generator().manual_seed(0), next(module.parameters()).device

    def values(row: Row) -> Any:
        dtype, drawn = (
            getattr(torch, str(row.dtype)),
            torch.rand(rows, *row.shape, generator=generator),
        )
        return (drawn if dtype.is_floating_point else drawn.round()).to(device, dtype)

    args = tuple(values(row) for row in inputs if not row.name)
    return args, {row.name: values(row) for row in inputs if row.name}


def _optimizer_class(name: str) -> Any:
    optim = sys.modules["torch"].optim
    classes = {
        known: each
        for known, each in vars(optim).items()
        if isinstance(each, type) and issubclass(each, optim.Optimizer)
        if known not in _UNUSUAL_OPTIMIZERS
    }
    for known, each in classes.items():
        if known.lower() == name.lower():
            return each
    raise ValueError(f"--optimizer {name} is not one of {', '.join(sorted(classes))}.")


def _is_about_inputs(cause: BaseException | None) -> bool:
    """Whether it is an error that an eager call would raise too. A trace's own have subclasses."""
    return type(cause) in (RuntimeError, ValueError, TypeError, IndexError, AssertionError)


def _refused(module: Any, inputs: Sequence[Row], rows: int, error: Exception) -> str:
    dtypes = " and ".join(dict.fromkeys(str(row.dtype) for row in inputs))
    return (
        f"{type(module).__name__} fails on {_shapes(inputs, rows)}, of {dtypes}: {error}\n"
        f"Give each input's shape without the batch size, {_EXAMPLE}."
    )


def _shapes(inputs: Sequence[Row], rows: int) -> str:
    shapes = ("x".join(map(str, (rows, *row.shape))) for row in inputs)
    return " and ".join(f"{row.name} {x}".strip() for row, x in zip(inputs, shapes, strict=True))
