"""Flattens a call with pytrees and static arguments, and traces the function for the flat arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from autopm import compat
from autopm.driver import snapshots
from autopm.driver.overflow import tracing_at_full_size
from autopm.io import reading, records
from autopm.io.padded import Padded
from autopm.pytrees import trees


@dataclass(frozen=True)
class Selection:
    """A set of arguments, such as the static ones. As with `jit`, a position implies its name, and vice versa.

    Attributes:
        numbers: Their positions. Negative ones count from the end.
        names: Their keywords.
    """

    numbers: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        option: str,
        numbers: int | Iterable[int] | None,
        names: str | Iterable[str] | None,
    ) -> Selection:
        """Builds the selection from the options `{option}_argnums` and `{option}_argnames`."""
        # `jit` raises the usual errors if the options do not fit the function.
        jax.jit(fn, **{f"{option}_argnums": numbers, f"{option}_argnames": names})  # type: ignore[call-overload]
        at = {numbers} if isinstance(numbers, int) else set(numbers or ())
        called = {names} if isinstance(names, str) else set(names or ())
        either = {i: each.name for i, each in enumerate(parameters(fn)) if each.kind is each.POSITIONAL_OR_KEYWORD}
        both = {i: name for i, name in either.items() if i in at or name in called}
        return cls(frozenset({*at, *both}), frozenset({*called, *both.values()}))

    def has(self, key: int | str, count: int) -> bool:
        """Returns whether a position or keyword is selected, in a call with `count` positional arguments."""
        return key in self.names if isinstance(key, str) else key in self.numbers or key - count in self.numbers


def parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return []


def positional_names(fn: Callable[..., Any]) -> list[str]:
    return [each.name for each in parameters(fn) if each.kind <= each.POSITIONAL_OR_KEYWORD]


class Call(NamedTuple):
    """The signature of a call: everything that its trace depends on. Arguments are keyed by position or keyword.

    Attributes:
        static: The key, type and value of each static argument.
        keys: The keys of the other arguments.
        tree: The pytree structure of a list of those arguments.
        types: The shape, dtype and weak type of each of their arrays.
        context: JAX's settings that affect tracing, such as x64.
        state: A snapshot of each entry of `static_values`.
        fields: The positions of the arrays that are fields of a structured array, and are read only if used.
    """

    static: tuple[tuple[int | str, type, Any], ...]
    keys: tuple[int | str, ...]
    tree: Any
    types: tuple[tuple[tuple[int, ...], Any, bool], ...]
    context: Hashable
    state: tuple[Hashable, ...] = ()
    fields: tuple[int, ...] = ()

    @property
    def static_values(self) -> dict[int | str, tuple[Any, ...]]:
        """The static values of each argument: first the static arguments, then the static parts of the others."""
        inside = {key: trees.static_values(tree) for key, tree in zip(self.keys, self.tree.children())}
        return {key: (value,) for key, _, value in self.static} | inside

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Rebuilds the positional and keyword arguments from flat arrays."""
        given = dict(zip(self.keys, self.tree.unflatten(leaves))) | {key: value for key, _, value in self.static}
        positions = sorted(key for key in given if isinstance(key, int))
        return [given[key] for key in positions], {key: given[key] for key in given if isinstance(key, str)}

    def leaves_of(self, selection: Selection) -> list[int]:
        """Returns the positions of the flat arrays that belong to the selected arguments."""
        count = sum(isinstance(key, int) for key in (*self.keys, *(key for key, *_ in self.static)))
        owners = (key for key, child in zip(self.keys, self.tree.children()) for _ in range(child.num_leaves))
        return [i for i, key in enumerate(owners) if selection.has(key, count)]


def flatten(name: str, static: Selection, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
    """Returns the signature of a call of the function `name`, and its flat arrays."""
    given: dict[int | str, Any] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}  # type: ignore[dict-item]
    fixed = tuple((key, type(value), value) for key, value in given.items() if static.has(key, len(args)))
    for key, _, value in fixed:
        try:
            hash(value)
        except TypeError:
            raise ValueError(
                f"Static argument {key!r} of {name} is a {type(value).__name__}, which cannot be hashed. "
                "Pass a hashable value, such as a tuple, or do not mark it static."
            ) from None
        del given[key]
    leaves, tree = _flattened(list(given.values()))
    try:
        types = tuple(map(_type, leaves))
        hash(tree)
    except TypeError:
        raise TypeError(_not_an_array(name, given)) from None
    if any(isinstance(leaf, jax.Ref) for leaf in leaves):
        raise TypeError(f"{name} got a mutable reference. Pass its value, ref[...], and return the new one.")
    if any(
        not isinstance(size, int) and jax.export.is_symbolic_dim(size) for shape, *_ in types for size in shape
    ):
        raise ValueError(f"{name} got a symbolic shape, but a plan needs sizes. Export it once for each shape.")
    fields = tuple(i for i, leaf in enumerate(leaves) if isinstance(leaf, records.Field))
    return Call(fixed, tuple(given), tree, types, compat.tracing_context(), fields=fields), leaves


