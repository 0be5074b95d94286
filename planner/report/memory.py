"""How much memory a device needs at once: arguments, results and temporaries, as XLA counts them.

The estimate follows the compiler. Cheap ops are fused into their readers and store nothing. Every
other result lives until its last reader, which writes over it if it can. Transforms and transposes
need a copy to work in, and a loop's carries stay reserved for as long as it turns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from planner import views
from planner.graph import Graph, Op, Tensor
from planner.signature import Einsum, Fft, Scan, While
from planner.windows import Windows

# Each element of the result needs only a few of the operands', so the reader can compute it on the way.
FUSED = frozenset(
    [
        "elementwise",
        "broadcast",
        "iota",
        "reshape",
        "transpose",
        "copy",
        "combine",
        "identity",
        "random_bits",
        "move",
    ]
)
# These only say where elements are, so repeating them costs nothing.
RELABELLING = frozenset(["broadcast", "reshape", "copy"])
# What a row of a region's tile takes in temporaries.
TILE_ROW_BYTES = 400


def peak_bytes(graph: Graph, donated: Sequence[int] = (), platform: str = "gpu") -> int:
    arguments = sum(tensor.local_bytes for tensor in graph.inputs)
    results = sum(tensor.local_bytes for tensor in graph.outputs)
    spare, reused = [graph.inputs[i].local_bytes for i in donated], 0
    for tensor in graph.outputs:
        if tensor.local_bytes in spare:
            spare.remove(tensor.local_bytes)
            reused += tensor.local_bytes
    return int(arguments - reused + results + _peak(graph, platform, set(graph.outputs)))


def _is_fused(op: Op) -> bool:
    if op.kind == "reshard":
        return op.implementation == "slice"
    if op.kind not in FUSED or len(op.outputs) != 1:
        return False
    # A shift receives a thin strip; its reader takes the rest from where it lies.
    return not op.traffic or (op.kind == "move" and 4 * _received(op) <= op.output.local_bytes)


def _received(op: Op) -> int:
    return sum(each.size for each in op.traffic)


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
            cheap = op.kind in RELABELLING or 4 * weight[op.output] < op.output.local_bytes
            if cheap or len(readers[op.output]) < 2:
                fused[op.output], writers = op, readers[op.output]
        for tensor in op.reads:
            if len(readers[tensor]) < 2:
                readers[tensor] |= writers
            if not _is_fused(op) and op.kind not in ("reduce", "take", "halo_fill"):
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


def _peak(graph: Graph, platform: str, placed: Collection[Tensor]) -> int:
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
        peak = max(peak, live - _overwritten(op, dying, list(made.values())) + _scratch(op, platform))
        live -= sum(dying) + sum(size for tensor, size in made.items() if tensor not in last)
        held |= made
    return peak


def _stored_elsewhere(op: Op) -> set[Tensor]:
    """Constants are part of the program, and a value that a scan stacks several times is stored once."""
    if not isinstance(op.signature, Scan):
        return set(op.outputs if op.kind == "constant" else ())
    count = op.signature.carries
    distinct = dict(zip(op.bodies[0].outputs[count:], op.outputs[count:]))
    return set(op.outputs[count:]) - set(distinct.values())


def _overwritten(op: Op, dying: list[int], made: list[int]) -> int:
    """The bytes of results that take the place of operands which nothing reads again."""
    if op.kind == "region":
        makers = {each.output: each for each in op.bodies[0].ops}
        made = [size for tensor, size in zip(op.outputs, made) if makers[tensor].kind == "put"]
    elif not (
        _is_fused(op)
        or isinstance(op.signature, Scan | While)
        or op.kind in ("put", "dynamic_update_slice", "barrier")
    ):
        return 0
    free, total = list(dying), 0
    for size in made:
        if size in free:
            free.remove(size)
            total += size
    return total


def _scratch(op: Op, platform: str) -> int:
    """What an op needs while it runs, beyond its operands and results."""
    if op.kind == "region":
        rows = max(map(views.row_count, op.params["views"].values()))
        return views.tile_rows(rows, platform) * TILE_ROW_BYTES
    if op.bodies:
        count = op.signature.carries if isinstance(op.signature, Scan) else None
        return max(_peak(body, platform, _in_place(body, count)) for body in op.bodies)
    if isinstance(op.signature, Fft):
        trailing = op.signature.dims == tuple(range(op.output.ndim - len(op.signature.dims), op.output.ndim))
        return 0 if trailing else op.inputs[0].local_bytes
    if op.kind in ("halo_fill", "halo_fold") and len(op.traffic) > 1:  # a stop between one dimension and the next
        return (op.inputs[0].local_bytes + op.output.local_bytes) // 2
    if isinstance(op.signature, Einsum) and isinstance(windows := op.signature.exchange, Windows):
        # The operand with its margins, and a stop between one dimension and the next.
        return min(len(op.traffic), 2) * op.inputs[windows.operand].local_bytes + _received(op)
    return _received(op)


def _in_place(body: Graph, carries: int | None) -> set[Tensor]:
    """The results that go straight into their carries. A region still reads the old ones while it writes."""
    copied = {tensor for op in body.ops if op.kind == "region" for tensor in op.outputs}
    return set(body.outputs[:carries]) - copied
