"""Pytrees whose leaves need not be arrays. Others, such as functions and strings, are part of the structure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class MixedTree(NamedTuple):
    """It acts as a `PyTreeDef` of the arrays alone. `fixed` has the place, type and value of each other leaf."""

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
    """The arrays and numbers, and a `PyTreeDef` if there is nothing else."""
    leaves, tree = jax.tree.flatten(value)
    flags = list(map(is_array, leaves))
    if all(flags):
        return leaves, tree
    fixed = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not flags[i])
    return [leaf for leaf, flag in zip(leaves, flags) if flag], MixedTree(tree, fixed)


def static_values(tree: Any) -> tuple[Any, ...]:
    """The leaves of a `flatten`ed tree that are no arrays, and the auxiliary data of its nodes."""
    found = [value for *_, value in tree.fixed] if isinstance(tree, MixedTree) else []
    if (whole := tree.whole if isinstance(tree, MixedTree) else tree).num_nodes > whole.num_leaves:
        whole.walk(lambda _, data: found.append(data), lambda leaf: leaf, range(whole.num_leaves))
    return tuple(each for each in found if each is not None)


def is_array(leaf: Any) -> bool:
    """Whatever has a shape and a dtype counts, so that an array which JAX cannot take is refused, not static."""
    return isinstance(leaf, int | float | complex) or (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    )


def leaf_names(stem: str, tree: Any) -> list[str]:
    """Of the arrays, by their paths."""
    marks = [object() for _ in range(tree.num_leaves)]
    paths = {id(leaf): path for path, leaf in jax.tree.leaves_with_path(rebuilt(tree, marks))}
    names = [stem + jax.tree_util.keystr(paths[id(mark)]) for mark in marks if id(mark) in paths]
    return names if len(set(names)) == tree.num_leaves else [f"{stem}[{i}]" for i in range(tree.num_leaves)]


def rebuilt(tree: Any, leaves: Sequence[Any]) -> Any:
    """Some pytrees convert their leaves to arrays, and so cannot hold anything else: those stay flat."""
    try:
        return tree.unflatten(leaves)
    except Exception:
        return list(leaves)
