"""The protocol for loops, on PyTorch. In an enclosing trace, each pass of one is an operation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from lowtide import structure
from lowtide.backends.torch import arguments, devices, private
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.capture.builder import OPAQUE
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.emit.executor import Executor, follow
from lowtide.backends.torch.emit.movers import Frame
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.backends.torch.tape import tapes
from lowtide.backends.torch.tape.joint import nodes_below
from lowtide.errors import TraceError, UnsupportedError
from lowtide.runtime.loops.calls import Loop
from lowtide.runtime.loops.eager.arrays import EagerArrays
from lowtide.runtime.loops.eager.body import Body, Part
from lowtide.runtime.loops.eager.passes import Machine, Pass, Passes, Program
from lowtide.runtime.loops.eager.scans import EagerLoops, Traced
from lowtide.runtime.patches import patched
from lowtide.runtime.scopes import setting
from lowtide.runtime.templates import Slot

Tensor = torch.Tensor


class Loops(EagerLoops):
    arrays = EagerArrays(torch)
    opened = staticmethod(arguments.opened)

    def is_batch(self, leaf: Any) -> bool:
        return (tapes.is_tensor(leaf) or isinstance(leaf, np.ndarray)) and leaf.ndim > 0

    def wants_plan(self) -> bool:
        if (recorder := session.active.get()) and recorder.sizes:
            raise NotImplementedError("it has a loop, whose plan is for fixed sizes")
        is_taped = tapes.may_differentiate() and not tapes.is_inside_block()
        return is_taped or recorder is not None

    def trace(self, loop: Loop) -> Traced:
        if private.has_saved_tensor_hooks():
            raise TraceError("hooks see its saved tensors, as those of a checkpoint do.")
        with private.modes_paused(), setting(session.active, None):  # an outer step keeps out
            return _Step(loop).traced(self.arrays)

    def attach(self, passes: Passes, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        return Scan.apply(passes, *arguments)

    def detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def checkpointed(self, fn: Callable[[], Any]) -> Any:
        return tapes.chain().whole(fn, ((), {})) if tapes.may_differentiate() else fn()


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Any, *arguments: Tensor) -> Any:
        *results, ctx.held = _carry_out(passes.forward(arguments))
        ctx.passes = passes
        ctx.save_for_backward(*arguments[passes.carried :])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*passes.constant(results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "A planned loop has no second-order gradient, which create_graph=True asks for. "
                "Use a Python loop, with lowtide.checkpoint around its step."
            )
        return None, *ctx.passes.backward(ctx.held, ctx.saved_tensors, cotangents, _carry_out)


def _carry_out(one: Pass) -> list[Any]:
    """Run a pass or record it. In a trace, a value stands for what is held between the passes."""
    if (recorder := session.active.get()) is None:
        return one.trimmer.run(one.run, *(each.detach() for each in one.operands), *one.held)
    builder = recorder.builder
    with private.modes_paused():
        given = [*map(recorder.value_of, one.operands), *one.held]
        results = dict(map(recorder.add_cotangent, one.likes()))
    held = [builder.value(replace(OPAQUE, size=size)) for size in one.holds]
    made = [*results, *held]
    kernel = Kernel(one.run, tuple(map(Slot, range(len(given)))), picks=tuple(range(len(made))))
    for device in one.draws_on:
        kernel, draws = replace(kernel, draws_on=device), recorder.draws[device]
        given, made = [*given, draws.state()], [*made, draws.advance()]
    builder.scope, builder.is_backward = recorder.scopes.current()
    builder.add("scan", kernel, given, made, **one.facts)
    return [*results.values(), *held]


class _Step(torch.overrides.TorchFunctionMode):
    """Records a step. Computed tensors that it closes over become inputs, where gradients end."""

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        items = (x[0] if len(x) else x.new_empty(x.shape[1:]) for x in loop.xs)
        likes = [*map(torch.empty_like, loop.init), *items]
        self._loop, self._recorder = loop, Recorder(likes)
        self._symbols = session.symbols_for(self._recorder, likes, stays=lambda _: False)
        self._reached: dict[int, Tensor] = {}
        self._fakes: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._inside((args, kwargs or {}))
        return func(*args, **kwargs)

    def traced(self, arrays: EagerArrays) -> Traced:
        recorder, builder, count = self._recorder, self._recorder.builder, len(self._loop.init)
        # A cotangent may pass through a part of the carry whose start needs none.
        carry = self._symbols[:count]
        for part in carry:
            part.requires_grad_(part.is_floating_point() or part.is_complex())
        hooks: list[Any] = [
            (torch.nn.Module, "__setattr__", _set_attribute),
            (type(torch.autograd.Function), "__getattribute__", self._function_attribute),
        ]
        with session.recording(recorder, keeps_leaves=True), patched(hooks), self:
            before = {device: draws.state() for device, draws in recorder.draws.items()}
            after, ys = self._inside(self._loop.step(carry, self._symbols[count:]))
            results = [*map(self._carried_on, after, carry), *ys]
            states = {d: (before[d], draws.state()) for d, draws in recorder.draws.items()}
        outside = {get_gradient_edge(x).node for x in self._reached.values() if x.requires_grad}
        if not outside.isdisjoint(nodes_below(results)):
            raise TraceError("it gives a tensor from outside to an alias of a Function's apply.")
        values, reached = list(map(recorder.value_of, results)), recorder.captured | self._reached
        draws_on = list({each.draws_on for each in builder.recording.kernels if each.draws_on})
        storages = [x.untyped_storage() for x in (*self._loop.xs, *reached.values())]
        written = (reached[v].untyped_storage() for v in recorder.aliases.written if v in reached)
        if any(storages.count(each) > 1 for each in written):
            raise TraceError("it changes a tensor in place whose memory another tensor shares.")
        recorder.aliases.copy_written_inputs()
        # The loop carries the generator's state, so a step neither reads nor sets the real one.
        builder.ops[:] = (
            replace(x, effect=x.effect and "_rng_" not in x.name) for x in builder.ops
        )
        leaves = dict(zip(recorder.given, self._symbols, strict=True))
        leaves |= {value: self._fakes.get(id(each), each) for value, each in reached.items()}
        start = len(builder.ops)
        cotangents, gradients = self._record_backward(results, leaves)
        generators = dict(states[device] for device in draws_on)
        outputs = [*values, *generators.values(), *gradients.values()]
        graph = builder.graph([*builder.inputs, *cotangents.values()], outputs, builder.effects())
        given = recorder.given[:count], recorder.given[count:], list(reached)
        body = Body.of(graph.plain, start, *given, values, generators, cotangents, gradients)
        random = draws_on, devices.random_state, devices.set_random_state
        executor, mover = Executor(builder.recording), lambda swap: Frame({}, swap)
        program = partial(_program, executor, set(cotangents.values()))
        rates, on_host = executor.recording.rates, devices.is_host(builder.device)
        machine = Machine(arrays, builder.device, *random, program, mover, rates, on_host)
        return Traced(body, machine, reached)

    def _record_backward(
        self, results: list[Tensor], arguments: dict[int, Tensor]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """Return the values of the cotangents by position, and of the gradients by input."""
        recorder = self._recorder
        ends = {place: each for place, each in enumerate(results) if each.requires_grad}
        leaves = {value: each for value, each in arguments.items() if each.requires_grad}
        if not (ends and leaves):
            return {}, {}
        values, fakes = zip(*map(recorder.add_cotangent, ends.values()), strict=True)
        with (
            private.hooks_muted(leaves.values()),
            private.without_autocast(),
            session.recording(recorder, keeps_leaves=True),
        ):
            outputs, inputs = list(ends.values()), list(leaves.values())
            found = torch.autograd.grad(outputs, inputs, fakes, allow_unused=True)
        pairs = zip(leaves, found, strict=True)
        gradients = {value: recorder.value_of(x) for value, x in pairs if x is not None}
        return dict(zip(ends, values, strict=True)), gradients

    def _carried_on(self, result: Tensor, symbol: Tensor) -> Tensor:
        """Return a part of the carry as the next step takes it: laid out alike, and no input."""
        is_own = self._recorder.alias_of(result).owner.input is None
        is_ready = is_own and result.stride() == symbol.stride()
        return result if is_ready else torch.empty_like(symbol).copy_(result)

    def _function_attribute(self, lookup: Callable[..., Any], owner: type, name: str) -> Any:
        """Send a custom function's arguments the way of all others, since no mode sees `apply`."""
        found = lookup(owner, name)
        if name != "apply":
            return found
        return lambda *args, **kwargs: self.__torch_function__(found, (), args, kwargs)

    def _inside(self, tree: Any) -> Any:
        """Return the tree with fakes in place of the computed tensors from outside the step."""
        if session.active.get() is not self._recorder:  # a loop inside this one is being traced
            return tree
        with private.function_modes_paused():
            return structure.map_leaves(self._symbol, tree)

    def _symbol(self, leaf: Any) -> Any:
        is_computed = tapes.is_traced(leaf) or (torch.is_tensor(leaf) and leaf.grad_fn)
        if is_computed and not self._recorder.knows(leaf):
            value, fake = self._recorder.add_input(leaf)
            self._reached[value], self._fakes[id(leaf)] = leaf, fake
            fake.requires_grad_(leaf.requires_grad)
        return self._fakes.get(id(leaf), leaf)


def _set_attribute(store: Callable[..., None], module: Any, name: str, value: Any) -> None:
    if any(map(tapes.is_traced, structure.flatten(value)[0])):
        raise NotImplementedError(f"it keeps a tensor in {type(module).__name__}.{name}")
    store(module, name, value)


def _program(executor: Executor, cotangents: set[int], part: Part) -> Program:
    listed = executor.instructions(part.graph, part.schedule)

    def run(values: dict[int, Any]) -> None:
        for value in cotangents.intersection(part.graph.inputs):
            values[value] = executor.as_traced(value, values[value])
        follow(listed, Frame(values, None))

    return run
