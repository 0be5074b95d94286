"""How much memory a device needs at once."""

from __future__ import annotations

from collections.abc import Sequence

from planner.graph import Graph


def peak_bytes(graph: Graph, donated: Sequence[int] = (), platform: str = "gpu") -> int:
    last = {tensor: i for i, op in enumerate(graph.ops) for tensor in op.reads}
    live = peak = sum(tensor.local_bytes for tensor in graph.inputs)
    for i, op in enumerate(graph.ops):
        live += sum(tensor.local_bytes for tensor in op.outputs)
        peak = max(peak, live)
        live -= sum(
            t.local_bytes for t in set(op.reads) if last[t] == i and not t.parameter and t not in graph.outputs
        )
    return peak
