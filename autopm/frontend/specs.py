"""Parses a user's spec into a layout, or into findings that say what is wrong with it.

A spec is a dims-mapping, a list of axis names, or a `PartitionSpec`.
"""

from __future__ import annotations

import difflib
import inspect
import reprlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from autopm.frontend.sources import best_source
from planner.ir.findings import Finding
from planner.ir.tensor import Source
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh

# The code of a finding, what is wrong, and the remedy.
Fault = tuple[str, str, str]
_FORMS = "Write a dims-mapping such as [0, 1, -1], axis names such as ['x', 'y', None], or a PartitionSpec."
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = _BRIEF.maxtuple = 12
_BRIEF.maxother = 80


def caller() -> Source:
    """Returns the line of the user's code that called autopm."""
    frames = traceback.walk_stack(inspect.currentframe())
    return best_source(((f.f_code.co_filename, line.__int__) for f, line in frames if line), Source())


def parse_spec(
    spec: Any, shape: Sequence[int], mesh: ProcessMesh, what: str, source: Source
) -> tuple[Layout | None, list[Finding]]:
    """Returns the layout and no findings, or `None` and every error. A spec of `None` gives neither.

    `what` names the annotation in messages. As in JAX, a `PartitionSpec` may have fewer entries than dimensions.
    """
    if spec is None:
        return None, []
    if isinstance(spec, NamedSharding):
        if errors := mesh_errors(spec.mesh, mesh, what, source):
            return None, errors
        spec = spec.spec
    entries = _entries(spec)
    if entries is None:
        faults = [("spec-type", "is not a spec.", _FORMS)]
    else:
        if isinstance(spec, PartitionSpec):
            entries += [None] * (len(shape) - len(entries))
        axes = [[_axis(item, mesh) for item in _items(entry)] for entry in entries]
        valid = [tuple(axis for axis in own if isinstance(axis, int)) for own in axes]
        faults = [
            *_rank_faults(len(entries), shape),
            *(fault for own in axes for fault in own if not isinstance(fault, int)),
            *_repeats(entries, valid, mesh),
        ]
        if not faults:
            return Layout.blocks(mesh, shape, valid), []
    subject = f"The spec {shown(spec)} of {what}"
    return None, [Finding("error", code, source, f"{subject} {text}", remedy) for code, text, remedy in faults]


def mesh_errors(given: Any, mesh: ProcessMesh, what: str, source: Source) -> list[Finding]:
    """Returns an error if the `given` mesh differs from the program's mesh in its axis names or sizes."""
    if given is None:
        return []
    if isinstance(given, Mesh | AbstractMesh | ProcessMesh):
        sizes = given.shape if isinstance(given, ProcessMesh) else given.axis_sizes
        if (tuple(sizes), tuple(given.axis_names)) == (mesh.shape, mesh.axis_names):
            return []
        other = "(" + ", ".join(f"{name}={size}" for name, size in zip(given.axis_names, sizes)) + ")"
    else:
        other = f"{shown(given)}, which is no mesh"
    message = f"The mesh of {what} is {other}, but the program runs on {mesh}."
    return [Finding("error", "other-mesh", source, message, "Give the program's mesh, or none.")]


def unconstrained(spec: Any) -> list[int]:
    """Returns the dimensions that a spec leaves to the planner."""
    entries = _entries(spec.spec if isinstance(spec, NamedSharding) else spec) or []
    return [dim for dim, entry in enumerate(entries) if entry is PartitionSpec.UNCONSTRAINED]


def shown(spec: Any) -> str:
    """Formats a spec for a message, and abbreviates it if it is long."""
    spec = spec.spec if isinstance(spec, NamedSharding) else spec
    return f"P({', '.join(map(_BRIEF.repr, spec))})" if isinstance(spec, PartitionSpec) else _BRIEF.repr(spec)


def _entries(spec: Any) -> list[Any] | None:
    if isinstance(spec, np.ndarray) and spec.ndim == 1:
        return spec.tolist()
    return list(spec) if isinstance(spec, list | tuple | PartitionSpec) else None


def _is_number(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _items(entry: Any) -> Sequence[Any]:
    """Returns the mesh axes that one entry of a spec names, the most significant first."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED or (_is_number(entry) and entry == -1):
        return ()
    return entry if isinstance(entry, list | tuple) else (entry,)


def _axis(item: Any, mesh: ProcessMesh) -> int | Fault:
    """Returns the number of the mesh axis that `item` names, or what is wrong with it."""
    if isinstance(item, str):
        if item in mesh.axis_names:
            return mesh.axis_names.index(item)
        by_name = {str(name).lower(): name for name in mesh.axis_names}
        nearest = max(by_name, key=lambda name: difflib.SequenceMatcher(None, name, item[:80].lower()).ratio())
        remedy = f"The mesh is {mesh}: did you mean {by_name[nearest]!r}?"
        return "unknown-axis", f"names the axis {shown(item)}, which the mesh does not have.", remedy
    if not _is_number(item):
        remedy = "An entry is the number or name of a mesh axis, a tuple of these, or -1 or None for no split."
        return "entry-type", f"has the entry {shown(item)}, of type {type(item).__name__}.", remedy
    if 0 <= item < mesh.ndim:
        return int(item)
    numbers = ", ".join(f"{axis} for {name!r}" for axis, name in enumerate(mesh.axis_names))
    remedy = f"Use {numbers}, or -1 alone for no split."
    return "entry-range", f"has the entry {item}, which is no axis of the mesh {mesh}.", remedy


def _rank_faults(count: int, shape: Sequence[int]) -> Iterator[Fault]:
    if count != len(shape):
        text = f"has length {count}, but the tensor of shape {tuple(shape)} has rank {len(shape)}."
        yield "spec-rank", text, "Give one entry for each dimension, with -1 or None where it is not split."


def _repeats(entries: Sequence[Any], axes: Sequence[Sequence[int]], mesh: ProcessMesh) -> Iterator[Fault]:
    for axis, name in enumerate(mesh.axis_names):
        dims = [dim for dim, own in enumerate(axes) for each in own if each == axis]
        if len(dims) > 1:
            places = " and ".join(map(str, dict.fromkeys(dims)))
            where = f"for dimensions {places}" if len(set(dims)) > 1 else f"twice for dimension {places}"
            remedy = f"An axis can split only one dimension. The mesh is {mesh}: did you mean "
            yield (
                "axis-twice",
                f"uses mesh axis {axis} ({name!r}) {where}.",
                f"{remedy}{_corrected(entries, axes, mesh)}?",
            )


def _corrected(entries: Sequence[Any], axes: Sequence[Sequence[int]], mesh: ProcessMesh) -> list[Any]:
    """Returns a spec to suggest, in which each repeated axis is replaced by an unused one or else dropped."""
    spare = [axis for axis in range(mesh.ndim) if not any(axis in own for own in axes)]
    named = any(isinstance(item, str) for entry in entries for item in _items(entry))
    used: list[int] = []
    corrected = []
    for own in axes:
        first = len(used)
        for axis in own:
            if axis not in used or spare:
                used.append(spare.pop(0) if axis in used else axis)
        entry = mesh.names(used[first:]) if named else tuple(used[first:])
        corrected.append(entry if len(entry) > 1 else entry[0] if entry else None if named else -1)
    return corrected
