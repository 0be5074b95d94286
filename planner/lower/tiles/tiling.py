"""The pass that puts row-wise work on wide tensors into loops over tiles of rows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx as nx

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.ordering import operands_first, with_replacements
from planner.ir.tensor import Tensor
from planner.lower.tiles.loop import rows_of, tile_loop
from planner.lower.tiles.rows import WideWork
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import ceil_div

# A tile has at most as many elements as the largest tile of a region would have with this many features.
TILE_FEATURES = 64
# Without a memory limit, work is tiled only if that gives this many tiles, and avoids this many bytes for each
# one that the loop has to copy in or out.
MIN_TILES, MIN_GAIN = 4, 4
# Under a memory limit, all the temporaries of a tile add up to at most this many times the size of the loop's own
# arguments and results. About a third of them are alive at once.
TEMPORARIES, LEAN_TEMPORARIES = 4, 0.5


@graph_pass
def tile_rows(graph: Graph, context: Context) -> Graph:
    """A network on every particle runs on one tile of rows at a time, so that its activations are never stored.

    If the loss is a sum over rows, one loop does the forward and the backward pass. Otherwise the backward loop
    has to recompute the activations, which it does only under a memory limit. Under a limit, all other row-wise
    work on wide tensors is tiled too. Exact up to the order of the terms in a sum over rows.
    """
    steps = (
        op.but(bodies=tuple(tile_rows(body, context) for body in op.bodies))
        if isinstance(op, ops.Loop | ops.Cond)
        else op
        for op in graph.ops
    )
    graph = Graph(graph.inputs, tuple(steps), graph.outputs)
    only_networks = not context.memory_policy.recomputes
    work = WideWork(graph, context.scale, only_networks)
    if not work.splits:
        return graph
    # A tile holds so little that a user's `jax.checkpoint` has nothing left to save.
    plain = _without_barriers(graph, work.wide)
    work = work if plain is graph else WideWork(plain, context.scale, only_networks)
    loops = list(_Tiling(plain, work, context).loops())
    return with_replacements(plain, loops) if loops else graph


def _without_barriers(graph: Graph, wide: set[Tensor]) -> Graph:
    """The graph in which no row-wise op waits for a barrier that holds a wide tensor back."""
    before: dict[Tensor, Tensor] = {}
    steps = []
    for op in graph.ops:
        if not before.keys().isdisjoint(op.inputs):
            op = op.but(inputs=tuple(map(before.get, op.inputs, op.inputs)))
        if isinstance(op, ops.Barrier) and not wide.isdisjoint(op.inputs):
            before |= dict(zip(op.outputs, op.inputs))
        steps.append(op)
    if not before:
        return graph
    return with_replacements(Graph(graph.inputs, tuple(steps), graph.outputs), [])


@dataclass
class _Loop:
    """The ops of one loop.

    Attributes:
        by_rows: For each op, in order, the inputs that it takes from other ops of the loop.
        outputs: The results that the loop stores.
    """

    by_rows: dict[Op, list[Tensor]] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)


class _Tiling:
    """Groups the ops that can run in tiles into loops.

    Each op has a *level*: the number of loops that must end before it can start, because it needs their results
    whole, or through work that is not row-wise. The ops of one level that hand rows to each other share a loop.

    Attributes:
        level: The level of each op that can run in tiles.
        stored: The results of those ops that are written to memory.
        family: Groups the ops that wide tensors connect, on any level.
    """

    def __init__(self, graph: Graph, work: WideWork, context: Context) -> None:
        self.work, self.context = work, context
        self.order = {op: position for position, op in enumerate(graph.ops)}
        self.producers = {tensor: op for op in work.splits for tensor in op.outputs}
        self.level: dict[Op, int] = {}
        self.stored = set(graph.outputs)
        self._assign_levels(graph)
        self.family = nx.utils.UnionFind()
        for op in self.level:
            self.family.union(op, *(self.producers[tensor] for tensor in work.by_rows(op) if tensor in work.wide))
        self._store_between_levels()

    def _assign_levels(self, graph: Graph) -> None:
        levels: dict[Tensor, int] = {}
        last_effect = 0
        for op in graph.ops:
            by_rows = set(self.work.by_rows(op))
            whole = {tensor for tensor in op.reads if tensor in self.producers and tensor not in by_rows}
            self.stored |= whole
            level = max((levels.get(tensor, 0) + (tensor in whole) for tensor in op.reads), default=0)
            if op.effectful:
                level = last_effect = max(level, last_effect)
            levels |= dict.fromkeys(op.outputs, level)
            if op in self.work.splits:
                self.level[op] = level

    def _store_between_levels(self) -> None:
        """Narrow tensors are stored for later levels, and wide ones are recomputed.

        The exception is a wide tensor that each of many levels hands to the next, as the rounds of a graph network
        do. Recomputing those would take time in proportion to the square of their number.
        """
        levels: dict[Op, set[int]] = defaultdict(set)
        for op, level in self.level.items():
            levels[self.family[op]].add(level)
        following = {family: dict(itertools.pairwise(sorted(own))) for family, own in levels.items()}
        for op, level in self.level.items():
            for tensor in self.work.by_rows(op):
                earlier, steps = self.level[self.producers[tensor]], following[self.family[op]]
                is_state = len(steps) > 1 and steps.get(earlier) == level
                is_state = is_state and not self.producers[tensor].is_relabelling
                if (earlier < level and tensor not in self.work.wide) or (
                    is_state and not self.context.memory_policy.is_lean
                ):
                    self.stored.add(tensor)

    def _by_rows(self, op: Op, level: int) -> list[Tensor]:
        """The inputs of an op that the loop of this level computes itself."""
        return [
            tensor
            for tensor in self.work.by_rows(op)
            if self.level[self.producers[tensor]] == level or tensor not in self.stored
        ]

    def _loops_at(self, level: int) -> Iterator[_Loop]:
        def sources(op: Op) -> list[Op]:
            return [self.producers[tensor] for tensor in self._by_rows(op, level)]

        roots = [op for op, own in self.level.items() if own == level and not self.stored.isdisjoint(op.outputs)]
        steps, groups = sorted(operands_first(roots, sources), key=self.order.__getitem__), nx.utils.UnionFind()
        for op in steps:
            groups.union(op, *sources(op))
        loops: dict[Op, _Loop] = defaultdict(_Loop)
        for op in steps:
            loops[groups[op]].by_rows[op] = self._by_rows(op, level)
        for op in roots:
            loops[groups[op]].outputs += op.outputs
        yield from loops.values()

    def loops(self) -> Iterator[Op]:
        """Yields the ops of all loops that are worth having."""
        found = [(level, loop) for level in sorted(set(self.level.values())) for loop in self._loops_at(level)]
        if not self.context.memory_policy.recomputes:
            # Activations that a later level needs are stored in any case, so their family gains nothing.
            repeated = (op for level, loop in found for op in loop.by_rows if self.level[op] < level)
            untiled = {self.family[op] for op in repeated if not op.is_relabelling}
            found = [each for each in found if untiled.isdisjoint(map(self.family.__getitem__, each[1].by_rows))]
        for _, loop in found:
            splits = {op: self.work.splits[op] for op in loop.by_rows}
            rows = rows_of(*next(iter(splits.items()))).local_size
            if (count := min(self._tile_count(loop), rows)) > 1:
                yield from tile_loop(splits, loop.by_rows, loop.outputs, _tile_size(rows, count))

    def _tile_count(self, loop: _Loop) -> int:
        """The number of tiles for a loop, which is 1 if its ops are better left as they are."""
        policy, splits = self.context.memory_policy, self.work.splits
        handed_on = {x for own in loop.by_rows.values() for x in own if x in self.work.wide}
        temporaries = [tensor for tensor in handed_on if tensor not in loop.outputs]
        if not temporaries or all(op.is_fusible for op in loop.by_rows):
            return 1
        copied = {
            tensor
            for op, own in loop.by_rows.items()
            for tensor, dim in zip((*op.inputs, *op.outputs), (*splits[op].inputs, *splits[op].outputs))
            if dim is not None and (tensor in loop.outputs or (tensor in op.inputs and tensor not in own))
        }
        gain = sum(x.local_bytes for x in temporaries) / max(sum(x.local_bytes for x in copied), 1)
        widest = max(tensor.layout.local_size for tensor in temporaries)
        count = ceil_div(widest, TILE_FEATURES * self.context.max_tile)
        if not policy.recomputes:
            return count if count >= MIN_TILES and gain >= MIN_GAIN else 1
        wanted = gain / (LEAN_TEMPORARIES if policy.is_lean else TEMPORARIES)
        return max(count, MIN_TILES, min(round(wanted), widest)) if gain >= 1 else 1


def _tile_size(rows: int, count: int) -> int:
    """The rows in each of at least `count` tiles. Equal tiles are preferred, since they need no mask."""
    return ceil_div(rows, next((each for each in range(count, 2 * count) if rows % each == 0), count))
