"""LLVM code for the elementwise functions that a kernel can contain, for each category of dtype.

Floor, rounding, remainder and conversion decide which cell a particle hits, so they must agree with XLA to the
bit. No instruction here has a fast-math flag, and no input has an undefined result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autopm.backend.targets.llvm import numbers, transcendental
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.handlers import has_fma
from autopm.backend.targets.llvm.numbers import Number
from planner.ir.tensor import category
from planner.kernel.program import Apply, Instruction, Literal

Function = Callable[..., Vec]

# The functions that come from `transcendental` or the C library on a CPU, and from libdevice on a GPU.
MATHS = frozenset(
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma log log1p log2 pow sin "  # noqa: SIM905
    "sinh tan tanh".split()
)
# Constant exponents up to this size, whole or half, become products, whose rounding errors add up.
MAX_EXPONENT = 6
_ORDERS = ("lt", "le", "gt", "ge")


def _instruction(name: str) -> Function:
    return lambda code, a, b: code.op(name, a, b)


def _intrinsic(name: str, *more: str) -> Function:
    return lambda code, *operands: code.intrinsic(name, *operands, *more)


def _maths(name: str) -> Function:
    return lambda code, *operands: transcendental.function(code, name, *operands)


def _as_in_xla(exact: Function, on_cuda: str) -> Function:
    """On a GPU, XLA divides float32 and takes roots with approximate instructions, so a kernel does too."""

    def function(code: Code, *operands: Vec) -> Vec:
        is_approximate = code.for_cuda and operands[0].element == "float"
        return code.by_lanes(f"llvm.nvvm.{on_cuda}", *operands) if is_approximate else exact(code, *operands)

    return function


_divided = _as_in_xla(_instruction("fdiv"), "div.full")


def _bits(x: Vec) -> int:
    return {"float": 32, "double": 64}.get(x.element) or int(x.element[1:])


def _negated(code: Code, x: Vec) -> Vec:
    return x._replace(name=code.emit(f"fneg {x}"))


def _float_remainder(code: Code, x: Vec, y: Vec) -> Vec:
    """C's `fmod`, in the cheapest way that is exact for all lanes.

    A position that is at most one box outside the grid needs one subtraction. Most other numbers need one
    division, and the rest need long division.
    """
    rest, by = code.intrinsic("fabs", x), code.intrinsic("fabs", y)
    less = code.intrinsic("copysign", code.op("fsub", rest, by), x)
    result = Slot(code, (code.select(code.op("fcmp oge", rest, by), less, x),))
    with code.when(code.reduced("or", code.op("fcmp uge", rest, code.op("fadd", by, by))), is_rare=True):
        if code.for_cuda or has_fma():
            remainder, is_inexact = _remainder_by_division(code, x, y)
            result.store((remainder,))
        else:
            is_inexact = "true"
        with code.when(is_inexact, is_rare=True):
            result.store((_long_remainder(code, x, y),))
    return result.load()[0]


def _remainder_by_division(code: Code, x: Vec, y: Vec) -> tuple[Vec, str]:
    """C's `fmod`, and a flag that is set if any lane is out of the range in which this is exact.

    While floats can hold every whole number up to the quotient, it is right or, by rounding, one too large. Either
    way the remainder is a multiple of the divisor's last place and no larger than it, so a fused multiply-add
    gives it exactly, unless it is so small that it is flushed to zero.
    """
    rest, by, limits = code.intrinsic("fabs", x), code.intrinsic("fabs", y), np.finfo(f"float{_bits(x)}")
    quotient = code.intrinsic("floor", code.op("fdiv", rest, by))
    left = code.intrinsic("fma", _negated(code, quotient), by, rest)
    left = code.select(code.op("fcmp olt", left, 0), code.op("fadd", left, by), left)
    too_large = code.op("fcmp uge", quotient, 2.0**limits.nmant)
    too_small = code.op("fcmp olt", by, float(limits.tiny) * 2.0**limits.nmant)
    remainder = code.select(code.op("fcmp olt", rest, by), x, code.intrinsic("copysign", left, x))
    return remainder, code.reduced("or", code.op("or", too_large, too_small))


def _remainder_by_power_of_two(code: Code, x: Vec, divisor: float) -> Vec:
    """C's `fmod` for a power of two that is at least 1. Dividing and multiplying by that is exact."""
    multiple = code.op("fmul", code.intrinsic("trunc", code.op("fmul", x, 1 / divisor)), divisor)
    left = code.intrinsic("copysign", code.op("fsub", x, multiple), x)
    return code.select(code.op("fcmp olt", code.intrinsic("fabs", x), divisor), x, left)


