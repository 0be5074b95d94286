"""Matches a tree of specs with the arrays of a pytree.

A spec can itself be a list, so the value decides how a list is read. For an array, the list is that array's spec.
For a container, it holds a spec for each child, unless one of its entries directly names a mesh axis.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from autopm.frontend.specs import Fault
from planner.words import counted


class LeafSpec(NamedTuple):
    """The spec for one leaf.

    Attributes:
        spec: What the user wrote, or `None`.
        label: What to call the leaf in messages.
        fault: What is wrong, if the specs do not match the pytree.
    """

    spec: Any
    label: str
    fault: Fault | None = None


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)


def match(specs: Any, value: Any, label: str) -> Iterator[LeafSpec]:
    """Yields the spec for each leaf of `value`. If it has no leaves, only a fault is yielded, if there is one."""
    if specs is None or not (leaves := jax.tree.leaves(value)):
        yield from _to_all(value, LeafSpec(None, label))
    elif leaves[0] is value:
        fault = ("not-an-array", f"has a spec for {label}, a {type(value).__name__}.", "Give it None.")
        yield LeafSpec(specs, label, None if is_array(value) else fault)
    elif _is_one_spec(specs):
        yield from _broadcast(specs, value, label)
    else:
        children, given = _children(value), _children(specs)
        names, keys = ([_name(key) for key in side] for side in (children, given))
        by_name = isinstance(specs, Mapping)
        if len(given) != len(children) or (by_name and set(keys) != set(names)):
            has = f"specs for {keys}" if by_name else counted(len(given), "spec")
            wants = f"the parts {names}" if by_name else counted(len(children), "part")
            yield from _to_all(value, _count_fault(f"has {has}, but {label} has {wants}.", "part"))
            return
        parts = dict(zip(keys if by_name else names, given.values()))
        for name, (key, child) in zip(names, children.items()):
            yield from match(parts[name], child, f"{label}{key}")


def match_results(specs: Any, results: Any) -> Iterator[LeafSpec]:
    """Matches specs with a function's results. The spec of a single result may be wrapped in a list of one."""
    if is_array(results) and isinstance(specs, list | tuple) and not _is_one_spec(specs):
        nested = any(isinstance(entry, list | PartitionSpec | Sharding) for entry in specs)
        if len(specs) == 1 and (nested or np.ndim(results) != 1):
            (specs,) = specs
        elif nested:
            return iter([_count_fault(f"has {len(specs)} specs for 1 result.", "result")])
    return match(specs, results, "the result")


def match_arguments(specs: Any, arguments: Mapping[int | str, Any], fn: Callable[..., Any]) -> Iterator[LeafSpec]:
    """Matches specs with `arguments`, which are keyed by position or keyword.

    A list of specs is in the order of `fn`'s parameters, and a dict of specs is by parameter name.
    """
    positional, named = _parameters(fn)
    names = {key: positional[key] if isinstance(key, int) and key < len(positional) else key for key in arguments}
    given = dict.fromkeys(arguments, specs)
    mismatch = None
    if isinstance(specs, Mapping):
        given = {key: specs.get(name) for key, name in names.items()}
        if unknown := [name for name in specs if name not in (*named, *names.values())]:
            mismatch = f"has a spec for {unknown[0]!r}, but the arguments are {list(names.values())}."
    elif specs is not None and not _is_one_spec(specs):
        keywords = sorted(key for key in arguments if isinstance(key, str))
        order: list[int | str] = [key for key in arguments if isinstance(key, int)]
        order += [*(name for name in named if name in keywords), *(key for key in keywords if key not in named)]
        given = dict(zip(order, _children(specs).values()))
        if (count := len(_children(specs))) != len(order):
            listed = ", ".join(str(names[key]) for key in order)
            mismatch = f"has {counted(count, 'spec')} for {counted(len(order), 'argument')} ({listed})."
    if mismatch:
        yield from _to_all(
            list(arguments.values()), _count_fault(mismatch, "argument, keyword arguments included")
        )
        return
    for key, value in arguments.items():
        yield from (_broadcast if given[key] is specs else match)(given[key], value, f"argument {names[key]}")


def _broadcast(spec: Any, value: Any, label: str) -> Iterator[LeafSpec]:
    """Gives one spec to every array in `value`, except for scalars."""
    for path, leaf in jax.tree.leaves_with_path(value):
        yield LeafSpec(spec if is_array(leaf) and np.ndim(leaf) else None, label + jax.tree_util.keystr(path))


def _is_one_spec(specs: Any) -> bool:
    if isinstance(specs, list | tuple):
        return any(isinstance(entry, int | float | str | np.number) for entry in specs)
    return isinstance(specs, PartitionSpec) or jax.tree_util.all_leaves([specs])


def _children(node: Any) -> dict[Any, Any]:
    return {path[0]: child for path, child in jax.tree.leaves_with_path(node, lambda each: each is not node)}


def _name(key: Any) -> Any:
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))


def _parameters(fn: Callable[..., Any]) -> tuple[Sequence[str], Sequence[str]]:
    """Returns the names of the positional parameters, and the names of all parameters."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return (), ()
    positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    return positional, [*positional, *(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)]


def _to_all(value: Any, leaf_spec: LeafSpec) -> list[LeafSpec]:
    return [leaf_spec] * max(len(jax.tree.leaves(value)), bool(leaf_spec.fault))


def _count_fault(text: str, each: str) -> LeafSpec:
    return LeafSpec(None, "", ("spec-count", text, f"Give one spec, or None, for each {each}."))
