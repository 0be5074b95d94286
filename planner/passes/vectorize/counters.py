"""A loop that picks its particles by its counter is a scan over them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.affine import AffineIndex, AffineIndices, Counter, Unknown
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op, needed
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.maps import all_turns_at_once
from planner.passes.vectorize.unchunk import all_chunks_at_once


@rewrites(ops.Scan)
def loop_to_scan(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A `fori_loop` over `pos[i]` or `dynamic_slice(pos, i * 1000, 1000)` becomes its body on all particles.

    Exact if the slices follow each other without a gap or a clamp, and `unchunk` or `split_maps` can do the scan
    over them. If not, the loop stays as it was.
    """
    if op.effectful or not any(isinstance(each, ops.Indexing) for each in op.bodies[0].ops):
        return None
    loop = _Counted(builder, op)
    if not loop.ports or (scan := loop.as_scan()) is None:
        return None
    made = all_chunks_at_once(builder, scan) or all_turns_at_once(builder, scan)
    return made and loop.results(made)


def counters_of(builder: Builder, op: ops.Scan) -> dict[Tensor, tuple[int, int]]:
    """The start and the step of each carry that counts the turns."""
    (body,), found = op.bodies, dict[Tensor, tuple[int, int]]()
    for port, end, start in zip(body.inputs[: op.carries], body.outputs, op.inputs):
        step = builder.applied(end, "add")
        if step and step.inputs[0] is port and not port.ndim and category(port.dtype) == "int":
            first, by = builder.values.get(start), builder.values.get(step.inputs[1])
            found |= {} if first is None or by is None else {port: (int(first), int(by))}
    return found


