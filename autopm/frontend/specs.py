"""From what a user wrote, a dims-mapping, axis names or a `PartitionSpec`, to a layout or to findings."""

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

# A code, what is wrong, and the remedy.
Fault = tuple[str, str, str]
_FORMS = "Write a dims-mapping such as [0, 1, -1], axis names such as ['x', 'y', None], or a PartitionSpec."
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = _BRIEF.maxtuple = 12
_BRIEF.maxother = 80


def caller() -> Source:
    """The user's line from which autopm has been called."""
    frames = traceback.walk_stack(inspect.currentframe())
    return best_source(((f.f_code.co_filename, line.__int__) for f, line in frames if line), Source())


def parse_spec(
    spec: Any, shape: Sequence[int], mesh: ProcessMesh, what: str, source: Source
) -> tuple[Layout | None, list[Finding]]:
    """The layout, or `None` and every error; a spec of `None` gives neither.

    `what` names the annotation, as the subject of a sentence. A `PartitionSpec` may be short, as in JAX.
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
        sound = [tuple(axis for axis in own if isinstance(axis, int)) for own in axes]
        faults = [
            *_rank_faults(len(entries), shape),
            *(fault for own in axes for fault in own if not isinstance(fault, int)),
            *_repeats(entries, sound, mesh),
        ]
        if not faults:
            return Layout.blocks(mesh, shape, sound), []
    subject = f"The spec {shown(spec)} of {what}"
    return None, [Finding("error", code, source, f"{subject} {text}", remedy) for code, text, remedy in faults]


def mesh_errors(given: Any, mesh: ProcessMesh, what: str, source: Source) -> list[Finding]:
    """Meshes are told apart by their axis names and sizes."""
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
    """The dimensions that a spec leaves to the planner."""
    entries = _entries(spec.spec if isinstance(spec, NamedSharding) else spec) or []
    return [dim for dim, entry in enumerate(entries) if entry is PartitionSpec.UNCONSTRAINED]


def shown(spec: Any) -> str:
    spec = spec.spec if isinstance(spec, NamedSharding) else spec
    return f"P({', '.join(map(_BRIEF.repr, spec))})" if isinstance(spec, PartitionSpec) else _BRIEF.repr(spec)


def _entries(spec: Any) -> list[Any] | None:
    if isinstance(spec, np.ndarray) and spec.ndim == 1:
        return spec.tolist()
    return list(spec) if isinstance(spec, list | tuple | PartitionSpec) else None


def _is_number(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _items(entry: Any) -> Sequence[Any]:
    """The mesh axes that an entry names, the most significant first."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED or (_is_number(entry) and entry == -1):
        return ()
    return entry if isinstance(entry, list | tuple) else (entry,)


def _axis(item: Any, mesh: ProcessMesh) -> int | Fault:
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
                f"{remedy}{_mended(entries, axes, mesh)}?",
            )


def _mended(entries: Sequence[Any], axes: Sequence[Sequence[int]], mesh: ProcessMesh) -> list[Any]:
    """The spec with each repeated axis replaced by an unused one, while there are any."""
    spare = [axis for axis in range(mesh.ndim) if not any(axis in own for own in axes)]
    named = any(isinstance(item, str) for entry in entries for item in _items(entry))
    used: list[int] = []
    mended = []
    for own in axes:
        first = len(used)
        for axis in own:
            if axis not in used or spare:
                used.append(spare.pop(0) if axis in used else axis)
        entry = mesh.names(used[first:]) if named else tuple(used[first:])
        mended.append(entry if len(entry) > 1 else entry[0] if entry else None if named else -1)
    return mended
