"""Traces a call together with its gradient, to be run as two halves under the user's autograd.

The forward pass is recorded once. A backward pass is recorded for each set of results that get a
cotangent, so that logits which are only looked at cost no gradient.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch

from lowtide.backends.protocol import Backward, Call, Traceable
from lowtide.backends.torch import private
from lowtide.backends.torch.arguments import opened
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.capture.sizes import OpenSizes
from lowtide.backends.torch.emit.executor import Executor, follow
from lowtide.backends.torch.emit.movers import Frame
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.backends.torch.tape import nodes
from lowtide.backends.torch.tape.segments import is_worth_copying
from lowtide.backends.torch.tape.ties import tied
from lowtide.errors import TraceError, UnsupportedError
from lowtide.graph import Graph, Value
from lowtide.graph.dependencies import depth_first
from lowtide.graph.lineage import lineage
from lowtide.graph.passes.partition import split
from lowtide.planning.schedule import Schedule
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.buckets import in_buckets
from lowtide.runtime.halves import Halves, Kit, Layout
from lowtide.runtime.stencils import Filling, fingerprint

Live = tuple[bool, ...]
"""For each result that has a gradient, whether it gets a cotangent."""

_NOTHING = Kernel(lambda: None)
_UNFORESEEN = (
    "This gradient starts from other results of a planned call than before, and the call's trace "
    "for many shapes does not hold for it. Run the step again: it will be traced anew."
)


class _Joint(NamedTuple):
    """The part of a recording that is the forward pass and one backward pass."""

    inputs: list[int]
    outputs: list[int]
    effects: list[int]
    layout: Layout


class TracedCall:
    """A recorded forward pass, with the autograd graph from which backward passes are recorded."""

    def __init__(self, fn: Traceable, call: Call, sizes: OpenSizes | None = None) -> None:
        self.recorder = recorder = Recorder(call.tensors, sizes)
        symbols = session.symbols_for(recorder, call.tensors, _is_parameter)
        with session.recording(recorder, keeps_leaves=True):
            results, self.unpack = fn(symbols)
        if recorder.optimizers.stepped or any(op.backward for op in recorder.builder.ops):
            raise TraceError("it runs a backward pass or an optimizer of its own.")
        if any(each.grad_fn for each in recorder.captured.values()):
            raise TraceError("it uses a tensor with a gradient that is none of its arguments.")
        self._returned = results
        places = {id(each): place for place, each in enumerate(symbols)}
        self.passed = [places.get(id(each)) for each in results]
        """For each result that is one of the call's own tensors, which one."""
        self.results = [each for each in results if id(each) not in places]
        self.ends = [each for each in self.results if each.requires_grad]
        self._leaves = [x.variable for x in nodes_below(self.ends) if "AccumulateGrad" in x.name()]
        self.sources = [places.get(id(each), each) for each in self._leaves]
        """What gets a gradient: a place among the call's tensors, or a parameter."""
        self._values = list(map(recorder.value_of, self.results))
        self._check_apart = session.check_for_sharing(recorder)
        self._check_apart(call.tensors)
        edges = [(each.grad_fn, each.output_nr) for each in self.ends]
        self.lineage = lineage(edges, _inputs_of)
        inputs = dict(zip(recorder.given, call.tensors, strict=True)) | recorder.captured
        recorder.aliases.written.update(v for v, x in inputs.items() if is_worth_copying(x))
        recorder.aliases.copy_written_inputs()
        self._effects = recorder.builder.effects()
        self._versions = [(each, private.version_of(each)) for each in recorder.captured.values()]
        self._copied = list(map(is_worth_copying, call.tensors))
        self.buckets: list[list[int]] = []
        """The sources, in groups whose gradients are handed to autograd together."""
        self._joints: dict[Live, _Joint] = {}
        weights = [each for each in self.sources if not isinstance(each, int)]
        self.gradient_bytes = sum(each.nbytes for each in weights)
        self.earlier_gradients = sum(each.nbytes for each in weights if each.grad is not None)
        self._earlier = recorder.builder.input(Value(self.earlier_gradients, dense=False))
        self._adds_up = [not isinstance(x, int) and x.grad is not None for x in self.sources]
        scalars = tuple(each.dim() == 0 for each in self.ends)
        self.likeliest: Live = scalars if any(scalars) else (True,) * len(self.ends)
        """At first the scalar results, or all if none is. Later those of the last gradient."""
        self.has_failed = False
        """Whether a later backward pass could not be traced with open sizes."""
        self.joint(self.likeliest)
        recorder.forget(call.tensors)

    def is_like(self, usual: "TracedCall", filling: Filling) -> bool:
        """Whether this call with open sizes gives an ordinary trace for that one's numbers."""
        contents = self.recorder.builder.filled(filling).contents()
        own, others = (
            (x._joints, x.passed, x.lineage, fingerprint(x.unpack(x._returned), opened))
            for x in (self, usual)
        )
        return own == others and contents == usual.recorder.builder.contents()

    def record_all_gradients(self) -> None:
        """Collect the guards of every node's gradient now, while a call can still fall back."""
        reached = set(nodes_below([*compress(self.ends, self.likeliest)]))
        if not reached.issuperset(nodes_below(self.ends)):
            self.joint((True,) * len(self.ends))

    def filled(self, call: Call, filling: Filling) -> "JointTrace | None":
        """Return the trace for a call's numbers, from this one with open sizes."""
        self._check_apart(call.tensors)
        is_alike = list(map(is_worth_copying, call.tensors)) == self._copied
        return JointTrace(self, filling=filling) if is_alike and not self.has_failed else None

    def joint(self, live: Live) -> _Joint:
        if live not in self._joints:
            self._joints[live] = self._with_backward(live)
        return self._joints[live]

    def _with_backward(self, live: Live) -> _Joint:
        recorder, builder = self.recorder, self.recorder.builder
        start, ends = len(builder.ops), list(compress(self.ends, live))
        arrivals = [recorder.add_cotangent(end) for end in ends]
        cotangents = builder.late = tuple(value for value, _ in arrivals)
        with (
            private.hooks_muted(self._leaves),
            private.versions_set(self._versions),  # an optimizer may have stepped since
            private.without_autocast(),
            session.recording(recorder, keeps_leaves=True),
        ):
            found: Sequence[Any] = [None] * len(self._leaves)
            if ends and found:
                given = [fake for _, fake in arrivals]
                found = torch.autograd.grad(ends, self._leaves, given, True, allow_unused=True)
        gradients = [None if each is None else recorder.exclusive(each) for each in found]
        self.buckets = self.buckets or self._in_buckets(gradients)
        handovers = {
            self._hand_over(bucket, gradients): [gradients[index] for index in bucket]
            for bucket in self.buckets
        }
        kept = tuple(value for index in self._effects for value in builder.ops[index].outputs)
        handed = (builder.ops[index].outputs[0] for index in handovers)
        outputs = list(dict.fromkeys([*self._values, *kept, *handed]))
        effects = [*self._effects, *builder.effects(start)]
        layout = Layout(self._values, kept, cotangents, live, handovers, self._effects)
        return _Joint([*builder.inputs, *cotangents], outputs, effects, layout)

    def _in_buckets(self, gradients: list[int | None]) -> list[list[int]]:
        """Group the sources in the order in which their gradients are complete."""
        last, made = len(self.recorder.builder.values), self.recorder.copied_from
        order = sorted(range(len(gradients)), key=lambda index: made.get(gradients[index], last))
        # Such a hook may update its parameter, which a later repeat could need as it was.
        if not order or any(map(private.has_hooks, self._leaves)):
            return [order]
        return list(in_buckets(order, self._bytes_of))

    def _bytes_of(self, index: int) -> int:
        leaf = self._leaves[index]
        size: int = leaf.numel() * leaf.element_size()  # `nbytes` fails on open sizes
        return size

    def _hand_over(self, bucket: list[int], gradients: list[int | None]) -> int:
        """Add the effect at which autograd gets some gradients. Its result is what that keeps."""
        builder = self.recorder.builder
        builder.scope, builder.is_backward = "", True
        given = {index: value for index in bucket if (value := gradients[index]) is not None}
        size = sum(self._bytes_of(index) for index in given if not self._adds_up[index])
        made, inputs = [builder.value(Value(size, dense=False))], tuple(given.values())
        facts: dict[str, Any] = {"kind": "shape", "writes": (self._earlier,), "reuses": inputs}
        return builder.add("gradients", _NOTHING, inputs, made, effect=True, **facts)


