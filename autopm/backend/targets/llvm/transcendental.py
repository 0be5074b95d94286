"""The exponential, the logarithm, the sine and their relatives, on whole vectors of a CPU.

The C library takes one number at a time, which is ten times slower than XLA's own loops. These versions reduce the
argument to a short interval and sum a polynomial there. They are accurate to a few units in the last place, and
treat zeros, infinities and NaN as the library does. The polynomials are Taylor's, except that of `erfc`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.handlers import has_fma

_DIGITS = Context(prec=50)
LN2 = Fraction(_DIGITS.ln(2))
HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
# Sines of larger angles are left to the library, since they need more digits of pi.
MAX_ANGLE = 2**20


class _Format(NamedTuple):
    """A type of float, and the number of terms that each polynomial needs to be as accurate as that type.

    Attributes:
        dtype: NumPy's type.
        integer: LLVM's integer of the same width.
        exp_terms: Those of the exponential, up to ln(2) / 2.
        log_terms: Those of the inverse hyperbolic tangent, up to 0.172.
        sin_terms: Those of the sine and of the cosine, up to pi / 4.
        erf_terms: Those of the error function, up to 1.
        erfc_terms: Those of the factor of exp(-x²) in its complement.
    """

    dtype: type[np.floating]
    integer: str
    exp_terms: int
    log_terms: int
    sin_terms: int
    erf_terms: int
    erfc_terms: int


_FORMATS = {
    "float": _Format(np.float32, "i32", 8, 5, 5, 11, 11),
    "double": _Format(np.float64, "i64", 14, 11, 9, 18, 25),
}


def function(code: Code, name: str, *operands: Vec) -> Vec:
    """Applies a function of the C library: as inline code if this module has it, and otherwise by calling it."""
    if code.for_cuda or name not in _INLINE:
        return code.maths(name, *operands)
    return _INLINE[name](*(_Real(code, x) for x in operands)).vec


class _Real:
    """A vector of floats whose arithmetic operators emit code. Comparisons give masks, which are false for NaN."""

    def __init__(self, code: Code, vec: Vec) -> None:
        self.code, self.vec, self.format = code, vec, _FORMATS[vec.element]
        self.limits = np.finfo(self.format.dtype)

    def _new(self, vec: Vec) -> _Real:
        return _Real(self.code, vec)

    def like(self, other: _Real | float) -> _Real:
        return other if isinstance(other, _Real) else self._new(self.vec.constant(float(self.format.dtype(other))))

    def _op(self, instruction: str, other: _Real | float) -> Vec:
        return self.code.op(instruction, self.vec, self.like(other).vec)

    def __add__(self, other: _Real | float) -> _Real:
        return self._new(self._op("fadd", other))

    def __sub__(self, other: _Real | float) -> _Real:
        return self._new(self._op("fsub", other))

    def __mul__(self, other: _Real | float) -> _Real:
        return self._new(self._op("fmul", other))

    def __truediv__(self, other: _Real | float) -> _Real:
        return self._new(self._op("fdiv", other))

    def __abs__(self) -> _Real:
        return self._new(self.code.intrinsic("fabs", self.vec))

    def __lt__(self, other: float) -> Vec:
        return self._op("fcmp olt", other)

    def __gt__(self, other: float) -> Vec:
        return self._op("fcmp ogt", other)

    def is_zero(self) -> Vec:
        return self._op("fcmp oeq", 0)

    def times_plus(self, factor: _Real | float, term: _Real | float) -> _Real:
        """Whether this rounds once depends on the CPU alone, so that all kernels get the same bits."""
        if not has_fma():
            return self * factor + term
        return self._new(self.code.intrinsic("fma", self.vec, self.like(factor).vec, self.like(term).vec))

    def unless(self, mask: Vec, other: _Real | float) -> _Real:
        return self._new(self.code.select(mask, self.like(other).vec, self.vec))

    def clamped(self, low: float, high: float) -> _Real:
        return self.unless(self < low, low).unless(self > high, high)

    def with_sign_of(self, other: _Real) -> _Real:
        return self._new(self.code.intrinsic("copysign", self.vec, other.vec))

    def converted(self, element: str) -> _Real:
        return self._new(self.code.cast("fpext" if element == "double" else "fptrunc", self.vec, element))

    def bits(self) -> Vec:
        return self.code.cast("bitcast", self.vec, self.format.integer)

    def from_bits(self, bits: Vec) -> _Real:
        return self._new(self.code.cast("bitcast", bits, self.vec.element))

    def power_of_two(self, exponent: Vec) -> _Real:
        biased = self.code.op("add", exponent, self.limits.maxexp - 1)
        return self.from_bits(self.code.op("shl", biased, self.limits.nmant))

    def polynomial(self, coefficients: Sequence[float]) -> _Real:
        """Horner's rule. The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    def reduced(self, period: Fraction, pieces: Sequence[int]) -> tuple[Vec, _Real]:
        """The nearest whole number of periods, and the rest. `pieces` is as in `_split`."""
        # Adding this number rounds to an integer, and leaves that integer in the low bits of the sum.
        rounder = self.like(1.5 * 2**self.limits.nmant)
        shifted, rest = self.times_plus(float(1 / period), rounder), self
        whole = shifted - rounder
        for piece in _split(period, pieces):
            rest = whole.times_plus(-piece, rest)
        return self.code.op("sub", shifted.bits(), rounder.bits()), rest

    def or_from_library(self, is_hard: Vec, name: str, *operands: _Real) -> _Real:
        """Replaces the lanes of a mask, which is rarely set, by the library's results."""
        code, result = self.code, Slot(self.code, (self.vec,))
        with code.when(code.reduced("or", is_hard), is_rare=True):
            result.store((code.select(is_hard, code.maths(name, *(x.vec for x in operands)), self.vec),))
        return self._new(result.load()[0])


