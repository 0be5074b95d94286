"""Finds the ops around a reshard, which the solver reopens in its second problem."""

from collections import deque
from collections.abc import Collection, Iterable

from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor


def ops_around(graph: Graph, centres: Iterable[Tensor], through: Collection[Tensor], count: int) -> set[Op]:
    """Return the `count` ops nearest to each centre, by a breadth-first search along the tensors in `through`.

    The search stops at an op that has a tensor larger than the centre. Such a tensor, like the corners of all
    particles, may never be stored as a whole, and the costs do not know that resharding it would force that.
    """
    touching: dict[Tensor, list[Op]] = {}
    for op, _ in graph.walk():
        for tensor in dict.fromkeys((*op.inputs, *op.outputs)):
            if tensor in through:
                touching.setdefault(tensor, []).append(op)
    found: set[Op] = set()
    for centre in centres:
        near: set[Op] = set()
        queue = deque(touching.get(centre, [])[:count])
        while queue and len(near) < count:
            op = queue.popleft()
            tensors = (*op.inputs, *op.outputs)
            if op not in near and all(tensor.size <= centre.size for tensor in tensors):
                near.add(op)
                queue.extend(other for tensor in tensors for other in touching.get(tensor, [])[:count])
        found |= near
    return found