def _long_remainder(code: Code, x: Vec, y: Vec) -> Vec:
    """C's `fmod`, by binary long division, in which each subtraction is exact.

    The first loop doubles the divisor for as long as it fits, and the second subtracts and halves it.
    """
    rest, by = code.intrinsic("fabs", x), code.intrinsic("fabs", y)
    defined = code.op("and", code.op("fcmp olt", rest, float("inf")), code.op("fcmp ogt", by, 0))
    multiple = code.select(code.op("and", defined, code.op("fcmp oge", rest, by)), by, by.constant(float("nan")))

    def named(name: str) -> Vec:
        return x._replace(name=name)

    def doubled(name: str) -> tuple[Vec, Vec]:
        twice = code.op("fadd", named(name), named(name))
        return code.op("fcmp ole", twice, rest), twice

    with code.repeat([(x.type, multiple.name)], lambda name: code.reduced("or", doubled(name)[0])) as (
        (top,),
        following,
    ):
        following.append(code.select(*doubled(top), named(top)).name)

    def can_subtract(part: str, _: str = "") -> Vec:
        return code.op("fcmp oge", named(part), by)

    starts = [(x.type, top), (x.type, rest.name)]
    with code.repeat(starts, lambda *names: code.reduced("or", can_subtract(*names))) as ((part, left), following):
        fits = code.op("and", can_subtract(part), code.op("fcmp oge", named(left), named(part)))
        less = code.select(fits, code.op("fsub", named(left), named(part)), named(left))
        following += [code.op("fmul", named(part), 0.5).name, less.name]
    return code.select(defined, code.intrinsic("copysign", named(left), x), x.constant(float("nan")))


def _in_total_order(predicate: str) -> Function:
    """A comparison in the order that sorts and searches use: -NaN < -inf < -0 < +0 < inf < NaN."""

    def key(code: Code, x: Vec) -> Vec:
        bits = code.cast("bitcast", x, f"i{_bits(x)}")
        return code.op("xor", bits, code.op("lshr", code.op("ashr", bits, _bits(x) - 1), 1))

    return lambda code, a, b: code.op(f"icmp {predicate}", key(code, a), key(code, b))


def _division(instruction: str) -> Function:
    """Integer division as in XLA: `x / 0` has all bits set, `x % 0` is `x`, and `MIN / -1` is `MIN`."""

    def divide(code: Code, x: Vec, y: Vec) -> Vec:
        by_zero = unsafe = code.op("icmp eq", y, 0)
        if instruction[0] == "s":
            overflows = code.op("and", code.op("icmp eq", x, -(2 ** (_bits(x) - 1))), code.op("icmp eq", y, -1))
            unsafe = code.op("or", by_zero, overflows)
        result = code.op(instruction, x, code.select(unsafe, y.constant(1), y))
        return code.select(by_zero, x if instruction.endswith("rem") else x.constant(-1), result)

    return divide


def _shift(instruction: str) -> Function:
    """A shift as in XLA, where a distance of the full width or more shifts all bits out."""

    def shift(code: Code, x: Vec, by: Vec) -> Vec:
        all_out = code.op("ashr", x, _bits(x) - 1) if instruction == "ashr" else x.constant(0)
        return code.select(code.op("icmp ult", by, _bits(x)), code.op(instruction, x, by), all_out)

    return shift


_FLOAT: dict[str, Function] = {
    **{name: _instruction(f"f{name}") for name in ("add", "sub", "mul")},
    **{name: _instruction(f"fcmp o{name}") for name in ("eq", *_ORDERS)},
    **{name: _intrinsic(name) for name in ("floor", "ceil")},
    **{name: _maths(name) for name in MATHS},
    "ne": _instruction("fcmp une"),
    "eq_to": _in_total_order("eq"),
    "le_to": _in_total_order("sle"),
    "lt_to": _in_total_order("slt"),
    "abs": _intrinsic("fabs"),
    "max": _intrinsic("maximum"),
    "min": _intrinsic("minimum"),
    "neg": _negated,
    "rem": _float_remainder,
    "div": _divided,
    "sqrt": _as_in_xla(_intrinsic("sqrt"), "sqrt.approx.f"),
    "rsqrt": _as_in_xla(
        lambda code, x: code.op("fdiv", x.constant(1), code.intrinsic("sqrt", x)), "rsqrt.approx.f"
    ),
    "logistic": lambda code, x: _divided(
        code, x.constant(1), code.op("fadd", transcendental.function(code, "exp", _negated(code, x)), 1)
    ),
    "one_minus_square": lambda code, x: code.op("fmul", code.op("fadd", x, 1), code.op("fsub", x.constant(1), x)),
    "is_finite": lambda code, x: code.op("fcmp olt", code.intrinsic("fabs", x), float("inf")),
    "sign": lambda code, x: code.select(
        code.op("fcmp one", x, 0), code.intrinsic("copysign", x.constant(1), x), x
    ),
}


