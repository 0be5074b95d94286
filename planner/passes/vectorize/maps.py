"""Vectorises a loop over single particles, as `jax.vmap` would, so that it can be split over the devices."""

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
    """A scan of many iterations, each too small to split, becomes its body on all rows at once.

    Exact if the body has no effects, and its only carries are grids that it paints and never reads. An op that has
    no exact batched form becomes a `Map`, which is a loop on each device. An inner loop never runs for a row that
    would not have entered it. If the rows are too wide to process all at once, they are processed in a few
    batches.
    """
    return all_iterations_at_once(builder, op)


def all_iterations_at_once(builder: Builder, op: ops.Scan, any_width: bool = False) -> Sequence[Tensor] | None:
    """Adds what replaces the scan and returns its results, or returns `None` if `split_maps` does not apply.

    With `any_width`, all rows are taken at once however large their tensors become.
    """
    (body,), scale, chains = op.bodies, builder.scale, _chains_of_puts(builder, op)
    if op.effectful or len(op.inputs) == op.carries or chains is None:
        return None
    if chains:
        puts = {put for chain in chains for put in chain}
        body = Graph(
            body.inputs[op.carries :], tuple(e for e in body.ops if e not in puts), body.outputs[op.carries :]
        )
    row_size = max((tensor.size for tensor in body.tensors()), default=0)
    if not any_width and (not scale.is_small(row_size) or not scale.is_large(op.length * row_size)):
        return None
    fits_a_kernel = row_size <= MAX_WIDTH and all(map(is_unrollable, body.ops))
    fits_a_kernel &= bool(chains) or any(
        isinstance(e, ops.Take) and not isinstance(e, ops.Lookup) for e in body.ops
    )
    batches = 1 if fits_a_kernel else ceil_div(op.length * row_size, max(scale.largest, op.length * SHORT))
    try:
        if batches > 1 and not any_width:
            return None if chains else _in_batches(builder, op, batches)
        batcher = _Batcher(builder, op.length, any_width)
        stacks = batcher.all_of(body, op.inputs[op.carries :])
        return [*(functools.reduce(batcher.painted, *each) for each in zip(chains, op.inputs)), *stacks]
    except NotRowWise:
        return None


def _chains_of_puts(builder: Builder, op: ops.Scan) -> list[list[ops.Put]] | None:
    """For each carry, the puts that go into it one after another. `None` if a carry is used in any other way."""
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
    """A scan over at least `least` batches of rows.

    Row i goes into batch `i % count`, so that each batch has some rows on every device. Copies of the first rows
    fill up the last places.
    """
    count = next((n for n in range(least, 2 * least) if op.length % n == 0), least)
    rows = ceil_div(op.length, count)

    def interleaved(x: Tensor) -> Tensor:
        full = make.concatenate(builder, [x, make.sliced(builder, x, 0, 0, rows * count - op.length)], 0)
        return _swapped(builder, make.reshape(builder, full, (rows, count, *x.shape[1:])))

    def collected(y: Tensor) -> Tensor:
        full = make.reshape(builder, _swapped(builder, y), (rows * count, *y.shape[2:]))
        return make.sliced(builder, full, 0, 0, op.length)

    body = _Batcher(builder, rows).nested(op.bodies[0], lambda _, results: results)
    stacks = [Type((count, *y.shape), y.dtype) for y in body.outputs]
    loop = op.but(bodies=(body,), length=count, unroll=1)
    return list(map(collected, builder.add(loop, list(map(interleaved, op.inputs)), stacks)))


def _swapped(builder: Builder, x: Tensor) -> Tensor:
    """Swaps the first two dimensions."""
    return make.transpose(builder, x, [1, 0, *range(2, x.ndim)])


