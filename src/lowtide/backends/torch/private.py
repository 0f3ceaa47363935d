"""All that lowtide uses of PyTorch's private interfaces. Each has a canary test."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frames
from torch._compile import _disable_dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Operator = Any
"""One overload of an operator, such as `torch.ops.aten.add.Tensor`."""

DispatchMode: Any = TorchDispatchMode
FakeTensor = fake_tensor.FakeTensor
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
modes_paused = _disable_current_modes
function_modes_paused = torch._C.DisableTorchFunction
symbolic_rules = enable_python_dispatcher
hidden_from_dynamo = _disable_dynamo
dynamo_callback, set_dynamo_callback = frames.get_eval_frame_callback, frames.set_eval_frame

_FRAME_COUNT = "set_fullgraph_compiled_frame_count"  # which PyTorch 2.11 does not have
_ALLOCATION = re.compile(r"= empty_strided\w*\(\(([\d, ]*)\), \([\d, ]*\), .*?torch\.(\w+)")


def fake_mode(environment: Any = None) -> Any:
    """Return a mode in which operators work out shapes, strides and dtypes, and no values.

    It refuses real tensors, so that a fake which has got out of a trace cannot spread silently.
    """
    mode = fake_tensor.FakeTensorMode(
        allow_non_fake_inputs=False, allow_fallback_kernels=False, shape_env=environment
    )
    if environment is not None:
        mode.cache_enabled = False  # to rebuild a symbolic result takes longer than to find it
    return mode


def fake_tensor_with(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a fake that only describes a tensor. That is quicker than asking a mode for one."""
    meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(_idle_mode(), meta, device)


_idle_mode = cache(fake_mode)


def shape_environment() -> Any:
    """Return a keeper of symbolic sizes and their guards, in which no size depends on values."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)


def open_size(environment: Any, example: int) -> Any:
    """Return a new symbolic integer, whose comparisons come out as they do for `example`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"size{example}")
    symbol = environment.create_symbol(example, source, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=example)


def guards_of(environment: Any) -> list[Any]:
    """List, as SymPy expressions, all that has been assumed of the symbolic sizes so far."""
    asserted = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    return [each.expr for each in (*environment.guards, *asserted)]


def expression_of(number: Any) -> Any:
    """Return a symbolic number as a SymPy expression, and a plain one as it is."""
    return number.node.expr if hasattr(number, "node") else number


def example_of(number: Any) -> Any:
    """Return what a number is for the sizes with which it is traced, without adding a guard."""
    return number.node.hint if hasattr(number, "node") else number


@contextmanager
def failures_unlogged() -> Iterator[None]:
    """Keep fake tensors and shape environments from logging the errors that they raise."""
    names = fake_tensor.__name__, "torch.fx.experimental.recording"
    before = {(logger := logging.getLogger(name)): logger.disabled for name in names}
    for logger in before:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, was_disabled in before.items():
            logger.disabled = was_disabled


def name_of(operator: Operator) -> str:
    return str(operator._schema.name.partition("::")[2])


def parameters_of(operator: Operator) -> list[Any]:
    """List the schema's arguments. Each has a `name`, a `default_value` and `is_write`."""
    return list(operator._schema.arguments)


def decomposed(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Run an operator that is written in terms of others. Return NotImplemented for any other."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return NotImplemented
    return operator._op_dk(key, *args, **kwargs)


def unfolds(*arguments: Any) -> bool:
    """Whether a convolution with these arguments gets a kernel that unfolds its input."""
    return "Slow" in str(torch._C._select_conv_backend(*arguments))


def version_of(tensor: torch.Tensor) -> int:
    """Return a count that grows whenever the tensor or a view of it is changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that its storage, dtype, shape and strides describe in full."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not value._is_zerotensor()
    )


def newest_node() -> int:
    """Return the number of the autograd node that this thread has made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """Return the number of the autograd node whose backward is running, or else None."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def will_run(node: Any) -> bool:
    """Whether the running backward pass goes on to that node."""
    return bool(torch._C._will_engine_execute_node(node))


def keeps_graph() -> bool:
    """Whether the running backward pass was started with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_transforming() -> bool:
    """Whether a transform of torch.func, forward-mode AD or another tracer is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or torch.compiler.is_exporting()
    )


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def hooks_on(tensor: torch.Tensor) -> Any:
    """Return the table into which hooks on a tensor's gradient will go. It outlives the tensor."""
    tensor.register_hook(print).remove()
    return tensor._backward_hooks


@contextmanager
def hooks_muted(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keep the hooks on these tensors' gradients from running."""
    tables = [(hooks, dict(hooks)) for each in tensors if (hooks := each._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in tables:
            hooks.update(entries)


@contextmanager
def versions_set(pairs: Sequence[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Give tensors the versions that they once had, inside a block."""
    tensors = tuple(tensor for tensor, _ in pairs if not tensor.is_inference())
    now = tuple(map(version_of, tensors))
    then = tuple(version for tensor, version in pairs if not tensor.is_inference())
    torch._C._autograd._unsafe_set_version_counter(tensors, then)
    try:
        yield
    finally:
        torch._C._autograd._unsafe_set_version_counter(tensors, now)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether any hook has been registered for all modules."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks or a wrapper make `step` more than what the optimizer's class does."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    step = vars(optimizer).get("step")
    is_wrapped = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    return bool(own or is_wrapped or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell a scheduler that its optimizer has stepped, or it warns that it came first."""
    vars(optimizer)["_opt_called"] = True


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    inner = getattr(module, "_orig_mod", module)
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        inner = module.module
    return module if inner is module else unwrapped(inner)


def skip_frames(fn: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling a function's own frames, but not those of its callees."""
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(fn.__code__, strategy)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def stop_counting_frames() -> None:
    """Keep a running call with fullgraph=True from complaining that no frame was compiled."""
    if hasattr(frames, _FRAME_COUNT):
        getattr(frames, _FRAME_COUNT)(-1)


def hooks_on_compiled_calls(choose: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """Return hooks with which `choose` exchanges the callback that a compiled function installs."""
    from torch._dynamo import eval_frame

    hooks: list[tuple[Any, str, Any]] = [
        (eval_frame, "_callback_from_stance", lambda usual, callback: choose(usual(callback))),
        # Without a count, fullgraph=True does not complain that nothing was compiled.
        (eval_frame, _FRAME_COUNT, lambda usual, count: 0),
    ]
    return [hook for hook in hooks if hasattr(eval_frame, hook[1])]


def rounding_as_eager() -> Any:
    """Have what is traced and compiled in a block round half precision after each operator."""
    from torch._inductor import config

    return config.patch(emulate_precision_casts=True)


def inductor_compiled(module: torch.fx.GraphModule) -> tuple[Callable[..., Any], int]:
    """Compile a traced module. Return it with the sum of the bytes that its code allocates."""
    from torch._inductor import compile as compile_module
    from torch._inductor.graph import GraphLowering

    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    sources, before = list[str](), GraphLowering.save_output_code
    GraphLowering.save_output_code = sources.append
    try:
        function: Any = compile_module(module, fakes, {"comprehensive_padding": False})
    finally:
        GraphLowering.save_output_code = before
    return function, sum(
        math.prod(map(int, re.findall(r"\d+", shape))) * getattr(torch, dtype).itemsize
        for shape, dtype in _ALLOCATION.findall("".join(sources[-1:]))
    )
