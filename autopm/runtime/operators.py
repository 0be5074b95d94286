"""The distributed implementations of users' operators, and what they are told of their blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from autopm import compat
from autopm.meshes import partition_spec
from autopm.runtime.blocks import position
from autopm.settings import Settings
from planner.comm.halo import OperatorHalo, OperatorHalos
from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes

Widths = int | tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """One device's part of an operator's first operand; `operands` and `results` have those of all its arrays.

    Attributes:
        shape: Of the whole array.
        local_shape: Of every device's block, with padding and without halo.
        offset: The global index of the block's first element. Traced in a sharded operator, as is `extent`.
        extent: How many elements along each dimension are not padding.
        halo: The cells on either side of each dimension.
        sharding: The whole array's.
        axis_names: The mesh axes that split the array, for collectives such as `lax.psum`.
    """

    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    offset: tuple[Any, ...]
    extent: tuple[Any, ...]
    halo: tuple[int, ...]
    sharding: NamedSharding
    axis_names: tuple[str, ...]
    operands: tuple[Block, ...] = field(default=(), repr=False)
    results: tuple[Block, ...] = field(default=(), repr=False)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where the block lies in the whole array."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.extent))


@dataclass(frozen=True, eq=False)
class Implementation:
    """A distributed implementation as it was declared. `kind` is sharded_operator, host_operator or global."""

    kind: str
    name: str
    fn: Callable[..., Any]
    in_specs: Any = None
    out_specs: Any = None
    derive: Callable[[PartitionSpec], Any] | None = None
    halo: Mapping[int, Widths] = field(default_factory=dict)
    fold: Mapping[int, Widths] = field(default_factory=dict)
    periodic: bool = True
    uneven: bool = False
    prolog: Callable[..., Any] | None = None
    epilog: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class Use:
    """An implementation at one place in a program. `weak` marks the operands that are weakly typed."""

    implementation: Implementation
    static: Mapping[str, Any]
    halos: OperatorHalos
    weak: tuple[bool, ...]
    settings: Settings

    def block(self, inputs: Sequence[Layout], outputs: Sequence[Layout], device: int | None = None) -> Block:
        """As a given `device` sees it, or else as the one that runs the traced code does."""

        def describe(layout: Layout, halo: OperatorHalo) -> Block:
            mesh, lowest = layout.mesh, jnp.minimum if device is None else min

            def place(axes: Axes) -> Any:
                return position(mesh, axes) if device is None else mesh.position(device, axes)

            offset, extent = [], []
            for dim, (size, local) in enumerate(zip(layout.shape, layout.local_shape)):
                start, is_padded = place(layout.axes_of(dim)) * local, layout.is_padded(dim)
                offset.append(lowest(start, size) if is_padded else start)
                extent.append(lowest(size - offset[-1], local) if is_padded else local)
            sharding = NamedSharding(self.settings.devices, partition_spec(layout))
            where = tuple(offset), tuple(extent), halo.widths, sharding, mesh.names(layout.axes)
            return Block(layout.shape, layout.local_shape, *where)

        operands = tuple(map(describe, inputs, self.halos.operands))
        return replace(operands[0], operands=operands, results=tuple(map(describe, outputs, self.halos.results)))

    def call(self, first: Any, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(map(compat.with_weak_type, arrays, self.weak))
        results = jax.tree.leaves(self.implementation.fn(first, *arrays, **self.static))
        return [compat.with_weak_type(jnp.asarray(result), False) for result in results]

    def on_whole_arrays(self, *arrays: Array) -> list[Array]:
        with compat.mesh_context(self.settings.abstract_mesh):
            return self.call(self.settings.devices, arrays)

    def returned(
        self, dtypes: Sequence[Any], inputs: Sequence[Layout], outputs: Sequence[Layout]
    ) -> list[ShapeDtypeStruct]:
        """The types of what a sharded implementation returns in these layouts."""
        found: list[ShapeDtypeStruct] = []

        def traced(*blocks: Array) -> None:
            found.extend(
                ShapeDtypeStruct(x.shape, x.dtype) for x in self.call(self.block(inputs, outputs), blocks)
            )

        shapes = (halo.around(layout.local_shape) for halo, layout in zip(self.halos.operands, inputs))
        mesh, anywhere = self.settings.abstract_mesh, PartitionSpec()
        on_each = jax.shard_map(traced, mesh=mesh, in_specs=anywhere, out_specs=None, check_vma=False)
        jax.eval_shape(on_each, *map(ShapeDtypeStruct, shapes, dtypes))
        return found
