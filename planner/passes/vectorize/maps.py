"""A map over single particles is split over the devices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import NotRowWise, is_unrollable
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import rewrites, use_counts
from planner.sharding.layout import ceil_div
from planner.sharding.scale import MAX_WIDTH, SHORT


@rewrites(ops.Scan)
def split_maps(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan whose turns are many and each too little to split becomes its body on all of them.

    Exact if the body has no effects, and carries only grids that it paints and never reads. An op that has
    no exact batched form becomes a `Map`, which is a loop on each device, and no loop turns for a row that
    would not have entered it. Wide rows are done in a few batches.
    """
    return all_turns_at_once(builder, op)


def all_turns_at_once(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    (body,), scale, chains = op.bodies, builder.scale, _paints(builder, op)
    if op.effectful or len(op.inputs) == op.carries or chains is None:
        return None
    if chains:
        puts = {put for chain in chains for put in chain}
        body = Graph(
            body.inputs[op.carries :], tuple(e for e in body.ops if e not in puts), body.outputs[op.carries :]
        )
    turn = max((tensor.size for tensor in body.tensors()), default=0)
    if not scale.is_small(turn) or not scale.is_large(op.length * turn):
        return None
    is_region = turn <= MAX_WIDTH and all(map(is_unrollable, body.ops))
    is_region &= bool(chains) or any(isinstance(e, ops.Take) and not isinstance(e, ops.Lookup) for e in body.ops)
    batches = 1 if is_region else ceil_div(op.length * turn, max(scale.largest, op.length * SHORT))
    try:
        if batches > 1:
            return None if chains else _in_batches(builder, op, batches)
        batcher = _Batcher(builder, op.length)
        stacks = batcher.all_of(body, op.inputs[op.carries :])
        return [*(functools.reduce(batcher.painted, *each) for each in zip(chains, op.inputs)), *stacks]
    except NotRowWise:
        return None


def _paints(builder: Builder, op: ops.Scan) -> list[list[ops.Put]] | None:
    """For each carry the puts that follow each other into it, if that is all that happens to any."""
    (body,), chains = op.bodies, []
    uses = use_counts(body)
    for port, end in zip(body.inputs[: op.carries], body.outputs):
        chain: list[ops.Put] = []
        while uses[end] == 1 and (put := builder.produced_by(end, ops.Put)):
            chain, end = [put, *chain], put.inputs[0]
        if end is not port or uses[port] != 1 or len({put.how for put in chain}) != 1 or chain[0].how == "set":
            return None
        chains.append(chain)
    return chains


def _in_batches(builder: Builder, op: ops.Scan, least: int) -> list[Tensor]:
    """Rows are dealt to the batches in turn, so that each has some on all devices. The first ones fill up."""
    count = next((n for n in range(least, 2 * least) if op.length % n == 0), least)
    rows = ceil_div(op.length, count)

    def dealt(x: Tensor) -> Tensor:
        full = make.concatenate(builder, [x, make.sliced(builder, x, 0, 0, rows * count - op.length)], 0)
        return _swapped(builder, make.reshape(builder, full, (rows, count, *x.shape[1:])))

    def collected(y: Tensor) -> Tensor:
        full = make.reshape(builder, _swapped(builder, y), (rows * count, *y.shape[2:]))
        return make.sliced(builder, full, 0, 0, op.length)

    body = _Batcher(builder, rows).nested(op.bodies[0], lambda _, results: results)
    stacks = [Type((count, *y.shape), y.dtype) for y in body.outputs]
    loop = op.but(bodies=(body,), length=count, unroll=1)
    return list(map(collected, builder.add(loop, list(map(dealt, op.inputs)), stacks)))


def _swapped(builder: Builder, x: Tensor) -> Tensor:
    return make.transpose(builder, x, [1, 0, *range(2, x.ndim)])


class _Batcher:
    """Does a body's ops for all `length` turns at once. What differs between turns gains a first dimension."""

    def __init__(self, builder: Builder, length: int) -> None:
        self.builder, self.length = builder, length
        self.batched: dict[Tensor, Tensor] = {}
        self.shared: dict[Tensor, Tensor] = {}
        self.active: Tensor | None = None  # the rows that would have come here, inside a branch or a loop

    def all_of(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.batched.update(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            with self.builder.at(Place.of(op)):
                if self.batched.keys().isdisjoint(op.reads) and not (self.active and _may_hang(op)):
                    alone = Graph((), (op,), op.outputs)
                    self.shared.update(zip(op.outputs, self.builder.inline(alone, (), self.shared)))
                else:
                    self.batched.update(zip(op.outputs, self.batch(op), strict=True))
        return list(map(self.full, body.outputs))

    def given(self, tensor: Tensor) -> Tensor:
        return self.batched.get(tensor) or self.shared.get(tensor, tensor)

    def kind(self, tensor: Tensor) -> Type:
        return Type((self.length, *tensor.shape), tensor.dtype)

    def full(self, tensor: Tensor) -> Tensor:
        if tensor in self.batched:
            return self.batched[tensor]
        if not self.builder.scale.is_small(tensor.size):
            raise NotRowWise
        return make.broadcast(self.builder, self.given(tensor), self.kind(tensor).shape, range(1, tensor.ndim + 1))

    def thin(self, tensor: Tensor, rank: int) -> Tensor:
        """As an operand that broadcasts against a batch of tensors of this rank."""
        first = self.length if tensor in self.batched else 1
        shape = (first, *(tensor.shape or (1,) * rank)) if tensor in self.batched or tensor.ndim else ()
        return make.reshape(self.builder, self.given(tensor), shape)

    def batch(self, op: Op) -> Sequence[Tensor]:
        builder, results, wider = self.builder, list(map(self.kind, op.outputs)), op.batched()
        match op:
            case ops.Cond():
                return self.branches(op)
            case ops.Scan():
                return self.scan(op)
            case ops.While():
                return self.while_loop(op)
            case ops.Elementwise():
                operands = [self.thin(tensor, op.output.ndim) for tensor in op.inputs]
                if op.function in ("select_n", "clamp"):  # these do not broadcast
                    operands = [make.spread(builder, each, results[0].shape) for each in operands]
                return builder.add(op, operands, results)
            case ops.Take():
                grid, indices = op.inputs[0], [self.thin(index, index.ndim) for index in op.indices]
                indices = [each if each.ndim else make.reshape(builder, each, (1,)) for each in indices]
                passed = [0] * (grid in self.batched) + [
                    along if along is None else along + 1 for along in op.passed
                ]
                return [make.take(builder, self.given(grid), indices, passed, results[0].shape)]
            case ops.Dot() if not all(tensor in self.batched for tensor in op.inputs):
                return [self.product(op)]
            case ops.Move(fill=fill) if wider and fill not in self.batched:
                return builder.add(
                    wider, [*map(self.full, op.sources), *([self.given(fill)] if fill else [])], results
                )
            case ops.Callback() | ops.FromHost() | ops.UsersOperator() | ops.Annotation() | ops.DelegatedFft():
                raise NotRowWise
        if wider and not isinstance(op, ops.Move):
            return builder.add(wider, list(map(self.full, op.inputs)), results)
        mask = [self.active] if self.active and _may_hang(op) else []
        mapped = ops.Map(op, tuple(tensor in self.batched for tensor in op.inputs), is_masked=bool(mask))
        return builder.add(mapped, [*map(self.given, op.inputs), *mask], results)

    def painted(self, grid: Tensor, op: ops.Put) -> Tensor:
        with self.builder.at(Place.of(op)):
            shapes = ((self.length if t in self.batched else 1, *t.shape) for t in op.inputs[1:-1])
            where = [make.reshape(self.builder, self.given(t), shape) for t, shape in zip(op.inputs[1:], shapes)]
            passed = tuple(along if along is None else along + 1 for along in op.passed)
            return self.builder.add(op.but(passed=passed), [grid, *where, self.full(op.rows)], [grid.type])[0]

    def product(self, op: ops.Dot) -> Tensor:
        """With one operand that all turns share, which is not copied for each."""
        shifts = [int(tensor in self.batched) for tensor in op.inputs]
        contracted, batch = (
            tuple(tuple(dim + by for dim in own) for own, by in zip(dims, shifts))
            for dims in (op.contracted, op.batch)
        )
        at, shape = op.inputs[0].ndim - len(op.contracted[0]) if shifts[1] else len(op.batch[0]), op.output.shape
        result = Type((*shape[:at], self.length, *shape[at:]), op.output.dtype)
        (made,) = self.builder.add(
            op.but(contracted=contracted, batch=batch), list(map(self.given, op.inputs)), [result]
        )
        return make.transpose(self.builder, made, [at, *(dim for dim in range(made.ndim) if dim != at)])

    def selected(self, which: Tensor, cases: Sequence[Tensor]) -> Tensor:
        which = make.broadcast(self.builder, which, cases[0].shape, [0])
        return make.apply(self.builder, "select_n", which, *cases)

    def branches(self, op: ops.Cond) -> Sequence[Tensor]:
        builder, index, results = self.builder, self.full(op.inputs[0]), []
        for number, body in enumerate(op.bodies):
            with self.only(make.apply(builder, "eq", index, make.scalar(builder, number, index.dtype))):
                results.append(self.all_of(body, ()))
        return [self.selected(index, cases) for cases in zip(*results)]

    @contextlib.contextmanager
    def only(self, rows: Tensor) -> Iterator[None]:
        before, self.active = self.active, self.among_active(rows)
        try:
            yield
        finally:
            self.active = before

    def among_active(self, rows: Tensor) -> Tensor:
        return make.apply(self.builder, "and", self.active, rows) if self.active else rows

    def nested(self, body: Graph, finish: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]) -> Graph:
        with self.builder.scope() as scope:
            ports = [Tensor(*self.kind(tensor)) for tensor in body.inputs]
            return scope.graph(ports, finish(ports, self.all_of(body, ports)))

    def scan(self, op: ops.Scan) -> Sequence[Tensor]:
        swapped = functools.partial(_swapped, self.builder)
        body, count = self.nested(op.bodies[0], lambda _, results: results), op.carries
        inputs = [*map(self.full, op.inputs[:count]), *(swapped(self.full(x)) for x in op.inputs[count:])]
        stacks = [Type((op.length, *y.shape), y.dtype) for y in body.outputs[count:]]
        made = self.builder.add(op.but(bodies=(body,)), inputs, [*map(self.kind, op.outputs[:count]), *stacks])
        return [*made[:count], *map(swapped, made[count:])]

    def while_loop(self, op: ops.While) -> Sequence[Tensor]:
        """It turns while any row is going, and the others keep their carries."""
        builder, (test, step) = self.builder, op.bodies
        with builder.scope() as scope:
            ports = [Tensor(*self.kind(tensor)) for tensor in step.inputs]
            (going,) = self.all_of(test, ports)
            with self.only(going):
                results = self.all_of(step, ports)
            stepped = scope.graph(ports, [self.selected(going, pair) for pair in zip(ports, results)])
        tested = self.nested(test, lambda _, going: [make.reduce(builder, self.among_active(going[0]), [0], "or")])
        starts, types = list(map(self.full, op.inputs)), list(map(self.kind, op.outputs))
        return builder.add(op.but(bodies=(tested, stepped)), starts, types)


def _may_hang(op: Op) -> bool:
    if isinstance(op, ops.While) or (isinstance(op, ops.Bind) and not op.primitive.can_vmap):
        return True
    inner = [op.each] if isinstance(op, ops.Map) else [each for body in op.bodies for each in body.ops]
    return any(map(_may_hang, inner))
