"""`Padded`, a sharded array of a shape that the mesh does not divide."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from planner.sharding.layout import Shape


@dataclass(frozen=True, eq=False, repr=False)
class Padded:
    """An array that stays split between the devices although they do not divide its shape.

    A `jax.Array` must have equal blocks, so this wraps one that is a little too long. A function that was
    parallelized with `uneven="pad"` returns its large results in this form where it has to. Parallel functions,
    `store` and `np.asarray` take it as the array that it stands for, and never see the padding.

    In a pytree it is a leaf, so `jax.tree.map` does not expose the padding either.

    Attributes:
        padded: The sharded array, with zeros after the end of each dimension that the mesh does not divide.
        shape: The shape without that padding.
    """

    padded: Array
    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        fits = len(self.shape) == self.padded.ndim and all(
            0 <= size <= whole for size, whole in zip(self.shape, self.padded.shape)
        )
        if not fits:
            raise ValueError(f"An array of shape {self.padded.shape} cannot hold one of shape {self.shape}.")

    @property
    def dtype(self) -> Any:
        return self.padded.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """The sharding of the padded array."""
        return self.padded.sharding

    @property
    def addressable_shards(self) -> Any:
        """This process's blocks of the padded array."""
        return self.padded.addressable_shards

    @property
    def is_fully_addressable(self) -> bool:
        return self.padded.is_fully_addressable

    def block_until_ready(self) -> Padded:
        self.padded.block_until_ready()
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.padded)[tuple(map(slice, self.shape))], dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Padded({self.dtype}{list(self.shape)}, held as {list(self.padded.shape)} with {self.sharding})"


def without_padding(array: Padded) -> Array:
    """Returns a plain `jax.Array`, which is replicated over the mesh axes that do not divide it."""
    return array.padded[tuple(map(slice, array.shape))]
