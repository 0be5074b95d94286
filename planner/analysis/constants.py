"""Warns of large arrays that a library has built on the host while the function was being traced."""

from collections.abc import Sequence

from planner.ir.findings import Finding
from planner.ir.graph import Graph
from planner.ir.tensor import Source, Tensor
from planner.sharding.scale import Scale
from planner.words import counted, in_bytes


def host_constants(graph: Graph, constants: Sequence[Tensor], scale: Scale) -> list[Finding]:
    """Return a finding for each line whose call of a library is the first to read a large constant."""
    unread, by_line = {tensor for tensor in constants if scale.is_large(tensor.size)}, dict[Source, list[Tensor]]()
    for op, _ in graph.walk():
        for tensor in dict.fromkeys(tensor for tensor in op.inputs if tensor in unread):
            unread.remove(tensor)
            if op.source.library:
                by_line.setdefault(op.source, []).append(tensor)
    return [
        Finding(
            "warning",
            "host-constant",
            source,
            f"{source.library} uses {counted(len(own), 'constant')} of {in_bytes(sum(t.nbytes for t in own))}"
            f" in all, such as {max(own, key=lambda t: t.nbytes)}, which each process builds and holds whole.",
            "Make such arrays with jax.numpy inside the function, or pass them as arguments.",
        )
        for source, own in by_line.items()
    ]
