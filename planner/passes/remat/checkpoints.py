"""What one scan stacks for a later one, as a gradient's forward loop does, is made again in the later one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, Type
from planner.passes.remat import revolve
from planner.passes.remat.repeating import leading_to
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.prune import prune

INDEX = np.dtype(np.int32)


@graph_pass
def recompute_turns(graph: Graph, context: Context) -> Graph:
    """Under a memory limit, a backward scan does the forward one's turns again from a few stored carries.

    Exact: the same ops run on the same values, and whatever must not be repeated is stored.
    """
    if not context.memory_policy.recomputes:
        return graph
    done: set[int] = set()
    # One pair at a time, since a scan can be the later of one pair and the earlier of the next.
    while found := next((each for each in pairs(graph, context) if each[1].origin not in done), None):
        done.add(found[1].origin)
        if (pair := _Pair(*found, context)).saves:
            graph = prune(pair.applied_in(graph, context), context)
    return rewritten(graph, context, lambda builder, op: builder.canonicalized(op)) if done else graph


def pairs(graph: Graph, context: Context) -> Iterator[tuple[ops.Scan, ops.Scan]]:
    """Each scan that takes large stacks from an earlier one, and that one; those of outer graphs first."""
    scans = [op for op in graph.ops if isinstance(op, ops.Scan)]
    producers = {y: op for op in scans for y in op.outputs[op.carries :]}
    for later in scans:
        stacks = [x for x in later.inputs[later.carries :] if x in producers and context.scale.is_large(x.size)]
        if stacks and (earlier := producers[max(stacks, key=lambda x: x.nbytes)]).reverse != later.reverse:
            yield earlier, later
    for body in (body for op in graph.ops for body in op.bodies):
        yield from pairs(body, context)


class _Pair:
    """A turn's `state` is the carries that it needs, and `given` what it needs and cannot make again."""

    def __init__(self, forward: ops.Scan, backward: ops.Scan, context: Context) -> None:
        self.forward, self.backward, (self.body,), count = forward, backward, forward.bodies, forward.carries
        memory_policy, stacked = (
            context.memory_policy,
            dict(zip(forward.outputs[count:], self.body.outputs[count:])),
        )
        xs = zip(backward.bodies[0].inputs[backward.carries :], backward.inputs[backward.carries :])
        self.wanted = {port: stacked[x] for port, x in xs if x in stacked and not context.scale.is_small(x.size)}
        # What is small is as cheap to store as to make, and what is dear is stored while there is room.
        self.kept = {
            op
            for op in self.body.ops
            if (memory_policy.keeps_grids and (isinstance(op, ops.Put) or not isinstance(op, RowOp)))
            or (all(context.scale.is_small(t.size) for t in op.outputs) and _reads_much(op, context))
        }
        self.ends = dict(zip(self.body.inputs[:count], self.body.outputs))
        self.state, self.given = self._needs([])
        self.schedule: revolve.Schedule | None = None
        if memory_policy.slots is not None and self.state:
            state, given = self._closure()
            if memory_policy.slots * sum(t.nbytes for t in state) < forward.length * sum(
                t.nbytes for t in self.state
            ):
                self.state, self.given, self.slots = state, given, min(memory_policy.slots, forward.length)
                self.schedule = revolve.schedule(forward.length, self.slots)
        before = sum(t.nbytes for t in set(self.wanted.values()))
        self.saves = bool(self.schedule) or sum(t.nbytes for t in (*self.state, *self.given)) < before

    def _needs(self, carries: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = [*self.wanted.values(), *(self.ends[each] for each in carries)]
        steps, given = leading_to(self.body.ops, results, self.kept)
        read = {*Graph((), steps, tuple(results)).captures}
        return [port for port in self.ends if port in read], given

    def _closure(self) -> tuple[list[Tensor], list[Tensor]]:
        """With all that it takes to go on from one state to the next."""
        state = self.state
        while (more := self._needs(state))[0] != state:
            state = more[0]
        return more

    def applied_in(self, graph: Graph, context: Context) -> Graph:
        """The new scans give the old ones' tensors, so nothing around them changes."""
        builder = Builder(context.scale)
        for op in graph.ops:
            builder.place = Place.of(op)
            if op is self.forward or op is self.backward:
                made = (self._storing if op is self.forward else self._restoring)(builder, op)
                loop, names = builder.scopes[0].ops.pop(), dict(zip(made, op.outputs))
                op = loop.but(outputs=tuple(map(names.get, loop.outputs, loop.outputs)))
            elif op.bodies:
                op = op.but(bodies=tuple(self.applied_in(body, context) for body in op.bodies))
            builder.scopes[0].ops.append(op)
        return builder.scopes[0].graph(graph.inputs, graph.outputs)

    def _by_turn(self, builder: Builder, values: Sequence[int]) -> Tensor:
        """As xs, from the forward scan's first turn to its last."""
        return _table(builder, values[:: -1 if self.forward.reverse else 1])

    def _storing(self, builder: Builder, op: ops.Scan) -> Sequence[Tensor]:
        (body,), count, schedule = op.bodies, op.carries, self.schedule
        starts = dict(zip(body.inputs, op.inputs))
        slots, tables = [], []
        if schedule:
            slots = [_stack(builder, starts[port], self.slots) for port in self.state]
            tables = [self._by_turn(builder, _slots_at(range(op.length), schedule.stored, 0))]
        extra = [*self.given, *([] if schedule else self.state)]
        with builder.scope() as scope:
            ports, held, slot = _like(body.inputs), _like(slots), [Tensor((), INDEX) for _ in tables]
            state = dict(zip(body.inputs, ports))
            stored = _store(builder, held, [state[port] for port in self.state], slot[0]) if schedule else []
            made = builder.inline(Graph(self.body.inputs, self.body.ops, (*self.body.outputs, *extra)), ports)
            body = scope.graph([*held, *ports, *slot], [*stored, *made])
        types = [
            *(each.type for each in (*slots, *op.outputs)),
            *(Type((op.length, *t.shape), t.dtype) for t in extra),
        ]
        loop = op.but(bodies=(body,), carries=count + len(slots))
        results = builder.add(loop, [*slots, *op.inputs, *tables], types)
        self.held, last = results[: len(slots)], len(slots) + len(op.outputs)
        self.xs = dict(zip(self.body.inputs[count:], op.inputs[count:])) | dict(zip(extra, results[last:]))
        return results[len(slots) : last]

    def _turn(self, builder: Builder, known: dict[Tensor, Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        steps, _ = leading_to(self.body.ops, results, self.kept)
        return builder.inline(Graph((), steps, tuple(results)), (), known)

    def _restoring(self, builder: Builder, op: ops.Scan) -> Sequence[Tensor]:
        (body,), schedule, tables = op.bodies, self.schedule, []
        if schedule:
            spans = [range(run[0], turn) for turn, run in enumerate(schedule.runs)]
            ends = list(itertools.accumulate(map(len, spans), initial=0))
            tables = [self._by_turn(builder, each) for each in (schedule.depths, ends[:-1], ends[1:])]
        with builder.scope() as scope:
            ports, held, elements = _like(body.inputs), _like(self.held), _like(list(self.xs))
            entry, known = [Tensor((), INDEX) for _ in tables], dict(zip(self.xs, elements))
            stored: Sequence[Tensor] = []
            with builder.at(Place.of(self.forward)):
                if schedule:
                    state, stored = self._advanced(builder, schedule, held, entry)
                    known |= dict(zip(self.state, state))
                again = dict(zip(self.wanted, self._turn(builder, known, list(self.wanted.values()))))
            made = builder.inline(body, [again.get(old, new) for old, new in zip(body.inputs, ports)])
            body = scope.graph([*held, *ports, *elements, *entry], [*stored, *made])
        loop = op.but(bodies=(body,), carries=op.carries + len(held))
        inputs = [*self.held, *op.inputs, *self.xs.values(), *tables]
        return builder.add(loop, inputs, [each.type for each in (*held, *op.outputs)])[len(held) :]

    def _advanced(
        self, builder: Builder, schedule: revolve.Schedule, held: Sequence[Tensor], entry: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """A turn's state, from the nearest one that is stored, and the slots with those on the way."""
        length, count, (depth, begin, end) = self.forward.length, len(self.state), entry
        turns = [step for turn, run in enumerate(schedule.runs) for step in range(run[0], turn)]
        slots = [
            slot
            for turn, (run, first) in enumerate(zip(schedule.runs, schedule.depths))
            for slot in _slots_at(range(run[0] + 1, turn + 1), run, first)
        ]
        places = _table(builder, [length - 1 - turn if self.forward.reverse else turn for turn in turns])

        def step(entry: Tensor, *carried: Tensor) -> list[Tensor]:
            place = make.element(builder, places, entry)
            known = {port: make.element(builder, x, place) for port, x in self.xs.items()}
            state = self._turn(builder, known | dict(zip(self.state, carried)), [self.ends[t] for t in self.state])
            return [
                *state,
                *_store(builder, carried[count:], state, make.element(builder, _table(builder, slots), entry)),
            ]

        start = [make.element(builder, each, depth) for each in held]
        made = _counting(builder, begin, end, step, [*start, *held], turns=-(-len(turns) // length))
        return made[:count], made[count:]


def _reads_much(op: Op, context: Context) -> bool:
    return any(not context.scale.is_small(tensor.size) for tensor in op.reads)


def _slots_at(steps: range, stored: Sequence[int], first: int) -> list[int]:
    """For the state before each step, its slot, or -1 if it is not stored."""
    slots = dict(zip(stored, itertools.count(first)))
    return [slots.get(step, -1) for step in steps]


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(*each.type) for each in tensors]


def _table(builder: Builder, values: Sequence[int]) -> Tensor:
    """Part of the program, however long it is."""
    value = np.array(values or [0], INDEX)
    return builder.add(ops.Constant(value), [], [Type(value.shape, INDEX)])[0]


def _stack(builder: Builder, x: Tensor, count: int) -> Tensor:
    return make.broadcast(builder, x, (count, *x.shape), range(1, x.ndim + 1))


def _store(builder: Builder, held: Sequence[Tensor], state: Sequence[Tensor], slot: Tensor) -> Sequence[Tensor]:
    """Unless the slot is -1. XLA would copy the slots for a branch, but not for a loop of one turn or none."""

    def write(_: Tensor, *stacks: Tensor) -> list[Tensor]:
        return [make.with_element(builder, stack, x, slot) for stack, x in zip(stacks, state)]

    last = make.apply(builder, "min", slot, make.scalar(builder, 0, INDEX))
    return _counting(builder, make.scalar(builder, -1, INDEX), last, write, held, turns=1)


def _counting(
    builder: Builder,
    start: Tensor,
    stop: Tensor,
    step: Callable[..., list[Tensor]],
    carries: Sequence[Tensor],
    turns: int,
) -> Sequence[Tensor]:
    """`fori_loop`, which is expected to make so many turns."""
    with builder.scope() as scope:
        ports = _like([start, *carries])
        test = scope.graph(ports, [make.apply(builder, "lt", ports[0], stop)])
    with builder.scope() as scope:
        ports = _like([start, *carries])
        body = scope.graph(
            ports, [make.apply(builder, "add", ports[0], make.scalar(builder, 1, INDEX)), *step(*ports)]
        )
    loop = ops.While(len(ports), turns, bodies=(test, body))
    return builder.add(loop, [start, *carries], [each.type for each in ports])[1:]
