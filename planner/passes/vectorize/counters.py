"""Turns a loop that picks its particles by its counter into a scan over them, which can then be vectorised."""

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
from planner.passes.rewriting import rewrites, use_counts
from planner.passes.vectorize.maps import all_iterations_at_once
from planner.passes.vectorize.unchunk import all_chunks_at_once


@rewrites(ops.Scan)
def loop_to_scan(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A `fori_loop` over `pos[i]` or `dynamic_slice(pos, i * 1000, 1000)` becomes its body on all particles.

    Exact if the slices follow each other without a gap and none is clamped. The loop is first written as a scan
    over those slices. If neither `unchunk` nor `split_maps` can remove that scan, the loop stays as it was.
    """
    return all_slices_at_once(builder, op)


def all_slices_at_once(builder: Builder, op: ops.Scan, any_width: bool = False) -> Sequence[Tensor] | None:
    """Adds what replaces the loop and returns its results, or returns `None` if `loop_to_scan` does not apply."""
    if op.effectful or not any(isinstance(each, ops.Indexing) for each in op.bodies[0].ops):
        return None
    loop = _CountedLoop(builder, op)
    if not loop.inputs or (scan := loop.as_scan()) is None:
        return None
    outputs = all_chunks_at_once(builder, scan, any_width) or all_iterations_at_once(builder, scan, any_width)
    return outputs and loop.results(outputs)


def counters_of(builder: Builder, op: ops.Scan) -> dict[Tensor, tuple[int, int]]:
    """The initial value and the increment of each carry that counts the iterations."""
    (body,), found = op.bodies, dict[Tensor, tuple[int, int]]()
    for port, end, start in zip(body.inputs[: op.carries], body.outputs, op.inputs):
        step = builder.applied(end, "add", "sub")
        if step and step.inputs[0] is port and not port.ndim and category(port.dtype) == "int":
            first, by = builder.values.get(start), builder.values.get(step.inputs[1])
            if first is not None and by is not None:
                found[port] = int(first), int(by) if step.function == "add" else -int(by)
    return found


class _CountedLoop:
    """A scan whose body slices arrays at positions that are affine in the iteration number.

    Attributes:
        iteration: The iteration number, as a counter of the index analysis.
        counters: The initial value and the increment of each carry that counts the iterations.
        inputs: For each integer input of the body, a function that gives its elements as affine indices.
        indices: The index analysis of the body.
        writes: By position, the carries that are filled slice by slice: the put, its dimension and first index.
        kept: The positions of the carries that remain carries in the new scan.
    """

    def __init__(self, builder: Builder, op: ops.Scan) -> None:
        self.builder, self.op, (self.body,) = builder, op, op.bodies
        self.iteration, outside = Counter("iteration", op.length), AffineIndices(builder)
        self.counters = {} if op.reverse else counters_of(builder, op)
        self.inputs: dict[Tensor, Callable[..., AffineIndex]] = {
            port: functools.partial(
                lambda value, _: value, AffineIndex.of(self.iteration) * by + AffineIndex(first)
            )
            for port, (first, by) in self.counters.items()
        }
        for port, x in zip(self.body.inputs[op.carries :], op.inputs[op.carries :]):
            if category(x.dtype) in ("int", "uint"):
                self.inputs[port] = functools.partial(
                    lambda x, at: outside.at(x, (AffineIndex.of(self.iteration), *at)), x
                )
        self.indices = AffineIndices(builder, self.inputs)
        self.writes: dict[int, tuple[ops.Put, int, int]] = {}
        self.kept: list[int] = []

    def _start(self, index: Tensor) -> tuple[int, bool]:
        """For an index vector that counts up by one: its first value, and whether it advances with the iterations.

        It advances if each iteration continues where the previous one stopped. Anything else but a vector that is
        the same in all iterations raises `Unknown`.
        """
        within = Counter("within", index.size)
        if index.size not in (*index.shape, 1):
            raise Unknown
        index_form = self.indices.at(index, [AffineIndex.of(within)] * index.ndim) + AffineIndex.of(within) * -1
        if index_form.terms not in (frozenset(), (AffineIndex.of(self.iteration) * index.size).terms):
            raise Unknown
        return index_form.constant, bool(index_form.terms)

    def _window(self, op: ops.Indexing) -> tuple[int, list[tuple[int, int]]]:
        """The grid dimension along which the op's window advances, and its start and length along each."""
        given, spans, advancing, order = iter(op.indices), [], [], []
        for dim, (along, size) in enumerate(zip(op.passed, op.inputs[0].shape)):
            index = next(given) if along is None else None
            start, advances = self._start(index) if index else (0, False)
            spans.append((start, index.size if index else size))
            advancing += [dim] * advances
            if spans[-1][1] > 1:
                order.append(index.shape.index(index.size) if index else along)
        if len(advancing) != 1 or order != [dim for dim, size in enumerate(op.rows.shape) if size > 1]:
            raise Unknown
        return advancing[0], spans

    def _slices(self, op: ops.Take) -> Tensor:
        """The stack of the windows that the take reads in all iterations."""
        builder, length, (advancing, spans), grid = self.builder, self.op.length, self._window(op), op.inputs[0]
        for dim, (start, size) in enumerate(spans):
            grid = make.sliced(builder, grid, dim, start, size * length if dim == advancing else size)
        sizes = [size for _, size in spans]
        grid = make.reshape(builder, grid, [*sizes[:advancing], length, *sizes[advancing:]])
        grid = make.transpose(builder, grid, [advancing, *(dim for dim in range(grid.ndim) if dim != advancing)])
        return make.reshape(builder, grid, (length, *op.output.shape))

    def _row_numbers(self, tensor: Tensor) -> Tensor:
        """The stack of a tensor's values in all iterations, if they number the rows consecutively."""
        builder, (start, advances), count = self.builder, self._start(tensor), self.op.length * tensor.size
        if not advances or tensor.dtype == bool:
            raise Unknown
        numbers = make.iota(builder, tensor.dtype, (count,), 0)
        numbers = make.apply(builder, "add", numbers, make.scalar(builder, start, tensor.dtype))
        return make.reshape(builder, numbers, (self.op.length, *tensor.shape))

    def _find_writes(self) -> None:
        """Finds the carries that nothing reads, and of which each iteration sets its own slice."""
        uses = use_counts(self.body)
        for i, (port, end) in enumerate(zip(self.body.inputs[: self.op.carries], self.body.outputs)):
            put = self.builder.produced_by(end, ops.Put)
            if put and put.how == "set" and put.inputs[0] is port and uses[port] == uses[end] == 1:
                with contextlib.suppress(Unknown):
                    (dim, spans), valid = self._window(put), put.inputs[-2]
                    is_whole = all(d == dim or size == port.shape[d] for d, (_, size) in enumerate(spans))
                    if (
                        is_whole
                        and valid.size == 1
                        and self.indices.at(valid, [AffineIndex()] * valid.ndim) == AffineIndex(1)
                    ):
                        self.writes[i] = put, dim, spans[dim][0]

    def as_scan(self) -> ops.Scan | None:
        """A scan that takes the slices as xs and returns the written ones as ys. It is not added to the graph."""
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
                stacks[tensor] = self._row_numbers(tensor)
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
        """The ops of the body that compute the `ends` from the `given` tensors."""
        return needed([each for each in self.body.ops if given.keys().isdisjoint(each.outputs)], ends)

    def results(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The results of the original loop, from those of the scan that `as_scan` returned."""
        builder, op, stacked = self.builder, self.op, len(self.op.outputs) - self.op.carries
        found = dict(zip([*self.kept, *range(op.carries, len(op.outputs))], outputs))
        for (i, (_, dim, start)), slices in zip(self.writes.items(), outputs[len(self.kept) + stacked :]):
            old, size = op.inputs[i], op.inputs[i].shape[dim]
            new = make.reshape(
                builder,
                slices,
                (
                    op.length,
                    *old.shape[:dim],
                    _written_length(slices, old, dim) // op.length,
                    *old.shape[dim + 1 :],
                ),
            )
            new = make.transpose(builder, new, [*range(1, dim + 1), 0, *range(dim + 1, new.ndim)])
            stop = start + _written_length(slices, old, dim)
            new = make.reshape(builder, new, (*old.shape[:dim], stop - start, *old.shape[dim + 1 :]))
            ends = make.sliced(builder, old, dim, 0, start), make.sliced(builder, old, dim, stop, size - stop)
            found[i] = make.concatenate(builder, [ends[0], new, ends[1]], dim)
        for port, (first, by) in self.counters.items():
            found[self.body.inputs.index(port)] = builder.constant(
                np.asarray(first + by * op.length).astype(port.dtype)
            )
        return [found[i] for i in range(len(op.outputs))]


def _written_length(slices: Tensor, whole: Tensor, dim: int) -> int:
    """How many indices along `dim` of the whole array the slices fill between them."""
    return slices.size * whole.shape[dim] // whole.size
