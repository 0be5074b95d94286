"""Estimates a device's peak memory: arguments, results and temporaries, as XLA counts them.

The estimate follows the compiler. Cheap ops are fused into their readers and store nothing. Every other result
is live until its last reader, which overwrites it if it can. FFTs and transposes need a copy to work in, and a
loop's carries are reserved for as long as the loop runs.

XLA's choices cannot all be predicted. So where a wrong guess would be costly, as for the pairs of an all-pairs
sum, a tensor counts as stored unless it is very likely to be fused.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from planner.analysis.offloading import on_host
from planner.ir import ops
from planner.ir.findings import Alive
from planner.ir.graph import Graph, Op
from planner.ir.ops.reordering import MovesRows
from planner.ir.tensor import Source, Tensor, is_inexact
from planner.kernel.launch import Launch
from planner.sharding.scale import SHORT

# Constants of fewer bytes than this are not counted.
SMALLEST_TABLE = 1024


class Peak(NamedTuple):
    """The most memory that a device needs at once.

    Attributes:
        bytes: Its size.
        alive: What makes it up, by source line, the largest first.
        is_doubtful: Whether it counts large tensors that XLA may fuse after all.
    """

    bytes: int
    alive: tuple[Alive, ...]
    is_doubtful: bool = False

    def with_more(self, size: int) -> Peak:
        more = [Alive(Source(), size, "XLA's own copies")] * bool(size)
        alive = tuple(sorted([*self.alive, *more], key=lambda line: -line.bytes))
        return Peak(self.bytes + size, alive, self.is_doubtful)


def peak_of(graph: Graph, donated: Sequence[int] = (), has_cufft: bool = False) -> Peak:
    spare, ends = [graph.inputs[i].local_bytes for i in donated], []
    producers = {tensor: op for op in graph.ops for tensor in op.outputs}
    for tensor in graph.outputs:
        if tensor.local_bytes in spare:
            spare.remove(tensor.local_bytes)
        else:
            ends.append(
                Alive(
                    producers[tensor].source if tensor in producers else Source(),
                    tensor.local_bytes,
                    f"result {tensor}",
                )
            )
    arguments = [Alive(Source(), tensor.local_bytes, f"argument {tensor}") for tensor in graph.inputs]
    tables = (op for op, _ in graph.walk() if isinstance(op, ops.Constant) and op.output.nbytes >= SMALLEST_TABLE)
    arguments += [Alive(op.source, op.output.nbytes, f"constant {op.output}") for op in tables]
    unfused = set() if has_cufft else _stored_concatenations(graph)
    estimate = _Estimate(on_host(graph), has_cufft, unfused)
    parts = [*arguments, *ends, *estimate.peak(graph, set(graph.outputs))]
    if doubtful := _doubtful(graph, _total(parts), is_cpu=not has_cufft):
        parts = [*arguments, *ends, *estimate._replace(unfused=unfused | doubtful).peak(graph, set(graph.outputs))]
    by_line: dict[Source, list[Alive]] = defaultdict(list)
    for part in sorted((part for part in parts if part.bytes), key=lambda part: -part.bytes):
        by_line[part.source].append(part)
    lines = (
        Alive(source, _total(own), own[0].what + f" and {len(own) - 1} more" * (len(own) > 1))
        for source, own in by_line.items()
    )
    return Peak(_total(parts), tuple(sorted(lines, key=lambda line: -line.bytes)), bool(doubtful))


def _total(parts: Iterable[Alive]) -> int:
    return int(sum(part.bytes for part in parts))


def _is_fused(op: Op) -> bool:
    if isinstance(op, ops.Reshard):
        return op.implementation == "slice"
    if isinstance(op, ops.Reduce):  # over a few components it is arithmetic like any other
        return op.inputs[0].layout.local_size <= SHORT * op.output.layout.local_size
    if not op.is_fusible:
        return False
    # A shift receives a thin strip; its reader takes the rest from the block itself.
    is_shift = isinstance(op, ops.Move) and op.traffic and not op.schedule.relays
    return not op.traffic or bool(is_shift and 4 * op.scratch_bytes() <= op.output.local_bytes)


def _doubtful(graph: Graph, peak: int, is_cpu: bool) -> set[Tensor]:
    """The fusible tensors that XLA may store all the same, of those that would add over half to the `peak`."""
    found: set[Tensor] = set()
    producers = {op.output: op for op in graph.ops if _is_fused(op)}
    uses = Counter(tensor for op in graph.ops for tensor in set(op.reads))
    # On a CPU, XLA fuses plain float arithmetic into a long sum. Other reductions read their operand from memory.
    is_plain: dict[Tensor, bool] = {}
    for op in graph.ops:
        if _is_fused(op):
            is_arithmetic = is_inexact(op.output.dtype) and not isinstance(op, ops.Iota)
            is_plain[op.output] = is_arithmetic and all(is_plain.get(tensor, True) for tensor in op.inputs)
            if uses[op.output] > 1 and not op.is_relabelling:
                found.add(op.output)
        elif isinstance(op, ops.Reduce) and is_cpu and op.inputs[0] in producers:
            if op.how != "sum" or not is_plain[op.inputs[0]]:
                found.add(op.inputs[0])
        elif not isinstance(op, Launch):
            found.update(*(_doubtful(body, peak, is_cpu) for body in op.bodies))
    return {tensor for tensor in found if 2 * tensor.local_bytes > peak}


def _shifted(graph: Graph) -> set[Tensor]:
    """The tensors that one result reads at several shifts. XLA stores those rather than recompute them."""
    counts = Counter(tensor for op in graph.ops for tensor in op.reads)
    moves = {op for op in graph.ops if isinstance(op, ops.Move) and op.output.shape[op.axis] > SHORT}
    return {x for op in moves for x in op.sources if counts[x] > 1 or len(op.segments) > len(op.sources)}


def _stored_concatenations(graph: Graph) -> set[Tensor]:
    """The rolls and pads that a CPU stores, since the stencil that reads them is itself read at several shifts."""
    repeated, found = _shifted(graph), set[Tensor]()
    for op in reversed(graph.ops):
        if not isinstance(op, Launch):
            found.update(*map(_stored_concatenations, op.bodies))
        if repeated.isdisjoint(op.outputs):
            continue
        if isinstance(op, ops.Move) and len(op.segments) > 1:
            found.add(op.output)
        elif _is_fused(op) or isinstance(op, ops.Barrier):
            repeated.update(op.inputs)
    return found


def stored(graph: Graph, unfused: Collection[Tensor] = ()) -> list[tuple[Op, list[Tensor]]]:
    """The ops that write to memory, each with the stored tensors that it reads, directly or through fused ops."""
    results = set(graph.outputs)
    readers: dict[Tensor, set[Op]] = defaultdict(set)  # the writing ops that need a tensor; two are enough
    demanded = set(unfused)
    weight: dict[Tensor, int] = {}  # the largest stored operand behind a fusible tensor
    for op in graph.ops:
        if _is_fused(op):
            sizes = (t.local_bytes if t in unfused else weight.get(t, t.local_bytes) for t in op.inputs)
            weight[op.output] = max(sizes, default=0)
    fused: dict[Tensor, Op] = {}
    shifted = _shifted(graph)
    for op in reversed(graph.ops):
        writers = {op}
        if _is_fused(op) and op.output not in results and op.output not in demanded:
            cheap = op.is_relabelling or 4 * weight[op.output] < op.output.local_bytes
            if cheap or (len(readers[op.output]) < 2 and op.output not in shifted):
                fused[op.output], writers = op, readers[op.output]
        for tensor in op.reads:
            if len(readers[tensor]) < 2:
                readers[tensor] |= writers
            if not _is_fused(op) and not op.absorbs_operands:
                demanded.add(tensor)

    def behind(op: Op) -> list[Tensor]:
        queue = list(dict.fromkeys(op.reads))
        seen = set(queue)
        for tensor in queue:
            more = [t for t in fused[tensor].inputs if t not in seen] if tensor in fused else []
            seen.update(more)
            queue += more
        return [tensor for tensor in queue if tensor not in fused]

    return [(op, behind(op)) for op in graph.ops if not (op.outputs and op.outputs[0] in fused)]


class _Estimate(NamedTuple):
    offloaded: Collection[Tensor]
    has_cufft: bool
    unfused: Collection[Tensor]

    def peak(self, graph: Graph, placed: Collection[Tensor]) -> list[Alive]:
        """The most that the graph's own ops hold at once. The `placed` tensors are counted elsewhere."""
        steps = stored(graph, self.unfused)
        placed = _with_earlier_versions(graph, _through_moved_rows(graph, placed))
        last = {tensor: i for i, (_, reads) in enumerate(steps) for tensor in reads}
        last |= dict.fromkeys(graph.outputs, len(steps))
        held: dict[Tensor, Alive] = {}
        peak, most, live = list[Alive](), 0, 0
        for i, (op, reads) in enumerate(steps):
            dying = [held.pop(tensor) for tensor in reads if last[tensor] == i and tensor in held]
            elsewhere = (_stored_elsewhere(op), placed, self.offloaded)
            made = {
                tensor: Alive(
                    _line_of(op, at),
                    0 if any(tensor in each for each in elsewhere) else tensor.local_bytes,
                    str(tensor),
                )
                for at, tensor in enumerate(op.outputs)
            }
            live -= _total(dying)
            reusing = [tensor for tensor in op.outputs if made[tensor].bytes or (tensor in placed and op.bodies)]
            passing = [*_not_overwritten(op, dying, reusing), *made.values(), *self.scratch(op)]
            if live + _total(passing) > most:
                peak, most = [*held.values(), *passing], live + _total(passing)
            held |= (kept := {tensor: part for tensor, part in made.items() if tensor in last})
            live += _total(kept.values())
        return peak

    def scratch(self, op: Op) -> list[Alive]:
        if op.bodies and not isinstance(op, Launch):
            carries = op.carries if isinstance(op, ops.Scan) else None
            return max((self.peak(body, _in_place(body, carries)) for body in op.bodies), key=_total)
        size = op.scratch_bytes()
        if isinstance(op, ops.Fft) and self.has_cufft:
            # cuFFT works in a buffer as large as the spectrum, and an inverse real FFT overwrites a copy of it.
            size += max(op.inputs[0].local_bytes, op.output.local_bytes) * (1 + (op.transform == "irfft"))
        return [Alive(op.source, size, f"work space of {op.name}")]


