"""Keeps track of the order in which each tensor has its rows, and converts between orders where an op needs that.

A graph is copied op by op. An op that cannot tell the order of its rows runs in whatever order its operands have.
Any other gets them back in the user's order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Op
from planner.ir.ops.reordering import Permute, RandomBitsAt, Rows
from planner.ir.tensor import Tensor, Type
from planner.passes.reorder.symmetry import passage

# Rows are recomputed in another order through a chain of at most this many ops.
MAX_DEPTH = 100


@dataclass(eq=False)
class Order:
    """An order of some rows. It is known only at run time.

    Attributes:
        numbers: For each row, its number in the user's order.
        is_permuted: A scalar that is false as long as the order is the user's.
        depth: How many graphs deep it is defined. It means nothing outside that body.
        places: For each of the user's rows, where it is now. It is `None` unless a loop carries it.
    """

    numbers: Tensor
    is_permuted: Tensor
    depth: int
    places: Tensor | None = None


class Form(NamedTuple):
    """How a tensor's rows are arranged, if they are not in the user's order.

    Attributes:
        order: Their order.
        rows: The dimensions that number them.
    """

    order: Order
    rows: Rows


@dataclass(eq=False)
class Frame:
    """What stands for the tensors of one graph or body in its copy.

    Attributes:
        builder: Where new ops go.
        outer: The frame of the graph around it.
        is_loop: Whether it is the body of a loop.
        versions: For each tensor that it defines or has converted, its copy in each form. `None` is the user's
            order, and the first form is the one that the tensor was computed in.
        producers: The ops of the original graph that it has copied so far, by their results.
        wanted: The conversions of its inputs and of outer tensors, which might have been done before a loop.
        places: The inverse of each order, once it has been computed.
        sorts: The order of each `argsort` that it has copied, for the nests that follow.
        renumbered: For each array of particles' numbers, an order, and the tensor that has their numbers in that.
        picked: The orders in which it looks up a few rows by their numbers.
    """

    builder: Builder
    outer: Frame | None = None
    is_loop: bool = False
    versions: dict[Tensor, dict[Form | None, Tensor]] = field(default_factory=dict)
    producers: dict[Tensor, Op] = field(default_factory=dict)
    wanted: dict[tuple[Tensor, Form | None], None] = field(default_factory=dict)
    places: dict[Order, Tensor] = field(default_factory=dict)
    sorts: dict[Op, Order] = field(default_factory=dict)
    renumbered: dict[Tensor, tuple[Order, Tensor]] = field(default_factory=dict)
    picked: set[Order] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.outer:
            self.sorts, self.renumbered = dict(self.outer.sorts), dict(self.outer.renumbered)

    def define(self, tensor: Tensor, copy: Tensor, form: Form | None = None) -> None:
        self.versions.setdefault(tensor, {})[form] = copy

    def known(self, tensor: Tensor) -> dict[Form | None, Tensor]:
        """All the copies of a tensor that can be read here."""
        return (self.outer.known(tensor) if self.outer else {}) | self.versions.get(tensor, {})

    def form_of(self, tensor: Tensor) -> Form | None:
        """The form in which the tensor was computed."""
        return next(iter(self.known(tensor)))

    def producer_of(self, tensor: Tensor) -> Op | None:
        return self.producers.get(tensor) or (self.outer.producer_of(tensor) if self.outer else None)

    def get(self, tensor: Tensor, form: Form | None = None) -> Tensor:
        """The tensor's copy in this form, or by default in the user's order."""
        return self.get_all([(tensor, form)])[0]

    def get_all(self, requests: Sequence[tuple[Tensor, Form | None]]) -> list[Tensor]:
        """The same for several tensors. Those that leave one order, or enter one, travel together."""
        missing = [
            (tensor, form)
            for tensor, form in dict.fromkeys(requests)
            if form not in self.known(tensor) and not (form and self._recompute(tensor, form))
        ]
        self.wanted.update(dict.fromkeys(each for each in missing if each[0] not in self.producers))
        leaving = {x: own for x, _ in missing if None not in self.known(x) and (own := self.form_of(x))}
        for order in dict.fromkeys(form.order for form in leaving.values()):
            group = {x: form for x, form in leaving.items() if form.order is order}
            arrays = [(self.known(x)[form], form.rows) for x, form in group.items()]
            producer = self.producer_of(next(iter(group)))
            with self.builder.at(Place.of(producer) if producer else self.builder.place):
                restored = self.permuted(order.is_permuted, order.numbers, arrays)
            for tensor, copy in zip(group, restored):
                self.define(tensor, copy)
        for order in dict.fromkeys(form.order for _, form in missing if form):
            entering = [(x, form) for x, form in missing if form and form.order is order]
            arrays = [(self.known(x)[None], form.rows) for x, form in entering]
            for (tensor, form), copy in zip(
                entering, self.permuted(order.is_permuted, self.inverse(order), arrays)
            ):
                self.define(tensor, copy, form)
        return [self.known(tensor)[form] for tensor, form in requests]

    def permuted(self, is_needed: Tensor, targets: Tensor, arrays: Sequence[tuple[Tensor, Rows]]) -> list[Tensor]:
        """Adds a `Permute` of these arrays, each given with its row dimensions."""
        tensors, rows = zip(*arrays)
        return list(self.builder.add(Permute(rows), [is_needed, targets, *tensors], [x.type for x in tensors]))

    def inverse(self, order: Order) -> Tensor:
        """For each of the user's rows, where it is in this order."""
        frame: Frame | None = self
        while frame and order not in frame.places:
            frame = frame.outer
        if frame:
            return frame.places[order]
        if order.places is None:
            iota = counting(self.builder, order.numbers.type)
            (self.places[order],) = self.permuted(order.is_permuted, order.numbers, [(iota, all_dims(iota))])
        return order.places or self.places[order]

    def places_to_pick(self, order: Order) -> Tensor:
        """The same, for looking up a few rows. The loop that made the order should then carry its inverse."""
        frame: Frame | None = self
        while frame:
            frame.picked.add(order)
            frame = frame.outer
        return self.inverse(order)

    def _recompute(self, tensor: Tensor, form: Form, depth: int = 0) -> bool:
        """Computes the tensor again in this form, if that is better than moving it. Returns whether it did.

        Row numbers and random bits are computed from the order's own numbers. Row-wise ops are repeated if they
        are in this frame, since their operands may then be moved once before a loop, or if they move nothing.
        """
        builder, op = self.builder, self.producer_of(tensor)
        if isinstance(op, ops.Barrier) and tensor in self.producers and self.is_loop:
            self.define(tensor, self.get(op.inputs[op.outputs.index(tensor)], form), form)
            return True
        if op is None or depth > MAX_DEPTH or len(op.outputs) != 1:
            return False
        if self._numbered(op, form):
            return True
        through, first = passage(op, len(op.inputs), form.rows), self.form_of(tensor)
        is_repeatable = self.is_loop and tensor in self.producers and depth_of(first) < form.order.depth
        if through is None or not (is_repeatable or self._is_free(tensor, form.rows)):
            return False
        requests = [(x, Form(form.order, rows) if rows else None) for x, rows in zip(op.inputs, through.inputs)]
        for source, own in requests:
            if own and own not in self.known(source):
                self._recompute(source, own, depth + 1)
        with builder.at(Place.of(op)):
            self.define(tensor, builder.add(op, self.get_all(requests), [tensor.type])[0], form)
        return True

    def _numbered(self, op: Op, form: Form) -> bool:
        """Computes an iota or random bits from the row numbers. Returns whether the op is one of those."""
        builder, numbers, tensor = self.builder, form.order.numbers, op.output
        if not _reads_row_numbers(op, form.rows):
            return False
        with builder.at(Place.of(op)):
            if isinstance(op, ops.RandomBits):
                (copy,) = builder.add(RandomBitsAt(form.rows), [self.get(op.inputs[0]), numbers], [tensor.type])
            else:
                copy = make.convert(builder, numbers, tensor.dtype)
        self.define(tensor, copy, form)
        return True

    def _is_free(self, tensor: Tensor, rows: Rows) -> bool:
        """Whether the tensor's rows follow from their numbers alone, by a few ops."""
        pending = [(tensor, rows)]
        for each, own in pending:
            op = self.producer_of(each)
            if op is None or len(op.outputs) != 1 or len(pending) > MAX_DEPTH or isinstance(op, ops.Indexing):
                return False
            if isinstance(op, ops.Iota):
                continue
            if (through := passage(op, len(op.inputs), own)) is None:
                return False
            pending += [
                (x, dims) for x, dims in zip(op.inputs, through.inputs) if dims and (x, dims) not in pending
            ]
        return True


def _reads_row_numbers(op: Op, rows: Rows) -> bool:
    return isinstance(op, ops.Iota) or (type(op) is ops.RandomBits and rows[-1] >= op.inputs[0].ndim)


def depth_of(form: Form | None) -> int:
    return form.order.depth if form else 0


def counting(builder: Builder, numbers: Type) -> Tensor:
    """The numbers of rows that are in the user's order."""
    return make.iota(builder, numbers.dtype, numbers.shape, len(numbers.shape) - 1)


def all_dims(numbers: Tensor) -> Rows:
    """The row dimensions of an array that has one number for each row."""
    return tuple(range(numbers.ndim))
