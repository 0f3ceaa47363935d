"""Runs the user's code under a recorder, and refuses what a graph would get wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch

from lowtide import structure
from lowtide.backends.torch import compiling, private
from lowtide.backends.torch.capture.leaves import Leaf
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.capture.sizes import is_symbolic
from lowtide.errors import LowtideError, TraceError
from lowtide.runtime.generators import draws_refused
from lowtide.runtime.patches import patched
from lowtide.runtime.scopes import setting
from lowtide.runtime.user_code import users_line

_NEEDS_A_VALUE = "it needs a tensor's values in Python, as .item() or a branch on a tensor does"
_PYTHON_IN_BACKWARD = "it has Python look at a gradient"
_REFUSED = (
    *((torch.Tensor, name, _NEEDS_A_VALUE) for name in ("tolist", "numpy", "__repr__", "data_ptr")),
    *((torch.Tensor, name, _PYTHON_IN_BACKWARD) for name in ("register_hook", "retain_grad")),
    (torch.nn.Module, "register_parameter", "it makes a parameter"),
)

active = ContextVar[Recorder | None]("recorder", default=None)


@contextmanager
def recording(recorder: Recorder, keeps_leaves: bool = False) -> Iterator[list[tuple[Leaf, Leaf]]]:
    """Record one pass. Any failure is raised as TraceError. Nothing real has changed afterwards.

    The list then has each real leaf as it was before and after, which with `keeps_leaves` has to be
    the same.
    """
    pairs: list[tuple[Leaf, Leaf]] = []
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (owner, name, _refusal(reason)) for owner, name, reason in _REFUSED
    ]
    hooks.append((torch.nn.Module, "__call__", recorder.scopes.around_call))
    hooks += [
        (torch.Tensor, "__setattr__", partial(_set_attribute, recorder)),
        (torch.Tensor, "requires_grad_", partial(_set_flag, recorder)),
        *recorder.optimizers.hooks(),
    ]
    if recorder.sizes:
        hooks += [(torch, name, partial(_from_data, recorder)) for name in ("tensor", "as_tensor")]
    try:
        with ExitStack() as stack:
            stack.callback(lambda: pairs.extend(recorder.leaves.restore()))
            for draws in recorder.draws.values():
                draws.begin()
                stack.callback(draws.end)
            # Autocast's copies of the weights must be neither real here nor fake later.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(draws_refused())
            with compiling.paused(), setting(active, recorder), patched(hooks), recorder:
                yield pairs
                recorder.builder.fuses |= compiling.is_wanted()
            for draws in recorder.draws.values():
                draws.commit()
        if keeps_leaves and any(a.grad is not b.grad or a[2] != b[2] for a, b in pairs):
            raise NotImplementedError("it sets a parameter's grad or requires_grad")
    except LowtideError:
        raise
    except Exception as error:
        raise TraceError(f"{_reason(error)}.{users_line(error)}") from error


def check_for_sharing(recorder: Recorder) -> Callable[[Sequence[torch.Tensor]], None]:
    """Return a check on a call's tensors, that no input which it changes shares its memory."""
    given, captured, written = recorder.given, recorder.captured, set(recorder.aliases.written)

    def check(arguments: Sequence[torch.Tensor]) -> None:
        tensors = dict(zip(given, arguments, strict=True)) | captured
        spans = {value: _span(tensor) for value, tensor in tensors.items() if tensor.numel()}
        for value in written.intersection(spans):
            start, end = spans[value]
            if sum(first < end and start < last for first, last in spans.values()) > 1:
                raise TraceError("it changes a tensor in place whose memory another tensor shares.")

    return check


def symbols_for(
    recorder: Recorder, tensors: Sequence[torch.Tensor], stays: Callable[[torch.Tensor], bool]
) -> list[torch.Tensor]:
    """Make the tensors inputs, and return what the code is to see: a fake, unless one `stays`."""
    layouts = recorder.sizes.layouts if recorder.sizes else [None] * len(tensors)
    try:
        added = list(map(recorder.add_input, tensors, layouts))
    except NotImplementedError as error:
        raise TraceError(f"{error}.") from error
    recorder.given = [value for value, _ in added]
    pairs = list(zip(tensors, (fake for _, fake in added), strict=True))
    fixed = (size for real, fake in pairs if stays(real) for size in (*fake.shape, *fake.stride()))
    if any(map(is_symbolic, fixed)):
        raise TraceError("it collects a gradient in a tensor whose size varies.")
    return [
        real if stays(real) else fake.requires_grad_(real.requires_grad) for real, fake in pairs
    ]


def collects(tensor: Any) -> bool:
    """Whether `backward()` adds to this tensor's `grad`."""
    return bool(tensor.requires_grad and tensor.is_leaf)


def _set_attribute(
    recorder: Recorder, store: Callable[..., None], tensor: torch.Tensor, name: str, value: Any
) -> None:
    if name == "data":
        raise NotImplementedError("it assigns to a tensor's .data")
    if name in ("grad", "requires_grad"):
        recorder.leaves.note(tensor)
    store(tensor, name, value)


def _set_flag(
    recorder: Recorder, store: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    recorder.leaves.note(tensor)
    return store(tensor, *args, **kwargs)


def _from_data(recorder: Recorder, make: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor from sizes, which PyTorch's own function would turn into numbers."""
    leaves, outline = structure.flatten(data)
    if not any(map(is_symbolic, leaves)):
        return make(data, *args, **kwargs)
    numbers = structure.unflatten(outline, map(private.example_of, leaves))
    with private.modes_paused():
        example = make(numbers, *args, **kwargs)
    if is_symbolic(data) and make.__name__ == "as_tensor":  # Keras gives a number to `full` instead
        return torch.full((), data, dtype=example.dtype, device=example.device)
    return recorder.literal(example, structure.unflatten(outline, leaves))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (steps + 1) * tensor.element_size()


def _reason(error: Exception) -> str:
    if isinstance(error, private.NEEDS_VALUES):
        return f"{_NEEDS_A_VALUE} ({error.func})"
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return text if text.startswith(("it ", "a ")) else f"{type(error).__name__}: {text}"


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(reason)

    return refuse
