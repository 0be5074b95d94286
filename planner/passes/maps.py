"""A map over single particles is split over the devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import rewrites
from planner.passes.widening import NotByRows
from planner.sharding.scale import MAX_WIDTH


@rewrites(ops.Scan)
def split_maps(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan without carries, whose turns are many and each too little to split, becomes its body on all of them.

    Exact if the body has no effects. An op that has no exact batched form becomes a `Map`, which is a loop
    on each device. No loop is moved out of a branch, since it may never end for the rows that avoid it.
    """
    (body,), scale = op.bodies, builder.scale
    turn = max((tensor.size for tensor in body.tensors()), default=0)
    affordable = turn <= MAX_WIDTH or op.length * turn <= scale.largest
    if op.carries or op.effectful or not op.inputs or not affordable:
        return None
    if not scale.is_small(turn) or not scale.is_large(op.length * turn):
        return None
    try:
        return _Batcher(builder, op.length).all_of(body, op.inputs)
    except NotByRows:
        return None


class _Batcher:
    """Does a body's ops for all `length` turns at once. What differs between turns gains a first dimension."""

    def __init__(self, builder: Builder, length: int) -> None:
        self.builder, self.length = builder, length
        self.batched: dict[Tensor, Tensor] = {}
        self.shared: dict[Tensor, Tensor] = {}

    def all_of(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.batched.update(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            with self.builder.at(Place.of(op)):
                if self.batched.keys().isdisjoint(op.reads):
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
            raise NotByRows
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
                return builder.add(op, [self.thin(tensor, op.output.ndim) for tensor in op.inputs], results)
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
                raise NotByRows
        if wider and not isinstance(op, ops.Move):
            return builder.add(wider, list(map(self.full, op.inputs)), results)
        mapped = ops.Map(op, tuple(tensor in self.batched for tensor in op.inputs))
        return builder.add(mapped, list(map(self.given, op.inputs)), results)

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
        _refuse_loops(op)
        index = self.full(op.inputs[0])
        return [self.selected(index, cases) for cases in zip(*(self.all_of(body, ()) for body in op.bodies))]

    def nested(self, body: Graph, finish: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]) -> Graph:
        with self.builder.scope() as scope:
            ports = [Tensor(*self.kind(tensor)) for tensor in body.inputs]
            return scope.graph(ports, finish(ports, self.all_of(body, ports)))

    def scan(self, op: ops.Scan) -> Sequence[Tensor]:
        def swapped(x: Tensor) -> Tensor:
            return make.transpose(self.builder, x, [1, 0, *range(2, x.ndim)])

        body, count = self.nested(op.bodies[0], lambda _, results: results), op.carries
        inputs = [*map(self.full, op.inputs[:count]), *(swapped(self.full(x)) for x in op.inputs[count:])]
        stacks = [Type((op.length, *y.shape), y.dtype) for y in body.outputs[count:]]
        made = self.builder.add(op.but(bodies=(body,)), inputs, [*map(self.kind, op.outputs[:count]), *stacks])
        return [*made[:count], *map(swapped, made[count:])]

    def while_loop(self, op: ops.While) -> Sequence[Tensor]:
        """It turns while any row is going, and the others keep their carries."""
        _refuse_loops(op)
        test, step = op.bodies

        def stepped(ports: list[Tensor], results: list[Tensor]) -> list[Tensor]:
            (going,) = self.all_of(test, ports)
            return [self.selected(going, pair) for pair in zip(ports, results)]

        bodies = (
            self.nested(test, lambda _, going: [make.reduce(self.builder, going[0], [0], "or")]),
            self.nested(step, stepped),
        )
        return self.builder.add(
            op.but(bodies=bodies), list(map(self.full, op.inputs)), list(map(self.kind, op.outputs))
        )


def _refuse_loops(op: Op) -> None:
    """Rows that would not have run the op's bodies are about to."""
    for inner, _ in (each for body in op.bodies for each in body.walk()):
        if isinstance(inner, ops.While) or (isinstance(inner, ops.Bind) and not inner.primitive.can_vmap):
            raise NotByRows