class JointTrace:
    reusable = True

    def __init__(
        self, traced: TracedCall, live: Live | None = None, filling: Filling | None = None
    ) -> None:
        """Without `live` it has the likeliest gradient. Open sizes need a `filling`."""
        inputs, outputs, effects, self.layout = traced.joint(live or traced.likeliest)
        builder, sizes = traced.recorder.builder, traced.recorder.sizes
        if sizes and filling:
            if not sizes.conditions.hold_for(filling):
                raise TraceError("its gradient needs to know the sizes.")
            builder = builder.filled(filling)
        self.traced, self._filling, self._recording = traced, filling, builder.recording
        self._whole = builder.graph(inputs, outputs, effects)
        self._variants: dict[Live, JointTrace] = {}
        self.unpack = traced.unpack
        self.gradient_bytes = self.most_unsummed = traced.gradient_bytes
        self.earlier_gradients = traced.earlier_gradients
        self._partition(self._whole)

    def _partition(self, graph: Graph) -> None:
        results, cotangents = self.layout.results, self.layout.cotangents
        plain = split(graph.plain, results, cotangents, lambda _: True).graph
        self.graph = replace(
            split(graph, results, cotangents, lambda _: True).graph, original=plain
        )
        self.kept_bytes = self.graph.bytes_made(self.layout.kept)

    def serves(self) -> bool:
        return not self.traced.has_failed

    def for_cotangents(self, upstream: list[Any]) -> "JointTrace":
        live = tuple(each is not None for each in upstream)
        if live != self.layout.live and live not in self._variants:
            try:
                self._variants[live] = JointTrace(self.traced, live, self._filling)
            except TraceError as error:
                if self._filling is None:
                    raise
                self.traced.has_failed = True
                raise UnsupportedError(_UNFORESEEN) from error
        self.traced.likeliest = live
        return self._variants.get(live, self)

    def is_wanted(self, tensors: Sequence[torch.Tensor]) -> bool:
        return bool(self.traced.sources)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [each.detach() for each in tensors]

    def sliceable(self) -> Sliceable:
        return self._recording.sliceable(self._whole, self.layout.cotangents)

    def sliced(self, graph: Graph) -> "JointTrace":
        joint = copy.copy(self)
        joint._partition(graph)
        return joint

    def emit(self, schedule: Schedule, stream: int, swap: str | None) -> Halves:
        graph, recorder = self.graph, self.traced.recorder
        executor = Executor(self._recording)

        def frame(tensors: Sequence[torch.Tensor]) -> Frame:
            given = dict(zip(recorder.given, tensors, strict=True))
            captured = {value: each.detach() for value, each in recorder.captured.items()}
            return Frame(dict.fromkeys(graph.inputs) | given | captured, swap)

        kit = Kit(frame, follow, executor.as_traced, torch.detach, private.version_of)
        listed = executor.instructions(graph, schedule, self.layout.results)
        return Halves(graph, schedule, listed, self.layout, kit)

    def attach(
        self, tensors: Sequence[torch.Tensor], results: list[torch.Tensor], backward: Backward
    ) -> tuple[list[torch.Tensor], bool]:
        traced, recorder = self.traced, self.traced.recorder
        sources = [tensors[each] if isinstance(each, int) else each for each in traced.sources]
        inputs = {**dict(zip(recorder.given, tensors, strict=True)), **recorder.captured}
        read = [inputs[value] for value in recorder.aliases.needed_again() if value in inputs]
        flags = [each.requires_grad for each in traced.results]
        run = nodes.Run(backward, read, traced.lineage.families)
        attached = nodes.attach(run, [*compress(results, flags)], sources, traced.buckets)
        ends = iter(tied(attached, traced.lineage.parents))
        made = (next(ends) if flag else each for each, flag in zip(results, flags, strict=True))
        return [next(made) if place is None else tensors[place] for place in traced.passed], True


def nodes_below(ends: list[torch.Tensor]) -> Iterator[Any]:
    """Yield the autograd nodes that a backward pass from these results would reach."""

    def below(node: Any) -> Iterator[Any]:
        return (each for each, _ in node.next_functions if each is not None)

    return depth_first((end.grad_fn for end in ends if end.grad_fn), below, set())


def _inputs_of(node: Any) -> list[Any]:
    """List the edges into an autograd node, except from parameters, which no pass frees."""
    edges = getattr(node, "next_functions", ())
    return [edge for edge in edges if edge[0] and not hasattr(edge[0], "variable")]


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