def _through_moved_rows(graph: Graph, placed: Collection[Tensor]) -> set[Tensor]:
    """Adds the tensors that share a carry's or a result's buffer, because rows are reordered in place."""
    pairs = [pair for op in graph.ops if isinstance(op, MovesRows) for pair in zip(op.arrays, op.moved)]
    carried = {new for old, new in pairs if old in graph.inputs and not old.parameter}
    return {*placed, *carried, *(old for old, new in pairs if new in placed)}


def _with_earlier_versions(graph: Graph, placed: Collection[Tensor]) -> set[Tensor]:
    """Adds what a kernel writes in place and a later op only updates, as a stray exchange does its region's."""
    found, written = set(placed), {tensor for op in graph.ops for tensor in op.in_place_results or ()}
    for op in reversed(graph.ops):
        earlier = [x for x in op.inputs if x in written and graph.users[x] == [op] and x not in graph.outputs]
        for result in (op.in_place_results or ()) if op.works_in_place else ():
            if same := [x for x in earlier if x.type == result.type]:
                earlier.remove(same[0])
                found.update(same[:1] if result in found else ())
    return found


def _line_of(op: Op, position: int) -> Source:
    """A scan's stacked output is charged to the line that computes its elements."""
    if isinstance(op, ops.Scan) and position >= op.carries:
        element = op.bodies[0].outputs[position]
        return next((each.source for each in op.bodies[0].ops if element in each.outputs), op.source)
    return op.source


