"""Presents a structured array or a compound dataset as a dict of its fields, each of which is used on its own."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np


def has_fields(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.names is not None and hasattr(leaf, "shape")


def holds_numbers(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or jax.dtypes.issubdtype(dtype, np.floating)


class Field:
    """One field of an array of records, as an array that can be sliced. It reads nothing until then.

    A field with a shape of its own, such as a position, adds its dimensions after those of the records.
    """

    def __init__(self, records: Any, name: str) -> None:
        self.records, self.name = records, name
        self.shape = (*records.shape, *records.dtype[name].shape)
        self.dtype = records.dtype[name].base

    def __getitem__(self, index: Any) -> Any:
        index, rank = () if index is ... else index, len(self.records.shape)
        outer, inner = index[:rank] or ..., index[rank:]
        if callable(getattr(self.records, "fields", None)):  # h5py can read one field without the others.
            values = self.records.fields(self.name)[outer]
        else:
            values = self.records[outer][self.name]
        return values[(slice(None),) * rank + inner] if inner else values

    def __setitem__(self, index: tuple[Any, ...], values: np.ndarray) -> None:
        """Reads the records, changes this field and writes them back, which works with any library."""
        outer, inner = index[: len(self.records.shape)], index[len(self.records.shape) :]
        changed = np.array(self.records[outer])
        changed[self.name][(..., *inner)] = values
        self.records[outer] = changed


def as_dicts(tree: Any) -> Any:
    """Replaces each array of records in a pytree by a dict of `Field`s. Fields of text or objects are left out."""

    def as_dict(leaf: Any) -> Any:
        if not has_fields(leaf):
            return leaf
        fields = (Field(leaf, name) for name in leaf.dtype.names)
        return {each.name: as_dict(each) for each in fields if has_fields(each) or holds_numbers(each.dtype)}

    return jax.tree.map(as_dict, tree) if any(map(has_fields, jax.tree.leaves(tree))) else tree
