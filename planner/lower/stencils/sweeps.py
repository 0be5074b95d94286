"""Finds the stencils in a graph, and decides which of their tensors are stored and which are recomputed.

A *sweep* is one loop over a grid that computes some stored tensors. Everything between stored tensors is inlined
into the sweeps that use it. A tensor is stored if XLA needs it, or if computing it again at each neighbour that
reads it would cost more than storing it. That bounds the work: no chain of stencils is recomputed exponentially.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx
import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.ops.arithmetic import combined
from planner.ir.tensor import Tensor, category, is_inexact
from planner.lower.stencils.indices import Element, Index, NotAStencil, reshape_groups, spatial_dims
from planner.lower.stencils.terms import Access, Term, accesses, call, formula
from planner.sharding.layout import Shape
from planner.sharding.mesh import Axes
from planner.sharding.scale import Scale

# Costs are in arithmetic instructions for one cell. Storing a value in the cache and loading it costs this many.
STORE_COST = 6
_COSTS = dict.fromkeys(
    ("add", "add_any", "sub", "mul", "neg", "abs", "max", "min", "select_n", "and", "or", "not"), 1
)
_COSTS |= dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "convert_element_type", "square", "integer_pow"), 1)
_OTHER_COST = 4
# Stencils on small arrays are left to XLA, unless so many follow each other that it would recompute too much.
SMALL_CHAIN = 3
# The most instructions that a mask or other integer function of the coordinates may have and always be inlined.
MAX_INDEX_COST = 64


class Grid(NamedTuple):
    """The spatial dimensions of a tensor: their sizes, the mesh axes that split them, and their blocks' sizes."""

    shape: Shape
    axes: tuple[Axes, ...]
    block: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> Grid:
        layout, dims = tensor.layout, spatial_dims(tensor.shape)
        shape, block = (tuple(sizes[dim] for dim in dims) for sizes in (tensor.shape, layout.local_shape))
        return cls(shape, tuple(map(layout.axes_of, dims)), block)


class Field(NamedTuple):
    """One component of a tensor. `component` has each dimension's index, or `None` for those of the cells."""

    tensor: Tensor
    component: tuple[int | None, ...]

    @classmethod
    def of(cls, access: Access) -> Field:
        pairs = zip(access.element, access.tensor.shape)
        return cls(
            access.tensor, tuple(at if isinstance(at, int) else 0 if size == 1 else None for at, size in pairs)
        )


@dataclass(eq=False)
class Sweep:
    """One loop over a grid.

    Attributes:
        grid: The cells that it loops over.
        chain: Sweeps with the same chain may share a kernel: they are connected, and no op of XLA's is between
            them.
        followers: How many sweeps of its chain come after it, one after another.
        terms: The formula of each field that it stores.
        totals: For each reduction over the whole grid that it takes part in, the formula of one cell's term.
        inlined: The formula of each element of another tensor that it computes on the way.
        reads: The elements of stored tensors that it reads.
        ops: The ops that it computes.
        cost: Its instructions for one cell, apart from loads.
    """

    grid: Grid
    chain: Hashable
    followers: int
    terms: dict[Field, Term] = field(default_factory=dict)
    totals: dict[ops.Reduce, Term] = field(default_factory=dict)
    inlined: dict[Access, Term] = field(default_factory=dict)
    reads: dict[Access, None] = field(default_factory=dict)
    ops: dict[Op, None] = field(default_factory=dict)
    cost: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(each.tensor for each in self.terms))


class Sweeps(NamedTuple):
    """The stencils of one graph.

    Attributes:
        sweeps: Each comes after those of its chain that it reads.
        for_xla: The tensors that XLA's ops or the graph's results need.
        failed: The sweeps that turned out to be no stencils.
    """

    sweeps: list[Sweep]
    for_xla: set[Tensor]
    failed: list[Sweep]


def is_always_inlined(op: Op, costs: Mapping[Tensor, int]) -> bool:
    """Whether the op can be repeated anywhere with the same result, at little cost.

    That holds if it only relabels its operand, or computes integers from coordinates and constants. `costs` has
    the cost of each earlier tensor that is computed from those alone. This is stricter than `planner.ir.free`,
    whose tensors may be floats, which XLA and a kernel can round differently, and may be costly at each neighbour.
    """
    if op.is_relabelling or isinstance(op, ops.Iota | ops.Constant | ops.Transpose | ops.Reshard):
        return True
    is_exact = isinstance(op, ops.Elementwise) and not any(is_inexact(t.dtype) for t in (*op.inputs, op.output))
    return is_exact and sum(costs.get(tensor, math.inf) for tensor in op.inputs) < MAX_INDEX_COST


