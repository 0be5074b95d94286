"""Which shape to give a mesh of so many devices."""

from __future__ import annotations

import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from autopm.api import review
from autopm.api.parallel import on_mesh
from autopm.api.plans import Plan
from planner.sharding.mesh import MAX_DEVICES, ProcessMesh
from planner.words import in_bytes, table


class MeshOption(NamedTuple):
    """`cost` is the planner's, as a multiple of the cheapest shape's."""

    mesh: ProcessMesh
    cost: float
    fits: bool
    plan: Plan


class Ranking(tuple[MeshOption, ...]):
    """The shapes that fit come first, each group from cheap to dear."""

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
    """Plans `fn(*args, **kwargs)` on every mesh ("x", "y") of `devices` devices. Print the result.

    `fn` is a plain function, or a parallel one whose options are kept. `memory_limit` is for one
    device, in bytes or as in "80GiB". What a parallel or jitted `fn` donates counts, as do the
    keywords `donate_argnums` and `donate_argnames`.
    """
    limit = math.inf if memory_limit is None else checked_bytes(memory_limit)
    donation = {name: kwargs.pop(name) for name in ("donate_argnums", "donate_argnames") if name in kwargs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", review.PlanWarning)  # each plan has its own findings
        plans = [on_mesh(fn, mesh, strict=False, **donation).plan(*args, **kwargs) for mesh in shapes_for(devices)]
    cheapest = min(plan.cost for plan in plans) or 1.0
    options = (MeshOption(plan.mesh, plan.cost / cheapest, plan.peak_bytes <= limit, plan) for plan in plans)
    return Ranking(sorted(options, key=lambda option: (not option.fits, round(option.cost, 6))))


def shapes_for(devices: int) -> list[ProcessMesh]:
    """The squarest first."""
    if isinstance(devices, bool) or not hasattr(devices, "__index__"):
        raise TypeError(f"devices is a number of devices, such as 64, not {devices!r:.80}.")
    count = operator.index(devices)
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"The number of devices must be from 1 to the limit of {MAX_DEVICES:,}, not {count:,}.")
    sides = [side for side in range(math.isqrt(count), 0, -1) if count % side == 0]
    shapes = (shape for side in sides for shape in ((count // side, side), (side, count // side)))
    return [ProcessMesh(shape) for shape in dict.fromkeys(shapes)]


def checked_bytes(amount: float | str) -> float:
    """GB and G count in thousands, and GiB in 1,024s."""
    count: Any = amount
    if isinstance(amount, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*(?:([kmgtp])(i?))?b?\s*", amount, re.I | re.A)
        power = " kmgtp".index((match[2] or " ").lower()) if match else 0
        count = match and float(match[1]) * (1024 if match[3] else 1000) ** power
    if isinstance(count, bool) or not hasattr(count, "__float__") or not count > 0:
        raise ValueError(
            f"A memory limit is a positive number of bytes, or a size such as 80GiB, not {amount!r:.80}."
        )
    return float(count)