def _split(number: Fraction, pieces: Sequence[int]) -> list[float]:
    """Terms that end at these binary places, so that their small multiples are exact, and then what is left."""
    terms = []
    for places in pieces:
        terms.append(Fraction(round(number * 2**places), 2**places))
        number -= terms[-1]
    return [float(term) for term in (*terms, number)]


def _exponential_parts(x: _Real, extra: _Real | None = None) -> tuple[Vec, _Real]:
    """An integer n and a small number m for which exp(x + extra) = 2ⁿ (1 + m). `extra` must be small."""
    exponent, rest = x.reduced(LN2, [x.limits.nmant - x.limits.nexp])
    rest = rest if extra is None else rest + extra
    higher = rest.polynomial([1 / math.factorial(power) for power in range(2, x.format.exp_terms)])
    return exponent, (rest * rest).times_plus(higher, rest)


def _scaled(x: _Real, exponent: Vec) -> _Real:
    """x 2ⁿ. Near underflow and overflow 2ⁿ is no float, so it is applied in two halves."""
    half = x.code.op("ashr", exponent, 1)
    return x * x.power_of_two(half) * x.power_of_two(x.code.op("sub", exponent, half))


def _exp(x: _Real) -> _Real:
    beyond = 0.85 * x.limits.maxexp  # from here on the result is zero or infinite
    exponent, small = _exponential_parts(x.clamped(-beyond, beyond))
    return _scaled(small + 1, exponent)


def _small_expm1(x: _Real) -> _Real:
    """exp(x) - 1 without cancellation, for |x| up to 64."""
    exponent, small = _exponential_parts(x)
    power = x.power_of_two(exponent)
    return power.times_plus(small, power - 1)


def _expm1(x: _Real) -> _Real:
    return _small_expm1(x.clamped(-64, 64)).unless(x > 64, _exp(x)).with_sign_of(x)


def _tanh(x: _Real) -> _Real:
    """tanh |x| = e / (e + 2), where e = exp(2 |x|) - 1. From 20 on it rounds to 1."""
    excess = _small_expm1(abs(x).unless(abs(x) > 20, 20) * 2)
    return (excess / (excess + 2)).with_sign_of(x)


def _log(x: _Real) -> _Real:
    """Writes x as 2ⁿ (1 + f), with 1 + f between √½ and √2. Then log(1 + f) = 2 atanh s, for s = f / (2 + f)."""
    code, places = x.code, x.limits.nmant
    is_subnormal = x < float(x.limits.tiny)
    bits = x.unless(is_subnormal, x * 2.0**places).bits()
    exponent = code.op("ashr", code.op("sub", bits, x.like(math.sqrt(0.5)).bits()), places)
    f = x.from_bits(code.op("sub", bits, code.op("shl", exponent, places))) - 1
    n = _Real(code, code.cast("sitofp", code.cast("trunc", exponent, "i32"), x.vec.element))
    n = n.unless(is_subnormal, n - places)

    # Since 2 s = f - s f, the sum can start from f, which is exact.
    s, (high, low) = f / (f + 2), _split(LN2, [places - x.limits.nexp])
    square = s * s
    higher = square * square.polynomial([2 / (2 * k + 1) for k in range(1, x.format.log_terms)])
    result = n.times_plus(high, s.times_plus(higher - f, n * low) + f)
    return x.unless(x < math.inf, result).unless(x < 0, math.nan).unless(x.is_zero(), -math.inf)


