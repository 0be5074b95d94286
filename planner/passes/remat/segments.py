"""Steps that are written out, with no loop around them, are made again from the narrow places between them."""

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
from planner.passes.remat.repeating import leading_to, silenced
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.prune import prune

# A cut may be so many times as wide as the usual narrow place, which a few cuts find.
TOLERANCE, FEW, MAX_SEGMENTS = 1.25, 4, 128


@graph_pass
def recompute_segments(graph: Graph, context: Context) -> Graph:
    """Under a memory limit, what the rise to the peak leaves for later is made again there, segment by segment.

    Exact: the same ops run on the same values, and whatever must not be repeated is stored.
    """
    return (
        _tidied(_Segments(graph, context).recomputed(), context)
        if context.memory_policy.recomputes_steps
        else graph
    )


@graph_pass
def recompute_within_turns(graph: Graph, context: Context) -> Graph:
    """As `recompute_segments`, and as exact, for the bodies of loops. It is the last resort."""

    def within(graph: Graph) -> Graph:
        steps = (
            op.but(bodies=tuple(_Segments(within(body), context).recomputed() for body in op.bodies))
            if op.bodies
            else op
            for op in graph.ops
        )
        return Graph(graph.inputs, tuple(steps), graph.outputs)

    return (
        _tidied(within(graph), context)
        if context.memory_policy.recomputes_steps and context.memory_policy.is_lean
        else graph
    )


def _tidied(graph: Graph, context: Context) -> Graph:
    return rewritten(prune(graph, context), context, lambda builder, op: builder.canonicalized(op))