def _flattened(arguments: list[Any]) -> tuple[list[Any], Any]:
    leaves, tree = trees.flatten(arguments)
    return trees.flatten(records.as_dicts(arguments)) if any(map(records.has_fields, leaves)) else (leaves, tree)


def flatten_like(call: Call, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Flattens a call of a program that was compiled for `call`. As in JAX, such a call omits static arguments."""
    names = positional_names(fn)
    places = {key: names.index(key) if key in names else key for key in call.keys}
    in_order = sorted((key for key in call.keys if isinstance(places[key], int)), key=places.__getitem__)
    keywords = {names[key] if isinstance(key, int) and key < len(names) else key: key for key in call.keys}
    given = dict(zip(in_order, args)) | {
        keywords[name]: value for name, value in kwargs.items() if name in keywords
    }
    if not len(args) + len(kwargs) == len(given) == len(call.keys):
        raise TypeError(
            f"This was compiled for the arguments ({', '.join(map(str, keywords))}), but got {len(args)} "
            f"by position and ({', '.join(kwargs)}) by keyword. Pass each once, and leave out the static ones."
        )
    leaves, tree = _flattened([given[key] for key in call.keys])
    if tree != call.tree:
        raise TypeError(f"This was compiled for arguments of the structure {call.tree}, but got {tree}.")
    now = call._replace(static=(), tree=tree).static_values
    if snapshots.of_arguments(now, "the compiled function") != call.state[len(call.static) :]:
        raise TypeError("A static value in the arguments has changed since this was compiled. Lower it again.")
    return leaves


def _type(leaf: Any) -> tuple[tuple[int, ...], Any, bool]:
    if isinstance(leaf, Padded):
        return leaf.shape, *_type(leaf.padded)[1:]
    aval = jax.typeof(reading.struct_of(leaf) if reading.is_stored(leaf) else leaf)
    return aval.shape, aval.dtype, aval.weak_type


def _not_an_array(name: str, given: dict[int | str, Any]) -> str:
    """Returns the error message for the first leaf that can be neither an array nor static."""
    for key, value in given.items():
        for path, leaf in jax.tree.leaves_with_path(value):
            try:
                _type(leaf) if trees.is_array(leaf) else hash(leaf)
            except TypeError:
                return (
                    f"Argument {key!r}{jax.tree_util.keystr(path)} of {name} is a {type(leaf).__name__}, which "
                    "is not an array that JAX takes, and cannot be static. Pass an array or a hashable value."
                )
    raise AssertionError


def without_unused_fields(trace: compat.Trace, call: Call) -> compat.Trace:
    """Returns a trace that takes an empty array in place of each field that the function does not use.

    Such a field is then neither read nor given any memory.
    """
    if not call.fields:
        return trace
    types = [var.aval for var in compat.opened(trace.as_written)[0].invars]
    is_used = compat.used_arguments(trace.as_written)
    if not (unused := {at for i in call.fields if not is_used[at := len(trace.tracers) + i]}):
        return trace

    def flat(*leaves: Any) -> list[Any]:
        given = (jax.lax.full(t.shape, 0, t.dtype) if i in unused else leaves[i] for i, t in enumerate(types))
        return compat.evaluate(trace.as_written, *given)

    structs = [
        jax.ShapeDtypeStruct((0,) if i in unused else t.shape, t.dtype, weak_type=t.weak_type)
        for i, t in enumerate(types)
    ]
    with compat.mesh_context():
        return compat.full_trace(flat, *structs)._replace(tracers=trace.tracers)


def with_empty_fields(leaves: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """Replaces the fields that `without_unused_fields` has dropped by the empty arrays that `types` asks for."""
    return [
        np.zeros(t.shape, t.dtype) if isinstance(leaf, records.Field) and 0 in t.shape else leaf
        for leaf, t in zip(leaves, types)
    ]


def trace(fn: Callable[..., Any], call: Call, mesh: AbstractMesh) -> tuple[compat.Trace, Any]:
    """Traces `fn` for a single device. Returns the trace and the pytree structure of the results."""
    structures = []

    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = call.arguments(leaves)
        with tracing_at_full_size():
            results, tree = trees.flatten(fn(*args, **kwargs))
        structures.append(tree)
        return results

    flat.__name__ = getattr(fn, "__name__", "function")
    names = dict(enumerate(positional_names(fn)))
    stems = (key if isinstance(key, str) else names.get(key, f"args[{key}]") for key in call.keys)
    compat.pose_as(
        flat, fn, [name for each in zip(stems, call.tree.children()) for name in trees.leaf_names(*each)]
    )
    types = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in call.types]
    try:
        with compat.mesh_context():
            return compat.full_trace(flat, *types), structures[-1]
    except RuntimeError as error:
        if "PartitionSpec" not in str(error):
            raise
    # A sharding constraint with a bare PartitionSpec needs an ambient mesh. No other trace is given one, because
    # the mesh would become part of the traced types.
    with compat.mesh_context(mesh):
        return compat.full_trace(flat, *types), structures[-1]
