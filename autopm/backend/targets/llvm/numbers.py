"""How each NumPy dtype is represented in registers and in memory, and conversions that match XLA's exactly.

A `Number` is a tuple of vectors: the real and imaginary parts of a complex number, or else a single vector.
Half-precision numbers are held in registers as floats, and rounded after each operation.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from autopm.backend.targets.llvm.code import Code, Vec
from planner.ir.tensor import category

Number = tuple[Vec, ...]

_FLOATS = {
    "float16": "float",
    "bfloat16": "float",
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
}
_INTEGERS = {f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_IN_REGISTERS = {"bool": "i1", **_INTEGERS, **_FLOATS}
_IN_MEMORY = _IN_REGISTERS | {"bool": "i8", "float16": "i16", "bfloat16": "i16"}

SUPPORTED = frozenset(_IN_REGISTERS)


@functools.cache
def element(dtype: Any) -> str:
    """The LLVM type of one part of a number in a register."""
    return _IN_REGISTERS[dtype.name]


@functools.cache
def stored_element(dtype: Any) -> str:
    """The LLVM type of one part of a number in memory."""
    return _IN_MEMORY[dtype.name]


def parts(dtype: Any) -> int:
    return 2 if category(dtype) == "complex" else 1


def alignment(dtype: Any) -> int:
    return dtype.itemsize // parts(dtype)


def literal(value: Any, dtype: Any, lanes: int = 1) -> Number:
    value = np.asarray(value).astype(dtype)
    each = (value.real, value.imag) if parts(dtype) == 2 else (value,)
    return tuple(Vec("", element(dtype), lanes).constant(part.item()) for part in each)


def from_memory(code: Code, x: Vec, dtype: Any) -> Vec:
    """Converts loaded elements to their form in registers. `to_memory` restores every bit, even of a NaN."""
    if dtype.name == "float16":
        wide, bits = code.cast("fpext", code.cast("bitcast", x, "half"), "float"), code.cast("sext", x, "i32")
        nan = code.op("or", code.op("shl", bits, 13), 0x7F80_0000)  # `fpext` would make a signalling NaN quiet
        return code.select(code.op("fcmp uno", wide, wide), code.cast("bitcast", nan, "float"), wide)
    if dtype.name == "bfloat16":
        return code.cast("bitcast", code.op("shl", code.cast("zext", x, "i32"), 16), "float")
    return code.op("icmp ne", x, 0) if dtype.name == "bool" else x


def to_memory(code: Code, x: Vec, dtype: Any) -> Vec:
    """Converts a register to the elements to store, rounding to half precision where that is the dtype."""
    if dtype.name not in ("float16", "bfloat16"):
        return code.cast("zext", x, "i8") if dtype.name == "bool" else x
    bits = code.cast("bitcast", x, "i32")
    if dtype.name == "float16":
        nearest, mantissa_bits = code.cast("bitcast", code.cast("fptrunc", x, "half"), "i16"), 10
    else:  # round to nearest even: add half a unit in the last place, or just under half if that place is even
        half = code.op("add", code.op("and", code.op("lshr", bits, 16), 1), 0x7FFF)
        nearest, mantissa_bits = code.cast("trunc", code.op("lshr", code.op("add", bits, half), 16), "i16"), 7
    # A NaN keeps its sign and the top of its payload. If that is 0, a bit is set, or it would be infinity.
    mask = (1 << mantissa_bits) - 1
    payload = code.op("and", code.op("lshr", bits, 23 - mantissa_bits), mask)
    payload = code.select(code.op("icmp eq", payload, 0), payload.constant((mask + 1) // 2), payload)
    nan = code.op("or", code.op("and", code.op("or", code.op("lshr", bits, 16), 0x7FFF), ~mask), payload)
    return code.select(code.op("fcmp uno", x, x), code.cast("trunc", nan, "i16"), nearest)


def rounded(code: Code, x: Vec, dtype: Any) -> Vec:
    """Rounds a float in a register to the precision of its dtype."""
    return from_memory(code, to_memory(code, x, dtype), dtype) if dtype.itemsize == 2 else x


def converted(code: Code, x: Number, source: Any, target: Any) -> Number:
    """`lax.convert_element_type`, from the dtype `source` to the dtype `target`."""
    if source == target:
        return x
    if category(target) == "bool":
        flags = [code.op("fcmp une" if part.element in _FLOATS.values() else "icmp ne", part, 0) for part in x]
        return (code.op("or", *flags) if len(flags) == 2 else flags[0],)
    each = [_real_converted(code, part, source, target) for part in x[: parts(target)]]
    return (*each, each[0].constant(0))[: parts(target)]


def _real_converted(code: Code, x: Vec, source: Any, target: Any) -> Vec:
    into, from_float = element(target), source.name in _FLOATS
    if target.name in _FLOATS:
        if from_float:
            how = "fpext" if into == "double" else "fptrunc"
        else:
            how = "sitofp" if category(source) == "int" else "uitofp"
        return rounded(code, code.cast(how, x, into), target)
    if from_float:
        return _saturated(code, x, target)
    widens = int(into[1:]) > int(x.element[1:])
    return code.cast("trunc" if not widens else "sext" if category(source) == "int" else "zext", x, into)


def _saturated(code: Code, x: Vec, target: Any) -> Vec:
    """Converts floats to integers, rounding towards zero. NaN becomes 0, and values out of range are clamped."""
    limits = np.iinfo(target)
    whole = code.cast("fptosi" if limits.min else "fptoui", x, element(target))
    whole = code.select(code.op("fcmp oge", x, limits.max + 1), whole.constant(limits.max), whole)
    whole = code.select(code.op("fcmp ole", x, limits.min), whole.constant(limits.min), whole)
    return code.select(code.op("fcmp uno", x, x), whole.constant(0), whole)
