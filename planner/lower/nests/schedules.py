"""Carries each ghost exchange's schedule through the loops around it.

An iteration then starts by fetching the pages that the one before it needed, and usually misses none. A schedule
is only a hint: if the indices have changed, rows miss pages and ask for them as they would without one.
"""

from __future__ import annotations

from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.ir.tensor import Tensor
from planner.lower.nests.ghosts import GhostNest
from planner.lower.nests.paged import FLAG
from planner.sharding.layout import Layout


class _Schedule(NamedTuple):
    """A schedule that some ops read, although nothing defines it yet, and the one that they leave."""

    before: Tensor
    after: Tensor


def with_schedules(graph: Graph) -> Graph:
    return _threaded(graph, in_loop=False)[0]


def _threaded(graph: Graph, in_loop: bool) -> tuple[Graph, list[_Schedule]]:
    """Returns the graph, and the schedules that the loop around it has to carry."""
    threaded: list[Op] = []
    schedules: list[_Schedule] = []
    for op in graph.ops:
        own: list[_Schedule] = []
        if isinstance(op, GhostNest) and in_loop:
            op, own = _nest(op)
        elif isinstance(op, ops.Cond):
            op, own = _cond(op, in_loop)
        elif isinstance(op, ops.Loop):
            op, own = _loop(op)
        if in_loop:
            schedules += own
        else:
            threaded += [on_behalf_of(op, ops.Identity("sum"), [], [each.before]) for each in own]
        threaded.append(op)
    return Graph(graph.inputs, tuple(threaded), graph.outputs), schedules


def _like(tensor: Tensor) -> Tensor:
    return placed_like(tensor, tensor.layout)


def _nest(nest: GhostNest) -> tuple[Op, list[_Schedule]]:
    mesh, pages = nest.inputs[0].layout.mesh, sum(each.pages for each in nest.pagings.values())
    layout = Layout.blocks(mesh, (mesh.size * pages,), [mesh.live_axes])
    before, after = (Tensor(layout.shape, FLAG, layout) for _ in range(2))
    carrying = nest.but(inputs=(*nest.inputs, before), outputs=(*nest.outputs, after), has_schedule=True)
    return carrying, [_Schedule(before, after)]


def _cond(cond: ops.Cond, in_loop: bool) -> tuple[Op, list[_Schedule]]:
    """Each branch passes on the schedules of the other branches."""
    branches = [_threaded(body, in_loop) for body in cond.bodies]
    inner = [each for _, own in branches for each in own]
    bodies = tuple(
        Graph(
            body.inputs, body.ops, (*body.outputs, *(each.after if each in own else each.before for each in inner))
        )
        for body, own in branches
    )
    schedules = [_Schedule(each.before, _like(each.after)) for each in inner]
    return cond.but(bodies=bodies, outputs=(*cond.outputs, *(each.after for each in schedules))), schedules


def _loop(loop: ops.Loop) -> tuple[Op, list[_Schedule]]:
    """The schedules become the last carries."""

    def carrying(tensors: tuple[Tensor, ...], more: list[Tensor]) -> tuple[Tensor, ...]:
        return (*tensors[: loop.carries], *more, *tensors[loop.carries :])

    step, inner = _threaded(loop.bodies[-1], in_loop=True)
    befores, afters = [each.before for each in inner], [each.after for each in inner]
    tests = (
        Graph(carrying(test.inputs, list(map(_like, befores))), test.ops, test.outputs)
        for test in loop.bodies[:-1]
    )
    schedules = [_Schedule(_like(each), _like(each)) for each in befores]
    extended = loop.but(
        inputs=carrying(loop.inputs, [each.before for each in schedules]),
        outputs=carrying(loop.outputs, [each.after for each in schedules]),
        bodies=(*tests, Graph(carrying(step.inputs, befores), step.ops, carrying(step.outputs, afters))),
        carries=loop.carries + len(inner),
    )
    return extended, schedules
