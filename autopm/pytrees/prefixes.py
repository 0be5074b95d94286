"""Deals a tree of specs to the arrays of a pytree.

A spec is itself a list, so the values decide how to read one: beside an array it is that array's
spec; beside a container it has a spec for each child, unless it names a mesh axis outright.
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


class Share(NamedTuple):
    """What a leaf gets, and what to call it. With a `fault` the specs did not fit."""

    spec: Any
    label: str
    fault: Fault | None = None


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)


def deal(specs: Any, value: Any, label: str) -> Iterator[Share]:
    """A share for each leaf of `value`, or just a fault if it has none."""
    if specs is None or not (leaves := jax.tree.leaves(value)):
        yield from _to_all(value, Share(None, label))
    elif leaves[0] is value:
        fault = ("not-an-array", f"has a spec for {label}, a {type(value).__name__}.", "Give it None.")
        yield Share(specs, label, None if is_array(value) else fault)
    elif _is_one_spec(specs):
        yield from _spread(specs, value, label)
    else:
        children, given = _children(value), _children(specs)
        names, keys = ([_name(key) for key in side] for side in (children, given))
        by_name = isinstance(specs, Mapping)
        if len(given) != len(children) or (by_name and set(keys) != set(names)):
            has = f"specs for {keys}" if by_name else counted(len(given), "spec")
            wants = f"the parts {names}" if by_name else counted(len(children), "part")
            yield from _to_all(value, _miscount(f"has {has}, but {label} has {wants}.", "part"))
            return
        parts = dict(zip(keys if by_name else names, given.values()))
        for name, (key, child) in zip(names, children.items()):
            yield from deal(parts[name], child, f"{label}{key}")


def deal_results(specs: Any, results: Any) -> Iterator[Share]:
    """A lone result may also have its spec in a list of one."""
    if is_array(results) and isinstance(specs, list | tuple) and not _is_one_spec(specs):
        nested = any(isinstance(entry, list | PartitionSpec | Sharding) for entry in specs)
        if len(specs) == 1 and (nested or np.ndim(results) != 1):
            (specs,) = specs
        elif nested:
            return iter([_miscount(f"has {len(specs)} specs for 1 result.", "result")])
    return deal(specs, results, "the result")


def deal_arguments(specs: Any, arguments: Mapping[int | str, Any], fn: Callable[..., Any]) -> Iterator[Share]:
    """`arguments` are keyed by position or keyword. Specs go by the order of `fn`'s parameters, or by name."""
    positional, named = _parameters(fn)
    names = {key: positional[key] if isinstance(key, int) and key < len(positional) else key for key in arguments}
    given = dict.fromkeys(arguments, specs)
    misfit = None
    if isinstance(specs, Mapping):
        given = {key: specs.get(name) for key, name in names.items()}
        if unknown := [name for name in specs if name not in (*named, *names.values())]:
            misfit = f"has a spec for {unknown[0]!r}, but the arguments are {list(names.values())}."
    elif specs is not None and not _is_one_spec(specs):
        keywords = sorted(key for key in arguments if isinstance(key, str))
        order: list[int | str] = [key for key in arguments if isinstance(key, int)]
        order += [*(name for name in named if name in keywords), *(key for key in keywords if key not in named)]
        given = dict(zip(order, _children(specs).values()))
        if (count := len(_children(specs))) != len(order):
            listed = ", ".join(str(names[key]) for key in order)
            misfit = f"has {counted(count, 'spec')} for {counted(len(order), 'argument')} ({listed})."
    if misfit:
        yield from _to_all(list(arguments.values()), _miscount(misfit, "argument, keyword arguments included"))
        return
    for key, value in arguments.items():
        yield from (_spread if given[key] is specs else deal)(given[key], value, f"argument {names[key]}")


def _spread(spec: Any, value: Any, label: str) -> Iterator[Share]:
    """One spec for many arrays passes over scalars."""
    for path, leaf in jax.tree.leaves_with_path(value):
        yield Share(spec if is_array(leaf) and np.ndim(leaf) else None, label + jax.tree_util.keystr(path))


def _is_one_spec(specs: Any) -> bool:
    if isinstance(specs, list | tuple):
        return any(isinstance(entry, int | float | str | np.number) for entry in specs)
    return isinstance(specs, PartitionSpec) or jax.tree_util.all_leaves([specs])


def _children(node: Any) -> dict[Any, Any]:
    return {path[0]: child for path, child in jax.tree.leaves_with_path(node, lambda each: each is not node)}


def _name(key: Any) -> Any:
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))


def _parameters(fn: Callable[..., Any]) -> tuple[Sequence[str], Sequence[str]]:
    """The names that go by position, and all names."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return (), ()
    positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    return positional, [*positional, *(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)]


def _to_all(value: Any, share: Share) -> list[Share]:
    return [share] * max(len(jax.tree.leaves(value)), bool(share.fault))


def _miscount(text: str, each: str) -> Share:
    return Share(None, "", ("spec-count", text, f"Give one spec, or None, for each {each}."))
