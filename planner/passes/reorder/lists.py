"""Lists of neighbours that hold the particles' new numbers, and how they pass out of branches and around loops.

A list that is rebuilt under a `cond` has the order of whichever sort ran last. So that order travels with the
list, as three more results or carries. The user's numbers are looked up again only where the program can see them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor, Type
from planner.kernel.program import index_type
from planner.passes.nests.fusion import fuse_loop_nests
from planner.passes.reorder.orders import Form, Frame, Order, counting
from planner.passes.rewriting import Context

Forms = Sequence[Form | None]
# Besides the list itself: the `numbers`, `is_permuted` and `places` of its `Order`.
ORDER_PORTS = 3


def ports_for(tensors: Sequence[Tensor], lists: Collection[int]) -> tuple[Tensor, ...]:
    """The inputs of a body, or the results of an op, given the positions of the lists among these tensors.

    The lists' orders come last.
    """
    ports = [Tensor(*x.type) if i in lists else x for i, x in enumerate(tensors)]
    for i in sorted(lists):
        numbers = _numbers_for(tensors[i])
        ports += [Tensor(*numbers), Tensor((), np.dtype(bool)), Tensor(*numbers)]
    return tuple(ports)


def passed_on(frame: Frame, tensors: Sequence[Tensor], forms: Forms, lists: Collection[int]) -> list[Tensor]:
    """The values for such ports. A list that has no new numbers, such as an argument, is in the user's order."""
    builder, requests, orders = frame.builder, list(zip(tensors, forms)), list[Tensor]()
    for i in sorted(lists):
        kind = _numbers_for(tensors[i])
        if order := order_of_list(frame, tensors[i]):
            requests[i] = frame.renumbered[tensors[i]][1], Form(order, (0,))
            numbers, places = (make.convert(builder, x, kind.dtype) for x in (order.numbers, frame.inverse(order)))
            orders += [numbers, order.is_permuted, places]
        else:
            requests[i], iota = (tensors[i], None), counting(builder, kind)
            orders += [iota, make.scalar(builder, False, bool), iota]
    return frame.get_all(requests) + orders


def define_ports(
    frame: Frame,
    tensors: Sequence[Tensor],
    ports: Sequence[Tensor],
    forms: Forms,
    lists: Collection[int],
    context: Context,
) -> None:
    """Lets the ports stand for the program's tensors."""
    orders = iter(ports[len(tensors) :])
    for i, (tensor, port, form) in enumerate(zip(tensors, ports, forms)):
        if i not in lists:
            frame.define(tensor, port, form)
            continue
        numbers, is_permuted, places = itertools.islice(orders, ORDER_PORTS)
        define_list(frame, tensor, port, Order(numbers, is_permuted, len(frame.builder.scopes), places), context)


def define_list(frame: Frame, tensor: Tensor, listed: Tensor, order: Order, context: Context) -> None:
    """Lets a list with new numbers stand for the program's tensor. Its old numbers are dead code until read."""
    frame.define(listed, listed, Form(order, (0,)))
    frame.define(tensor, _with_old_numbers(frame.builder, listed, order, context), Form(order, (0,)))
    frame.renumbered[tensor] = order, listed


def order_of_list(frame: Frame, tensor: Tensor) -> Order | None:
    """The order whose numbers the frame has for this tensor, if it is a list with a row for each particle."""
    order = frame.renumbered[tensor][0] if tensor in frame.renumbered else None
    return order if order and tensor.ndim == 2 and tensor.shape[:1] == order.numbers.shape else None


def _numbers_for(listed: Tensor) -> Type:
    return Type(listed.shape[:1], index_type(listed.shape[0]))


def _with_old_numbers(builder: Builder, listed: Tensor, order: Order, context: Context) -> Tensor:
    lookup = fuse_loop_nests(_lookup(listed, order.numbers, builder.place, context), context)
    if builder.uniform_value(order.is_permuted):
        return builder.inline(lookup, ())[0]
    with builder.scope(is_branch=True) as scope:
        bodies = Graph((), (), (listed,)), scope.graph((), builder.inline(lookup, ()))
    branch = make.convert(builder, order.is_permuted, np.int32)
    return builder.add(ops.Cond(bodies=bodies), [branch], [listed.type])[0]


def _lookup(listed: Tensor, numbers: Tensor, place: Place, context: Context) -> Graph:
    """Computes `numbers[listed]`. The first and the last particle keep their numbers, and so do all markers."""
    builder = Builder(context.scale)
    builder.place = place._replace(name="")
    first, last = (make.scalar(builder, end, listed.dtype) for end in (0, numbers.size - 1))
    inside = make.apply(builder, "min", make.apply(builder, "max", listed, first), last)
    found = make.take(builder, numbers, [make.convert(builder, inside, numbers.dtype)], [None], listed.shape)
    is_marker = make.apply(builder, "ne", inside, listed)
    old = make.where(builder, is_marker, listed, make.convert(builder, found, listed.dtype))
    return builder.scopes[0].graph((), [old])