def _stored_elsewhere(op: Op) -> set[Tensor]:
    """Constants are counted apart, and a value that a scan stacks several times is stored once."""
    if not isinstance(op, ops.Scan):
        return set(op.outputs if isinstance(op, ops.Constant) else ())
    count = op.carries
    distinct = dict(zip(op.bodies[0].outputs[count:], op.outputs[count:]))
    return set(op.outputs[count:]) - set(distinct.values())


def _not_overwritten(op: Op, dying: list[Alive], results: list[Tensor]) -> list[Alive]:
    """Of the operands that nothing reads again, those whose buffers none of these results reuses."""
    if isinstance(op, Launch):
        results = [tensor for tensor in results if tensor in op.in_place_results]
    elif not (_is_fused(op) or op.works_in_place):
        return dying
    left = list(dying)
    for tensor in results:
        if same := [each for each in left if each.bytes == tensor.local_bytes]:
            left.remove(same[0])
    return left


def _in_place(body: Graph, carries: int | None) -> set[Tensor]:
    """The results that go straight into their carries' buffers.

    A kernel cannot do that while it, or a later op, still reads the old carry, unless it updates it in place.
    """
    steps, copied = stored(body), set()
    last_read = {tensor: position for position, (_, reads) in enumerate(steps) for tensor in reads}
    for position, (op, _) in enumerate(steps):
        if (own := op.in_place_results) is not None:
            pairs = zip(body.inputs, body.outputs[:carries])
            copied |= {
                new
                for old, new in pairs
                if new in op.outputs and new not in own and last_read.get(old, -1) >= position
            }
    return set(body.outputs[:carries]) - copied
