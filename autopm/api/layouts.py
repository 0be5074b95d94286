"""The public `Layout`: the planner's layout, with conversions to and from `PartitionSpec`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from autopm import meshes
from planner.sharding import layout as internal
from planner.sharding.mesh import Axes


class Layout(internal.Layout):
    """Describes which elements of an array each device holds. Devices are numbered in row-major order of the mesh.

    See `local_shape`, `dims_mapping`, `slices(device)` and `replica_id(device)`.
    """

    @classmethod
    def from_partition_spec(cls, mesh: meshes.AnyMesh, shape: Sequence[int], spec: PartitionSpec) -> Layout:
        """Returns the layout of an array of this shape.

        If the mesh axes do not divide a dimension, its blocks have ⌈size/devices⌉ elements.
        """
        grid, sizes = meshes.resolve(mesh, "auto")[0].mesh, tuple(map(operator.index, shape))
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"spec must be a jax.sharding.PartitionSpec, such as P('x', 'y'), not {spec!r:.80}.")
        if min(sizes, default=0) < 0:
            raise ValueError(f"A shape has no negative sizes, unlike {sizes}.")
        if len(spec) > len(sizes):
            raise ValueError(f"{spec} has {len(spec)} entries, but shape {sizes} has {len(sizes)} dimensions.")
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        names = [name for entry in entries for name in entry if name is not None]
        for name in names:
            if name not in grid.axis_names:
                raise ValueError(f"{spec} names {name!r}, which is not an axis of the mesh {grid}.")
            if names.count(name) > 1:
                raise ValueError(f"{spec} uses mesh axis {name!r} twice. An axis can split only one dimension.")
        axes: tuple[Axes, ...] = meshes.spec_axes(spec, grid)
        return public(internal.Layout.blocks(grid, sizes, axes))

    def to_partition_spec(self) -> PartitionSpec:
        """Returns the equivalent `PartitionSpec`. Mesh axes of length one shard nothing, so they are left out."""
        if self.partial:
            raise ValueError(f"Layout {self} still awaits a {self.reduction}, so it has no PartitionSpec.")
        for dim in range(len(self.shape)):
            if not self.is_blocked(dim):
                raise ValueError(
                    f"Layout {self} has no PartitionSpec: dimension {dim} is not cut into contiguous blocks. "
                    "layout.slices(device) gives what each device holds."
                )
        return meshes.partition_spec(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, internal.Layout) and _values(self) == _values(other)

    __hash__ = internal.Layout.__hash__

    def __repr__(self) -> str:
        return f"<Layout {self} of {self.shape} on mesh {self.mesh}>"


_values = operator.attrgetter(*(field.name for field in dataclasses.fields(internal.Layout)))


def public(layout: internal.Layout) -> Layout:
    """Converts one of the planner's layouts to the public class."""
    return Layout(*_values(layout))
