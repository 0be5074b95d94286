"""Rules for a `shard_map` that the user wrote over one device.

Its body is inlined. Its collectives have no other device to exchange data with, so they become local ops.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from autopm.frontend.builder import Builder
from autopm.frontend.importer import inline
from autopm.frontend.registry import Equation, rule
from planner.ir import make
from planner.ir.tensor import Tensor

REDUCTIONS = {"psum": "sum", "psum_invariant": "sum", "pmax": "max", "pmin": "min"}
MOVES = ("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter", "pbroadcast", "pvary")
HOW = "local, inside a `shard_map` over one device"


@rule("shard_map", how="inlined if it is over one device, and otherwise refused", always=True)
def shard_map(builder: Builder, equation: Equation) -> list[Tensor]:
    mesh, before = equation.params["mesh"], builder.lone_axes
    if mesh.size > 1:
        raise NotImplementedError(
            f"{builder.source}: this shard_map is over {mesh.size} devices, but autopm distributes a function "
            "that is written for one. Give it a mesh of one device, or make its body an autopm.Operator."
        )
    builder.lone_axes = (*before, *mesh.axis_names)
    results = inline(builder, equation.params["jaxpr"], equation.inputs)
    builder.lone_axes = before
    return results


def _positional_axes(builder: Builder, equation: Equation) -> list[int]:
    """The axes of a collective that are array dimensions, as under `vmap`.

    Raises `NotImplementedError` if one of its named axes is not that of an enclosing one-device `shard_map`.
    """
    given = equation.params.get("axes", equation.params.get("axis_name"))
    axes: Sequence[Hashable] = given if isinstance(given, tuple | list) else [given]
    if unbound := [axis for axis in axes if not isinstance(axis, int) and axis not in builder.lone_axes]:
        raise NotImplementedError(
            f"{builder.source}: {equation.primitive.name} is over the axis {unbound[0]!r}, which is bound "
            "outside the parallel function by something other than vmap. Move that inside the function."
        )
    return sorted(axis for axis in axes if isinstance(axis, int))


@rule(*REDUCTIONS, how=HOW, always=True)
def reduction(builder: Builder, equation: Equation) -> list[Tensor]:
    axes, how = _positional_axes(builder, equation), REDUCTIONS[equation.primitive.name]
    return [make.reduce(builder, x, axes, how) for x in equation.inputs]


@rule(*MOVES, how=HOW, always=True)
def move(builder: Builder, equation: Equation) -> list[Tensor]:
    _positional_axes(builder, equation)
    return [make.reshape(builder, x, shape) for x, (shape, _) in zip(equation.inputs, equation.results)]


@rule("ppermute", "axis_index", how=HOW, always=True)
def permute_or_index(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """The only device has index 0. A `ppermute` sends to that device itself, or else gives zeros."""
    _positional_axes(builder, equation)
    return (
        equation.inputs
        if equation.params.get("perm")
        else [make.full(builder, 0, each) for each in equation.results]
    )
