"""Matches the arguments of `store` with each other, and checks what can be checked without values or files."""

from __future__ import annotations

import operator
import os
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from autopm import casting
from autopm.io import formats, records
from autopm.io.formats import Key
from autopm.io.padded import Padded
from planner.ir.tensor import Source
from planner.sharding.layout import Shape


@dataclass(frozen=True)
class Number:
    """Stands for a JAX scalar among the options, whose value is not known while a function is traced.

    Attributes:
        index: Its position in the list of all such scalars.
    """

    index: int


class Window(NamedTuple):
    """What `jax.ds(start, size)` selects in a region.

    Attributes:
        start: The first index.
        size: The number of indices.
        step: The distance between them.
    """

    start: Any
    size: Any
    step: Any


@dataclass(frozen=True, eq=False)
class Entry:
    """One array, and where it goes.

    Attributes:
        name: What messages call it, such as "array['mass'] at run.py:12".
        shape: Its shape.
        dtype: The type of its elements.
        targets: Its target, or the targets that its rows are dealt to. A path is a string.
        key: Its name inside the target, if that holds a tree of arrays.
        region: The part of the target that it fills, as an index, or `None`.
        rows: How many of its rows are written, or `None` for all.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    targets: tuple[Any, ...]
    key: Key
    region: tuple[Any, ...] | None
    rows: int | Number | None

    @property
    def is_in_place(self) -> bool:
        """Whether it is written into something that exists, and not into a new file."""
        return self.region is not None or not isinstance(self.targets[0], str)


@dataclass(frozen=True, eq=False)
class Request:
    """One call of `store`, without its JAX values.

    Attributes:
        entries: The arrays.
        fields: The values for the braces in the paths, or `None` if braces are ordinary characters.
        source: The user's line.
    """

    entries: tuple[Entry, ...]
    fields: dict[str, Any] | None
    source: Source

    def described(self, numbers: Sequence[Any] | None = None) -> list[str]:
        """Returns a line for each array, for processes to compare. They may name a folder differently."""

        def label(target: Any) -> str:
            if not isinstance(target, str):
                return type(target).__name__
            return os.path.basename(os.path.normpath(target if numbers is None else self.path(target, numbers)))

        def options(entry: Entry) -> str:
            given = {"regions": entry.region, "rows": entry.rows}
            known = {name: value if numbers is None else resolved(value, numbers) for name, value in given.items()}
            return "".join(f" with {name}={value}" for name, value in known.items() if value is not None)

        return [
            f"{each.name.removesuffix(f' at {self.source}')} {each.dtype}{list(each.shape)} "
            f"for {', '.join(map(label, each.targets))}{options(each)}"
            for each in self.entries
        ]

    def path(self, template: str, numbers: Sequence[Any]) -> str:
        """Returns a path with its fields filled in."""
        if self.fields is None:
            return template
        try:
            return template.format(**{name: resolved(value, numbers) for name, value in self.fields.items()})
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{self.source}: store cannot fill in {template!r} from the fields {list(self.fields)} "
                f"({type(error).__name__}: {error}). Write a brace that is part of the name as {{{{ or }}}}."
            ) from None


def resolved(option: Any, numbers: Sequence[Any]) -> Any:
    """Replaces each `Number` in an option by its value."""
    if isinstance(option, Number):
        return _as_python(np.asarray(numbers[option.index]))
    if isinstance(option, slice):
        return slice(*resolved((option.start, option.stop, option.step), numbers))
    if isinstance(option, tuple):
        parts = tuple(resolved(each, numbers) for each in option)
        return Window(*parts) if isinstance(option, Window) else parts
    return option


def _as_python(scalar: np.ndarray | np.generic) -> Any:
    """Returns a Python number. The float32 nearest to 0.1 gives 0.1, as it would be printed."""
    return float(str(scalar)) if jax.dtypes.issubdtype(scalar.dtype, np.floating) else scalar.item()


def parse(
    arrays: Any, targets: Any, regions: Any, rows: Any, fields: Any, source: Source
) -> tuple[Request, list[Array | Padded | np.ndarray], list[Array]]:
    """Returns the request, the value of each of its entries, and the value of each `Number`."""
    options = _Options(source)
    if any(map(records.has_fields, jax.tree.leaves(arrays))):
        arrays = jax.tree.map(_as_dict, arrays)
    region_of = options.for_each_array("regions", regions, arrays, _is_region, options.region)
    rows_of = options.for_each_array("rows", rows, arrays, _is_leaf, options.count)
    entries, values = [], []
    for outer, subtree, own in _with_targets(arrays, targets, (), source):
        leaves = jax.tree.leaves_with_path(subtree)
        if not leaves:
            raise ValueError(f"{source}: store got no array for the target {own[0]!r:.80}.")
        for inner, leaf in leaves:
            path = (*outer, *inner)
            value = _checked_array(name := f"array{jax.tree_util.keystr(path)} at {source}", leaf)
            count = rows_of.get(path) if value.ndim else None
            entries.append(
                Entry(name, value.shape, value.dtype, own, _key(name, inner), region_of.get(path), count)
            )
            values.append(value)
    request = Request(tuple(entries), options.fields(fields), source)
    _check_paths(request, [np.zeros((), number.dtype) for number in options.numbers])
    return request, values, options.numbers


def _as_dict(leaf: Any) -> Any:
    return {name: _as_dict(leaf[name]) for name in leaf.dtype.names} if records.has_fields(leaf) else leaf


def _is_leaf(tree: Any) -> bool:
    return jax.tree_util.all_leaves([tree])


def _is_window(index: Any) -> bool:
    return isinstance(index, type(jax.ds(0, 1)))


def _is_region(tree: Any) -> bool:
    is_index = type(tree) is tuple and not any(isinstance(each, tuple) for each in tree)
    return is_index or _is_window(tree) or _is_leaf(tree)


def _children(what: str, given: Any, arrays: Any, source: Source) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the key of each child of `arrays`, that child, and the same child of `given`."""
    (own, tree), (others, other_tree) = (
        jax.tree.flatten_with_path(node, is_leaf=lambda each, node=node: each is not node)  # type: ignore[misc]
        for node in (arrays, given)
    )
    if tree != other_tree:  # type: ignore[operator]
        raise ValueError(
            f"{source}: store needs {what} for each array, in their structure {jax.tree.structure(arrays)}, "
            f"not {given!r:.80}."
        )
    return ((key, child, other) for ((key,), child), (_, other) in zip(own, others))


