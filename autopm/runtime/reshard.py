"""Runs the steps of a reshard on one device's block."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime import blocks
from autopm.runtime.combine import all_reduce, gather
from autopm.runtime.routing import Router, ranks_by_sorting
from planner.comm.reshard import ReshardStep
from planner.sharding.layout import Layout, Split, ceil_div, factors_of

# The number of elements that a device fetches in one iteration, where they must be routed one by one.
ROUTED_AT_ONCE = 2**16


def run_reshard_step(block: Array, step: ReshardStep, is_cpu: bool = False) -> Array:
    """Takes this device's block in the step's source layout, and returns its block in the target layout."""
    if step.kind == "all_reduce":
        return all_reduce(block, step.source.reduction, step.source.mesh, step.axes)
    if not block.size or not step.target.local_size:
        return blocks.on_key_data(lambda data: jnp.zeros(_shape(step.target, data), data.dtype), [block])
    run = {"permute": _permute, "route": _route}.get(step.kind, functools.partial(_change_split, is_cpu=is_cpu))
    return blocks.on_bits(lambda data: run(data, step).reshape(_shape(step.target, data)), [block])


def exchange_pieces(pieces: Sequence[Array], step: ReshardStep) -> list[Array]:
    """An all-to-all of a block that is cut already. XLA's CPU back end then sends the pieces without a copy."""
    received = lax.all_to_all(jnp.concatenate(pieces), step.source.mesh.names(step.axes), 0, 0, tiled=True)
    length = pieces[0].shape[0]
    return [lax.slice_in_dim(received, i * length, (i + 1) * length) for i in range(len(pieces))]


def _shape(layout: Layout, data: Array) -> tuple[int, ...]:
    """The shape of a block in this layout, with the trailing dimensions that the bits of a random key add."""
    return (*layout.local_shape, *data.shape[len(layout.shape) :])


def _change_split(block: Array, step: ReshardStep, is_cpu: bool) -> Array:
    """Removes one split of the layout (an all-gather), adds one (a local slice), or does both (an all-to-all).

    The block is first reshaped so that the digits of both splits are dimensions of their own.
    """
    source, removed, added = step.source, step.removed, step.added
    mesh, names = source.mesh, source.mesh.names(step.axes)
    parts = mesh.parts(step.axes)
    restored = source.with_splits([removed]).splits if removed else ()
    digits = [split for split in source.splits if split not in restored] + [
        split for split in (removed, added) if split
    ]
    shape: list[int] = []
    axis_of = {}
    for dim, extent in enumerate(source.shape):
        for stride, size, axes, local in factors_of(mesh, extent, (split for split in digits if split.dim == dim)):
            axis_of[Split(dim, stride, size, axes)] = len(shape)
            shape.append(size if Split(dim, stride, size, axes) == added else local)
    block = block.reshape(*shape, *block.shape[len(source.shape) :])
    if added:
        if padding := -added.size % parts:
            block = jnp.pad(block, [(0, padding * (dim == axis_of[added])) for dim in range(block.ndim)])
        if not removed:
            length = ceil_div(added.size, parts)
            start = blocks.position(mesh, step.axes) * np.int32(length)
            return lax.dynamic_slice_in_dim(block, start, length, axis_of[added], allow_negative_indices=False)
    assert removed
    if added:
        if added.size < parts:
            # XLA would give the pieces that hold only padding another memory order, and then reject the mix.
            block = lax.optimization_barrier(block)
        # Putting the gathered dimension first lets a CPU fetch each cache line once. On a GPU it costs a copy.
        first = [at for split, at in axis_of.items() if is_cpu and split.dim == removed.dim]
        order = [*first, *(at for at in range(block.ndim) if at not in first)]
        split_axis, concat_axis = order.index(axis_of[added]), order.index(axis_of[removed])
        block = lax.all_to_all(block.transpose(order), names, split_axis, concat_axis, tiled=True).transpose(
            np.argsort(order)
        )
    else:
        # Along any other dimension, XLA's CPU back end imposes a memory order that its FFT then rejects.
        block = jnp.moveaxis(
            lax.all_gather(jnp.moveaxis(block, axis_of[removed], 0), names, tiled=True), 0, axis_of[removed]
        )
    return lax.slice_in_dim(block, 0, removed.size, axis=axis_of[removed])


def _permute(block: Array, step: ReshardStep) -> Array:
    """Sends each block whole to another device, between layouts that differ only in their mesh axes."""
    mesh, axes = step.source.mesh, tuple(sorted(step.axes))
    devices = np.arange(mesh.parts(axes)).reshape([mesh.shape[axis] for axis in axes])
    senders, receivers = (
        devices.transpose([axes.index(axis) for axis in layout.axes]).ravel().tolist()
        for layout in (step.source, step.target)
    )
    return lax.ppermute(block, mesh.names(axes), list(zip(senders, receivers)))


def _route(block: Array, step: ReshardStep) -> Array:
    """Goes from any layout to any other, by fetching each element from the device that owns it."""
    source, target = step.source, step.target
    if max(source.shape) >= 2**31 or max(source.local_size, target.local_size) >= 2**31:
        raise NotImplementedError(
            f"An array of shape {source.shape} has to go from layout {source} to {target} element by element, "
            "which is limited to 2³¹ elements a dimension and a block. Use sizes that the mesh divides."
        )
    columns = list(block.reshape(source.local_size, -1).T)
    rank, count = len(target.shape), min(target.local_size, ROUTED_AT_ONCE)
    indices = [jnp.where(blocks.is_real(target, d), blocks.global_index(target, d), -1) for d in range(rank)]

    def fetch(start: Array) -> Array:
        slots = start + lax.iota(np.int32, count)
        owners, offsets, active = jnp.zeros_like(slots), jnp.zeros_like(slots), slots < target.local_size
        for dim, factors in enumerate(source.factors):
            index = gather(
                indices[dim], slots // math.prod(target.local_shape[dim + 1 :]) % target.local_shape[dim]
            )
            active &= index >= 0
            for stride, size, axes, length in factors:
                digit = index // stride % size
                owners = owners * source.mesh.parts(axes) + digit // length
                offsets = offsets * length + digit % length
        owners = jnp.where(active, owners, np.int32(source.mesh.parts(source.axes)))
        return Router(source.mesh, source.axes, owners, offsets, ranks_by_sorting).fetch(columns)

    found = lax.map(fetch, np.arange(0, target.local_size, count, dtype=np.int32))
    return found.reshape(-1, len(columns))[: target.local_size]
