"""How much memory a device needs at once: arguments, results and temporaries, as XLA counts them.

The estimate follows the compiler. Cheap ops are fused into their readers and store nothing. Every
other result lives until its last reader, which writes over it if it can. Transforms and transposes
need a copy to work in, and a loop's carries stay reserved for as long as it turns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.region import Region
from planner.kernel.strays import StrayExchange


def peak_bytes(graph: Graph, donated: Sequence[int] = ()) -> int:
    arguments = sum(tensor.local_bytes for tensor in graph.inputs)
    results = sum(tensor.local_bytes for tensor in graph.outputs)
    spare, reused = [graph.inputs[i].local_bytes for i in donated], 0
    for tensor in graph.outputs:
        if tensor.local_bytes in spare:
            spare.remove(tensor.local_bytes)
            reused += tensor.local_bytes
    return int(arguments - reused + results + _peak(graph, set(graph.outputs)))


def _is_fused(op: Op) -> bool:
    if isinstance(op, ops.Reshard):
        return op.implementation == "slice"
    if not op.is_fusible:
        return False
    # A shift receives a thin strip; its reader takes the rest from where it lies.
    return not op.traffic or (isinstance(op, ops.Move) and 4 * op.scratch_bytes() <= op.output.local_bytes)


def _stored(graph: Graph) -> list[tuple[Op, list[Tensor]]]:
    """The ops that write to memory, each with the stored tensors that it reads, through whatever is fused."""
    results = set(graph.outputs)
    readers: dict[Tensor, set[Op]] = defaultdict(set)  # the writing ops that need a tensor; two tell enough
    demanded: set[Tensor] = set()
    weight: dict[Tensor, int] = {}  # the largest stored operand behind a fusible tensor
    for op in graph.ops:
        if _is_fused(op):
            weight[op.output] = max((weight.get(t, t.local_bytes) for t in op.inputs), default=0)
    fused: dict[Tensor, Op] = {}
    for op in reversed(graph.ops):
        writers = {op}
        if _is_fused(op) and op.output not in results and op.output not in demanded:
            cheap = op.is_relabelling or 4 * weight[op.output] < op.output.local_bytes
            if cheap or len(readers[op.output]) < 2:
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


def _peak(graph: Graph, placed: Collection[Tensor]) -> int:
    """The most that the graph's own ops hold at once. The `placed` tensors have a home outside it."""
    steps = _stored(graph)
    last = {tensor: i for i, (_, reads) in enumerate(steps) for tensor in reads}
    last |= dict.fromkeys(graph.outputs, len(steps))
    held: dict[Tensor, int] = {}
    live = peak = 0
    for i, (op, reads) in enumerate(steps):
        dying = [held.pop(tensor) for tensor in reads if last[tensor] == i and tensor in held]
        free = _stored_elsewhere(op)
        made = {tensor: 0 if tensor in placed or tensor in free else tensor.local_bytes for tensor in op.outputs}
        live += sum(made.values())
        peak = max(peak, live - _overwritten(op, dying, list(made.values())) + _scratch(op))
        live -= sum(dying) + sum(size for tensor, size in made.items() if tensor not in last)
        held |= made
    return peak


def _stored_elsewhere(op: Op) -> set[Tensor]:
    """Constants are part of the program, and a value that a scan stacks several times is stored once."""
    if not isinstance(op, ops.Scan):
        return set(op.outputs if isinstance(op, ops.Constant) else ())
    count = op.carries
    distinct = dict(zip(op.bodies[0].outputs[count:], op.outputs[count:]))
    return set(op.outputs[count:]) - set(distinct.values())


def _overwritten(op: Op, dying: list[int], made: list[int]) -> int:
    """The bytes of results that take the place of operands which nothing reads again."""
    if isinstance(op, Region):
        made = [size for tensor, size in zip(op.results, made) if tensor in op.chains]
    elif not (_is_fused(op) or op.works_in_place):
        return 0
    free, total = list(dying), 0
    for size in made:
        if size in free:
            free.remove(size)
            total += size
    return total


def _scratch(op: Op) -> int:
    if not op.bodies or isinstance(op, Region):
        return op.scratch_bytes()
    return max(
        _peak(body, _in_place(body, op.carries if isinstance(op, ops.Scan) else None)) for body in op.bodies
    )


def _in_place(body: Graph, carries: int | None) -> set[Tensor]:
    """The results that go straight into their carries. A region still reads the old ones while it writes."""
    copied = {tensor for op in body.ops if isinstance(op, Region | StrayExchange) for tensor in op.outputs}
    return set(body.outputs[:carries]) - copied
