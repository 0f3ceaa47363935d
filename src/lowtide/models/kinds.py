"""The kinds of model that lowtide knows, and the look-up of an object's kind."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lowtide.models.keras import kind as keras_kind
from lowtide.models.protocol import Around, Layer, ModelKind
from lowtide.models.torch import kind as torch_kind

# Keras comes first, since on PyTorch its layers are modules too.
KINDS: list[ModelKind] = [keras_kind, torch_kind]


def is_layer(target: Any) -> bool:
    """Return whether `target` is a layer or a model of any kind."""
    return any(kind.is_layer(target) for kind in KINDS)


def is_model(target: Any) -> bool:
    """Return whether `target` is a whole model of any kind."""
    return any(kind.is_model(target) for kind in KINDS)


def is_module(target: Any) -> bool:
    """Return whether `target` is a module of PyTorch's, and no layer of Keras."""
    return is_layer(target) and kind_of(target) is torch_kind


def kind_of(layer: Layer) -> ModelKind:
    """Return the kind that a layer or a model belongs to."""
    for kind in KINDS:
        if kind.is_layer(layer):
            return kind
    raise TypeError(f"Expected a layer or a model, not {type(layer).__name__}.")


def descendants(layer: Layer | None) -> list[Layer]:
    """List the layers at any depth below a layer. None, a plain function's owner, has none."""
    return [] if layer is None else kind_of(layer).descendants(layer)


@contextmanager
def calls_wrapped(layers: Iterable[Layer], around: Around) -> Iterator[None]:
    """Send this thread's calls of layers of any kinds through `around`."""
    layers = list(layers)
    with ExitStack() as stack:
        for kind in KINDS:
            own = [layer for layer in layers if kind_of(layer) is kind]
            stack.enter_context(kind.calls_wrapped(own, around))
        yield


def unwrapped(layer: Layer) -> Layer:
    """Return the model inside any wrappers that only distribute or compile it."""
    return torch_kind.unwrapped(layer) if is_module(layer) else layer