def _log1p(x: _Real) -> _Real:
    """The logarithm of the rounded sum u = 1 + x, corrected to first order for what the rounding lost."""
    u = x + 1
    lost = (x - (u - 1)) / u
    return (_log(u) + x.like(0).unless(abs(lost) < 1, lost)).unless(x.is_zero(), x)


def _pow(x: _Real, y: _Real) -> _Real:
    """exp(y log x), which needs twice the precision of its result. So double precision is left to the library."""
    code = x.code
    if x.vec.element == "double":
        return _Real(code, code.maths("pow", x.vec, y.vec))
    power = _exp(y.converted("double") * _log(x.converted("double"))).converted("float")
    is_special = code.op("or", code.op("fcmp uno", power.vec, power.vec), code.op("icmp slt", x.bits(), 0))
    return power.or_from_library(is_special, "pow", x, y)


def _sine(x: _Real, name: str) -> _Real:
    """The sine or cosine. Whole right angles are taken off the angle in double precision."""
    code, terms = x.code, range(1, x.format.sin_terms)
    quarters, rest = x.converted("double").reduced(HALF_PI, [31, 63])
    quarters = code.op("add", code.cast("trunc", quarters, x.format.integer), int(name == "cos"))
    rest = rest.converted(x.vec.element)
    square = rest * rest
    sine = (rest * square).times_plus(
        square.polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in terms]), rest
    )
    cosine = square.polynomial([1, *((-1) ** k / math.factorial(2 * k) for k in terms)])
    result = sine.unless(code.cast("trunc", quarters, "i1"), cosine)
    sign = code.op("shl", code.op("lshr", quarters, 1), x.limits.bits - 1)
    result = x.from_bits(code.op("xor", result.bits(), sign))
    result = result.unless(x.is_zero(), x) if name == "sin" else result
    return result.or_from_library(abs(x) > MAX_ANGLE, name, x)


@functools.cache
def _erfc_polynomial(terms: int, largest: float) -> list[float]:
    """Fits (1 + 2 x) exp(x²) erfc(x), which is near 1 for x ≥ 0, as a polynomial in (x - 3) / (x + 3)."""
    nodes = np.polynomial.chebyshev.chebpts1(8 * terms)
    u = (nodes + 1) * largest / (largest + 3) - 1
    xs = [Decimal(x) for x in 3 * (1 + u) / (1 - u)]
    values = np.array([float((1 + 2 * x) * _DIGITS.exp(x * x) * Decimal(math.erfc(x))) for x in xs])
    coefficients = np.zeros(terms)
    for _ in range(2):  # the second fit corrects the rounding errors of the first
        errors = values - np.polynomial.polynomial.polyval(u, coefficients)
        fit = np.polynomial.Chebyshev.fit(u, errors, terms - 1).convert(kind=np.polynomial.Polynomial)
        coefficients += np.pad(fit.coef.astype(float), (0, terms - len(fit.coef)))
    return coefficients.tolist()


def _erfc_of_magnitude(x: _Real) -> _Real:
    largest = math.sqrt(-math.log(x.limits.tiny)) - 0.15  # the result is still a normal number here
    x = abs(x).unless(abs(x) > largest + 2, largest + 2)
    factor = ((x - 3) / (x + 3)).polynomial(_erfc_polynomial(x.format.erfc_terms, largest)) / x.times_plus(2, 1)
    # The exponential would magnify the rounding error of x². The square of x's upper half is exact.
    upper = x.from_bits(x.code.op("and", x.bits(), -(2 ** (x.limits.nmant // 2 + 2))))
    exponent, small = _exponential_parts(upper * upper * -1, (upper - x) * (upper + x))
    return _scaled(factor.times_plus(small, factor), exponent)


def _erfc(x: _Real) -> _Real:
    tail = _erfc_of_magnitude(x)
    return tail.unless(x < 0, x.like(2) - tail)


def _erf(x: _Real) -> _Real:
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(x.format.erf_terms)
    ]
    return (x.like(1) - _erfc_of_magnitude(x)).with_sign_of(x).unless(abs(x) < 1, x * (x * x).polynomial(terms))


_INLINE: dict[str, Callable[..., _Real]] = {
    "cos": functools.partial(_sine, name="cos"),
    "erf": _erf,
    "erfc": _erfc,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "sin": functools.partial(_sine, name="sin"),
    "tanh": _tanh,
}