class _Counted:
    def __init__(self, builder: Builder, op: ops.Scan) -> None:
        self.builder, self.op, (self.body,) = builder, op, op.bodies
        self.turn, outside = Counter("turn", op.length), AffineIndices(builder)
        self.counters = {} if op.reverse else counters_of(builder, op)
        self.ports: dict[Tensor, Callable[..., AffineIndex]] = {
            port: functools.partial(lambda form, _: form, AffineIndex.of(self.turn) * by + AffineIndex(first))
            for port, (first, by) in self.counters.items()
        }
        for port, x in zip(self.body.inputs[op.carries :], op.inputs[op.carries :]):
            if category(x.dtype) in ("int", "uint"):
                self.ports[port] = functools.partial(
                    lambda x, at: outside.at(x, (AffineIndex.of(self.turn), *at)), x
                )
        self.forms = AffineIndices(builder, self.ports)
        self.writes: dict[int, tuple[ops.Put, int, int]] = {}

    def _run(self, index: Tensor) -> tuple[int, bool]:
        """The first of an index's values, which count up along it, and whether each turn goes on from the last."""
        within = Counter("within", index.size)
        if index.size not in (*index.shape, 1):
            raise Unknown
        form = self.forms.at(index, [AffineIndex.of(within)] * index.ndim) + AffineIndex.of(within) * -1
        if form.terms not in (frozenset(), (AffineIndex.of(self.turn) * index.size).terms):
            raise Unknown
        return form.constant, bool(form.terms)

    def _window(self, op: ops.Indexing) -> tuple[int, list[tuple[int, int]]]:
        """The dimension along which the turns follow each other, and the start and length along each."""
        given, spans, moving, order = iter(op.indices), [], [], []
        for dim, (along, size) in enumerate(zip(op.passed, op.inputs[0].shape)):
            index = next(given) if along is None else None
            start, moves = self._run(index) if index else (0, False)
            spans.append((start, index.size if index else size))
            moving += [dim] * moves
            if spans[-1][1] > 1:
                order.append(index.shape.index(index.size) if index else along)
        if len(moving) != 1 or order != [dim for dim, size in enumerate(op.rows.shape) if size > 1]:
            raise Unknown
        return moving[0], spans

    def _slices(self, op: ops.Take) -> Tensor:
        builder, length, (moving, spans), grid = self.builder, self.op.length, self._window(op), op.inputs[0]
        for dim, (start, size) in enumerate(spans):
            grid = make.sliced(builder, grid, dim, start, size * length if dim == moving else size)
        sizes = [size for _, size in spans]
        grid = make.reshape(builder, grid, [*sizes[:moving], length, *sizes[moving:]])
        grid = make.transpose(builder, grid, [moving, *(dim for dim in range(grid.ndim) if dim != moving)])
        return make.reshape(builder, grid, (length, *op.output.shape))

    def _numbers(self, tensor: Tensor) -> Tensor:
        """Of the rows, over all turns."""
        builder, (start, moves), count = self.builder, self._run(tensor), self.op.length * tensor.size
        if not moves or tensor.dtype == bool:
            raise Unknown
        numbers = make.iota(builder, tensor.dtype, (count,), 0)
        numbers = make.apply(builder, "add", numbers, make.scalar(builder, start, tensor.dtype))
        return make.reshape(builder, numbers, (self.op.length, *tensor.shape))

    def _find_writes(self) -> None:
        """The carries of which each turn sets its own slice, and which nothing reads."""
        reads = [*(tensor for op in self.body.ops for tensor in op.reads), *self.body.outputs]
        for i, (port, end) in enumerate(zip(self.body.inputs[: self.op.carries], self.body.outputs)):
            put = self.builder.produced_by(end, ops.Put)
            if put and put.how == "set" and put.inputs[0] is port and reads.count(port) == reads.count(end) == 1:
                with contextlib.suppress(Unknown):
                    (dim, spans), valid = self._window(put), put.inputs[-2]
                    is_whole = all(d == dim or size == port.shape[d] for d, (_, size) in enumerate(spans))
                    if (
                        is_whole
                        and valid.size == 1
                        and self.forms.at(valid, [AffineIndex()] * valid.ndim) == AffineIndex(1)
                    ):
                        self.writes[i] = put, dim, spans[dim][0]

    def as_scan(self) -> ops.Scan | None:
        builder, op, body = self.builder, self.op, self.body
        stacks = dict(zip(body.inputs[op.carries :], op.inputs[op.carries :]))
        for each in (each for each in body.ops if isinstance(each, ops.Take) and each.inputs[0] in body.captures):
            with builder.at(Place.of(each)), contextlib.suppress(Unknown):
                stacks[each.output] = self._slices(each)
        if len(stacks) == len(op.inputs) - op.carries:
            return None
        self._find_writes()
        self.kept = [i for i in range(op.carries) if i not in self.writes and body.inputs[i] not in self.counters]
        written = [put.rows for put, *_ in self.writes.values()]
        ends = (*(body.outputs[i] for i in self.kept), *body.outputs[op.carries :], *written)
        for tensor in (*self.counters, *(t for each in self._needed(ends, stacks) for t in each.outputs)):
            with contextlib.suppress(Unknown):
                stacks[tensor] = self._numbers(tensor)
        steps = self._needed(ends, stacks)
        used = {*(tensor for each in steps for tensor in each.reads), *ends}
        if not used.isdisjoint(self.counters.keys() - stacks.keys()):
            return None
        ports = (*(body.inputs[i] for i in self.kept), *(tensor for tensor in stacks if tensor in used))
        with builder.scope() as scope:
            fresh = [Tensor(*port.type) for port in ports]
            body = scope.graph(fresh, builder.inline(Graph(ports, steps, ends), fresh))
        inputs = (*(op.inputs[i] for i in self.kept), *(stacks[port] for port in ports[len(self.kept) :]))
        return op.but(inputs=inputs, bodies=(body,), carries=len(self.kept))

    def _needed(self, ends: Sequence[Tensor], given: dict[Tensor, Tensor]) -> tuple[Op, ...]:
        return needed([each for each in self.body.ops if given.keys().isdisjoint(each.outputs)], ends)

    def results(self, made: Sequence[Tensor]) -> list[Tensor]:
        builder, op, stacked = self.builder, self.op, len(self.op.outputs) - self.op.carries
        found = dict(zip([*self.kept, *range(op.carries, len(op.outputs))], made))
        for (i, (_, dim, start)), slices in zip(self.writes.items(), made[len(self.kept) + stacked :]):
            old, size = op.inputs[i], op.inputs[i].shape[dim]
            new = make.reshape(
                builder,
                slices,
                (op.length, *old.shape[:dim], _count(slices, old, dim) // op.length, *old.shape[dim + 1 :]),
            )
            new = make.transpose(builder, new, [*range(1, dim + 1), 0, *range(dim + 1, new.ndim)])
            stop = start + _count(slices, old, dim)
            new = make.reshape(builder, new, (*old.shape[:dim], stop - start, *old.shape[dim + 1 :]))
            ends = make.sliced(builder, old, dim, 0, start), make.sliced(builder, old, dim, stop, size - stop)
            found[i] = make.concatenate(builder, [ends[0], new, ends[1]], dim)
        for port, (first, by) in self.counters.items():
            found[self.body.inputs.index(port)] = builder.constant(
                np.asarray(first + by * op.length).astype(port.dtype)
            )
        return [found[i] for i in range(len(op.outputs))]


def _count(slices: Tensor, whole: Tensor, dim: int) -> int:
    return slices.size * whole.shape[dim] // whole.size
