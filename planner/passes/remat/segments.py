"""Rematerialisation for programs whose steps are unrolled, with no loop around them.

In a gradient, memory rises through the forward pass and falls through the backward pass. The ops before the peak
are cut into *segments* at points where few bytes are live, which are usually the boundaries between time steps.
Only the values that cross those cuts are stored, and each segment is recomputed shortly before it is needed.
"""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from planner.ir import ops
from planner.ir.builder import Builder, Place
from planner.ir.free import free_tensors
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.passes.remat import revolve
from planner.passes.remat.repeating import ops_to_recompute, repeatable
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.prune import prune

# The typical number of live bytes between two steps is estimated by cutting the graph into this many parts.
SAMPLE_CUTS = 4
# A segment may start where up to this many times the typical number of bytes are live.
TOLERANCE = 1.25
MAX_SEGMENTS = 128


@graph_pass
def recompute_segments(graph: Graph, context: Context) -> Graph:
    """Under a memory limit, values that are live across the memory peak are recomputed after it.

    Exact: the same ops run on the same values, and the results of ops that must run only once are stored.
    """
    return (
        _canonicalized(_Segments(graph, context).recomputed(), context)
        if context.memory_policy.recomputes_steps
        else graph
    )


@graph_pass
def recompute_within_iterations(graph: Graph, context: Context) -> Graph:
    """Applies `recompute_segments` to the bodies of loops and branches, as the last resort under a memory limit.

    Exact for the same reason.
    """

    def within(graph: Graph) -> Graph:
        steps = (
            op.but(bodies=tuple(_Segments(within(body), context).recomputed() for body in op.bodies))
            if op.bodies
            else op
            for op in graph.ops
        )
        return Graph(graph.inputs, tuple(steps), graph.outputs)

    return (
        _canonicalized(within(graph), context)
        if context.memory_policy.recomputes_steps and context.memory_policy.is_lean
        else graph
    )


def _canonicalized(graph: Graph, context: Context) -> Graph:
    return rewritten(prune(graph, context), context, lambda builder, op: builder.canonicalized(op))


