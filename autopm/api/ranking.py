"""`rank_meshes`, which compares the shapes that a mesh of a given number of devices could have."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from autopm.api.parallel import on_mesh, settings_of
from autopm.api.plans import Plan
from autopm.driver import review
from autopm.driver.calls import parameters
from autopm.meshes import checked_bytes
from planner.sharding.mesh import MAX_DEVICES, ProcessMesh
from planner.words import in_bytes, table


class MeshOption(NamedTuple):
    """One shape of mesh, and how the program would do on it.

    Attributes:
        mesh: The mesh.
        cost: The planner's cost, or the estimated time if the hardware is known, relative to the cheapest shape.
        fits: Whether the plan is within the memory limit.
        plan: The plan on this mesh.
    """

    mesh: ProcessMesh
    cost: float
    fits: bool
    plan: Plan


class Ranking(tuple[MeshOption, ...]):
    """The options in order: those that fit come first, and within each group the cheapest comes first."""

    def __str__(self) -> str:
        rows = [
            (
                "x".join(map(str, mesh.shape)),
                f"{cost:,.2f}",
                in_bytes(plan.peak_bytes),
                in_bytes(plan.moved_bytes),
                "yes" if fits else "no",
                "replicates" if any(op.replicates for op in plan.ops) else "",
            )
            for mesh, cost, fits, plan in self
        ]
        return "\n".join(table([("mesh", "cost", "a device", "moved a call", "fits", ""), *rows], right=(1, 2, 3)))

    __repr__ = __str__


def rank_meshes(
    fn: Callable[..., Any], devices: int, /, *args: Any, memory_limit: float | str | None = None, **kwargs: Any
) -> Ranking:
    """Plans `fn(*args, **kwargs)` on every mesh ("x", "y") of `devices` devices. Print the result for a table.

    `fn` is a plain function, or a parallel function whose options are kept. `memory_limit` is for one device, in
    bytes or as a string such as "80GiB".

    The arguments that a parallel or jitted `fn` donates are taken into account, and so are the keywords
    `donate_argnums` and `donate_argnames`. Shapes are ranked by estimated time if the hardware is known. It comes
    from the keyword `hardware`, unless `fn` has a parameter of that name, or else from the mesh of a parallel
    `fn`.
    """
    own = settings_of(fn)
    limit = (own and own.memory_limit) if memory_limit is None else checked_bytes(memory_limit)
    hardware = None if any(each.name == "hardware" for each in parameters(fn)) else kwargs.pop("hardware", None)
    hardware = (own and own.mesh.hardware) if hardware is None else hardware
    changes: dict[str, Any] = {"strict": False, "memory_limit": limit, "insists": False}
    changes |= {name: kwargs.pop(name) for name in ("donate_argnums", "donate_argnames") if name in kwargs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", review.PlanWarning)  # Each plan lists its own findings.
        plans = [on_mesh(fn, mesh, **changes).plan(*args, **kwargs) for mesh in shapes_for(devices, hardware)]
    costs = [plan.cost if plan.seconds is None else plan.seconds for plan in plans]
    options = (
        MeshOption(plan.mesh, cost / (min(costs) or 1.0), plan.peak_bytes <= (limit or math.inf), plan)
        for plan, cost in zip(plans, costs)
    )
    return Ranking(sorted(options, key=lambda option: (not option.fits, round(option.cost, 6))))


def shapes_for(devices: int, hardware: Any = None) -> list[ProcessMesh]:
    """Returns every two-dimensional mesh of this many devices, the most nearly square first."""
    if isinstance(devices, bool) or not hasattr(devices, "__index__"):
        raise TypeError(f"devices is a number of devices, such as 64, not {devices!r:.80}.")
    count = operator.index(devices)
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"The number of devices must be from 1 to the limit of {MAX_DEVICES:,}, not {count:,}.")
    sides = [side for side in range(math.isqrt(count), 0, -1) if count % side == 0]
    shapes = (shape for side in sides for shape in ((count // side, side), (side, count // side)))
    return [ProcessMesh(shape, hardware=hardware) for shape in dict.fromkeys(shapes)]
