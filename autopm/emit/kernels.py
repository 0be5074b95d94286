"""Runs the distributed implementations of users' operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from autopm import compat
from autopm.meshes import partition_spec
from autopm.rules.registry import lowering
from autopm.runtime import host
from autopm.runtime.blocks import position
from autopm.runtime.margins import Margin, Margins
from autopm.settings import Settings
from planner.graph import Op
from planner.layout import Layout
from planner.mesh import Axes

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
class Kernel:
    """A distributed implementation as it was declared. `kind` is that of its op."""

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
    """A kernel at one place in a program. `weak` marks the operands that are weakly typed."""

    kernel: Kernel
    static: Mapping[str, Any]
    margins: Margins
    weak: tuple[bool, ...]
    settings: Settings

    def block(self, inputs: Sequence[Layout], outputs: Sequence[Layout], device: int | None = None) -> Block:
        """As a given `device` sees it, or else as the one that runs the traced code does."""

        def describe(layout: Layout, margin: Margin) -> Block:
            mesh, lowest = layout.mesh, jnp.minimum if device is None else min

            def place(axes: Axes) -> Any:
                return position(mesh, axes) if device is None else mesh.position(device, axes)

            offset, extent = [], []
            for dim, (size, local) in enumerate(zip(layout.shape, layout.local_shape)):
                start, is_padded = place(layout.axes_of(dim)) * local, layout.is_padded(dim)
                offset.append(lowest(start, size) if is_padded else start)
                extent.append(lowest(size - offset[-1], local) if is_padded else local)
            sharding = NamedSharding(self.settings.devices, partition_spec(layout))
            where = tuple(offset), tuple(extent), margin.widths, sharding, mesh.names(layout.axes)
            return Block(layout.shape, layout.local_shape, *where)

        operands = tuple(map(describe, inputs, self.margins.operands))
        return replace(operands[0], operands=operands, results=tuple(map(describe, outputs, self.margins.results)))

    def call(self, first: Any, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(map(compat.with_weak_type, arrays, self.weak))
        results = jax.tree.leaves(self.kernel.fn(first, *arrays, **self.static))
        return [compat.with_weak_type(jnp.asarray(result), False) for result in results]

    def on_whole_arrays(self, *arrays: Array) -> list[Array]:
        with compat.mesh_context(self.settings.abstract_mesh):
            return self.call(self.settings.devices, arrays)

    def returned(
        self, dtypes: Sequence[Any], inputs: Sequence[Layout], outputs: Sequence[Layout]
    ) -> list[ShapeDtypeStruct]:
        """The types of what a sharded kernel returns in these layouts."""
        found: list[ShapeDtypeStruct] = []

        def traced(*blocks: Array) -> None:
            found.extend(
                ShapeDtypeStruct(x.shape, x.dtype) for x in self.call(self.block(inputs, outputs), blocks)
            )

        shapes = (margin.around(layout.local_shape) for margin, layout in zip(self.margins.operands, inputs))
        mesh, anywhere = self.settings.abstract_mesh, PartitionSpec()
        on_each = jax.shard_map(traced, mesh=mesh, in_specs=anywhere, out_specs=None, check_vma=False)
        jax.eval_shape(on_each, *map(ShapeDtypeStruct, shapes, dtypes))
        return found


def _unpacked(op: Op, blocks: Sequence[Array]) -> tuple[Use, list[Layout], list[Layout], list[Array]]:
    use = op.params["use"]
    inputs = [tensor.layout for tensor in op.inputs[: len(use.weak)]]
    filled = list(map(Margin.fill, use.margins.operands, blocks, inputs))
    return use, inputs, [tensor.layout for tensor in op.outputs], filled


def _wide_types(op: Op, use: Use) -> list[ShapeDtypeStruct]:
    pairs = zip(use.margins.results, op.outputs)
    return [ShapeDtypeStruct(margin.around(tensor.layout.local_shape), tensor.dtype) for margin, tensor in pairs]


@lowering("sharded_operator")
def lower_sharded(op: Op, *blocks: Array) -> list[Array]:
    use, inputs, outputs, filled = _unpacked(op, blocks)
    results = use.call(use.block(inputs, outputs), filled)
    if (got := host.described(results)) != (wanted := host.described(_wide_types(op, use))):
        raise TypeError(f"{op.source}: in layout {inputs[0]}, {op.name} returns {got} but has to return {wanted}.")
    return list(map(Margin.fold, use.margins.results, results, outputs))


@lowering("host_operator")
def lower_on_host(op: Op, status: Array, *blocks: Array) -> tuple[Array, list[Array]]:
    """The host's function never sees padding."""
    use, inputs, outputs, filled = _unpacked(op, blocks)
    types = _wide_types(op, use)

    def on_host(device: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
        block, padded = use.block(inputs, outputs, int(device)), [np.zeros(t.shape, t.dtype) for t in types]
        if all(0 in each.extent for each in (block, *block.results)):
            return padded
        arrays = [
            value.item() if weak and not value.ndim else host.corner(value, margin.around(own.extent))
            for value, weak, margin, own in zip(values, use.weak, use.margins.operands, block.operands)
        ]
        wanted = [
            ShapeDtypeStruct(margin.around(own.extent), kind.dtype)
            for margin, own, kind in zip(use.margins.results, block.results, types)
        ]
        results = host.checked(jax.tree.leaves(use.kernel.fn(block, *arrays, **use.static)), wanted)
        for whole, result in zip(padded, results):
            host.corner(whole, result.shape)[...] = result
        return padded

    axes = {axis for layout in (*inputs, *outputs) for axis in layout.axes}
    label, mesh = f"{op.source}: {op.name}", use.settings.mesh
    status, results = host.call_for_each_block(on_host, label, status, filled, types, mesh, axes)
    return status, list(map(Margin.fold, use.margins.results, results, outputs))


@lowering("global")
def lower_global(op: Op, *arrays: Array) -> list[Array]:
    return op.params["fn"](*arrays)
