"""Layouts, which say which elements of a tensor each device holds.

An index along a dimension is read as a mixed-radix number. A `Split` shards one of its digits, `(index // stride)
% size`, over some mesh axes, in blocks of ⌈size/devices⌉. For example, the particles of an n³ lattice, stored as
`(n**3, 3)`, have the row number `(i * n + j) * n + k`. Splitting the digit `i` over one mesh axis and `j` over
another gives each device the particles of one pencil of the grid.

A device stores its elements in their global order, in an array of the tensor's own rank. So a reshape that keeps
the split digits intact, such as one to `(n, n, n, 3)`, moves no data. If the devices do not divide a digit, the
last blocks are padded, and the values in the padding are undefined.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from planner.sharding.mesh import Axes, ProcessMesh

Shape = tuple[int, ...]
# An offset that is out of range, so that a scatter drops its value.
NOWHERE = -1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def index_type(size: int) -> np.dtype:
    """The narrowest of int32 and int64 that can index this many elements."""
    return np.dtype(np.int32 if size < 2**31 else np.int64)


class Split(NamedTuple):
    """One digit of a dimension's index, `(index // stride) % size`, sharded in contiguous blocks.

    Attributes:
        dim: The tensor's dimension.
        stride: The digit's place value.
        size: The number of values that the digit takes.
        axes: The mesh axes that it is sharded over, the most significant first.
    """

    dim: int
    stride: int
    size: int
    axes: Axes


class Factor(NamedTuple):
    """One digit of a dimension's index, whether it is split or whole.

    Attributes:
        stride: The digit's place value.
        size: The number of values that the digit takes.
        axes: The mesh axes that it is sharded over. It is empty for a whole digit.
        block: The number of its values on each device, padding included.
    """

    stride: int
    size: int
    axes: Axes
    block: int


def in_order(splits: Iterable[Split]) -> tuple[Split, ...]:
    """Sorts splits by dimension, and within a dimension with the most significant digit first."""
    return tuple(sorted(splits, key=lambda split: (split.dim, -split.stride, -split.size, split.axes)))


def digits_fit(shape: Shape, splits: Iterable[Split]) -> bool:
    """Whether the splits of each dimension are distinct digits of one mixed-radix representation of its index."""
    above = list(shape)
    for dim, stride, size, _ in in_order(splits):
        if above[dim] % (stride * size):
            return False
        above[dim] = stride
    return True


def factors_of(mesh: ProcessMesh, extent: int, splits: Iterable[Split]) -> tuple[Factor, ...]:
    """All digits, split or whole, of a dimension of size `extent`, with the most significant first."""
    factors = []
    for _, stride, size, axes in in_order(splits):
        if (whole := extent // (stride * size)) != 1:
            factors.append(Factor(stride * size, whole, (), whole))
        factors.append(Factor(stride, size, axes, ceil_div(size, mesh.parts(axes))))
        extent = stride
    if extent != 1 or not factors:
        factors.append(Factor(1, extent, (), extent))
    return tuple(factors)


@dataclass(frozen=True)
class Layout:
    """How a tensor is sharded over a mesh.

    Build one with `Layout.of` or `Layout.blocks`. They normalise the splits, so that two layouts which place
    elements alike compare equal.

    Attributes:
        mesh: The mesh of devices.
        shape: The shape of the whole tensor.
        splits: The sharded digits. The tensor is replicated over mesh axes that none of them uses.
        partial: The mesh axes along which devices hold partial results that have yet to be reduced.
        reduction: The reduction that combines those, such as "sum".
    """

    mesh: ProcessMesh
    shape: Shape
    splits: tuple[Split, ...] = ()
    partial: Axes = ()
    reduction: str = ""

    @classmethod
    def of(cls, mesh: ProcessMesh, shape: Sequence[int], splits: Iterable[Split]) -> Layout:
        """The layout with these splits, normalised."""
        return cls._of(mesh, tuple(shape), tuple(splits))

    @classmethod
    @lru_cache(maxsize=2**14)
    def _of(cls, mesh: ProcessMesh, shape: Shape, splits: tuple[Split, ...]) -> Layout:
        """Cached, since the solver asks for the same few layouts often, and each caches its properties."""
        canonical = []
        for dim, stride, size, axes in splits:
            axes = tuple(axis for axis in axes if mesh.shape[axis] > 1)
            if not axes or not shape[dim]:
                continue
            if size % mesh.parts(axes):
                canonical.append(Split(dim, stride, size, axes))
                continue
            for axis in axes:
                size //= mesh.shape[axis]
                canonical.append(Split(dim, stride * size, mesh.shape[axis], (axis,)))
        return cls(mesh, shape, in_order(canonical))

    @classmethod
    def blocks(cls, mesh: ProcessMesh, shape: Sequence[int], axes: Sequence[Axes]) -> Layout:
        """A layout of contiguous blocks, in which dimension i is split over the mesh axes `axes[i]`."""
        return cls.of(mesh, shape, (Split(dim, 1, shape[dim], own) for dim, own in enumerate(axes)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Only integers are hashed, so the cached value stays right when it is unpickled under another hash seed.
        return hash((self.mesh.shape, self.shape, self.splits, self.partial))

    @cached_property
    def factors(self) -> tuple[tuple[Factor, ...], ...]:
        """The digits of each dimension."""
        return tuple(factors_of(self.mesh, size, self.splits_of(dim)) for dim, size in enumerate(self.shape))

    @cached_property
    def local_shape(self) -> Shape:
        """The shape of each device's block, padding included."""
        return tuple(math.prod(factor.block for factor in factors) for factors in self.factors)

    @cached_property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    @cached_property
    def axes(self) -> Axes:
        """The mesh axes over which some dimension is split."""
        return tuple(axis for split in self.splits for axis in split.axes)

    @property
    def replicas(self) -> int:
        """How many devices hold each block."""
        return self.mesh.size // self.mesh.parts(self.axes)

    @property
    def dims_mapping(self) -> list[int | Axes]:
        """For each dimension, its mesh axis, a tuple of several, or -1 if it is whole."""
        per_dim = (self.axes_of(dim) for dim in range(len(self.shape)))
        return [axes if len(axes) > 1 else axes[0] if axes else -1 for axes in per_dim]

    @property
    def settled(self) -> Layout:
        """The layout that results once any partial results have been reduced."""
        return Layout(self.mesh, self.shape, self.splits) if self.partial else self

    @property
    def is_even(self) -> bool:
        """Whether it has contiguous blocks without padding, as JAX requires of arguments and results."""
        return all(self.is_blocked(dim) and not self.is_padded(dim) for dim in range(len(self.shape)))

    def splits_of(self, dim: int) -> tuple[Split, ...]:
        return tuple(split for split in self.splits if split.dim == dim)

    def axes_of(self, dim: int) -> Axes:
        return tuple(axis for split in self.splits_of(dim) for axis in split.axes)

    def is_padded(self, dim: int) -> bool:
        return any(split.size % self.mesh.parts(split.axes) for split in self.splits_of(dim))

    def is_blocked(self, dim: int) -> bool:
        """Whether the dimension is whole, or in contiguous blocks of ⌈size/devices⌉."""
        own = self.splits_of(dim)
        return not own or own == Layout.of(self.mesh, self.shape, [self._blocked(dim)]).splits

    def _blocked(self, dim: int) -> Split:
        return Split(dim, 1, self.shape[dim], self.axes_of(dim))

    def with_splits(self, splits: Iterable[Split]) -> Layout:
        return Layout.of(self.mesh, self.shape, splits)

    def awaiting(self, reduction: str, axes: Iterable[int]) -> Layout:
        """The same splits, for partial results that still need `reduction` over `axes`."""
        partial = tuple(sorted(axes))
        return Layout(self.mesh, self.shape, self.splits, partial, reduction) if partial else self

    def stacked(self, length: int) -> Layout:
        """The layout of `length` such tensors, stacked along a new first dimension that is whole."""
        return Layout(self.mesh, (length, *self.shape), tuple(s._replace(dim=s.dim + 1) for s in self.splits))

    def reshaped(self, shape: Shape) -> Layout | None:
        """The layout after a reshape that moves no data, or None if `shape` cuts through a split digit."""
        splits = []
        for split in self.splits:
            stride = split.stride * math.prod(self.shape[split.dim + 1 :])
            for dim, size in enumerate(shape):
                inner = math.prod(shape[dim + 1 :])
                if inner and stride and stride % inner == 0 and (inner * size) % (stride * split.size) == 0:
                    splits.append(Split(dim, stride // inner, split.size, split.axes))
                    break
            else:
                return None
        return Layout(self.mesh, shape, in_order(splits))

    def before_reshape(self, shape: Shape) -> Layout | None:
        """The layout of `shape` that a reshape turns into this one, or None if there is none.

        The round trip is checked, because a split digit of size 1 may end up in another dimension.
        """
        source = self.reshaped(shape)
        return source if source and source.reshaped(self.shape) == self else None

    def ranges(self, device: int, dim: int) -> list[slice]:
        """The contiguous ranges of indices along `dim` that a device holds, in the order that it stores them."""
        digits = []
        for factor in self.factors[dim]:
            start = self.mesh.position(device, factor.axes) * factor.block
            stop = min(start + factor.block, factor.size)
            digits.append(range(min(start, stop) * factor.stride, stop * factor.stride, factor.stride))
        while len(digits) > 1 and digits[-1].stop - digits[-1].start == digits[-2].step:
            digits.pop()
        while len(digits) > 1 and len(digits[-2]) == 1:
            last = digits.pop()
            digits[-1] = range(digits[-1].start + last.start, digits[-1].start + last.stop, last.step)
        *outer, inner = digits
        return [slice(sum(at) + inner.start, sum(at) + inner.stop) for at in itertools.product(*outer)]

    def slices(self, device: int) -> tuple[slice | list[slice], ...]:
        """The indices that a device holds: for each dimension a slice, or a list if one slice is not enough."""
        runs = (self.ranges(device, dim) for dim in range(len(self.shape)))
        return tuple(own[0] if len(own) == 1 else own or slice(0, 0) for own in runs)

    def replica_id(self, device: int) -> int:
        """Which of the copies of its block a device holds, counted from 0."""
        return self.mesh.position(device, (a for a in range(self.mesh.ndim) if a not in self.axes))

    def __str__(self) -> str:
        def entry(dim: int) -> str:
            if self.is_blocked(dim):
                return "+".join(map(str, self.axes_of(dim))) or "-1"
            digits = (
                f"{f.size}/{'+'.join(map(str, f.axes))}" if f.axes else str(f.size) for f in self.factors[dim]
            )
            return "(" + " ".join(digits) + ")"

        waiting = f" partial {self.reduction} on {list(self.partial)}" if self.partial else ""
        return "[" + ", ".join(map(entry, range(len(self.shape)))) + "]" + waiting
