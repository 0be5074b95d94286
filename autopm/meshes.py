"""Converts meshes and shardings between JAX's classes and the planner's, and validates related options."""

from __future__ import annotations

import itertools
import operator
import re
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from planner.sharding.layout import Layout, Shape
from planner.sharding.mesh import Axes, ProcessMesh
from planner.sharding.target import HaloWidths, Target

AnyMesh = Mesh | AbstractMesh | ProcessMesh | NamedSharding
# The cost of a byte along a mesh axis that crosses processes or hosts, relative to an axis inside one process.
BETWEEN_PROCESSES = 2.0
BETWEEN_HOSTS = 8.0


def resolve(mesh: AnyMesh, halo: HaloWidths) -> tuple[Target, Mesh | AbstractMesh]:
    """Returns the planner's description of a mesh, and the same mesh for JAX with Auto axes."""
    if isinstance(mesh, NamedSharding):
        target, devices = resolve(mesh.mesh, halo)
        return Target(target.mesh, halo, spec_axes(mesh.spec, target.mesh)), devices
    if isinstance(mesh, ProcessMesh):
        return Target(mesh, halo), AbstractMesh(mesh.shape, mesh.axis_names, (AxisType.Auto,) * mesh.ndim)
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, AbstractMesh or NamedSharding, or an autopm.ProcessMesh, "
            f"not {mesh!r:.80}. For example: autopm.cluster_mesh()."
        )
    if not mesh.axis_names:
        raise ValueError("The mesh has no axes. Make one with autopm.cluster_mesh(), for example.")
    if isinstance(mesh, AbstractMesh):
        return resolve(ProcessMesh(mesh.axis_sizes, mesh.axis_names), halo)
    if len(set(mesh.devices.flat)) != mesh.size:
        raise ValueError("The mesh lists a device twice. Give each place in the mesh a device of its own.")
    auto = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)
    return Target(ProcessMesh(mesh.devices.shape, mesh.axis_names, link_costs(mesh.devices)), halo), auto


def link_costs(devices: np.ndarray) -> list[float]:
    """Returns the relative cost of a byte along each axis of an array of devices.

    JAX gives the same `slice_index` to the GPUs of one host or NVLink domain, and to the TPUs of one slice.
    """
    processes = np.vectorize(lambda device: device.process_index)(devices)
    hosts = np.vectorize(lambda device: getattr(device, "slice_index", None) or 0)(devices)

    def cost(axis: int) -> float:
        if np.diff(hosts, axis=axis).any():
            return BETWEEN_HOSTS
        return BETWEEN_PROCESSES if np.diff(processes, axis=axis).any() else 1.0

    return [cost(axis) for axis in range(devices.ndim)]


def checked_halo(halo: Any) -> HaloWidths:
    if isinstance(halo, str) and halo == "auto":
        return halo
    several = isinstance(halo, tuple | list) or (isinstance(halo, np.ndarray) and halo.ndim == 1)
    advice = f"halo is 'auto', a number of cells, or one such number for each grid dimension, not {halo!r}."
    try:
        widths = tuple(map(operator.index, halo if several else [halo]))
    except TypeError:
        raise (ValueError if isinstance(halo, str) else TypeError)(advice) from None
    if not widths or min(widths) < 0 or isinstance(halo, bool):
        raise ValueError(advice)
    return widths if several else widths[0]


def checked_reach(reach: Any) -> float | None:
    if reach is None:
        return None
    advice = f"reach is the rms displacement along an axis, a number of cells such as 25, not {reach!r:.80}."
    if isinstance(reach, bool) or not hasattr(reach, "__float__") or np.ndim(reach):
        raise TypeError(advice)
    if not 0 <= float(reach) < np.inf:
        raise ValueError(advice)
    return float(reach)


def checked_bytes(amount: float | str) -> float:
    """Parses a memory limit. "GB" and "G" are powers of 1,000, and "GiB" is a power of 1,024."""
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


def spec_axes(spec: PartitionSpec, mesh: ProcessMesh) -> tuple[Axes, ...]:
    """Returns the numbers of the mesh axes that shard each dimension."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return tuple(
        tuple(mesh.axis_names.index(name) for name in names if name in mesh.axis_names) for names in entries
    )


def padded_shape(layout: Layout) -> Shape:
    """Returns the shape of the array that the devices' blocks form side by side, padding included."""
    return tuple(size * layout.mesh.parts(layout.axes_of(dim)) for dim, size in enumerate(layout.local_shape))


def outside_spec(layout: Layout) -> PartitionSpec:
    """Returns the spec that a tensor has as a `jax.Array`, outside the program.

    A `jax.Array` must have equal blocks, so each dimension keeps only those of its mesh axes that divide it.
    """
    mesh = layout.mesh

    def dividing(size: int, axes: Axes) -> Axes:
        subsets = (some for count in range(len(axes), -1, -1) for some in itertools.combinations(axes, count))
        return max((some for some in subsets if size % mesh.parts(some) == 0), key=mesh.parts)

    axes = [dividing(size, layout.axes_of(dim)) for dim, size in enumerate(layout.shape)]
    return partition_spec(layout if layout.is_even else Layout.blocks(mesh, layout.shape, axes))


def partition_spec(layout: Layout) -> PartitionSpec:
    """Returns the spec of the array that the blocks form side by side.

    For an even layout, that is the tensor itself.
    """
    names = [layout.mesh.names(layout.axes_of(dim)) for dim in range(len(layout.shape))]
    while names and not names[-1]:
        names.pop()
    return PartitionSpec(*(own if len(own) > 1 else own[0] if own else None for own in names))
