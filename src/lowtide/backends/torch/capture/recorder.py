"""Records the operators that reach the dispatcher's bottom, below autograd and autocast.

Nothing is decomposed, so a plan runs the very kernels that eager mode would. Parameters stay the
real objects, which optimizers and hooks know. Each operator sees a fake in their place.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.arguments import traced_strides
from lowtide.backends.torch.capture import rewrites, views
from lowtide.backends.torch.capture.builder import Builder
from lowtide.backends.torch.capture.draws import Draws
from lowtide.backends.torch.capture.leaves import Leaves
from lowtide.backends.torch.capture.optimizers import Optimizers
from lowtide.backends.torch.capture.scopes import Scopes
from lowtide.backends.torch.capture.sizes import Literal, OpenSizes, same
from lowtide.backends.torch.kernels import table
from lowtide.backends.torch.kernels.axes import axes_of
from lowtide.backends.torch.kernels.kernel import Kernel, Write, with_slots
from lowtide.backends.torch.kernels.scratch import scratch_of, unseen_bytes
from lowtide.backends.torch.private import FakeTensor, Operator
from lowtide.graph import Work, axes
from lowtide.runtime.aliases import Alias, Aliases
from lowtide.runtime.stencils import Deferred
from lowtide.runtime.templates import Slot, leaves_of

aten = torch.ops.aten

_NOT_RECORDED = "prim", "profiler"
_COLLECTIVES = "c10d", "_c10d_functional", "_c10d_functional_autograd"
_MOVES_MEMORY = "set_", "resize_", "resize_as_", "record_stream"
_STORE = Kernel(aten.copy_.default, (Slot(0), Slot(1)), picks=())
_DRAW_BYTES = 4  # on a CPU a mask is drawn as integers first


class Recorder(private.DispatchMode):  # type: ignore[misc]
    """Builds a graph of what runs while it is the active mode."""

    def __init__(self, tensors: Sequence[torch.Tensor], sizes: OpenSizes | None = None) -> None:
        super().__init__()
        self.sizes = sizes
        stencils = sizes.conditions.stencils if sizes else None
        self.builder = Builder(devices.device_of(tensors), stencils)
        self.aliases, self.scopes = Aliases(self.builder, views.FOR_ALIASES), Scopes()
        self.captured: dict[int, torch.Tensor] = {}
        """By their inputs, the real tensors that the step has reached by itself."""
        self.draws = {d: Draws(self.builder, d) for d in {devices.CPU, self.builder.device}}
        self.given: list[int] = []
        """The inputs for the call's own tensors."""
        self.copied_from: dict[int | None, int] = {}
        self.leaves = Leaves()
        self.optimizers = Optimizers(self.builder, self.aliases, self.alias_of)
        self._fake_mode = sizes.fake_mode if sizes else private.fake_mode()
        self._fakes: dict[int, torch.Tensor] = {}
        self._fills: dict[int, Kernel] = {}
        """By a value whose elements are all the same, what makes one of them."""

    def add_input(self, like: torch.Tensor, layout: Any = None) -> tuple[int, torch.Tensor]:
        """Add an input that a real tensor stands for, and return it with a fake that does too.

        `layout` is one of `OpenSizes.layouts`.
        """
        if not (private.is_plain(like) or isinstance(like, FakeTensor)):  # as in a loop's step
            raise NotImplementedError(f"it uses a {type(like).__name__} that is no dense array")
        with private.modes_paused(), self._fake_mode:
            options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
            shape, strides = layout or (like.shape, traced_strides(like))
            if strides is None:
                fake = torch.empty(shape, **options)
            else:
                fake = torch.empty_strided(shape, strides, **options)
        value = self.builder.input(fake)
        alias = Alias(value, input=value)
        self.aliases.bind(fake, alias)
        self.aliases.bind(like, alias)
        self._fakes[id(like)] = fake
        self.leaves.note(like)
        return value, fake

    def add_cotangent(self, result: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Return a value that no operation makes, and a fake for it."""
        options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
        with self._fake_mode:  # the result may be real, or another trace's
            fake = torch.empty_like(torch.empty_strided(result.shape, result.stride(), **options))
        return self._own(fake), fake

    def exclusive(self, tensor: torch.Tensor) -> int:
        """Return a copy that nothing else reads. It is made in place where that is possible."""
        self.builder.scope, self.builder.is_backward = "", True
        value = self.value_of(self._record(aten.clone.default, (tensor,), {}))
        self.copied_from[value] = self.value_of(tensor)
        return value

    def literal(self, real: torch.Tensor, sizes: Any = None) -> torch.Tensor:
        """Record `torch.tensor(numbers)`, which gives a new tensor at each step.

        If it is made from open `sizes`, `real` is only an example, whose values must not show.
        """
        self.builder.scope, self.builder.is_backward = self.scopes.current()
        with private.modes_paused():
            source = real.detach().clone() if sizes is None else Literal(sizes, real)
            with self._fake_mode:
                if sizes is None:
                    fake = aten.lift_fresh.default(real)
                else:
                    fake = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        kernel = Kernel(torch.clone, (source,))
        self.builder.add("tensor", kernel, (), [self._own(fake)], kind="copy")
        return fake.requires_grad_(real.requires_grad)

    def forget(self, tensors: Sequence[torch.Tensor]) -> None:
        """Let go of the call's own tensors, which later calls replace."""
        for tensor in tensors:
            self.aliases.unbind(tensor)
            self._fakes.pop(id(tensor), None)

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is an input of this trace, or one of its own fakes."""
        is_own = isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fake_mode
        return is_own or self.aliases.get(tensor) is not None

    def alias_of(self, tensor: torch.Tensor) -> Alias:
        if (alias := self.aliases.get(tensor)) is not None:
            return alias
        if isinstance(tensor, FakeTensor):
            raise NotImplementedError("it uses a tensor from another trace")
        self.captured[self.add_input(tensor)[0]] = tensor
        return self.alias_of(tensor)

    def value_of(self, tensor: torch.Tensor) -> int:
        return self.aliases.value_of(self.alias_of(tensor))

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.namespace in _NOT_RECORDED:
            return operator(*args, **kwargs)
        if operator.namespace in _COLLECTIVES or private.name_of(operator) in _MOVES_MEMORY:
            raise NotImplementedError(f"it calls {operator}")
        if self.sizes:
            self.sizes.check_open()
        self.builder.scope, self.builder.is_backward = self.scopes.current()

        def record(*given: Any) -> Any:
            with private.modes_paused():
                return self._record(operator, given, {})

        with self:
            result = rewrites.rewritten(operator, args, kwargs, record)
        return self._record(operator, args, kwargs) if result is NotImplemented else result

    def _record(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is aten.lift_fresh.default:
            return self.literal(args[0])
        if rewrites.is_dropout_draw(operator, args):
            return self._record(aten.copy_.default, (args[0], self._mask(*args, **kwargs)), {})
        if operator is aten.copy_.default and self._is_replaced_by(*args[:2]):
            return self._replace(*args[:2])
        if views.is_view(operator):
            return self._view(operator, args, kwargs)
        result = self._on_fakes(operator, args, kwargs)
        if operator is aten.bernoulli.default and (one := self._fills.get(self.value_of(args[0]))):
            mask = self._mask(result, *one.run(()), **kwargs)
            return self._record(aten._to_copy.default, (mask,), {"dtype": result.dtype})
        if kernel := rewrites.filler(operator, args, kwargs, result):
            made, labels = [self._own(result)], axes.filled(result.dim())
            self.builder.add("full", kernel, (), made, kind="elementwise", axes=labels)
            self._fills[made[0]] = kernel.resized(())
            return result
        return self._compute(operator, args, kwargs, result)

    def _is_replaced_by(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether a copy gives all of a tensor's memory what a conversion of `source` would."""
        alias = self.alias_of(target)
        is_own = alias.parent is None and alias.input is None
        is_complex = target.is_complex() or source.is_complex()
        return is_own and _lie_alike(target, source) and not is_complex

    def _replace(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Record a copy that does not need the old contents, nor the memory that holds them."""
        if target.dtype == source.dtype:
            copy = self._record(aten.clone.default, (source,), {})
        else:
            copy = self._record(aten._to_copy.default, (source,), {"dtype": target.dtype})
        self.aliases.replace(self.alias_of(target), self.value_of(copy))
        return target

    def _on_fakes(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        for each in filter(torch.is_tensor, leaves_of([args, *kwargs.values()])):
            self.alias_of(each)
        args, kwargs = self._faked(args), self._faked(kwargs)
        with self._fake_mode, private.symbolic_rules() if self.sizes else nullcontext():
            if operator is aten.batch_norm_update_stats.default:  # it has no rule for fakes
                return tuple(args[0].new_empty(args[0].shape[1]) for _ in range(2))
            return operator(*args, **kwargs)

    def _faked(self, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return self._fakes.get(id(arg), arg)
        if isinstance(arg, dict):
            return {name: self._faked(each) for name, each in arg.items()}
        return list(map(self._faked, arg)) if isinstance(arg, list | tuple) else arg

    def _own(self, tensor: torch.Tensor, extra: int = 0) -> int:
        if tensor.layout != torch.strided:
            raise NotImplementedError("it makes a sparse tensor")
        value = self.builder.value(tensor, extra=extra)
        self.aliases.bind(tensor, Alias(value))
        return value

    def _mask(self, like: torch.Tensor, chance: Any = 0.5, generator: Any = None) -> torch.Tensor:
        """Record dropout's draw as one of booleans, which take a quarter of the memory to keep."""
        layout, draws = rewrites.Layout.of(like), self._draws(like.device)
        with self._fake_mode:
            mask = layout.empty(layout.shape, torch.bool)
        kernel = Kernel(rewrites.drawn_mask, (layout.shape, layout, chance), draws_on=like.device)
        has_integers = devices.is_host(like.device) and not torch.is_tensor(chance)
        scratch = _DRAW_BYTES * like.numel() if has_integers else 0
        given, made = [draws.state(generator)], [self._own(mask), draws.advance(generator)]
        self.builder.add("bernoulli", kernel, given, made, Deferred(_draw_facts, (scratch,)))
        return mask

    def _draws(self, device: torch.device) -> Draws:
        if device not in self.draws:
            raise NotImplementedError(f"it draws random numbers on a second device, {device}")
        return self.draws[device]

    def _view(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        parent, shape = self.alias_of(args[0]), tuple(args[0].shape)
        if torch.Tag.inplace_view in operator.tags and parent.input is not None:
            raise NotImplementedError(f"it changes the shape of an input with {operator}")
        result = self._on_fakes(operator, args, kwargs)
        made = leaves_of(result)
        for each, view in zip(
            made, views.views_of(operator, args, kwargs, shape, made), strict=True
        ):
            self.aliases.bind(each, self.aliases.view(parent, view, each))
        return result

    def _compute(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        template, options, operands = with_slots(args, kwargs)
        named, slots = (
            table.by_parameter(operator, *each) for each in ((args, kwargs), (template, options))
        )
        changed = leaves_of([slots[name] for name in table.written_by(operator, named)])
        places = [slot.place for slot in changed if slot is not None]
        returned = {id(self._fakes.get(id(operands[p]), operands[p])): operands[p] for p in places}
        leaves = leaves_of(result)
        picks = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and id(x) not in returned]
        if result is not None and not any(map(torch.is_tensor, leaves)):
            return result  # a fact about shapes, or the value of a literal
        fresh = [leaves[pick] for pick in picks]
        if any(map(self.aliases.get, fresh)):
            raise NotImplementedError(f"{operator} returns an operand as if it were a new tensor")
        call = table.Called(
            operator, args, kwargs, operands, [*fresh, *(operands[p] for p in places)]
        )
        kernel = Kernel(operator, template, options, tuple(picks))
        if call.results and table.may_draw(operator, named):
            kernel = replace(kernel, draws_on=devices.device_of(call.results or operands))
        self._add(call, kernel, places)
        return returned.get(id(result), result) if torch.is_tensor(result) else result

    def _add(self, call: table.Called, kernel: Kernel, places: list[int]) -> None:
        """Add the operation for a call that writes to the operands at `places`."""
        builder, aliases = self.builder, self.aliases
        targets = {place: self.alias_of(call.operands[place]) for place in places}
        owners = [target.owner for target in targets.values()]
        if len(set(owners)) < len(owners):
            raise NotImplementedError(f"{call.operator} writes to one tensor twice")
        resources = tuple(owner.input for owner in owners if owner.input is not None)
        is_update = 0 < len(resources) == len(call.results) and kernel.draws_on is None
        bases = {place: _base_for(target) for place, target in targets.items()}
        writes = tuple(_write(place, targets[place], base) for place, base in bases.items())
        given: list[Any] = [
            bases[place].input
            if is_update and place in bases
            else aliases.value_of(bases.get(place) or self.alias_of(operand))
            for place, operand in enumerate(call.operands)
        ]
        kernel = replace(kernel, writes=writes, is_update=is_update)
        is_whole = is_update or kernel.draws_on is not None or any(each.views for each in writes)
        # Only its fake has the strides of a tensor that stands in for a large one.
        parts = call.args, call.kwargs, call.operands, call.results
        sized = Deferred(_facts, (table.Called(call.operator, *map(self._faked, parts)), is_whole))
        if is_update:
            builder.add(call.name, kernel, given, (), sized, effect=True, writes=resources)
            for owner in owners:
                aliases.update(owner)
            return
        made = [self._own(x, unseen_bytes(call, x)) for x in call.results[: len(kernel.picks)]]
        for write in writes:
            like = builder.values[given[write.place]] if write.views else call.operands[write.place]
            made.append(builder.value(like))
        versions = list(zip(bases.values(), made[len(kernel.picks) :], strict=True))
        kernel = _with_reuse(call, kernel)
        reused = kernel.reusable or (places if len(call.results) == 1 else ())
        if kernel.draws_on is not None:
            draws, generator = self._draws(kernel.draws_on), call.named.get("generator")
            given, made = [*given, draws.state(generator)], [*made, draws.advance(generator)]
        reuses = tuple(given[place] for place in reused)
        builder.add(call.name, kernel, given, made, sized, reuses=reuses, effect=not call.results)
        for base, value in versions:
            self._store(base, value)

    def _store(self, base: Alias, value: int) -> None:
        if base.input is None:
            self.aliases.replace(base, value)
            return
        facts: dict[str, Any] = {"kind": "copy", "effect": True, "writes": (base.input,)}
        self.builder.add("copy", _STORE, [base.input, value], (), **facts)
        self.aliases.update(base)


def _base_for(target: Alias) -> Alias:
    """Return what a write makes a new value of. A reshape covers all of its owner's memory."""
    is_reshape = all(each.view and each.view.name == "reshape" for each in target.chain)
    return target if is_reshape and target.owner.input is None else target.owner


def _write(place: int, target: Alias, base: Alias) -> Write:
    chain = [] if target is base else target.chain
    return Write(place, tuple(_as_view(each.view.kernel) for each in chain if each.view))


def _as_view(kernel: Kernel) -> Kernel:
    """Return a kernel that fails where a reshape would copy, as a write to a copy would be lost."""
    return (
        replace(kernel, function=torch.Tensor.view) if kernel.function is torch.reshape else kernel
    )


def _facts(call: table.Called, is_whole: bool) -> dict[str, Any]:
    kind, scratch = table.kind_of(call), scratch_of(call)
    labels = None if is_whole else axes_of(call)
    if kind == "concat" and labels is None:  # an empty tensor of another rank is among its pieces
        kind = "copy"
    return {
        "kind": kind,
        "axes": labels,
        "smooth": call.name in table.SMOOTH,
        "axis": call.named["dim"] % call.results[0].dim() if kind == "concat" else 0,
        "work": table.work_of(call, scratch),
        "scratch": scratch,
    }


def _draw_facts(scratch: int) -> dict[str, Any]:
    return {"kind": "random", "work": Work(traffic=2 * scratch), "scratch": scratch}


def _lie_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = same(first.shape, second.shape) and same(first.stride(), second.stride())
    return is_alike and first.device == second.device


def _with_reuse(call: table.Called, kernel: Kernel) -> Kernel:
    """Let work on single elements put its result in an operand that is laid out the same."""
    if call.name == "slice_backward":
        return replace(kernel, size_at=1)
    if not call.is_by_element or len(call.results) != 1 or kernel.writes or kernel.draws_on:
        return kernel
    into: Callable[..., Any] | None = table.into_given_memory(call.operator)
    (made,), operands = call.results, enumerate(call.operands)
    places = tuple(place for place, x in operands if x.dtype == made.dtype and _lie_alike(x, made))
    return replace(kernel, into=into, reusable=places) if into else kernel
