"""Random layouts, and what each device should hold, worked out from the definition alone."""

import math

import numpy as np

from planner.sharding.layout import Layout, Split

MESHES = [(4,), (5,), (2, 2), (4, 2), (2, 3), (1, 4), (2, 2, 2), (2, 1, 3)]


def random_digits(rng, extent):
    """Some reading of `extent` as a product, as (stride, size) pairs."""
    digits = []
    while len(digits) < 2 and rng.random() < 0.5:
        if divisors := [size for size in range(2, extent) if extent % size == 0]:
            size = int(rng.choice(divisors))
            extent //= size
            digits.append((extent, size))
    return [*digits, (1, extent)]


def random_layout(rng, mesh, shape):
    """Factored, uneven and over several axes in any order, all by chance."""
    digits = [(dim, *digit) for dim, extent in enumerate(shape) for digit in random_digits(rng, extent)]
    owners = {int(axis): rng.integers(len(digits)) for axis in rng.permutation(mesh.ndim) if rng.random() < 0.85}
    splits = [Split(*digit, tuple(a for a, at in owners.items() if at == i)) for i, digit in enumerate(digits)]
    return Layout.of(mesh, shape, splits), splits


def held_indices(mesh, shape, splits, device):
    """For each dimension, the indices whose split digits all fall in the device's blocks."""
    place = np.unravel_index(device, mesh.shape)
    held = [np.arange(extent) for extent in shape]
    for dim, stride, size, axes in splits:
        if axes:
            sizes = [mesh.shape[axis] for axis in axes]
            mine = np.ravel_multi_index([place[axis] for axis in axes], sizes)
            held[dim] = held[dim][held[dim] // stride % size // math.ceil(size / math.prod(sizes)) == mine]
    return held


def real_slots(layout, device):
    """For each dimension, which places of the device's block are not padding."""
    slots = []
    for factors in layout.factors:
        real = np.ones((), bool)
        for _, size, axes, block in factors:
            real = np.logical_and.outer(real, layout.mesh.position(device, axes) * block + np.arange(block) < size)
        slots.append(np.flatnonzero(real))
    return slots
