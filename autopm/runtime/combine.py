"""The ways to combine values, within a device and between devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import on_bits, position
from planner.sharding.mesh import Axes, ProcessMesh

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
# Up to this many elements, every device may as well hold everyone's share.
GATHERABLE = 1024


def identity(how: str, dtype: Any) -> np.ndarray:
    """The value that changes nothing."""
    inexact, is_complex = jnp.issubdtype(dtype, jnp.inexact), jnp.issubdtype(dtype, jnp.complexfloating)
    value: Any
    if how == "and":
        return ~np.zeros((), dtype)
    if how not in ("max", "min"):
        value = 1 if how == "prod" else 0
    elif inexact:
        value = -np.inf if how == "max" else np.inf
        value = complex(value, value) if is_complex else value
    elif dtype == np.bool_:
        value = how == "min"
    else:
        value = jnp.iinfo(dtype).min if how == "max" else jnp.iinfo(dtype).max
    return np.asarray(value, dtype)


def scatter(flat: Array, offsets: Array, values: Array, how: str) -> Array:
    """Offsets out of range are dropped. Those of a "set" are all different."""
    if flat.dtype == np.complex128 and how in ("sum", "set"):
        return by_parts(lambda grid, part: scatter(grid, offsets, part, how), flat, values)
    return getattr(flat.at[offsets], SCATTER[how])(values, mode="drop", wrap_negative_indices=False)


def by_parts(fn: Callable[[Array, Array], Array], grid: Array, values: Array) -> Array:
    """A GPU has no atomics of 128 bits, so XLA would scatter such numbers one after another."""
    return lax.complex(fn(grid.real, values.real), fn(grid.imag, values.imag))


def gather(flat: Array, offsets: Array) -> Array:
    """Offsets out of range read some element: XLA clamps them."""
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(flat, lax.expand_dims(offsets, [offsets.ndim]), numbers, (1,), mode="promise_in_bounds")


def all_reduce(block: Array, how: str, mesh: ProcessMesh, axes: Axes) -> Array:
    """Every device gets the same bits. `select` passes on the one value among zeros that each place has."""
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
    if block.size <= GATHERABLE:
        return lax.reduce(lax.all_gather(block, names), start, BINARY[how], (0,))

    def include(device: Array, total: Array) -> Array:
        return BINARY[how](total, from_device(block, device, mesh, axes))

    return lax.fori_loop(0, mesh.parts(axes), include, jnp.full_like(block, start))


def from_device(block: Array, device: Array | int, mesh: ProcessMesh, axes: Axes) -> Array:
    """One device's block, on all the devices along `axes`."""

    def broadcast(data: Array) -> Array:
        return _select(jnp.where(position(mesh, axes) == device, data, jnp.zeros_like(data)), mesh.names(axes))

    return on_bits(broadcast, [block])


def everywhere_max(count: Array, mesh: ProcessMesh) -> Array:
    """A trip count that all devices agree on, as any loop around a collective needs."""
    return lax.pmax(count, mesh.names(mesh.live_axes))


def _select(block: Array, names: tuple[str, ...]) -> Array:
    # Summing the bits keeps -0, NaN and subnormal numbers as they are.
    if jnp.issubdtype(block.dtype, jnp.complexfloating):
        return lax.complex(*_select(jnp.stack([block.real, block.imag]), names))
    if block.dtype == np.bool_:
        return lax.psum(block.astype(np.uint8), names).astype(bool)
    bits = lax.bitcast_convert_type(block, np.dtype(f"uint{8 * block.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(bits, names), block.dtype)


def _extreme(block: Array, collective: Callable[..., Array], how: str, names: tuple[str, ...]) -> Array:
    if not jnp.issubdtype(block.dtype, jnp.floating):
        return collective(block, names)
    # The collective drops NaN, so a flag travels beside each value.
    flag = jnp.isnan(block).astype(block.dtype) * (1 if how == "max" else -1)
    value, flag = collective(jnp.stack([block, flag]), names)
    return jnp.where(flag != 0, np.asarray(np.nan, block.dtype), value)
