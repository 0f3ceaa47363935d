"""Checks that a schedule is legal, and follows its memory step by step."""

from dataclasses import dataclass, field

from lowtide.graph import Graph, Op
from lowtide.graph.costs import Link
from lowtide.graph.dependencies import predecessors
from lowtide.planning.schedule import Schedule

_MOST_PIECES = 256  # more would only slow the replay on a pool


class IllegalScheduleError(Exception):
    """The schedule would not compute what the graph computes."""


@dataclass(frozen=True)
class Simulation:
    """What running a schedule would take. Byte counts include the graph's inputs."""

    peak: int
    cost: float
    """Seconds, with `waited`."""
    waited: float
    """Seconds in which the computation stands still for a transfer."""
    written: int
    read: int
    """Bytes swapped out and in."""
    profile: list[int]
    """The most memory held during each run step."""
    peak_step: int
    """The position in the schedule at which `peak` is reached, or -1 if nothing runs."""
    resident: list[tuple[int, int]]
    """The allocations that were made before the step."""
    allocations: list[tuple[int, int]]
    """(chunk, bytes) as the allocator sees them; negative bytes give the chunk back."""
    held: list[int] = field(default_factory=list)
    """The memory held just before each run step."""


def simulate(graph: Graph, schedule: Schedule, link: Link | None = None) -> Simulation:
    """Follow `schedule`. Raises IllegalScheduleError at the first rule that it breaks."""
    before = predecessors(graph)
    memory, channel = _Memory(graph), _Channel(graph, link)
    inputs, settled = set(graph.inputs), len(memory.allocations)
    done = [False] * len(graph.ops)
    profile: list[int] = []
    held: list[int] = []
    cost, peak, highest, peak_step = 0.0, graph.resident, -1, -1
    for position, (action, target) in enumerate(schedule):
        if action == "free":
            if target in inputs or target not in memory.block or target in channel.due:
                raise IllegalScheduleError(f"value {target} cannot be freed at step {position}")
            memory.release(target)
            continue
        if action != "run":
            cost += channel.step(action, target, cost, memory)
            peak = max(peak, memory.used)
            continue
        op = graph.ops[target]
        if channel.arriving and not channel.arriving.isdisjoint(op.inputs):
            raise IllegalScheduleError(f"{op.name} needs a value that is still on its way")
        if done[target] and op.effect:
            raise IllegalScheduleError(f"the effect {op.name} runs twice")
        if not all(map(done.__getitem__, before[target])):
            raise IllegalScheduleError(f"{op.name} runs before something that it must follow")
        if not all(map(memory.block.__contains__, op.inputs)):
            raise IllegalScheduleError(f"{op.name} needs a value that was freed")
        if not memory.block.keys().isdisjoint(op.outputs):
            raise IllegalScheduleError(f"{op.name} makes a value that is still held")
        done[target] = True
        cost += op.cost
        held.append(memory.used)
        profile.append(memory.run(op, _freed_next(schedule, position) if op.reuses else []))
        if profile[-1] > highest:
            highest, peak_step = profile[-1], position
    if not all(ran for ran, op in zip(done, graph.ops, strict=True) if op.effect):
        raise IllegalScheduleError("an effect never runs")
    if not all(value in memory.block for value in graph.outputs):
        raise IllegalScheduleError("an output is missing at the end")
    if channel.due:
        raise IllegalScheduleError("a transfer is never waited for")
    return Simulation(
        peak=max(peak, highest),
        cost=cost,
        waited=channel.waited,
        written=channel.written,
        read=channel.read,
        profile=profile,
        peak_step=peak_step,
        resident=memory.allocations[:settled],
        allocations=memory.allocations[settled:],
        held=held,
    )


def _freed_next(schedule: Schedule, position: int) -> list[int]:
    """Return the values that are freed straight after the step at `position`."""
    freed = []
    while (position := position + 1) < len(schedule) and schedule[position].action == "free":
        freed.append(schedule[position].target)
    return freed


