"""Reductions and scatters, within a device and between devices. `how` names the reduction, such as "sum"."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import on_bits, position
from planner.comm.reshard import MAX_GATHERED
from planner.sharding.mesh import Axes, ProcessMesh
from planner.sharding.reductions import identity

BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
SCATTER = {"sum": "add", "prod": "multiply", "max": "max", "min": "min", "set": "set"}


def scatter(flat: Array, offsets: Array, values: Array, how: str) -> Array:
    """Combine values into a flat array, dropping offsets out of range. For "set", no offset may repeat."""
    if flat.dtype == np.complex128 and how in ("sum", "set"):
        return by_parts(lambda grid, part: scatter(grid, offsets, part, how), flat, values)
    return getattr(flat.at[offsets], SCATTER[how])(values, mode="drop", wrap_negative_indices=False)


def by_parts(fn: Callable[[Array, Array], Array], grid: Array, values: Array) -> Array:
    """Apply a scatter to the real and the imaginary parts separately.

    A GPU has no 128-bit atomics, so XLA would scatter complex128 numbers one after another.
    """
    return lax.complex(fn(grid.real, values.real), fn(grid.imag, values.imag))


def gather(flat: Array, offsets: Array) -> Array:
    """Read from a flat array. XLA clamps offsets that are out of range, so those read some other element."""
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(flat, lax.expand_dims(offsets, [offsets.ndim]), numbers, (1,), mode="promise_in_bounds")


def all_reduce(block: Array, how: str, mesh: ProcessMesh, axes: Axes) -> Array:
    """Combine the blocks of the devices along `axes`. Every device gets the same bits.

    With "select", at most one device has a value at each place and the others have zeros. That value is passed on
    exactly.
    """
    names = mesh.names(axes)
    if how == "select":
        return on_bits(lambda data: _select(data, names), [block])
    if how == "sum":
        return lax.psum(block, names)
    if block.dtype == np.bool_ and how != "xor":
        return (lax.pmax if how in ("or", "max") else lax.pmin)(block.astype(np.uint8), names).astype(bool)
    if how in ("max", "min") and not jnp.issubdtype(block.dtype, jnp.complexfloating):
        return _extreme(block, lax.pmax if how == "max" else lax.pmin, how, names)
    start = identity(how, block.dtype)
    if block.size <= MAX_GATHERED:
        return lax.reduce(lax.all_gather(block, names), start, BINARY[how], (0,))

    def include(device: Array, total: Array) -> Array:
        return BINARY[how](total, from_device(block, device, mesh, axes))

    return lax.fori_loop(0, mesh.parts(axes), include, jnp.full_like(block, start))


def from_device(block: Array, device: Array | int, mesh: ProcessMesh, axes: Axes) -> Array:
    """Broadcast one device's block to all the devices along `axes`."""

    def broadcast(data: Array) -> Array:
        return _select(jnp.where(position(mesh, axes) == device, data, jnp.zeros_like(data)), mesh.names(axes))

    return on_bits(broadcast, [block])


def max_over_devices(count: Array, mesh: ProcessMesh) -> Array:
    """Return the maximum over all devices. A loop around a collective needs such an agreed trip count."""
    return lax.pmax(count, mesh.names(mesh.live_axes))


def _select(block: Array, names: tuple[str, ...]) -> Array:
    # Summing the bits as integers keeps -0, NaNs and subnormal numbers as they are.
    if jnp.issubdtype(block.dtype, jnp.complexfloating):
        return lax.complex(*_select(jnp.stack([block.real, block.imag]), names))
    if block.dtype == np.bool_:
        return lax.psum(block.astype(np.uint8), names).astype(bool)
    bits = lax.bitcast_convert_type(block, np.dtype(f"uint{8 * block.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(bits, names), block.dtype)


def _extreme(block: Array, collective: Callable[..., Array], how: str, names: tuple[str, ...]) -> Array:
    if not jnp.issubdtype(block.dtype, jnp.floating):
        return collective(block, names)
    # XLA's pmax and pmin ignore NaN, so a flag for it is reduced along with each value.
    flag = jnp.isnan(block).astype(block.dtype) * (1 if how == "max" else -1)
    value, flag = collective(jnp.stack([block, flag]), names)
    return jnp.where(flag != 0, np.asarray(np.nan, block.dtype), value)
