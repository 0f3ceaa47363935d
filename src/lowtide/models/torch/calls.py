"""Calls a PyTorch module for which lowtide has data, but no line of the user's that calls it."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def signature_of(target: Any) -> inspect.Signature:
    """Return what a module or a function takes. Where Python cannot tell, that is anything."""
    try:
        return inspect.signature(getattr(target, "forward", target))
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def required_count(target: Any) -> int:
    """Return how many positional arguments a module or a function needs."""
    parameters = signature_of(target).parameters.values()
    return sum(each.kind in _POSITIONAL and each.default is each.empty for each in parameters)


def arguments_for(target: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spread a list or a dict over the parameters if it fits them, and else keep it whole."""
    signature = signature_of(target)
    forms: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((inputs,), {})]
    if isinstance(inputs, dict):
        forms.insert(0, ((), inputs))
    elif isinstance(inputs, list | tuple):
        forms.insert(0, (tuple(inputs), {}))
    for args, kwargs in forms:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return args, kwargs
    args, kwargs = forms[0]
    held = f"the keys {', '.join(map(repr, kwargs))}" if kwargs else len(args)
    raise ValueError(
        f"The model takes the inputs ({', '.join(signature.parameters)}), but the data has {held}. "
        "Give a list or a dict with one array for each."
    )


def float_type(tensors: Iterable[Any]) -> Any:
    """Return the dtype of the first real tensor, or None if there is none."""
    return next((each.dtype for each in tensors if each.is_floating_point()), None)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def in_eval_mode(modules: Iterable[Any]) -> Iterator[None]:
    """Have modules act as in eval mode inside a block, and then give each its own mode back.

    Only flags are set, since a module's own `train` may change its weights.
    """
    with ExitStack() as stack:
        for module in modules:
            settings: dict[str, Any] = {"training": False}
            if isinstance(module, sys.modules["torch.nn"].RNNBase):
                # cuDNN has no backward pass in eval mode, where dropout is all that differs.
                settings = {"training": True, "dropout": 0.0}
            for name, value in settings.items():
                if hasattr(module, name):  # a frozen script module has no mode
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
        yield
