"""The distributed implementations of users' operators, and what they are told about their blocks."""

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
    """One device's part of an operator's first operand.

    Attributes:
        shape: The shape of the whole array.
        local_shape: The shape of every device's block, including padding but not the halo.
        offset: The global index of the block's first element. In a sharded operator it is traced, and so is
            `extent`.
        extent: For each dimension, how many of the block's elements are not padding.
        halo: For each dimension, the number of cells on either side of the block.
        sharding: The sharding of the whole array.
        axis_names: The mesh axes that split the array, for collectives such as `lax.psum`.
        operands: A `Block` for each of the operator's operands.
        results: A `Block` for each of its results.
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
        """The part of the whole array that the block holds."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.extent))


@dataclass(frozen=True, eq=False)
class Implementation:
    """A distributed implementation of an operator, as the user declared it.

    Attributes:
        kind: "sharded_operator", "host_operator" or "global".
        name: The operator's name in plans and messages.
        fn: The user's function. Its first argument is a `Block`, or the mesh if it is global.
        in_specs: The layouts of its operands.
        out_specs: The layouts of its results.
        derive: In place of those two, a function that returns them for a spec of the first operand.
        halo: The widths of the halos that are filled, by the operand's position.
        fold: The widths of the halos that are folded, by the result's position.
        periodic: Whether the halos wrap around the array.
        uneven: Whether `fn` can handle blocks with padding.
        prolog: A single-device function that is applied to the operands first.
        epilog: A single-device function that is applied to the results afterwards.
    """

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
    """One call of an implementation in a program.

    Attributes:
        implementation: What is called.
        static: The keyword arguments of the call.
        halos: The halo of each operand and each result.
        weak: For each operand, whether it is weakly typed, as a Python scalar is.
        settings: The settings of the parallel function, which include its mesh.
    """

    implementation: Implementation
    static: Mapping[str, Any]
    halos: OperatorHalos
    weak: tuple[bool, ...]
    settings: Settings

    def block(self, inputs: Sequence[Layout], outputs: Sequence[Layout], device: int | None = None) -> Block:
        """Return the `Block` of the given `device`. Without one, it describes whichever device runs the traced
        code.
        """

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
        """Call the user's function. `first` is the `Block` or the mesh."""
        arrays = list(map(compat.with_weak_type, arrays, self.weak))
        results = jax.tree.leaves(self.implementation.fn(first, *arrays, **self.static))
        return [compat.with_weak_type(jnp.asarray(result), False) for result in results]

    def on_whole_arrays(self, *arrays: Array) -> list[Array]:
        with compat.mesh_context(self.settings.abstract_mesh):
            return self.call(self.settings.devices, arrays)

    def returned(
        self, dtypes: Sequence[Any], inputs: Sequence[Layout], outputs: Sequence[Layout]
    ) -> list[ShapeDtypeStruct]:
        """Return the types of the blocks that a sharded implementation gives in these layouts."""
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