class _Channel:
    """Carries out transfers one after another, while the computation goes on."""

    def __init__(self, graph: Graph, link: Link | None) -> None:
        self._graph, self._link = graph, link
        self.due: dict[int, float] = {}
        """When each unfinished transfer ends."""
        self.arriving: set[int] = set()
        self._stored: set[int] = set()
        self._idle_from = self.waited = 0.0
        self.written = self.read = 0

    def step(self, action: str, value: int, now: float, memory: "_Memory") -> float:
        """Start or wait for a transfer, and return the seconds that the computation loses."""
        if action == "wait" and value in self.due:
            self.arriving.discard(value)
            pause = max(0.0, self.due.pop(value) - now)
            self.waited += pause
            return pause
        graph, link, size = self._graph, self._link, self._graph.footprint[value]
        if not link or not size or graph.producer[value] < 0 or value in self.due:
            raise IllegalScheduleError(f"value {value} cannot be swapped")
        if action == "swap_out" and value in memory.block:
            self._stored.add(value)
            self.written += size
            seconds = link.writing(size)
        elif action == "swap_in" and value in self._stored and value not in memory.block:
            memory.make(value)
            self.arriving.add(value)
            self.read += size
            seconds = link.reading(size)
        else:
            raise IllegalScheduleError(f"value {value} is not there to {action}")
        self.due[value] = self._idle_from = max(now, self._idle_from) + seconds
        return link.overhead(size)


class _Memory:
    """Reference-counted blocks, and the block that each live value sits in."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.used = 0
        self.sizes: list[int] = []
        self.holders: list[int] = []
        self.block: dict[int, int] = {}
        self.chunks: dict[int, list[tuple[int, int]]] = {}
        self.allocations: list[tuple[int, int]] = []
        for value in graph.inputs:
            self.make(value)

    def make(self, value: int) -> None:
        self._hold(value, self._allocate(self.graph.footprint[value]))

    def run(self, op: Op, freed_next: list[int]) -> int:
        """Account for one operation and return the most memory held meanwhile."""
        for resource in op.writes:
            # Someone still holds the old value, so the variable moves to a copy.
            if self.holders[self.block[resource]] > 1:
                self.release(resource)
                self.make(resource)
        for value in op.outputs:
            base = self.graph.values[value].base
            block = self.block[base] if base is not None else None
            if block is None and op.reuses and value == self.graph.largest_output(op):
                block = self._reusable(op, self.graph.footprint[value], freed_next)
            if block is None:
                block = self._allocate(self.graph.footprint[value], self.graph.values[value].pieces)
            self._hold(value, block)
        most = self.used + op.scratch
        if op.scratch:
            for block in self._scratch_blocks(op):
                self._deallocate(block)
        return most

    def _scratch_blocks(self, op: Op) -> list[int]:
        """Allocate an operation's scratch. A loop's is many slices, and one kernel's workspace."""
        if op.loop is None:
            return [self._allocate(op.scratch, op.scratch_pieces)]
        workspace = min(op.scratch, max(each.fixed_scratch for each in op.loop.ops))
        slices = op.scratch - workspace
        pieces = max(1, round(slices / op.loop.slice_bytes))
        return [self._allocate(slices, pieces), self._allocate(workspace)]

    def release(self, value: int) -> None:
        block = self.block.pop(value)
        self.holders[block] -= 1
        if not self.holders[block]:
            self._deallocate(block)

    def _reusable(self, op: Op, size: int, freed_next: list[int]) -> int | None:
        """Return the block of an input that `op` may overwrite, if there is one."""
        for value in op.reuses:
            block = self.block[value]
            if (
                self.holders[block] == 1
                and value in freed_next
                and op.inputs.count(value) == 1
                and self.sizes[block] == size
            ):
                return block
        return None

    def _hold(self, value: int, block: int) -> None:
        self.block[value] = block
        self.holders[block] += 1

    def _allocate(self, size: int, pieces: int = 1) -> int:
        block = len(self.sizes)
        self.sizes.append(size)
        self.holders.append(0)
        self.used += size
        if size:
            pieces, first = min(pieces, _MOST_PIECES), len(self.allocations)
            self.chunks[block] = [(first + piece, size // pieces) for piece in range(pieces)]
            self.allocations += self.chunks[block]
        return block

    def _deallocate(self, block: int) -> None:
        self.used -= self.sizes[block]
        self.allocations += [(chunk, -size) for chunk, size in self.chunks.pop(block, ())]