class _Segments:
    """A graph, with the ops before its memory peak cut into segments. Ops are identified by their positions.

    Attributes:
        slots: How many segments' starting states may be stored at once, or `None` for all.
        defined_at: For each tensor that could be dropped and recomputed, the position of its producer.
        kept: The ops that are never recomputed.
        peak: The position at which most bytes of such tensors are live.
        cuts: The position at which each segment starts.
    """

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.scale, self.slots = graph, context.scale, context.memory_policy.slots
        free = free_tensors(graph.ops, self.scale)  # these are never stored
        self.defined_at: dict[Tensor, int] = {}
        for at, op in enumerate(graph.ops):
            is_stacking = isinstance(op, ops.Scan) and len(op.outputs) > op.carries
            if free.keys().isdisjoint(op.outputs) and repeatable(op) and not is_stacking:
                self.defined_at |= {tensor: at for tensor in op.outputs if not self.scale.is_small(tensor.size)}
        self.kept = {op for op in graph.ops if self.defined_at.keys().isdisjoint(op.outputs)}
        self.peak = int(np.argmax(self._live_bytes(len(graph.ops))))
        self.cuts = self._cuts()

    def _live_bytes(self, end: int, start: int = 0) -> np.ndarray:
        """For each position, the live bytes of tensors that are defined from `start` on and used before `end`."""
        last = {tensor: at for at, op in enumerate(self.graph.ops[:end]) for tensor in op.reads}
        changes = np.zeros(end + 2)
        for tensor, at in self.defined_at.items():
            if tensor in last and at >= start:
                changes[[at + 1, last[tensor] + 1]] += tensor.nbytes, -tensor.nbytes
        return changes.cumsum()[: end + 1]

    def _cuts(self) -> list[int]:
        """Cuts the ops into as many segments of about equal work as can all start where few bytes are live."""
        live_bytes = self._live_bytes(self.peak)[: self.peak]
        work = np.cumsum([0 if op.is_fusible or op in self.kept else 1 for op in self.graph.ops[: self.peak]])
        if not self.peak or work[-1] < SAMPLE_CUTS:
            return [0]

        def cuts(count: int) -> list[int]:
            edges = np.searchsorted(work, (np.arange(count) + 0.5) / count * work[-1])
            return [
                int(low + np.argmin(live_bytes[low:high])) for low, high in itertools.pairwise(edges) if low < high
            ]

        usual = statistics.median(live_bytes[cuts(SAMPLE_CUTS)])
        tried = (cuts(count) for count in range(2, min(int(work[-1]), MAX_SEGMENTS) + 1))
        narrow = ([at for at in each if at and live_bytes[at] <= TOLERANCE * usual] for each in tried)
        return [0, *max((_well_spaced(each, work) for each in narrow), key=len)]

    def _recomputation_plan(self) -> tuple[dict[Tensor, int], dict[int, int]]:
        """For each tensor, the last segment that defines or uses it, and for each segment when to recompute it."""
        steps, owners = self.graph.ops, dict[Tensor, int]()
        for number, (start, stop) in enumerate(itertools.pairwise([*self.cuts, self.peak])):
            owners |= {
                t: number for op in steps[start:stop] for t in (*op.reads, *op.outputs) if t in self.defined_at
            }
        uses: list[list[int]] = [[] for _ in self.cuts]
        for at, op in enumerate(steps[self.peak :], self.peak):
            for owner in (owners[tensor] for tensor in op.reads if tensor in owners):
                uses[owner].append(at)
        moments, earliest = {}, statistics.median_low(uses[-1] or [self.peak])
        live_bytes = self._live_bytes(len(steps), self.peak)
        for number in reversed(range(len(self.cuts) - 1)):
            if later := [at for at in uses[number] if at >= earliest]:
                narrowest = later[0] - int(np.argmin(live_bytes[earliest : later[0] + 1][::-1]))
                moments[number], earliest = narrowest, statistics.median_low(later)
        return owners, moments

    def recomputed(self) -> Graph:
        """The graph with each segment but the last repeated after the peak."""
        if len(self.cuts) < 2:
            return self.graph
        steps, (owners, moments), count = self.graph.ops, self._recomputation_plan(), len(self.cuts) - 1
        schedule = revolve.schedule(count, min(self.slots or count, count))
        last = {tensor: at for at, op in enumerate(steps) for tensor in op.reads}
        builder, env = Builder(self.scale), dict[Tensor, Tensor]()
        builder.scopes[0].ops += steps[: self.peak]
        states = {number: {t: t for t in self._state(number, owners)} for number in schedule.stored}
        for at in range(self.peak, len(steps)):
            for number in (number for number, moment in moments.items() if moment == at):
                builder.place = Place.of(steps[at])._replace(name="checkpoint")
                start = max(each for each in states if each <= number)
                # A barrier ties the recomputation to the work done so far. Otherwise XLA could run it earlier, or
                # merge it with the first computation.
                tied = [t for t, since in self.defined_at.items() if self.peak <= since < at <= last.get(t, 0)]
                held = [*states[start].values(), *(env[tensor] for tensor in tied)]
                released = builder.add(ops.Barrier(), held, [each.type for each in held])
                state = dict(zip(states[start], released))
                env.update(zip(tied, released[len(state) :]))
                for each in range(start, number):
                    state = self._recompute(builder, each, state, self._state(each + 1, owners))
                    states |= {each + 1: state} if each + 1 in schedule.runs[number] else {}
                env |= self._recompute(
                    builder, number, state, [t for t, owner in owners.items() if owner == number]
                )
            env.update(zip(steps[at].outputs, builder.inline(Graph((), (steps[at],), steps[at].outputs), (), env)))
        outputs = [tensor if tensor in owners else env.get(tensor, tensor) for tensor in self.graph.outputs]
        return builder.scopes[0].graph(self.graph.inputs, outputs)

    def _state(self, number: int, owners: dict[Tensor, int]) -> list[Tensor]:
        """What this and later segments need from earlier ones. For the first, that is its stored inputs."""
        if number:
            return [t for t, owner in owners.items() if owner >= number and self.defined_at[t] < self.cuts[number]]
        first = self.graph.ops[: self.cuts[1]]
        read = (tensor for op in first if op not in self.kept for tensor in op.reads)
        return [t for t in dict.fromkeys(read) if t not in self.defined_at and t in self._roots]

    @functools.cached_property
    def _roots(self) -> set[Tensor]:
        """The stored tensors that recomputation can start from. Constants and free tensors are not stored."""
        stored = (op.outputs for op in self.kept if not op.is_fusible and not op.is_passive)
        return {*self.graph.inputs, *self.graph.captures, *itertools.chain.from_iterable(stored)}

    def _recompute(
        self, builder: Builder, number: int, state: dict[Tensor, Tensor], wanted: Sequence[Tensor]
    ) -> dict[Tensor, Tensor]:
        """Adds the ops of a segment that compute the wanted tensors from its starting state."""
        steps, _ = ops_to_recompute(self.graph.ops[self.cuts[number] : self.cuts[number + 1]], wanted, self.kept)
        return dict(zip(wanted, builder.inline(Graph((), steps, tuple(wanted)), (), state)))


def _well_spaced(cuts: Sequence[int], work: np.ndarray) -> list[int]:
    """Drops each cut that has almost no work between it and the previous one."""
    kept: list[int] = []
    for at in cuts:
        kept += [at] * bool(work[at] - work[kept[-1] if kept else 0] >= 2)
    return kept
