"""The steps of a reshard, on one device's block."""

from __future__ import annotations

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime import blocks
from autopm.runtime.combine import all_reduce, gather
from autopm.runtime.routing import Router, ranks_by_sorting
from planner.comm.reshard import ReshardStep
from planner.sharding.layout import Layout, Split, ceil_div, factors_of

ROUTED_AT_ONCE = 2**16


def take_step(block: Array, step: ReshardStep, is_cpu: bool = False) -> Array:
    if step.kind == "all_reduce":
        return all_reduce(block, step.source.reduction, step.source.mesh, step.axes)
    if not block.size or not step.target.local_size:
        return blocks.on_key_data(lambda data: jnp.zeros(_shape(step.target, data), data.dtype), [block])
    run = {"permute": _permute, "route": _route}.get(step.kind, functools.partial(_recut, is_cpu=is_cpu))
    return blocks.on_bits(lambda data: run(data, step).reshape(_shape(step.target, data)), [block])


def _shape(layout: Layout, data: Array) -> tuple[int, ...]:
    return (*layout.local_shape, *data.shape[len(layout.shape) :])


def _recut(block: Array, step: ReshardStep, is_cpu: bool) -> Array:
    """Unfolds the block so that the digits to cut and to join are dimensions of their own."""
    source, old, new = step.source, step.removed, step.added
    mesh, names = source.mesh, source.mesh.names(step.axes)
    parts = mesh.parts(step.axes)
    joined = source.with_splits([old]).splits if old else ()
    digits = [split for split in source.splits if split not in joined] + [split for split in (old, new) if split]
    shape: list[int] = []
    place = {}
    for dim, extent in enumerate(source.shape):
        for stride, size, axes, local in factors_of(mesh, extent, (split for split in digits if split.dim == dim)):
            place[Split(dim, stride, size, axes)] = len(shape)
            shape.append(size if Split(dim, stride, size, axes) == new else local)
    block = block.reshape(*shape, *block.shape[len(source.shape) :])
    if new:
        if spare := -new.size % parts:
            block = jnp.pad(block, [(0, spare * (dim == place[new])) for dim in range(block.ndim)])
        if not old:
            length = ceil_div(new.size, parts)
            start = blocks.position(mesh, step.axes) * np.int32(length)
            return lax.dynamic_slice_in_dim(block, start, length, place[new], allow_negative_indices=False)
    assert old
    if new:
        if new.size < parts:
            # XLA would make parcels of padding alone in another memory order than the rest, and refuse them.
            block = lax.optimization_barrier(block)
        # With the joined dimension first, a CPU's copies fetch a cache line once. A GPU would make one more copy.
        first = [at for split, at in place.items() if is_cpu and split.dim == old.dim]
        order = [*first, *(at for at in range(block.ndim) if at not in first)]
        cut, join = order.index(place[new]), order.index(place[old])
        block = lax.all_to_all(block.transpose(order), names, cut, join, tiled=True).transpose(np.argsort(order))
    else:
        # Along any other dimension, XLA's CPU back end imposes a memory order that its FFT then refuses.
        block = jnp.moveaxis(lax.all_gather(jnp.moveaxis(block, place[old], 0), names, tiled=True), 0, place[old])
    return lax.slice_in_dim(block, 0, old.size, axis=place[old])


def _permute(block: Array, step: ReshardStep) -> Array:
    mesh, axes = step.source.mesh, tuple(sorted(step.axes))
    devices = np.arange(mesh.parts(axes)).reshape([mesh.shape[axis] for axis in axes])
    senders, receivers = (
        devices.transpose([axes.index(axis) for axis in layout.axes]).ravel().tolist()
        for layout in (step.source, step.target)
    )
    return lax.ppermute(block, mesh.names(axes), list(zip(senders, receivers)))


def _route(block: Array, step: ReshardStep) -> Array:
    """Any layout to any other: each element is asked of its owner."""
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