def is_total(op: Op) -> bool:
    """Whether the op is a sum, maximum or minimum of all elements of its operand."""
    if not isinstance(op, ops.Reduce) or op.how not in ("sum", "max", "min") or op.output.ndim:
        return False
    dtype = op.output.dtype
    return category(dtype) in ("int", "uint") or dtype in (np.float32, np.float64)


def own_cost(op: Op) -> int:
    """Instructions for one element of the op's result."""
    if isinstance(op, ops.Elementwise):
        return _COSTS.get(op.function, _OTHER_COST)
    if isinstance(op, ops.Reduce | ops.Sliding):
        layouts = [[tensor.layout for tensor in side] for side in (op.inputs, op.outputs)]
        return max(int(op.flops(*layouts)) // op.output.layout.local_size, 1)
    return int(isinstance(op, ops.Combine))


def _shifts(op: Op) -> bool:
    """Whether a cell of its result comes from another cell of its operand."""
    if isinstance(op, ops.Move):
        return op.axis in spatial_dims(op.output.shape)
    if isinstance(op, ops.Reshape) and len(spatial_dims(op.output.shape)) > 1:
        spatial = spatial_dims(op.output.shape)
        return any(
            len(a) != len(b) and b[0] in spatial for a, b in reshape_groups(op.inputs[0].shape, op.output.shape)
        )
    return isinstance(op, ops.Sliding)


def _rank(tensor: Tensor) -> int:
    return len(spatial_dims(tensor.shape))


class SweepFinder:
    """Finds the sweeps of one graph, without looking into the bodies of its loops and branches.

    Args:
        graph: The graph.
        fusible: The ops that a stencil kernel can compute, in order. Index arithmetic may be from outer graphs.
        totals: The reductions of whole grids, of which a kernel can compute each tile's share.
        index_costs: The cost of each tensor that is computed from coordinates and constants alone.
    """

    def __init__(
        self,
        graph: Graph,
        fusible: Collection[Op],
        totals: Collection[Op],
        index_costs: Mapping[Tensor, int],
        scale: Scale,
    ) -> None:
        self.graph, self.fusible, self.index_costs, self.scale = graph, fusible, index_costs, scale
        self.totals = totals
        # The results of stencils and of what follows them, each with the number of stencils in a row behind it.
        self.depths: dict[Tensor, int] = {}
        self.groups = nx.utils.UnionFind()
        self.costs: dict[Tensor, int] = {}
        self._follow_stencils()
        self.phases = self._phases() if self.depths else {}

    def _follow_stencils(self) -> None:
        """A stencil is an op that combines shifted data with other data."""
        shifted: set[Tensor] = set()
        for op in self.fusible:
            result = op.output
            self.costs[result] = min(own_cost(op) + sum(self.costs.get(t, t.ndim > 0) for t in op.inputs), 1000)
            data = {t for t in op.inputs if t not in self.index_costs and _rank(t) == _rank(result) > 0}
            is_shifted = bool(data) and (_shifts(op) or not shifted.isdisjoint(data))
            combines = isinstance(op, ops.Reduce | ops.Sliding) or (len(data) > 1 and own_cost(op))
            earlier = [tensor for tensor in op.inputs if tensor in data and tensor in self.depths]
            if is_shifted:
                shifted.add(result)
            if earlier or (is_shifted and combines):
                self.depths[result] = max((self.depths[tensor] + _shifts(op) for tensor in earlier), default=1)
                self.groups.union(result, *earlier)
        worthwhile = {
            self.groups[tensor]
            for tensor, depth in self.depths.items()
            if depth >= SMALL_CHAIN or not self.scale.is_small(tensor.size)
        }
        self.depths = {tensor: depth for tensor, depth in self.depths.items() if self.groups[tensor] in worthwhile}

    def _phases(self) -> dict[Tensor, int]:
        """A tensor's phase is later than that of any stencil that it depends on from outside its own group.

        So the sweeps of one group and phase can share a kernel without any other op having to run in between.
        """
        phases: dict[Tensor, int] = {}
        last_effect = 0

        def phase_after(tensor: Tensor, op: Op) -> int:
            if tensor not in self.depths:
                return phases.get(tensor, 0)
            is_same_group = any(
                own in self.depths and self.groups[own] is self.groups[tensor] for own in op.outputs
            )
            return phases[tensor] + (not is_same_group)

        for op in self.graph.ops:
            phase = max((phase_after(tensor, op) for tensor in op.reads), default=0)
            if op.effectful:
                phase = last_effect = max(phase, last_effect)
            phases |= dict.fromkeys(op.outputs, phase)
        return phases

    def find(self) -> Sweeps:
        """Walks the graph backwards, so that each op knows all the elements of its result that are wanted."""
        self.wanted: dict[Tensor, dict[tuple[Sweep, Access], None]] = defaultdict(dict)
        self.sweeps: dict[Hashable, Sweep] = {}
        self.failed: dict[Sweep, None] = {}
        for_xla, own_ops = set(self.graph.outputs), set(self.graph.ops)
        steps = [*(op for op in self.fusible if op not in own_ops), *self.graph.ops]
        for op in reversed(steps if self.depths else ()):
            if isinstance(op, ops.Reduce) and op in self.totals and op.inputs[0] in self.depths:
                self._add_total(op)
                continue
            if op not in self.fusible:
                for_xla.update(op.reads)
                continue
            result, wanted = op.output, self.wanted.get(op.output, {})
            if is_always_inlined(op, self.index_costs):
                if result in for_xla:
                    for_xla.update(op.inputs)
                self._inline(op)
                continue
            # What varies along fewer axes than its reader is computed once, beforehand.
            is_needed = result in for_xla or any(_rank(result) < len(sweep.grid.shape) for sweep, _ in wanted)
            if is_needed and result not in self.depths:
                for_xla.update(op.inputs)
            elif is_needed or (
                wanted and own_cost(op) and (_repeats(wanted) - 1) * self.costs[result] > STORE_COST
            ):
                self._store(op, result in for_xla)
            else:
                self._inline(op)
        for wanted in self.wanted.values():
            for sweep, access in wanted:
                sweep.reads[access] = None
        sweeps = sorted(self.sweeps.values(), key=lambda sweep: -sweep.followers)
        return Sweeps(sweeps, for_xla, list(self.failed))

    def _inline(self, op: Op) -> None:
        for sweep, access in self.wanted.pop(op.output, ()):
            if (term := self._expand(sweep, op, access.element)) is not None:
                sweep.inlined[access] = term

    def _expand(self, sweep: Sweep, op: Op, element: Element) -> Term | None:
        sweep.ops[op] = None
        sweep.cost += own_cost(op)
        try:
            term = formula(op, element)
        except NotAStencil:
            self.failed[sweep] = None
            return None
        for each in accesses(term):
            self.wanted[each.tensor][sweep, each] = None
        return term

    def _store(self, op: Op, is_for_xla: bool) -> None:
        result = op.output
        readers = [sweep for sweep, _ in self.wanted.get(result, ())]
        chains = list(dict.fromkeys(sweep.chain for sweep in readers))
        if not is_for_xla and len(chains) == 1:
            chain = chains[0]
        elif result not in self.depths:  # several chains read it, so it comes before them all
            chain = result
        else:
            chain = self.phases[result], self.groups[result]
        followers = max((sweep.followers + 1 for sweep in readers if sweep.chain == chain), default=0)
        sweep = self._sweep(result, chain, followers)
        for each, element in _fields(result):
            if (term := self._expand(sweep, op, element)) is not None:
                sweep.terms[each] = term

    def _add_total(self, op: ops.Reduce) -> None:
        (source,) = op.inputs
        sweep = self._sweep(source, (self.phases[source], self.groups[source]), 0)
        terms = [Access(source, element) for _, element in _fields(source)]
        sweep.totals[op] = combined(call, op.how, terms, source.dtype)
        self.wanted[source] |= dict.fromkeys((sweep, each) for each in terms)

    def _sweep(self, tensor: Tensor, chain: Hashable, followers: int) -> Sweep:
        """The sweep that loops over the tensor's cells at this place in a chain."""
        grid, spatial = Grid.of(tensor), spatial_dims(tensor.shape)
        sweep = self.sweeps.setdefault((grid, chain, followers), Sweep(grid, chain, followers))
        if any(split.dim not in spatial for split in tensor.layout.splits):
            self.failed[sweep] = None
        return sweep


def _fields(tensor: Tensor) -> Iterator[tuple[Field, Element]]:
    """Each component of the tensor, with its element at the cell that a sweep computes."""
    spatial = spatial_dims(tensor.shape)
    for at in np.ndindex(*(1 if dim in spatial else size for dim, size in enumerate(tensor.shape))):
        cell = {dim: Index(axis, 0, tensor.shape[dim]) for axis, dim in enumerate(spatial)}
        element = tuple(cell.get(dim, index) for dim, index in enumerate(at))
        yield Field.of(Access(tensor, element)), element


def _repeats(wanted: Collection[tuple[Sweep, Access]]) -> int:
    """How often the most wanted component of a tensor would be computed, for one cell, if it were inlined."""
    places: dict[Field, dict[Hashable, int]] = defaultdict(dict)
    for sweep, access in wanted:
        indices = [index for index in access.element if isinstance(index, Index)]
        place = sweep, *(index.formula for index in indices)
        places[Field.of(access)][place] = math.prod(index.divisor for index in indices)
    return max(sum(own.values()) for own in places.values())
