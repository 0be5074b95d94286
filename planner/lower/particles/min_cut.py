"""Finds where to split a row's program between two devices, so that the fewest bytes are sent."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Value, operands_of

# The capacity of an edge that must not be cut.
UNBOUNDED = 2**24


def narrowest_cut(
    builder: KernelBuilder, sources: Collection[Value], targets: Sequence[Value], can_cut: Callable[[Value], bool]
) -> list[Value]:
    """The values with the fewest bytes in all, such that every path from a source to a target goes through one.

    Of several such sets, it returns the one nearest the sources. This is a minimum vertex cut: each value becomes
    two nodes, `n` and `n + 1`, joined by an edge whose capacity is the value's size.
    """
    nodes: dict[Value, int] = {}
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
    capacities, ends = np.array(list(edges.values()), np.int32), np.array(list(edges), np.int32).T
    network = csr_array((capacities, ends), (size, size))
    residual = network - csgraph.maximum_flow(network, start, end).flow
    reachable = set(csgraph.breadth_first_order(residual > 0, start, return_predecessors=False).tolist())
    return [value for value, node in nodes.items() if node in reachable and node + 1 not in reachable]
