"""Splits a call's arguments into tensors and everything else."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from lowtide import structure
from lowtide.backends.protocol import Call
from lowtide.backends.torch import compiling, private
from lowtide.runtime.cache_keys import ByIdentity, static_key
from lowtide.runtime.records import Records

_TRACED_STRIDES = "lowtide_strides"
_RECORDS = Records(
    leaves=(torch.Tensor, torch.dtype, torch.device),
    actors=(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
)


def bind(args: tuple[Any, ...], kwargs: dict[str, Any], donate: Sequence[int] = ()) -> Call:
    """Split a call into its tensors, each once, and a key for the rest. Numbers are static."""
    leaves, outline = structure.flatten((args, kwargs), opened)
    tensors: list[torch.Tensor] = []
    places: dict[int, int] = {}
    keys: list[Any] = []
    statics: dict[int, Any] = {}
    for index, leaf in enumerate(leaves):
        if not _is_array(leaf):
            keys.append((key := static_key(leaf),))
            # A program may keep `rebuild`, which must not keep a model alive.
            statics[index] = key if isinstance(key, ByIdentity) else leaf
            continue
        if id(leaf) not in places:
            places[id(leaf)] = len(tensors)
            tensors.append(leaf if isinstance(leaf, torch.Tensor) else torch.as_tensor(leaf.copy()))
        keys.append(places[id(leaf)])

    def rebuild(others: Sequence[Any]) -> Any:
        filled = (_held(statics[i]) if i in statics else others[key] for i, key in enumerate(keys))
        return structure.unflatten(outline, filled)

    kind = outline, tuple(keys), tuple(key_of(each) or _kind(each) for each in tensors), settings()
    return Call(kind, sizes_of(tensors), tensors, rebuild)


def sizes_of(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    """List the shapes, and then any unusual strides, which vary with them in `batch[:, :-1]`."""
    strides = (each.stride() for each in tensors if not _has_usual_strides(each))
    return (*(tuple(each.shape) for each in tensors), *strides)


def stand_in(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor with the memory of one element, which a trace takes for a dense one."""
    tensor = like.new_zeros(()).expand(shape)
    vars(tensor)[_TRACED_STRIDES] = torch.empty(shape, device="meta").stride()
    return tensor


def traced_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return vars(tensor).get(_TRACED_STRIDES) or tensor.stride()


def settings() -> Hashable:
    """Return a key for the global switches that change which operators a call runs."""
    cuda = torch.backends.cuda
    kinds = ["cpu", *([found.type] if (found := torch.accelerator.current_accelerator()) else [])]
    return (
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds),
        *(torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(torch.are_deterministic_algorithms_enabled(), private.has_global_hooks()),
        compiling.is_wanted(),
    )


def key_of(value: Any) -> Hashable:
    """Return what a trace takes from one of PyTorch's objects. None for any other."""
    if isinstance(value, torch.nn.Parameter | torch.nn.UninitializedBuffer):
        shape = None if torch.nn.parameter.is_lazy(value) else (sizes_of([value]), _kind(value))
        return ByIdentity(value), shape
    if isinstance(value, torch.optim.Optimizer):
        return ByIdentity(value), *(key_of(each) or ByIdentity(each) for each in updated_by(value))
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return ByIdentity(value)
    return value if isinstance(value, torch.dtype | torch.device | torch.memory_format) else None


def updated_by(value: Any) -> list[torch.Tensor]:
    groups = vars(value).get("param_groups", ()) if isinstance(value, torch.optim.Optimizer) else ()
    return [each for group in groups for each in group["params"]]


def on_accelerator(objects: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in objects if _is_array(each) and not (each.is_cpu or each.is_meta)]


def opened(value: Any) -> structure.Opened | None:
    """Take apart a record, a torch.Size, or what torch.max and the like return."""
    if isinstance(value, tuple) and type(value).__module__ in ("torch", "torch.return_types"):
        return structure.Opened({f"[{i}]": x for i, x in enumerate(value)}, type(value).__call__)
    return _RECORDS.opened(value)


def _is_array(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return is_numeric or (isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf))


def _held(static: Any) -> Any:
    return static.target() if isinstance(static, ByIdentity) else static


def _has_usual_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_contiguous()


def _kind(tensor: torch.Tensor) -> Hashable:
    flags: Hashable = tensor.requires_grad
    if tensor.requires_grad and tensor.is_leaf:
        flags = tensor.grad is None, private.has_hooks(tensor)
    layout = tensor.layout, _has_usual_strides(tensor)
    return type(tensor), tensor.dtype, tensor.device, layout, flags