class _Batcher:
    """Adds a body's ops for all `length` rows at once. Tensors that differ between rows gain a first dimension.

    Attributes:
        any_width: Whether a large shared tensor may be broadcast to all rows.
        batched: For each of the body's tensors that differs between rows, its value for all rows.
        shared: For each of the body's tensors that is the same for all rows, its copy.
        active: Inside a branch or a while loop, the mask of the rows that would have got there. Otherwise `None`.
    """

    def __init__(self, builder: Builder, length: int, any_width: bool = False) -> None:
        self.builder, self.length, self.any_width = builder, length, any_width
        self.batched: dict[Tensor, Tensor] = {}
        self.shared: dict[Tensor, Tensor] = {}
        self.active: Tensor | None = None

    def all_of(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Adds the body's ops on batched inputs, and returns its batched outputs."""
        self.batched.update(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            with self.builder.at(Place.of(op)):
                if self.batched.keys().isdisjoint(op.reads) and not (self.active and _may_hang(op)):
                    alone = Graph((), (op,), op.outputs)
                    self.shared.update(zip(op.outputs, self.builder.inline(alone, (), self.shared)))
                else:
                    self.batched.update(zip(op.outputs, self.batch(op), strict=True))
        return list(map(self.full, body.outputs))

    def translated(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for one of the body's, whether it is batched or shared."""
        return self.batched.get(tensor) or self.shared.get(tensor, tensor)

    def batched_type(self, tensor: Tensor) -> Type:
        return Type((self.length, *tensor.shape), tensor.dtype)

    def full(self, tensor: Tensor) -> Tensor:
        """The tensor with a batch dimension, to which a shared one is broadcast."""
        if tensor in self.batched:
            return self.batched[tensor]
        if not self.any_width and not self.builder.scale.is_small(tensor.size):
            raise NotRowWise
        return make.broadcast(
            self.builder, self.translated(tensor), self.batched_type(tensor).shape, range(1, tensor.ndim + 1)
        )

    def broadcastable(self, tensor: Tensor, rank: int) -> Tensor:
        """The tensor in a shape that broadcasts against a batch of tensors of this rank."""
        first = self.length if tensor in self.batched else 1
        shape = (first, *(tensor.shape or (1,) * rank)) if tensor in self.batched or tensor.ndim else ()
        return make.reshape(self.builder, self.translated(tensor), shape)

    def batch(self, op: Op) -> Sequence[Tensor]:
        """Adds the batched form of one op, and returns its results."""
        builder, results, batched_op = self.builder, list(map(self.batched_type, op.outputs)), op.batched()
        match op:
            case ops.Cond():
                return self.branches(op)
            case ops.Scan():
                return self.scan(op)
            case ops.While():
                return self.while_loop(op)
            case ops.Elementwise():
                operands = [self.broadcastable(tensor, op.output.ndim) for tensor in op.inputs]
                if op.function in ("select_n", "clamp"):  # these do not broadcast
                    operands = [make.spread(builder, each, results[0].shape) for each in operands]
                return builder.add(op, operands, results)
            case ops.Take():
                grid, indices = op.inputs[0], [self.broadcastable(index, index.ndim) for index in op.indices]
                indices = [each if each.ndim else make.reshape(builder, each, (1,)) for each in indices]
                passed = [0] * (grid in self.batched) + [
                    along if along is None else along + 1 for along in op.passed
                ]
                return [make.take(builder, self.translated(grid), indices, passed, results[0].shape)]
            case ops.Dot() if not all(tensor in self.batched for tensor in op.inputs):
                return [self.product(op)]
            case ops.Move(fill=fill) if batched_op and fill not in self.batched:
                return builder.add(
                    batched_op, [*map(self.full, op.sources), *([self.translated(fill)] if fill else [])], results
                )
            case ops.Callback() | ops.FromHost() | ops.UsersOperator() | ops.Annotation() | ops.DelegatedFft():
                raise NotRowWise
        if batched_op and not isinstance(op, ops.Move):
            return builder.add(batched_op, list(map(self.full, op.inputs)), results)
        mask = [self.active] if self.active and _may_hang(op) else []
        mapped = ops.Map(op, tuple(tensor in self.batched for tensor in op.inputs), is_masked=bool(mask))
        return builder.add(mapped, [*map(self.translated, op.inputs), *mask], results)

    def painted(self, grid: Tensor, op: ops.Put) -> Tensor:
        """Adds one put of all rows into the grid."""
        with self.builder.at(Place.of(op)):
            shapes = ((self.length if t in self.batched else 1, *t.shape) for t in op.inputs[1:-1])
            where = [
                make.reshape(self.builder, self.translated(t), shape) for t, shape in zip(op.inputs[1:], shapes)
            ]
            passed = tuple(along if along is None else along + 1 for along in op.passed)
            return self.builder.add(op.but(passed=passed), [grid, *where, self.full(op.rows)], [grid.type])[0]

    def product(self, op: ops.Dot) -> Tensor:
        """A product of a batched operand with a shared one, which is not copied for each row."""
        shifts = [int(tensor in self.batched) for tensor in op.inputs]
        contracted, batch = (
            tuple(tuple(dim + by for dim in own) for own, by in zip(dims, shifts))
            for dims in (op.contracted, op.batch)
        )
        at, shape = op.inputs[0].ndim - len(op.contracted[0]) if shifts[1] else len(op.batch[0]), op.output.shape
        result = Type((*shape[:at], self.length, *shape[at:]), op.output.dtype)
        (outputs,) = self.builder.add(
            op.but(contracted=contracted, batch=batch), list(map(self.translated, op.inputs)), [result]
        )
        return make.transpose(self.builder, outputs, [at, *(dim for dim in range(outputs.ndim) if dim != at)])

    def selected(self, which: Tensor, cases: Sequence[Tensor]) -> Tensor:
        """For each row, the case that `which` picks."""
        which = make.broadcast(self.builder, which, cases[0].shape, [0])
        return make.apply(self.builder, "select_n", which, *cases)

    def branches(self, op: ops.Cond) -> Sequence[Tensor]:
        """Runs every branch for all rows, and selects each row's result."""
        builder, index, results = self.builder, self.full(op.inputs[0]), []
        for number, body in enumerate(op.bodies):
            with self.restricted_to(make.apply(builder, "eq", index, make.scalar(builder, number, index.dtype))):
                results.append(self.all_of(body, ()))
        return [self.selected(index, cases) for cases in zip(*results)]

    @contextlib.contextmanager
    def restricted_to(self, rows: Tensor) -> Iterator[None]:
        """Inside the block, only those of the active rows stay active that this mask marks."""
        before, self.active = self.active, self.among_active(rows)
        try:
            yield
        finally:
            self.active = before

    def among_active(self, rows: Tensor) -> Tensor:
        return make.apply(self.builder, "and", self.active, rows) if self.active else rows

    def nested(self, body: Graph, finish: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]) -> Graph:
        """The batched form of an inner body. `finish(inputs, results)` gives its outputs."""
        with self.builder.scope() as scope:
            ports = [Tensor(*self.batched_type(tensor)) for tensor in body.inputs]
            return scope.graph(ports, finish(ports, self.all_of(body, ports)))

    def scan(self, op: ops.Scan) -> Sequence[Tensor]:
        swapped = functools.partial(_swapped, self.builder)
        body, count = self.nested(op.bodies[0], lambda _, results: results), op.carries
        inputs = [*map(self.full, op.inputs[:count]), *(swapped(self.full(x)) for x in op.inputs[count:])]
        stacks = [Type((op.length, *y.shape), y.dtype) for y in body.outputs[count:]]
        outputs = self.builder.add(
            op.but(bodies=(body,)), inputs, [*map(self.batched_type, op.outputs[:count]), *stacks]
        )
        return [*outputs[:count], *map(swapped, outputs[count:])]

    def while_loop(self, op: ops.While) -> Sequence[Tensor]:
        """The batched loop runs while any row's test holds. The other rows keep their carries."""
        builder, (test, step) = self.builder, op.bodies
        with builder.scope() as scope:
            ports = [Tensor(*self.batched_type(tensor)) for tensor in step.inputs]
            (is_running,) = self.all_of(test, ports)
            with self.restricted_to(is_running):
                results = self.all_of(step, ports)
            stepped = scope.graph(ports, [self.selected(is_running, pair) for pair in zip(ports, results)])
        tested = self.nested(
            test, lambda _, is_running: [make.reduce(builder, self.among_active(is_running[0]), [0], "or")]
        )
        starts, types = list(map(self.full, op.inputs)), list(map(self.batched_type, op.outputs))
        return builder.add(op.but(bodies=(tested, stepped)), starts, types)


def _may_hang(op: Op) -> bool:
    """Whether the op contains a loop that might never end for a row that was not meant to reach it."""
    if isinstance(op, ops.While) or (isinstance(op, ops.Bind) and not op.primitive.can_vmap):
        return True
    inner = [op.each] if isinstance(op, ops.Map) else [each for body in op.bodies for each in body.ops]
    return any(map(_may_hang, inner))
