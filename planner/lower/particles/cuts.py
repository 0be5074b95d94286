"""Where a row program is narrowest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Value, operands_of

UNBOUNDED = 2**24


def narrowest_cut(
    builder: KernelBuilder, sources: Collection[Value], targets: Sequence[Value], can_cut: Callable[[Value], bool]
) -> list[Value]:
    """The values of fewest bytes across all paths from the sources to the targets; of several, the first."""
    nodes: dict[Value, int] = {}  # each is entered at its number and left at the next
    edges: dict[tuple[int, int], int] = {}
    start, end = 0, 1
    for value in builder.needed(targets, sources):
        operands = operands_of(builder.steps[value])
        before = [start] if value in sources else [nodes[each] + 1 for each in operands if each in nodes]
        if before:
            node = nodes[value] = 2 * len(nodes) + 2
            edges[node, node + 1] = builder.dtype(value).itemsize if can_cut(value) else UNBOUNDED
            edges |= {(each, node): UNBOUNDED for each in before}
    if not nodes:
        return []
    edges |= {(nodes[value] + 1, end): UNBOUNDED for value in targets if value in nodes}
    size = 2 * len(nodes) + 2
    network = csr_array(
        (np.array(list(edges.values()), np.int32), np.array(list(edges), np.int32).T), (size, size)
    )
    spare = network - csgraph.maximum_flow(network, start, end).flow
    near = set(csgraph.breadth_first_order(spare > 0, start, return_predecessors=False).tolist())
    return [value for value, node in nodes.items() if node in near and node + 1 not in near]
