"""Turns a command-line target such as `sim.py:build` into a function and its arguments.

The target is either the function itself, whose arguments are given by `--arg`, or a *builder*: a function that
returns `(function, arguments)`.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax

from autopm.cli.values import UsageError
from planner.ir.tensor import Source

T = TypeVar("T")
# What JAX raises when code asks for the value of an abstract array.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Job(NamedTuple):
    """A call to plan.

    Attributes:
        fn: The function.
        args: Its positional arguments, which may be abstract.
        kwargs: Its keyword arguments.
    """

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


def names_a_function(target: str) -> bool:
    """Whether `target` has the form `PLACE:FUNCTION`, and is not the name of a file."""
    _, colon, name = target.rpartition(":")
    return bool(colon) and all(part.isidentifier() for part in name.split(".")) and not os.path.isfile(target)


def find(target: str) -> Callable[..., Any]:
    """Imports the function that `target` names."""
    if not names_a_function(target):
        raise UsageError(
            f"{target} names no function. Write FILE.py:FUNCTION or MODULE:FUNCTION, as in sim.py:build."
        )
    place, _, name = target.rpartition(":")
    module = (
        _import_file(Path(place))
        if place.endswith(".py") or os.sep in place or "/" in place
        else _import_module(place)
    )
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        defined = [key for key in functions if getattr(vars(module)[key], "__module__", None) == module.__name__]
        near = difflib.get_close_matches(name, functions, 1)
        advice = f"Did you mean {near[0]}?" if near else f"It defines {', '.join(defined[:12]) or 'none'}."
        raise UsageError(f"{place} has no function {name}. {advice}") from None
    if not callable(found):
        raise UsageError(f"{target} is of type {type(found).__name__}, not a function.")
    return found


def _import_module(name: str) -> ModuleType:
    if not all(name.split(".")):
        raise UsageError(f"{name!r} is neither a file nor a module. Write FILE.py:FUNCTION or MODULE:FUNCTION.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise UsageError(f"There is no module {name}. For a file, write its path, as in sim.py:build.") from None


def _import_file(path: Path) -> ModuleType:
    """Imports a Python file. One inside a package is imported as part of it, so that relative imports work."""
    if not path.is_file() or path.suffix != ".py":
        raise UsageError(f"There is no Python file {path}.")
    path = Path(os.path.abspath(path))
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [str(root)]
    sys.path += [folder for folder in (str(path.parent), os.getcwd()) if folder not in sys.path]
    top = root / parts[0] / "__init__.py" if root != path.parent else path
    name = parts[0].replace(".", "_")
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(top):
        name += "_"  # the user's `random.py` must not be mistaken for Python's
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, top)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(".".join([name, *parts[1:]]))


def with_job(
    target: str, size: int | None, arguments: Sequence[tuple[str | None, Any]], use: Callable[[Job], T]
) -> T:
    """Loads `target`, and returns `use(job)`.

    This takes a callback because a builder runs under `jax.eval_shape`, so that its arrays are never allocated.
    They are valid only inside that trace.
    """
    # A script that uses argparse itself must not see our arguments.
    saved_argv, sys.argv = sys.argv, [target.rpartition(":")[0]]
    try:
        return _load_and_use(target, size, arguments, functools.partial(_with_helpful_errors, target, use))
    except SystemExit as stop:
        raise UsageError(
            f"{target} exited with {stop.code!r} while it was loaded. Give its options defaults, or put what runs "
            'it under if __name__ == "__main__".'
        ) from None
    finally:
        sys.argv = saved_argv


def _with_helpful_errors(target: str, use: Callable[[Job], T], job: Job) -> T:
    """Returns `use(job)`. Missing arguments, and traced ones that must be static, become usage errors."""
    _check_call(target, job.fn, job.args, job.kwargs, "Give it each of its arguments, the static ones too.")
    try:
        return use(job)
    except TypeError as error:
        if not (found := re.search(r"depends on the values? of the arguments? (.+?)\.(?:\s|$)", str(error))):
            raise
        raise UsageError(
            f"{_users_line(error)}: {target} needs the value of {found[1]} while it is traced. Make that static, "
            "with static_argnames of jax.jit or autopm.parallelize, or close over it in a builder."
        ) from None


def _users_line(error: Exception) -> Source:
    """The innermost line of an exception's traceback that is in neither JAX nor autopm."""
    ours = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("jax", "autopm"))
    frames = (each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours))
    return [Source(), *(Source(each.filename, each.lineno or 0) for each in frames)][-1]


def _load_and_use(
    target: str, size: int | None, arguments: Sequence[tuple[str | None, Any]], use: Callable[[Job], T]
) -> T:
    fn = find(target)
    if arguments:
        args = [value for keyword, value in arguments if keyword is None]
        kwargs = {keyword: value for keyword, value in arguments if keyword is not None}
        _check_call(target, fn, args, kwargs, "Give one --arg for each of its arguments.")
        return use(Job(fn, args, kwargs))
    sizes = [] if size is None else [size]
    advice = "Give -n if it returns (function, arguments), or else one --arg for each of its arguments."
    _check_call(target, fn, sizes, {}, advice)
    results = []
    try:
        jax.eval_shape(lambda: results.append(use(_call_builder(target, fn, sizes))))
    except NEEDS_VALUES:
        print(f"autopm: {target} needs the values of its arrays, so they are made for real.", file=sys.stderr)
        return use(_call_builder(target, fn, sizes))
    return results[0]


def _check_call(
    target: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], advice: str
) -> None:
    """Raises a usage error with `advice` if the arguments do not match the function's signature."""
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot call {target}: {error}. {advice}") from None
    except ValueError:  # it has no signature to check
        pass


def _call_builder(target: str, builder: Callable[..., Any], sizes: Sequence[int]) -> Job:
    """Calls a builder and checks what it returns. A function without arguments is itself the job."""
    if sizes and hasattr(builder, "lower"):
        raise UsageError(f"{target} is jitted or parallel, so no builder. Give it --arg, not -n.")
    try:
        built = builder(*sizes)
    except Exception as error:
        error.add_note(f"{target} was called as a builder. If it is a plain function, give it --arg, not -n.")
        raise
    match built:
        case (fn, [*args]) if callable(fn):
            return Job(fn, args, {})
        case (fn, [*args], dict(kwargs)) if callable(fn):
            return Job(fn, args, kwargs)
        case (fn, other, *_) if callable(fn):
            raise UsageError(
                f"{target} must return (function, arguments), with the arguments in a tuple, but the function is "
                f"followed by {'an array' if hasattr(other, 'shape') else type(other).__name__}. Write (fn, (x,))."
            )
    if not sizes and not callable(built):
        return Job(builder, (), {})
    raise UsageError(
        f"{target} must return (function, arguments), with the arguments in a tuple, but its result is of type "
        f"{type(built).__name__}. For a plain function, give --arg for each argument instead of -n."
    )
