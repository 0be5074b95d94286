"""Pytrees whose leaves need not be arrays.

Other leaves, such as functions and strings, are part of the structure.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class MixedTree(NamedTuple):
    """The structure of a pytree with static leaves. It acts as a `PyTreeDef` whose only leaves are the arrays.

    Attributes:
        whole: JAX's `PyTreeDef`, in which the static leaves count as leaves.
        fixed: The position, type and value of each static leaf.
    """

    whole: Any
    fixed: tuple[tuple[int, type, Any], ...]

    @property
    def num_leaves(self) -> int:
        return self.whole.num_leaves - len(self.fixed)

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for place, _, value in self.fixed:
            leaves.insert(place, value)
        return self.whole.unflatten(leaves)

    def children(self) -> list[Any]:
        found, start = [], 0
        for child in self.whole.children():
            own = tuple(
                (i - start, kind, value) for i, kind, value in self.fixed if 0 <= i - start < child.num_leaves
            )
            found.append(MixedTree(child, own) if own else child)
            start += child.num_leaves
        return found


def flatten(value: Any) -> tuple[list[Any], Any]:
    """Returns the arrays and numbers in `value`, and its structure: a `MixedTree` if it has any other leaves."""
    leaves, tree = jax.tree.flatten(value)
    flags = list(map(is_array, leaves))
    if all(flags):
        return leaves, tree
    fixed = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not flags[i])
    return [leaf for leaf, flag in zip(leaves, flags) if flag], MixedTree(tree, fixed)


def static_values(tree: Any) -> tuple[Any, ...]:
    """Returns the static leaves of a structure from `flatten`, and the auxiliary data of its nodes."""
    found = [value for *_, value in tree.fixed] if isinstance(tree, MixedTree) else []
    if (whole := tree.whole if isinstance(tree, MixedTree) else tree).num_nodes > whole.num_leaves:
        whole.walk(lambda _, data: found.append(data), lambda leaf: leaf, range(whole.num_leaves))
    return tuple(each for each in found if each is not None)


def is_array(leaf: Any) -> bool:
    """Returns whether a leaf is a number or has a shape and a dtype.

    This includes arrays that JAX cannot take, so that they raise an error instead of being treated as static.
    """
    return isinstance(leaf, int | float | complex) or (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    )


def leaf_names(stem: str, tree: Any) -> list[str]:
    """Returns a name for each array of a structure: `stem`, followed by the array's path."""
    marks = [object() for _ in range(tree.num_leaves)]
    paths = {id(leaf): path for path, leaf in jax.tree.leaves_with_path(rebuilt(tree, marks))}
    names = [stem + jax.tree_util.keystr(paths[id(mark)]) for mark in marks if id(mark) in paths]
    return names if len(set(names)) == tree.num_leaves else [f"{stem}[{i}]" for i in range(tree.num_leaves)]


def rebuilt(tree: Any, leaves: Sequence[Any]) -> Any:
    """Unflattens leaves that are not arrays. Returns a flat list if the pytree's class accepts only arrays."""
    try:
        return tree.unflatten(leaves)
    except Exception:
        return list(leaves)


def skeleton(tree: Any) -> Any:
    """Returns a value of this structure, with 0 in place of each array, to pickle instead of the structure.

    The pickle of a `PyTreeDef` would name private modules of JAX. The value is a flat list if the pytree's class
    accepts only arrays, or if it cannot be pickled, as a class that is defined inside a function cannot.
    """
    zeros = [0] * tree.num_leaves
    try:
        tree.unflatten([object() for _ in zeros])
        pickle.dumps(value := tree.unflatten(zeros))
    except Exception:
        return zeros
    return value


def from_skeleton(value: Any) -> Any:
    """Returns the structure that `skeleton` was given."""
    return flatten(value)[1]
