"""Records the state of static values, so that a call can tell whether they have been mutated since the trace.

`jit` compares static arguments with `==`, under which most objects equal themselves however they were changed. A
snapshot instead holds an object's contents, recursively: its attributes, its elements and the data of its arrays.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import io
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from autopm.frontend.sources import USER, owner_of
from autopm.frontend.specs import caller

_VALUES = (types.NoneType, bool, int, str, bytes, range, enum.Enum, np.dtype)
# These types have no state that a trace could depend on, or none that a program would change.
_STATELESS = (
    *(io.IOBase, threading.Thread, threading.local, type(threading.Lock()), type(threading.RLock())),
    *(np.ufunc, property, weakref.ref, types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_IMMUTABLE_PACKAGES = ("jax", "jaxlib", "autopm", "planner", "logging")


class OpaqueError(Exception):
    """The state of an object cannot be inspected. The exception's argument is that object."""


class _Identity:
    """Compares an object by identity. It keeps the object alive, so that no other object can get its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def is_plain_value(value: Any) -> bool:
    """Returns whether `==` is enough to compare the value.

    Lists count, because JAX holds a dict's keys in a list.
    """
    return (
        all(map(is_plain_value, value))
        if type(value) in (tuple, list)
        else isinstance(value, (*_VALUES, float, complex))
    )


def of_arguments(values: Mapping[int | str, Any], function: str) -> tuple[Hashable, ...]:
    """Returns a snapshot of each argument's static values.

    Snapshots are equal only for values in the same state.
    """
    state = []
    for key, value in values.items():
        try:
            state.append(_Snapshots().of(value, in_code=False))
        except (OpaqueError, RecursionError) as error:
            what = type(error.args[0]).__name__ if isinstance(error, OpaqueError) else "very deep structure"
            raise TypeError(
                f"{caller()}: argument {key!r} of {function} is static and holds a {what}, in which autopm cannot "
                "see changes, so a later call might give the old result. Pass the numbers that you need from it. "
                "If it never changes, close over it."
            ) from None
    return tuple(state)


class _Snapshots:
    """Takes the snapshot of one argument. It numbers the objects that it has seen, so that cycles end."""

    def __init__(self) -> None:
        self._seen: dict[_Identity, int] = {}

    def of(self, value: Any, in_code: bool) -> Any:
        """Returns a hashable snapshot of `value`.

        An object that cannot be inspected is an error, unless it is `in_code`: part of a closure, a class or a
        module. There it is compared by identity.
        """
        kind = type(value)
        if isinstance(value, _VALUES):
            return kind, value
        if kind in (float, complex):
            # As numbers, 0.0 would equal -0.0, and NaN would not equal itself.
            return repr(value)
        if kind in (tuple, frozenset):
            return kind, kind(self.of(each, in_code) for each in value)
        if (key := _Identity(value)) in self._seen:
            return "seen", self._seen[key]
        self._seen[key] = len(self._seen)
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            return key, self.of(_variables_of_code(value), in_code=True)
        if isinstance(value, _STATELESS) or (
            kind.__module__.partition(".")[0] in _IMMUTABLE_PACKAGES and not isinstance(value, functools.partial)
        ):
            return _by_value_if_possible(value)
        try:
            return self.of(kind, in_code), self.of(_contents(value), in_code)
        except OpaqueError:
            if not in_code:
                raise
            return key


def _by_value_if_possible(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) and not hasattr(value, "__array__") else _Identity(value)


def _contents(value: Any) -> Any:
    """Returns everything that an object holds, in built-in containers."""
    own = object.__getstate__(value) if _is_users(type(value)) else None
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        data = np.ascontiguousarray(value).reshape(-1)
        elements = (
            tuple(data.tolist()) if data.dtype.hasobject else hashlib.sha256(data.view(np.uint8).data).digest()
        )
        return value.shape, value.dtype, elements, getattr(value, "__dict__", None)
    if isinstance(value, dict | types.MappingProxyType):
        return tuple(value.items()), own
    if isinstance(value, list | tuple | set):
        return (frozenset if isinstance(value, set) else tuple)(value), own
    try:
        reduced = value.__reduce_ex__(4)  # This is what pickle would save.
    except Exception:
        if own is None:
            raise OpaqueError(value) from None
        return own
    if isinstance(reduced, str):
        return reduced
    return *reduced[1:3], *(tuple(items or ()) for items in reduced[3:5]), own


def _variables_of_code(code: type | types.ModuleType | types.FunctionType) -> tuple[Any, ...]:
    """Returns the defaults and closure of a function, or the variables of a class or module.

    Only the user's own code is inspected. A library's code is assumed not to change.
    """
    if isinstance(code, types.FunctionType):
        if owner_of(code.__code__.co_filename) != USER:
            return ()
        return code.__defaults__, code.__kwdefaults__, vars(code), *map(_cell_value, code.__closure__ or ())
    owners = filter(_is_users, code.__mro__ if isinstance(code, type) else [code])
    variables = (
        each for owner in owners for each in vars(owner).items() if not each[0].startswith(("__", "_abc_"))
    )
    return tuple(
        each for each in variables if not isinstance(each[1], types.ModuleType | classmethod | staticmethod)
    )


def _cell_value(cell: types.CellType) -> Any:
    return cell.cell_contents if cell != types.CellType() else None


def _is_users(owner: type | types.ModuleType) -> bool:
    """Returns whether a class or module belongs to the user's own code."""
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    if (file := getattr(module, "__file__", None)) is not None:
        return owner_of(file) == USER
    # Neither a notebook nor a built-in module has a file, but only the built-in module has a spec.
    return getattr(module, "__spec__", None) is None
