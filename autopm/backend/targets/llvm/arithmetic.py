"""The elementwise functions that a kernel can hold, for each category of type.

Floor, rounding, remainder and conversion decide which cell is hit, so they agree with XLA to the bit:
nothing here has a fast-math flag, and no input is undefined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from planner.ir.tensor import category
from planner.kernel.program import Apply

Function = Callable[..., Vec]

# Those of the C library on a host, and of libdevice on a GPU.
MATHS = frozenset(
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma log log1p log2 pow sin "  # noqa: SIM905
    "sinh tan tanh".split()
)
_ORDERS = ("lt", "le", "gt", "ge")


def _instruction(name: str) -> Function:
    return lambda code, a, b: code.op(name, a, b)


def _intrinsic(name: str, *more: str) -> Function:
    return lambda code, *operands: code.intrinsic(name, *operands, *more)


def _maths(name: str) -> Function:
    return lambda code, *operands: code.maths(name, *operands)


def _as_in_xla(exact: Function, on_cuda: str) -> Function:
    """On a GPU, XLA divides float32 and takes its roots by instructions that may be off in the last places."""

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
    """C's fmod, by long division: each subtraction is exact. A position a box away takes one turn."""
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

    def is_going(part: str, _: str = "") -> Vec:
        return code.op("fcmp oge", named(part), by)

    starts = [(x.type, top), (x.type, rest.name)]
    with code.repeat(starts, lambda *names: code.reduced("or", is_going(*names))) as ((part, left), following):
        fits = code.op("and", is_going(part), code.op("fcmp oge", named(left), named(part)))
        less = code.select(fits, code.op("fsub", named(left), named(part)), named(left))
        following += [code.op("fmul", named(part), 0.5).name, less.name]
    return code.select(defined, code.intrinsic("copysign", named(left), x), x.constant(float("nan")))


def _in_total_order(predicate: str) -> Function:
    """-NaN < -inf < -0 < +0 < inf < NaN, as sorts and searches compare."""

    def key(code: Code, x: Vec) -> Vec:
        bits = code.cast("bitcast", x, f"i{_bits(x)}")
        return code.op("xor", bits, code.op("lshr", code.op("ashr", bits, _bits(x) - 1), 1))

    return lambda code, a, b: code.op(f"icmp {predicate}", key(code, a), key(code, b))


def _division(instruction: str) -> Function:
    """By zero, the quotient has all bits set and the remainder is the dividend. MIN / -1 is MIN."""

    def divide(code: Code, x: Vec, y: Vec) -> Vec:
        by_zero = unsafe = code.op("icmp eq", y, 0)
        if instruction[0] == "s":
            overflows = code.op("and", code.op("icmp eq", x, -(2 ** (_bits(x) - 1))), code.op("icmp eq", y, -1))
            unsafe = code.op("or", by_zero, overflows)
        result = code.op(instruction, x, code.select(unsafe, y.constant(1), y))
        return code.select(by_zero, x if instruction.endswith("rem") else x.constant(-1), result)

    return divide


def _shift(instruction: str) -> Function:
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
        code, x.constant(1), code.op("fadd", code.maths("exp", _negated(code, x)), 1)
    ),
    "is_finite": lambda code, x: code.op("fcmp olt", code.intrinsic("fabs", x), float("inf")),
    "sign": lambda code, x: code.select(
        code.op("fcmp one", x, 0), code.intrinsic("copysign", x.constant(1), x), x
    ),
}


def _whole_numbers(sign: str) -> dict[str, Function]:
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
    "int": _whole_numbers("s"),
    "uint": _whole_numbers("u"),
    "bool": _whole_numbers("u") | {"add": _instruction("or")},
}


def _product(code: Code, x: Number, y: Number) -> Number:
    real = code.op("fsub", code.op("fmul", x[0], y[0]), code.op("fmul", x[1], y[1]))
    return real, code.op("fadd", code.op("fmul", x[0], y[1]), code.op("fmul", x[1], y[0]))


def _by_parts(name: str, merge: str = "") -> Callable[..., Number]:
    def function(code: Code, *operands: Number) -> Number:
        real, imaginary = (_FLOAT[name](code, *each) for each in zip(*operands))
        return (code.op(merge, real, imaginary),) if merge else (real, imaginary)

    return function


_COMPLEX: dict[str, Callable[..., Number]] = {
    **{name: _by_parts(name) for name in ("add", "sub", "neg")},
    "eq": _by_parts("eq", "and"),
    "ne": _by_parts("ne", "or"),
    "mul": _product,
    "conj": lambda code, x: (x[0], _negated(code, x[1])),
    "real": lambda _, x: x[:1],
    "imag": lambda _, x: x[1:],
    "abs": lambda code, x: (code.maths("hypot", *x),),
}
# These are written with others, and hold wherever those do.
_WRITTEN_WITH = {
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
    for function in (*table, *_ON_ANY_TYPE, *(name for name, other in _WRITTEN_WITH.items() if other in table))
)
# Those that call the C library on a host, and libdevice on a GPU.
NEEDING_MATHS = frozenset({*((function, "float") for function in (*MATHS, "logistic")), ("abs", "complex")})


def basic(code: Code, function: str, dtype: Any, *operands: Number) -> Number:
    """A function of the tables, on operands of one type and with equally many lanes."""
    if category(dtype) == "complex":
        return _COMPLEX[function](code, *operands)
    result = _REAL[category(dtype)][function](code, *(x for (x,) in operands))
    return (numbers.rounded(code, result, dtype) if result.element == "float" else result,)


def applied(code: Code, step: Apply, dtypes: Sequence[Any], operands: Sequence[Number]) -> Number:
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
        case "mul" | "pow":  # the first may widen, and the second may have a whole exponent
            return basic(
                code,
                step.function,
                step.dtype,
                *(numbers.converted(code, *each, step.dtype) for each in zip(operands, dtypes)),
            )
    return basic(code, _WRITTEN_WITH.get(step.function, step.function), dtype, *operands)


def _selected(code: Code, which: Vec, dtype: Any, cases: Sequence[Number]) -> Number:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        (chosen,) = basic(code, "ge", dtype, (which,), (which.constant(number),))
        result = tuple(code.select(chosen, new, old) for new, old in zip(case, result))
    return result


def _power(code: Code, x: Number, dtype: Any, exponent: int) -> Number:
    """By squaring, in JAX's order."""
    one, total, left = numbers.literal(1, dtype, x[0].lanes), None, abs(exponent)
    while left:
        if left & 1:
            total = x if total is None else basic(code, "mul", dtype, total, x)
        if left := left >> 1:
            x = basic(code, "mul", dtype, x, x)
    return basic(code, "div", dtype, one, total or one) if exponent < 0 else total or one
