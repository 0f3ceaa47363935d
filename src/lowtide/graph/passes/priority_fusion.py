"""Groups operations as XLA does on a GPU, so that a plan sees only the tensors that exist there.

The rule is that of XLA's priority fusion. A producer is copied into all of its consumers or into
none, wherever that saves time, and the largest saving goes first. Unlike XLA, it is kept out of a
distant consumer if its inputs would hold more memory meanwhile than its result does. A barrier
between the two makes the compiler follow that choice.
"""

import heapq
from dataclasses import dataclass, replace
from itertools import accumulate

from lowtide.graph.costs import Rates
from lowtide.graph.ir import Graph
from lowtide.graph.passes.fusion import inputs_of

_MOST_MEMBERS = 128  # keeps the copies of a long chain from growing quadratically


@dataclass
class _Kernel:
    members: set[int]
    reads: dict[int, float]
    """The bytes that it reads of each input."""
    work: float
    """Seconds of arithmetic."""
    expensive: bool


def fused_by_priority(graph: Graph, rates: Rates) -> Graph:
    """Replace each group by one operation, whose `members` index the operations of `graph`.

    Values keep their numbers.
    """
    fuser = _Fuser(graph, rates)
    fuser.inline_views()
    fuser.fuse_producers()
    position = {root: place for place, root in enumerate(fuser.kernels)}
    ops = []
    for root, kernel in fuser.kernels.items():
        members = tuple(sorted(kernel.members))
        parts = [graph.ops[member] for member in members]
        after = {position[o]: 0 for part in parts for o in part.after if o not in kernel.members}
        # Whether a loop overwrites its input depends on layouts, so none is counted on to.
        op = replace(graph.ops[root], inputs=inputs_of(parts), after=tuple(after), reuses=())
        if graph.views[root]:
            op = replace(op, cost=0.0)
        elif op.fusion:
            op = replace(op, cost=fuser.seconds(root))
        ops.append(replace(op, members=members))
    return replace(graph, ops=tuple(ops), original=None)


class _Fuser:
    """Kernels are known by their last members, and stay in the graph's order."""

    def __init__(self, graph: Graph, rates: Rates) -> None:
        self.graph, self.rates = graph, rates
        self.kernels = {index: self._alone(index) for index in range(len(graph.ops))}
        self._readers: list[set[int]] = [set() for _ in graph.values]
        for index, op in enumerate(graph.ops):
            for value in op.inputs:
                self._readers[value].add(index)
        self._kept = {graph.producer[value] for value in graph.outputs}
        self._kept.update(other for op in graph.ops for other in op.after)
        self._products = list(accumulate(op.heavy for op in graph.ops))

    def seconds(self, index: int, kernel: _Kernel | None = None) -> float:
        """Estimate the time of a kernel, or of another `kernel` in its place."""
        kernel = kernel or self.kernels[index]
        traffic = sum(kernel.reads.values()) + self._made(index)
        return self.rates.launch + traffic / self.rates.bandwidth + kernel.work

    def inline_views(self) -> None:
        """Indexing is free inside a loop, so each consumer that can does its own."""
        for index in reversed(range(len(self.graph.ops))):
            if self.graph.ops[index].fusion == "view":
                self._fuse(index, [c for c in self._consumers(index) if self._takes(c)])

    def fuse_producers(self) -> None:
        """Fuse for as long as some fusion saves time."""
        savings = {index: self._saving(index) for index in self.kernels}
        queue = [(-saving, index) for index, saving in savings.items() if saving > 0]
        heapq.heapify(queue)
        while queue:
            loss, index = heapq.heappop(queue)
            if index not in self.kernels or savings[index] != -loss:
                continue
            consumers = self._consumers(index)
            self._fuse(index, consumers)
            sources = {self.graph.producer[v] for c in consumers for v in self.kernels[c].reads}
            for other in sorted((sources | set(consumers)) & self.kernels.keys()):
                savings[other] = self._saving(other)
                if savings[other] > 0:
                    heapq.heappush(queue, (-savings[other], other))

    def _alone(self, index: int) -> _Kernel:
        op, values = self.graph.ops[index], self.graph.values
        traffic = sum(values[value].size for value in (*op.inputs, *op.outputs))
        work = max(0.0, op.cost - self.rates.launch - traffic / self.rates.bandwidth)
        most = self._made(index) if op.fusion == "view" else traffic  # a slice reads only a part
        reads = {value: float(min(values[value].size, most)) for value in op.inputs}
        return _Kernel({index}, reads, work, op.fusion == "expensive")

    def _made(self, index: int) -> int:
        return sum(self.graph.values[value].size for value in self.graph.ops[index].outputs)

    def _consumers(self, index: int) -> list[int]:
        return sorted(set().union(*(self._readers[v] for v in self.graph.ops[index].outputs)))

    def _takes(self, consumer: int) -> bool:
        """Whether it is a loop, into which producers can go. An alias runs nothing."""
        return bool(self.graph.ops[consumer].fusion) and not self.graph.views[consumer]

    def _saving(self, index: int) -> float:
        """Return the seconds saved by copying a kernel into its consumers, or 0 if not allowed."""
        if self.graph.ops[index].fusion in ("", "end") or index in self._kept:
            return 0.0
        consumers = self._consumers(index)
        if not consumers or not all(self._may_join(index, other) for other in consumers):
            return 0.0
        added = (self.seconds(c, self._joined(index, c)) - self.seconds(c) for c in consumers)
        return self.seconds(index) - sum(added)

    def _may_join(self, index: int, consumer: int) -> bool:
        graph, own, other = self.graph, self.kernels[index], self.kernels[consumer]
        if not self._takes(consumer) or len(own.members) + len(other.members) > _MOST_MEMBERS:
            return False
        is_small = not any(graph.large[value] for value in graph.ops[index].outputs)
        if is_small and own.expensive and any(graph.paced[member] for member in other.members):
            return False  # it would be worked out again for each element of a large loop
        if self._products[index] == self._products[consumer]:
            return True
        roots = {graph.root[value] for value in own.reads if graph.large[value]}
        roots.difference_update(graph.root[value] for value in other.reads)
        return graph.bytes_made(roots) <= self._made(index)

    def _joined(self, index: int, consumer: int) -> _Kernel:
        own, other = self.kernels[index], self.kernels[consumer]
        outputs = self.graph.ops[index].outputs
        reads = {value: size for value, size in other.reads.items() if value not in outputs}
        used = sum(other.reads.get(value, 0.0) for value in outputs)
        share = used / self._made(index) if used else 0.0
        for value, size in own.reads.items():
            reads[value] = min(self.graph.values[value].size, reads.get(value, 0.0) + size * share)
        work = other.work + own.work * share
        return _Kernel(own.members | other.members, reads, work, own.expensive or other.expensive)

    def _fuse(self, index: int, consumers: list[int]) -> None:
        """Copy a kernel into `consumers`, and drop it if nothing else needs it."""
        for consumer in consumers:
            self.kernels[consumer] = self._joined(index, consumer)
            for value in self.kernels[index].reads:
                self._readers[value].add(consumer)
        for value in self.graph.ops[index].outputs:
            self._readers[value].difference_update(consumers)
        if consumers and index not in self._kept and not self._consumers(index):
            for value in self.kernels.pop(index).reads:
                self._readers[value].discard(index)