def _with_targets(arrays: Any, targets: Any, path: Any, source: Source) -> Iterator[tuple[Any, Any, Any]]:
    """Yields each subtree of `arrays` that has a target or a list of targets, with its path and those targets."""
    is_dealt = type(targets) in (list, tuple) and type(arrays) not in (list, tuple)
    if not is_dealt and not _is_leaf(targets):
        for key, child, own in _children("a target", targets, arrays, source):
            yield from _with_targets(child, own, (*path, key), source)
        return
    given = targets if is_dealt else [targets]
    listed = tuple(os.fsdecode(each) if isinstance(each, str | bytes | os.PathLike) else each for each in given)
    if len({isinstance(each, str) for each in listed}) != 1:
        raise ValueError(
            f"{source}: store deals rows to a list of paths or a list of datasets, not to {targets!r:.80}."
        )
    yield path, arrays, listed


class _Options:
    """Checks `regions`, `rows` and `fields`, and collects the JAX scalars in them.

    Attributes:
        source: The user's line.
        numbers: The scalar that each `Number` stands for.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.numbers: list[Array] = []

    def for_each_array(
        self, name: str, option: Any, arrays: Any, is_one: Callable[[Any], bool], checked: Callable[..., Any]
    ) -> dict[Any, Any]:
        """Returns the option for the path of each array. One value serves all the arrays of a subtree."""
        if option is None:
            return {}
        if is_one(option):
            return dict.fromkeys((path for path, _ in jax.tree.leaves_with_path(arrays)), checked(option, arrays))
        return {
            (key, *path): value
            for key, child, own in _children(f"{name} or None", option, arrays, self.source)
            for path, value in self.for_each_array(name, own, child, is_one, checked).items()
        }

    def _number(self, value: Array) -> Number:
        self.numbers.append(value)
        return Number(len(self.numbers) - 1)

    def _integer(self, value: Any, expected: str) -> int | Number:
        if isinstance(value, Array):
            if not value.shape and jax.dtypes.issubdtype(value.dtype, np.integer):
                return self._number(value)
        elif hasattr(value, "__index__") and not np.ndim(value) and np.asarray(value).dtype.kind in "iu":
            return operator.index(value)
        raise TypeError(f"{self.source}: {expected}, not {value!r:.80}.")

    def count(self, rows: Any, arrays: Any) -> int | Number:
        lengths = {np.shape(leaf)[0] for leaf in jax.tree.leaves(arrays) if np.shape(leaf)}
        if len(lengths) != 1:
            raise ValueError(
                f"{self.source}: one count of rows needs arrays of one length, but these have {sorted(lengths)}. "
                "Give rows the structure of the arrays, with None for those that are stored in full."
            )
        return self._integer(rows, "rows is the number of valid rows, one integer")

    def region(self, region: Any, _: Any) -> tuple[Any, ...]:
        def integer(value: Any) -> Any:
            return self._integer(value, "a region is a tuple of integers and slices, as in regions=(i,)")

        def checked(index: Any) -> Any:
            if isinstance(index, slice):
                return slice(*(at if at is None else integer(at) for at in (index.start, index.stop, index.step)))
            if _is_window(index):
                return Window(*map(integer, (index.start, index.size, index.stride)))
            return index if index is ... else integer(index)

        return tuple(map(checked, region if type(region) is tuple else [region]))

    def fields(self, fields: Any) -> dict[str, Any] | None:
        if fields is None:
            return None
        if not isinstance(fields, Mapping) or not all(
            isinstance(name, str) and not np.shape(value) for name, value in fields.items()
        ):
            raise TypeError(
                f"{self.source}: fields maps names to single numbers or strings, as in fields={{'step': i}}, "
                f"not {fields!r:.80}."
            )

        def checked(value: Any) -> Any:
            if isinstance(value, Array):
                return self._number(value)
            return _as_python(value) if isinstance(value, np.ndarray | np.generic) else value

        return {name: checked(value) for name, value in fields.items()}


def _checked_array(name: str, leaf: Any) -> Array | Padded | np.ndarray:
    value = leaf if isinstance(leaf, Array | Padded) else casting.unmasked(leaf, name)
    if not jax.dtypes.issubdtype(value.dtype, np.number) and value.dtype != bool:
        raise TypeError(
            f"store writes arrays of numbers, but {name} is of {value.dtype}. For keys, store their key_data."
        )
    return value


def _key(name: str, path: Any) -> Key:
    """Returns the names of the groups and the dataset for a path in a pytree. A slash separates names."""
    text = jax.tree_util.keystr(path, simple=True, separator="/")
    key = tuple(text.removeprefix("/").split("/")) if path else ()
    if any(not part.strip(".") or "\0" in part for part in key):
        raise ValueError(f"{name} cannot have the name {text!r} in a file. Give it another key.")
    return key


def _check_paths(request: Request, numbers: Sequence[Any]) -> None:
    """Checks that each path can hold its arrays. `numbers` only need to have the right types."""
    templates = [(entry, each) for entry in request.entries for each in entry.targets if isinstance(each, str)]
    for entry, template in templates:
        found = formats.format_of(request.path(template, numbers))
        found.library()
        if found is formats.NPY and entry.key:
            raise ValueError(
                f"{template} holds one array, but {entry.name} is part of a tree. Pass a target for each array, "
                "or a path that ends in .h5 or .zarr."
            )
        if not entry.is_in_place and np.dtype(entry.dtype.str) != entry.dtype:
            raise TypeError(
                f"{template}: {found.name} cannot hold {entry.dtype}. Convert {entry.name} to float32."
            )
        if found is formats.ZARR and any(part in formats.ZARR_METADATA or "\\" in part for part in entry.key):
            raise ValueError(f"Zarr cannot give {entry.name} the name {'/'.join(entry.key)!r}. Use another key.")
    parts = (part for _, template in templates for part in string.Formatter().parse(template))
    if request.fields and not any(field is not None for _, field, *_ in parts):
        raise ValueError(
            f"{request.source}: store got fields, but no path uses them, so each call would replace the last "
            f"one's file. Put them in braces, as in 'snap-{{{next(iter(request.fields))}}}.h5'."
        )