def _integer_functions(sign: str) -> dict[str, Function]:
    """The functions on integers that are signed ("s") or unsigned ("u")."""
    return {
        **{name: _instruction(name) for name in ("add", "sub", "mul", "and", "or", "xor")},
        **{name: _instruction(f"icmp {name}") for name in ("eq", "ne")},
        **{name: _instruction(f"icmp {sign}{name}") for name in _ORDERS},
        **{name: _intrinsic(sign + name) for name in ("max", "min")},
        **{name: _division(sign + name) for name in ("div", "rem")},
        "eq_to": _instruction("icmp eq"),
        "le_to": _instruction(f"icmp {sign}le"),
        "lt_to": _instruction(f"icmp {sign}lt"),
        "neg": lambda code, x: code.op("sub", x.constant(0), x),
        "not": lambda code, x: code.op("xor", x, -1),
        "abs": _intrinsic("abs", "i1 false") if sign == "s" else lambda _, x: x,
        "sign": lambda code, x: code.intrinsic(
            f"{sign}max", code.intrinsic(f"{sign}min", x, x.constant(1)), x.constant(-(sign == "s"))
        ),
        "shift_left": _shift("shl"),
        "shift_right_arithmetic": _shift("ashr"),
        "shift_right_logical": _shift("lshr"),
        "population_count": _intrinsic("ctpop"),
        "clz": _intrinsic("ctlz", "i1 false"),
    }


_REAL = {
    "float": _FLOAT,
    "int": _integer_functions("s"),
    "uint": _integer_functions("u"),
    "bool": _integer_functions("u") | {"add": _instruction("or")},
}


def _complex_product(code: Code, x: Number, y: Number) -> Number:
    real = code.op("fsub", code.op("fmul", x[0], y[0]), code.op("fmul", x[1], y[1]))
    return real, code.op("fadd", code.op("fmul", x[0], y[1]), code.op("fmul", x[1], y[0]))


def _partwise(name: str, merge: str = "") -> Callable[..., Number]:
    """Applies a real function to both parts of complex numbers. The instruction `merge` joins the results."""

    def function(code: Code, *operands: Number) -> Number:
        real, imaginary = (_FLOAT[name](code, *each) for each in zip(*operands))
        return (code.op(merge, real, imaginary),) if merge else (real, imaginary)

    return function


_COMPLEX: dict[str, Callable[..., Number]] = {
    **{name: _partwise(name) for name in ("add", "sub", "neg")},
    "eq": _partwise("eq", "and"),
    "ne": _partwise("ne", "or"),
    "mul": _complex_product,
    "conj": lambda code, x: (x[0], _negated(code, x[1])),
    "real": lambda _, x: x[:1],
    "imag": lambda _, x: x[1:],
    "abs": lambda code, x: (code.maths("hypot", *x),),
}
# Each of these functions is built from another, and is supported for the same dtypes as that one.
_BUILT_FROM = {
    "add_any": "add",
    "square": "mul",
    "integer_pow": "mul",
    "clamp": "max",
    "round": "floor",
    "complex": "floor",
}
_ON_ANY_TYPE = ("select_n", "convert_element_type", "bitcast_convert_type")

# The pairs of a function and the category of its first operand that a kernel can compute.
SUPPORTED = frozenset(
    (function, kind)
    for kind, table in (_REAL | {"complex": _COMPLEX}).items()
    for function in (*table, *_ON_ANY_TYPE, *(name for name, other in _BUILT_FROM.items() if other in table))
)
# The pairs that take many instructions, and need libdevice on a GPU.
NEEDING_MATHS = frozenset({*((function, "float") for function in (*MATHS, "logistic")), ("abs", "complex")})


