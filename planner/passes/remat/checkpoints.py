"""Recomputes a forward scan's residuals inside the backward scan, instead of stacking them.

The gradient of a scan is two scans. The forward one stacks every intermediate value that the backward one needs,
for every iteration. These *residuals* can be recomputed from the much smaller carries.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, Type
from planner.passes.remat import revolve
from planner.passes.remat.pairs import pair_tensors
from planner.passes.remat.repeating import ops_to_recompute
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.prune import prune

INDEX = np.dtype(np.int32)


@graph_pass
def recompute_iterations(graph: Graph, context: Context) -> Graph:
    """Under a memory limit, a backward scan repeats the forward scan's iterations from a few stored carries.

    Exact: the same ops run on the same values, and the results of ops that must run only once are stored.
    """
    if not context.memory_policy.recomputes:
        return graph
    return _recomputing(graph, context, lambda _, forward, backward: _ScanPair(forward, backward, context))


@graph_pass
def recompute_pairs(graph: Graph, context: Context) -> Graph:
    """A backward scan recomputes what the forward scan would stack for each pair of particles, with no limit too.

    The forward scan stacks only what the pairs are computed from, such as the positions. A loop nest in the
    backward scan then sees the whole computation, and stores no pair. Exact: the same ops run on the same values.
    """
    tensors_of_pairs = functools.lru_cache(1)(pair_tensors)

    def decide(current: Graph, forward: ops.Scan, backward: ops.Scan) -> _ScanPair:
        return _ScanPair(forward, backward, context, only=tensors_of_pairs(current))

    return _recomputing(graph, context, decide)


def _recomputing(
    graph: Graph, context: Context, decide: Callable[[Graph, ops.Scan, ops.Scan], _ScanPair]
) -> Graph:
    """Rewrites each forward scan and its backward scan as `decide` says, wherever that saves memory."""
    original, done = graph, set[tuple[int, int]]()
    # One pair at a time, since a scan can be the backward scan of one pair and the forward scan of the next.
    while found := next((each for each in _scan_pairs(graph, context) if each[0] not in done), None):
        key, forward, backward = found
        done.add(key)
        if (pair := decide(graph, forward, backward)).saves_memory:
            graph = prune(pair.applied_to(graph, context), context)
    return graph if graph is original else rewritten(graph, context, lambda builder, op: builder.canonicalized(op))


def _scan_pairs(
    graph: Graph, context: Context, depth: int = 0
) -> Iterator[tuple[tuple[int, int], ops.Scan, ops.Scan]]:
    """Each pair of a forward scan and a backward scan that takes large stacks from it, outer graphs first.

    A key comes before them, which names the pair even after a rewrite. It includes the depth, since a loop has the
    same origin as the last op of its body.
    """
    scans = [op for op in graph.ops if isinstance(op, ops.Scan)]
    producers = {y: op for op in scans for y in op.outputs[op.carries :]}
    for later in scans:
        stacks = [x for x in later.inputs[later.carries :] if x in producers and context.scale.is_large(x.size)]
        if stacks and (earlier := producers[max(stacks, key=lambda x: x.nbytes)]).reverse != later.reverse:
            yield (later.origin, depth), earlier, later
    for body in (body for op in graph.ops for body in op.bodies):
        yield from _scan_pairs(body, context, depth + 1)


class _ScanPair:
    """A forward scan and its backward scan, with the decision of what to store and what to recompute.

    Attributes:
        body: The forward scan's body.
        residuals: For each stacked input of the backward body that is to be recomputed, the forward body's tensor.
        kept: The ops of the forward body whose results are stored and not recomputed.
        ends: For each carry of the forward body, its value at the end of an iteration.
        state: The carries from which an iteration is recomputed.
        stored_values: The other tensors that it needs. They are stacked for every iteration.
        schedule: Which iterations' states are stored in `slots`, or `None` if those of all iterations are stacked.
        saves_memory: Whether this stores less than the original scans do.
    """

    def __init__(
        self, forward: ops.Scan, backward: ops.Scan, context: Context, only: set[Tensor] | None = None
    ) -> None:
        """Recomputes `only` these tensors of the forward body, or by default as much as the memory policy says."""
        self.forward, self.backward, (self.body,), count = forward, backward, forward.bodies, forward.carries
        memory_policy, stacked = (
            context.memory_policy,
            dict(zip(forward.outputs[count:], self.body.outputs[count:])),
        )
        xs = zip(backward.bodies[0].inputs[backward.carries :], backward.inputs[backward.carries :])
        self.residuals = {
            port: stacked[x] for port, x in xs if x in stacked and not context.scale.is_small(x.size)
        }
        # A small result of large operands is cheaper to store than to recompute. Grids are expensive to
        # recompute, so they are stored as long as the policy leaves room for them.
        self.kept = {
            op
            for op in self.body.ops
            if (memory_policy.keeps_grids and (isinstance(op, ops.Put) or not isinstance(op, RowOp)))
            or (all(context.scale.is_small(t.size) for t in op.outputs) and _has_big_operand(op, context))
        }
        if only is not None:
            self.residuals = {port: tensor for port, tensor in self.residuals.items() if tensor in only}
            self.kept = {op for op in self.body.ops if only.isdisjoint(op.outputs) and not op.is_relabelling}
        self.ends = dict(zip(self.body.inputs[:count], self.body.outputs))
        self.state, self.stored_values = self._needs([])
        self.schedule: revolve.Schedule | None = None
        if only is None and memory_policy.slots is not None and self.state:
            state, stored_values = self._needs_to_advance()
            if memory_policy.slots * sum(t.nbytes for t in state) < forward.length * sum(
                t.nbytes for t in self.state
            ):
                self.state, self.stored_values, self.slots = (
                    state,
                    stored_values,
                    min(memory_policy.slots, forward.length),
                )
                self.schedule = revolve.schedule(forward.length, self.slots)
        before = sum(t.nbytes for t in set(self.residuals.values()))
        self.saves_memory = (
            bool(self.schedule) or sum(t.nbytes for t in (*self.state, *self.stored_values)) < before
        )

    def _needs(self, carries: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The state and stored values needed to recompute the residuals and the next values of these carries."""
        results = [*self.residuals.values(), *(self.ends[each] for each in carries)]
        steps, stored_values = ops_to_recompute(self.body.ops, results, self.kept)
        read = {*Graph((), steps, tuple(results)).captures}
        return [port for port in self.ends if port in read], stored_values

    def _needs_to_advance(self) -> tuple[list[Tensor], list[Tensor]]:
        """The state and the stored values needed to recompute the residuals and also the whole next state."""
        state = self.state
        while (more := self._needs(state))[0] != state:
            state = more[0]
        return more

    def applied_to(self, graph: Graph, context: Context) -> Graph:
        """The graph with both scans replaced. The new scans define the old ones' results, so the rest stays."""
        builder = Builder(context.scale)
        for op in graph.ops:
            builder.place = Place.of(op)
            if op is self.forward or op is self.backward:
                outputs = (self._new_forward if op is self.forward else self._new_backward)(builder, op)
                loop, names = builder.scopes[0].ops.pop(), dict(zip(outputs, op.outputs))
                op = loop.but(outputs=tuple(map(names.get, loop.outputs, loop.outputs)))
            elif op.bodies:
                op = op.but(bodies=tuple(self.applied_to(body, context) for body in op.bodies))
            builder.scopes[0].ops.append(op)
        return builder.scopes[0].graph(graph.inputs, graph.outputs)

    def _by_iteration(self, builder: Builder, values: Sequence[int]) -> Tensor:
        """A table for use as xs, from values listed in the order in which the forward scan runs."""
        return _table(builder, values[:: -1 if self.forward.reverse else 1])

    def _new_forward(self, builder: Builder, op: ops.Scan) -> Sequence[Tensor]:
        """Adds the forward scan, extended to store the states. `prune` later removes its unused residuals."""
        (body,), count, schedule = op.bodies, op.carries, self.schedule
        starts = dict(zip(body.inputs, op.inputs))
        slots, tables = [], []
        if schedule:
            slots = [_stack(builder, starts[port], self.slots) for port in self.state]
            tables = [self._by_iteration(builder, _slots_at(range(op.length), schedule.stored, 0))]
        extra = [*self.stored_values, *([] if schedule else self.state)]
        with builder.scope() as scope:
            ports, checkpoints, slot = _like(body.inputs), _like(slots), [Tensor((), INDEX) for _ in tables]
            state = dict(zip(body.inputs, ports))
            stored = (
                _store(builder, checkpoints, [state[port] for port in self.state], slot[0]) if schedule else []
            )
            outputs = builder.inline(Graph(self.body.inputs, self.body.ops, (*self.body.outputs, *extra)), ports)
            body = scope.graph([*checkpoints, *ports, *slot], [*stored, *outputs])
        types = [
            *(each.type for each in (*slots, *op.outputs)),
            *(Type((op.length, *t.shape), t.dtype) for t in extra),
        ]
        loop = op.but(bodies=(body,), carries=count + len(slots))
        results = builder.add(loop, [*slots, *op.inputs, *tables], types)
        self.checkpoints, last = results[: len(slots)], len(slots) + len(op.outputs)
        self.xs = dict(zip(self.body.inputs[count:], op.inputs[count:])) | dict(zip(extra, results[last:]))
        return results[len(slots) : last]

    def _recomputed(
        self, builder: Builder, known: dict[Tensor, Tensor], results: Sequence[Tensor]
    ) -> list[Tensor]:
        """Adds the ops of the forward body that compute these results from the known tensors."""
        steps, _ = ops_to_recompute(self.body.ops, results, self.kept)
        return builder.inline(Graph((), steps, tuple(results)), (), known)

    def _new_backward(self, builder: Builder, op: ops.Scan) -> Sequence[Tensor]:
        """Adds the backward scan, extended to recompute the residuals at the start of each iteration."""
        (body,), schedule, tables = op.bodies, self.schedule, []
        if schedule:
            spans = [range(run[0], iteration) for iteration, run in enumerate(schedule.runs)]
            ends = list(itertools.accumulate(map(len, spans), initial=0))
            tables = [self._by_iteration(builder, each) for each in (schedule.depths, ends[:-1], ends[1:])]
        with builder.scope() as scope:
            ports, checkpoints, elements = _like(body.inputs), _like(self.checkpoints), _like(list(self.xs))
            entry, known = [Tensor((), INDEX) for _ in tables], dict(zip(self.xs, elements))
            stored: Sequence[Tensor] = []
            with builder.at(Place.of(self.forward)):
                if schedule:
                    state, stored = self._restored_state(builder, schedule, checkpoints, entry)
                    known |= dict(zip(self.state, state))
                recomputed = dict(
                    zip(self.residuals, self._recomputed(builder, known, list(self.residuals.values())))
                )
            outputs = builder.inline(body, [recomputed.get(old, new) for old, new in zip(body.inputs, ports)])
            body = scope.graph([*checkpoints, *ports, *elements, *entry], [*stored, *outputs])
        loop = op.but(bodies=(body,), carries=op.carries + len(checkpoints))
        inputs = [*self.checkpoints, *op.inputs, *self.xs.values(), *tables]
        return builder.add(loop, inputs, [each.type for each in (*checkpoints, *op.outputs)])[len(checkpoints) :]

    def _restored_state(
        self, builder: Builder, schedule: revolve.Schedule, checkpoints: Sequence[Tensor], entry: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Advances from the nearest checkpoint to the state that one backward iteration needs.

        Returns that state, and the checkpoints updated with the states that the schedule stores on the way.
        `entry` is the iteration's part of the schedule: the slot to start from, and its range in the table of all
        repeated steps.
        """
        length, count, (depth, begin, end) = self.forward.length, len(self.state), entry
        iterations = [step for iteration, run in enumerate(schedule.runs) for step in range(run[0], iteration)]
        slots = [
            slot
            for iteration, (run, first) in enumerate(zip(schedule.runs, schedule.depths))
            for slot in _slots_at(range(run[0] + 1, iteration + 1), run, first)
        ]
        places = _table(
            builder, [length - 1 - iteration if self.forward.reverse else iteration for iteration in iterations]
        )

        def step(entry: Tensor, *carried: Tensor) -> list[Tensor]:
            place = make.element(builder, places, entry)
            known = {port: make.element(builder, x, place) for port, x in self.xs.items()}
            state = self._recomputed(
                builder, known | dict(zip(self.state, carried)), [self.ends[t] for t in self.state]
            )
            return [
                *state,
                *_store(builder, carried[count:], state, make.element(builder, _table(builder, slots), entry)),
            ]

        start = [make.element(builder, each, depth) for each in checkpoints]
        outputs = _fori_loop(
            builder, begin, end, step, [*start, *checkpoints], iterations=-(-len(iterations) // length)
        )
        return outputs[:count], outputs[count:]


def _has_big_operand(op: Op, context: Context) -> bool:
    return any(not context.scale.is_small(tensor.size) for tensor in op.reads)


def _slots_at(steps: range, stored: Sequence[int], first: int) -> list[int]:
    """For each step, the slot of the state before it, or -1 if that state is not stored."""
    slots = dict(zip(stored, itertools.count(first)))
    return [slots.get(step, -1) for step in steps]


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """New tensors of the same types, as inputs for a body."""
    return [Tensor(*each.type) for each in tensors]


def _table(builder: Builder, values: Sequence[int]) -> Tensor:
    """A constant that stays part of the program however long it is, and never becomes an argument."""
    value = np.array(values or [0], INDEX)
    return builder.add(ops.Constant(value), [], [Type(value.shape, INDEX)])[0]


def _stack(builder: Builder, x: Tensor, count: int) -> Tensor:
    return make.broadcast(builder, x, (count, *x.shape), range(1, x.ndim + 1))


def _store(
    builder: Builder, checkpoints: Sequence[Tensor], state: Sequence[Tensor], slot: Tensor
) -> Sequence[Tensor]:
    """Writes the state into a slot of the checkpoints, unless the slot is -1.

    The condition is a loop of one iteration or none, because XLA would copy all checkpoints for a branch.
    """

    def write(_: Tensor, *stacks: Tensor) -> list[Tensor]:
        return [make.with_element(builder, stack, x, slot) for stack, x in zip(stacks, state)]

    last = make.apply(builder, "min", slot, make.scalar(builder, 0, INDEX))
    return _fori_loop(builder, make.scalar(builder, -1, INDEX), last, write, checkpoints, iterations=1)


def _fori_loop(
    builder: Builder,
    start: Tensor,
    stop: Tensor,
    step: Callable[..., list[Tensor]],
    carries: Sequence[Tensor],
    iterations: int,
) -> Sequence[Tensor]:
    """A loop from `start` to `stop`. The cost model assumes that it runs for this many `iterations`."""
    with builder.scope() as scope:
        ports = _like([start, *carries])
        test = scope.graph(ports, [make.apply(builder, "lt", ports[0], stop)])
    with builder.scope() as scope:
        ports = _like([start, *carries])
        body = scope.graph(
            ports, [make.apply(builder, "add", ports[0], make.scalar(builder, 1, INDEX)), *step(*ports)]
        )
    loop = ops.While(len(ports), iterations, bodies=(test, body))
    return builder.add(loop, [start, *carries], [each.type for each in ports])[1:]
