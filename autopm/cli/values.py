"""Parses the values of command-line options, in the various forms that people type."""

from __future__ import annotations

import ast
import functools
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from autopm import meshes
from autopm.api import ranking
from planner.sharding.mesh import ProcessMesh

T = TypeVar("T")
MAX_LENGTH = 500
SEPARATOR = r"\s*[,xX×*]\s*"
NUMBER = r"[0-9]+"
SHORT_TYPES = {"f": "float", "bf": "bfloat", "c": "complex", "i": "int", "s": "int", "u": "uint"}


class UsageError(Exception):
    """A mistake that the user can fix after one line of explanation, so no traceback is printed."""


def _option(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Makes a parser into an argparse `type` that keeps its message, which argparse drops for a `ValueError`."""

    @functools.wraps(parse)
    def parsed(text: str) -> T:
        if len(text) > MAX_LENGTH:
            raise ArgumentTypeError(f"{text[:20]!r}... is past the limit of {MAX_LENGTH} characters.")
        try:
            return parse(text.strip())
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parsed


def _without_brackets(text: str) -> str:
    return (text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text).strip().removesuffix(",")


def _sizes(text: str) -> tuple[int, ...] | None:
    """Parses `8x8`, `8,8` or `(8, 8)`. Returns None for anything else."""
    pieces = re.split(SEPARATOR, _without_brackets(text))
    return tuple(map(int, pieces)) if all(re.fullmatch(NUMBER, piece) for piece in pieces) else None


@_option
def mesh(text: str) -> ProcessMesh:
    if sizes := _sizes(text):
        return ProcessMesh(sizes)
    matches = [
        re.fullmatch(rf"\s*([^\W\d][\w-]*)\s*=\s*({NUMBER})\s*", piece)
        for piece in _without_brackets(text).split(",")
    ]
    named = [match for match in matches if match]
    if len(named) < len(matches):
        raise ValueError(f"{text!r} is not a mesh. Write it as 8x8, 8,8 or x=8,y=8.")
    return ProcessMesh([int(match[2]) for match in named], [match[1] for match in named])


@_option
def count(text: str) -> int:
    if not re.fullmatch(NUMBER, text) or not int(text):
        raise ValueError(f"{text!r} is not a positive whole number, such as 64.")
    return int(text)


@_option
def devices(text: str) -> int:
    return ranking.shapes_for(count(text))[0].size


@_option
def halo(text: str) -> Any:
    if text == "auto":
        return text
    if not (widths := _sizes(text)):
        raise ValueError(f"{text!r} is not a halo. Write auto, 16, or one for each dimension as in 16,16,0.")
    return meshes.checked_halo(widths if len(widths) > 1 else widths[0])


@_option
def memory(text: str) -> float:
    return meshes.checked_bytes(text)


@_option
def argument(text: str) -> tuple[str | None, Any]:
    """Parses `f32[64,64]`, `64x64`, `key`, `0.5` or `steps=10` into a keyword or None, and a type or value."""
    match = re.fullmatch(r"([^\W\d]\w*)\s*=\s*(.*)", text, re.S)
    keyword, text = match.groups() if match else (None, text)
    if text == "key":
        return keyword, jax.eval_shape(jax.random.key, 0)
    if not re.search(r"[,xX×*\[(]", text):
        try:
            if isinstance(value := ast.literal_eval(text), int | float | complex):
                return keyword, value
        except (ValueError, SyntaxError):
            pass
    typed = re.fullmatch(r"([a-z]+)([0-9]*)\s*(\[.*\])?", text)
    letters, bits, shape = typed.groups() if typed else ("float", "32", text)
    sizes = _sizes(shape) if shape and _without_brackets(shape) else ()
    name = SHORT_TYPES.get(letters, letters) + bits
    known = re.fullmatch(r"bool|bfloat16|float(16|32|64)|complex(64|128)|u?int(8|16|32|64)", name)
    if sizes is None or not known or not text:
        raise ValueError(f"{text!r} is not an argument. Write f32[64,64,64], 64x64x64, key, 0.5 or name=i32[].")
    if max(sizes, default=0) >= 2**63:
        raise ValueError(f"{text!r} has a size past the limit of 2**63.")
    return keyword, jax.ShapeDtypeStruct(sizes, jnp.dtype(name))


@_option
def reach(text: str) -> float | None:
    return meshes.checked_reach(float(text))