def basic(code: Code, function: str, dtype: Any, *operands: Number) -> Number:
    """Applies a function from the tables above, to operands of one dtype and with equally many lanes."""
    if category(dtype) == "complex":
        return _COMPLEX[function](code, *operands)
    result = _REAL[category(dtype)][function](code, *(x for (x,) in operands))
    return (numbers.rounded(code, result, dtype) if result.element == "float" else result,)


def applied(code: Code, step: Apply, sources: Sequence[Instruction], operands: Sequence[Number]) -> Number:
    """Computes an `Apply` instruction from the values of the `sources`. Those with one lane are broadcast."""
    dtypes = [each.dtype for each in sources]
    lanes = max(number[0].lanes for number in operands)
    operands = [tuple(code.spread(part, lanes) for part in number) for number in operands]
    (x, *others), dtype, params = operands, dtypes[0], step.primitive.params if step.primitive else {}
    match step.function:
        case "convert_element_type":
            return numbers.converted(code, x, dtype, step.dtype)
        case "bitcast_convert_type":
            bits = code.cast("bitcast", numbers.to_memory(code, x[0], dtype), numbers.stored_element(step.dtype))
            return (numbers.from_memory(code, bits, step.dtype),)
        case "select_n":
            return _selected(code, x[0], dtype, others)
        case "complex":
            return x[0], others[0][0]
        case "clamp":
            return basic(code, "min", dtype, basic(code, "max", dtype, others[0], x), others[1])
        case "round":
            return (code.intrinsic("roundeven" if params["rounding_method"] else "round", x[0]),)
        case "square" | "integer_pow":
            return _power(code, x, dtype, params.get("y", 2))
        case "pow" if isinstance(y := sources[1], Literal) and _is_small_half(y.value) and dtype.itemsize >= 4:
            return _half_power(code, x[0], dtype, float(y.value))
        case "rem" if (
            category(dtype) == "float" and isinstance(y := sources[1], Literal) and _is_power_of_two(y.value)
        ):
            return (_remainder_by_power_of_two(code, x[0], float(y.value)),)
        case "mul" | "pow":  # a product may be wider than its operands, and an exponent may be an integer
            return basic(
                code,
                step.function,
                step.dtype,
                *(numbers.converted(code, *each, step.dtype) for each in zip(operands, dtypes)),
            )
    return basic(code, _BUILT_FROM.get(step.function, step.function), dtype, *operands)


def _selected(code: Code, which: Vec, dtype: Any, cases: Sequence[Number]) -> Number:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        (chosen,) = basic(code, "ge", dtype, (which,), (which.constant(number),))
        result = tuple(code.select(chosen, new, old) for new, old in zip(case, result))
    return result


def _is_power_of_two(divisor: Any) -> bool:
    """Whether it is one of 1, 2, 4, …, 2³². Dividing by a smaller power could overflow."""
    return 1 <= float(divisor) <= 2**32 and math.frexp(float(divisor))[0] == 0.5


def _is_small_half(exponent: Any) -> bool:
    return abs(float(exponent)) <= MAX_EXPONENT and (2 * float(exponent)).is_integer()


def _half_power(code: Code, x: Vec, dtype: Any, exponent: float) -> Number:
    """`pow` for a multiple of 0.5. The steps are ordered so that none overflows unless the result does."""
    base = x if exponent.is_integer() else code.intrinsic("fabs", x)
    base = code.op("fdiv", base.constant(1), base) if exponent <= -1 else base
    (whole,) = _power(code, (base,), dtype, int(abs(exponent)))
    if exponent.is_integer():
        return (whole,)
    result = code.op("fdiv" if exponent == -0.5 else "fmul", whole, code.intrinsic("sqrt", base))
    is_undefined = code.op("and", code.op("fcmp olt", x, 0), code.op("fcmp ogt", x, float("-inf")))
    return (code.select(is_undefined, x.constant(float("nan")), result),)


def _power(code: Code, x: Number, dtype: Any, exponent: int) -> Number:
    """An integer power by repeated squaring. It multiplies in the same order as JAX, so it rounds alike."""
    one, total, left = numbers.literal(1, dtype, x[0].lanes), None, abs(exponent)
    while left:
        if left & 1:
            total = x if total is None else basic(code, "mul", dtype, total, x)
        if left := left >> 1:
            x = basic(code, "mul", dtype, x, x)
    return basic(code, "div", dtype, one, total or one) if exponent < 0 else total or one