class _Segments:
    """The ops before the `peak` are cut into segments. `made` says where each droppable tensor arises."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.scale, self.slots = graph, context.scale, context.memory_policy.slots
        free = free_tensors(graph.ops, self.scale)  # these are never stored
        self.made: dict[Tensor, int] = {}
        for at, op in enumerate(graph.ops):
            is_stacking = isinstance(op, ops.Scan) and len(op.outputs) > op.carries
            if free.keys().isdisjoint(op.outputs) and silenced(op) and not is_stacking:
                self.made |= {tensor: at for tensor in op.outputs if not self.scale.is_small(tensor.size)}
        self.kept = {op for op in graph.ops if self.made.keys().isdisjoint(op.outputs)}
        self.peak = int(np.argmax(self._alive(len(graph.ops))))
        self.cuts = self._cuts()

    def _alive(self, end: int, start: int = 0) -> np.ndarray:
        """Before each op, the bytes that were made from op `start` on, and that one before `end` will read."""
        last = {tensor: at for at, op in enumerate(self.graph.ops[:end]) for tensor in op.reads}
        changes = np.zeros(end + 2)
        for tensor, at in self.made.items():
            if tensor in last and at >= start:
                changes[[at + 1, last[tensor] + 1]] += tensor.nbytes, -tensor.nbytes
        return changes.cumsum()[: end + 1]

    def _cuts(self) -> list[int]:
        """Where each segment starts: as many as have about equal work, and yet all start at narrow places."""
        widths = self._alive(self.peak)[: self.peak]
        work = np.cumsum([0 if op.is_fusible or op in self.kept else 1 for op in self.graph.ops[: self.peak]])
        if not self.peak or work[-1] < FEW:
            return [0]

        def cuts(count: int) -> list[int]:
            edges = np.searchsorted(work, (np.arange(count) + 0.5) / count * work[-1])
            return [
                int(low + np.argmin(widths[low:high])) for low, high in itertools.pairwise(edges) if low < high
            ]

        usual = statistics.median(widths[cuts(FEW)])
        tried = (cuts(count) for count in range(2, min(int(work[-1]), MAX_SEGMENTS) + 1))
        narrow = ([at for at in each if at and widths[at] <= TOLERANCE * usual] for each in tried)
        return [0, *max((_apart(each, work) for each in narrow), key=len)]

    def _needs(self) -> tuple[dict[Tensor, int], dict[int, int]]:
        """The segment that has each tensor last, and the op before which each segment is done again."""
        steps, homes = self.graph.ops, dict[Tensor, int]()
        for number, (start, stop) in enumerate(itertools.pairwise([*self.cuts, self.peak])):
            homes |= {t: number for op in steps[start:stop] for t in (*op.reads, *op.outputs) if t in self.made}
        uses: list[list[int]] = [[] for _ in self.cuts]
        for at, op in enumerate(steps[self.peak :], self.peak):
            for home in (homes[tensor] for tensor in op.reads if tensor in homes):
                uses[home].append(at)
        moments, earliest = {}, statistics.median_low(uses[-1] or [self.peak])
        widths = self._alive(len(steps), self.peak)
        for number in reversed(range(len(self.cuts) - 1)):
            if later := [at for at in uses[number] if at >= earliest]:
                narrowest = later[0] - int(np.argmin(widths[earliest : later[0] + 1][::-1]))
                moments[number], earliest = narrowest, statistics.median_low(later)
        return homes, moments

    def recomputed(self) -> Graph:
        if len(self.cuts) < 2:
            return self.graph
        steps, (homes, moments), count = self.graph.ops, self._needs(), len(self.cuts) - 1
        schedule = revolve.schedule(count, min(self.slots or count, count))
        last = {tensor: at for at, op in enumerate(steps) for tensor in op.reads}
        builder, env = Builder(self.scale), dict[Tensor, Tensor]()
        builder.scopes[0].ops += steps[: self.peak]
        states = {number: {t: t for t in self._state(number, homes)} for number in schedule.stored}
        for at in range(self.peak, len(steps)):
            for number in (number for number, moment in moments.items() if moment == at):
                builder.place = Place.of(steps[at])._replace(name="checkpoint")
                start = max(each for each in states if each <= number)
                # Tied to the work that has been done, it can neither run earlier nor merge with the first time.
                tied = [t for t, made in self.made.items() if self.peak <= made < at <= last.get(t, 0)]
                held = [*states[start].values(), *(env[tensor] for tensor in tied)]
                loosed = builder.add(ops.Barrier(), held, [each.type for each in held])
                state = dict(zip(states[start], loosed))
                env.update(zip(tied, loosed[len(state) :]))
                for each in range(start, number):
                    state = self._again(builder, each, state, self._state(each + 1, homes))
                    states |= {each + 1: state} if each + 1 in schedule.runs[number] else {}
                env |= self._again(builder, number, state, [t for t, home in homes.items() if home == number])
            env.update(zip(steps[at].outputs, builder.inline(Graph((), (steps[at],), steps[at].outputs), (), env)))
        outputs = [tensor if tensor in homes else env.get(tensor, tensor) for tensor in self.graph.outputs]
        return builder.scopes[0].graph(self.graph.inputs, outputs)

    def _state(self, number: int, homes: dict[Tensor, int]) -> list[Tensor]:
        """What the segments from this one on need of the earlier ones. At first that is the graph's inputs."""
        if number:
            return [t for t, home in homes.items() if home >= number and self.made[t] < self.cuts[number]]
        first = self.graph.ops[: self.cuts[1]]
        read = (tensor for op in first if op not in self.kept for tensor in op.reads)
        return [t for t in dict.fromkeys(read) if t not in self.made and t in self._roots]

    @functools.cached_property
    def _roots(self) -> set[Tensor]:
        """Those that are stored rather than known or free."""
        made = (op.outputs for op in self.kept if not op.is_fusible and not op.is_passive)
        return {*self.graph.inputs, *self.graph.captures, *itertools.chain.from_iterable(made)}

    def _again(
        self, builder: Builder, number: int, state: dict[Tensor, Tensor], wanted: Sequence[Tensor]
    ) -> dict[Tensor, Tensor]:
        steps, _ = leading_to(self.graph.ops[self.cuts[number] : self.cuts[number + 1]], wanted, self.kept)
        return dict(zip(wanted, builder.inline(Graph((), steps, tuple(wanted)), (), state)))


def _apart(cuts: Sequence[int], work: np.ndarray) -> list[int]:
    """Of cuts with next to no work between them, the first."""
    kept: list[int] = []
    for at in cuts:
        kept += [at] * bool(work[at] - work[kept[-1] if kept else 0] >= 2)
    return kept
