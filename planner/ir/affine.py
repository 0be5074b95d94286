"""The index analysis: integer arrays that are known while planning, as formulas of their indices.

The element of `(jnp.arange(n)[:, None] + 1) * 4 + jnp.arange(4)` at the position (i, j) is `4 + 4 * i + j`. Such a
formula takes no more room for 4096³ elements than for 16³, so passes recognise slices and stencils at any size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.exact import EXACT
from planner.ir.graph import Op
from planner.ir.ranges import interval_of
from planner.ir.rowwise import MAX_DEPTH
from planner.ir.tensor import Tensor, category
from planner.sharding.layout import Shape

# XLA's integer division rounds towards zero.
_FUNCTIONS: dict[str, Any] = EXACT | {
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "sign": np.sign,
}


class Unknown(Exception):
    """A value is not known while planning, or has no affine index_form."""


class Counter(NamedTuple):
    """A variable of a formula, such as a position along a dimension or the iteration number of a loop.

    Attributes:
        name: Any hashable value that tells it from other counters.
        size: It takes the values from 0 to `size - 1`.
    """

    name: Any
    size: int


@dataclass(frozen=True)
class AffineIndex:
    """A constant plus one term for each of some counters, as in `3 + 16 * i + (0, 1, 0)[j]`.

    Attributes:
        constant: The value when all counters are zero.
        terms: Each counter with its factor. A counter that has few values may instead have a table that starts
            with 0. Tables cover what is not affine, such as a wrap at the edge of the grid.
    """

    constant: int = 0
    terms: frozenset[tuple[Counter, int | tuple[int, ...]]] = frozenset()

    @classmethod
    def of(cls, counter: Counter) -> AffineIndex:
        return cls(0, frozenset([(counter, 1)] if counter.size > 1 else []))

    @classmethod
    def from_table(cls, counter: Counter | None, values: Any) -> AffineIndex:
        """The index that has these values as the counter runs. If they are evenly spaced, it gets a factor."""
        first, *rest = map(int, np.ravel(values))
        steps = set(np.diff([first, *rest]).tolist())
        if counter is None or steps <= {0}:
            return cls(first)
        term = steps.pop() if len(steps) == 1 else tuple(value - first for value in (first, *rest))
        return cls(first, frozenset([(counter, term)]))

    @property
    def counters(self) -> set[Counter]:
        return {counter for counter, _ in self.terms}

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest value."""
        ends = [
            term if isinstance(term, tuple) else (0, term * (counter.size - 1)) for counter, term in self.terms
        ]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))

    @property
    def values(self) -> np.ndarray:
        """The table of its values. It must depend on at most one counter."""
        tables = (
            term if isinstance(term, tuple) else term * np.arange(counter.size) for counter, term in self.terms
        )
        return np.asarray(self.constant + sum(map(np.asarray, tables)))

    def __add__(self, other: AffineIndex) -> AffineIndex:
        total, terms = self.constant + other.constant, dict(self.terms)
        for counter, term in other.terms:
            earlier = terms.pop(counter, 0)
            if isinstance(earlier, int) and isinstance(term, int) and earlier + term:
                terms[counter] = earlier + term
            elif isinstance(earlier, tuple) or isinstance(term, tuple):
                tables = (AffineIndex(0, frozenset([(counter, each)])).values for each in (earlier, term))
                terms.update(AffineIndex.from_table(counter, sum(tables)).terms)
        return AffineIndex(total, frozenset(terms.items()))

    def __mul__(self, by: int) -> AffineIndex:
        return self._mapped(lambda value: value * by) if by else AffineIndex()

    def _mapped(self, change: Callable[[int], int]) -> AffineIndex:
        terms = (
            (c, tuple(map(change, term)) if isinstance(term, tuple) else change(term)) for c, term in self.terms
        )
        return AffineIndex(change(self.constant), frozenset(terms))

    def __divmod__(self, by: int) -> tuple[AffineIndex, AffineIndex]:
        """The quotient, rounded down, and the remainder.

        Raises `Unknown` if the terms that `by` does not divide could carry into the quotient.
        """
        whole = frozenset((counter, term) for counter, term in self.terms if not np.any(np.asarray(term) % by))
        rest = AffineIndex(self.constant, self.terms - whole)
        low, high = (end // by for end in rest.range)
        if low != high:
            raise Unknown
        return AffineIndex(low * by, whole)._mapped(lambda value: value // by), rest + AffineIndex(-low * by)


def digits(flat: AffineIndex, shape: Shape) -> tuple[AffineIndex, ...]:
    """The indices into an array of this shape that correspond to a flat index, as `unravel_index` gives them."""
    found: list[AffineIndex] = []
    for size in reversed(shape):
        flat, last = divmod(flat, size)
        found.insert(0, last)
    return tuple(found)


def flattened(at: Sequence[AffineIndex], shape: Shape) -> AffineIndex:
    """The flat index that corresponds to indices into an array of this shape."""
    total = AffineIndex()
    for index, size in zip(at, shape):
        total = total * size + index
    return total


class AffineIndices:
    """Evaluates integer tensors symbolically, by following their producers.

    `AffineIndices(builder).at(tensor, indices)` is the formula of the element at those indices. Inside a loop,
    `inputs` gives a function from indices to a formula for each of the body's inputs that is known.
    """

    def __init__(
        self,
        builder: Builder,
        inputs: Mapping[Tensor, Callable[[tuple[AffineIndex, ...]], AffineIndex]] | None = None,
    ) -> None:
        self._builder, self._inputs, self._depth = builder, inputs or {}, 0
        self._known: dict[tuple[Tensor, tuple[AffineIndex, ...]], AffineIndex | None] = {}

    def at(self, tensor: Tensor, indices: Sequence[AffineIndex]) -> AffineIndex:
        """The element at these indices. Scalars and dimensions of size 1 broadcast.

        Raises:
            Unknown: If the element has no such formula, or its computation might overflow.
        """
        if (
            category(tensor.dtype) not in ("bool", "int", "uint")
            or self._depth >= MAX_DEPTH // 2
            or not tensor.size
        ):
            raise Unknown
        key = tensor, tuple(index if size > 1 else AffineIndex() for index, size in zip(indices, tensor.shape))
        if key not in self._known:
            self._known[key] = None
            self._depth += 1
            try:
                self._known[key] = self._evaluated(*key)
            finally:
                self._depth -= 1
        index_form = self._known[key]
        least, most = (0, 1) if tensor.dtype == bool else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
        if index_form is None or index_form.range[0] < least or index_form.range[1] > min(most, 2**62):
            raise Unknown
        return index_form

    def _evaluated(self, tensor: Tensor, at: tuple[AffineIndex, ...]) -> AffineIndex:
        if tensor in self._inputs:
            return self._inputs[tensor](at)
        match op := self._builder.producers.get(tensor):
            case ops.Constant(value=value):
                return self._tabulated(lambda *indices: value[indices], at)
            case ops.Iota():
                return at[0]
            case ops.Reshape(inputs=(x,)):
                return self.at(x, digits(flattened(at, tensor.shape), x.shape))
            case ops.Broadcast(inputs=(x,)):
                return self.at(x, [at[axis] for axis in op.axes])
            case ops.Transpose(inputs=(x,)):
                return self.at(x, [at[op.permutation.index(dim)] for dim in range(x.ndim)])
            case ops.Move():
                return self._moved(op, at)
            case ops.Take():
                given = (self.at(index, at) for index in op.indices)
                return self.at(op.inputs[0], [next(given) if along is None else at[along] for along in op.passed])
            case ops.Elementwise() if op.function in _FUNCTIONS:
                return AffineIndex() if self._is_unneeded_floor_correction(op, at) else self._applied(op, at)
        raise Unknown

    def _tabulated(self, function: Callable[..., Any], operands: Sequence[AffineIndex]) -> AffineIndex:
        """Applies a function to every value of the operands, which may share one counter that has few values."""
        counters = {counter for each in operands for counter in each.counters}
        if len(counters) > 1 or not all(self._builder.scale.is_small(each.size) for each in counters):
            raise Unknown
        # The tables are computed in 64 bits, where the product of two such numbers still fits.
        if any(abs(end) > 2**31 for each in operands for end in each.range):
            raise Unknown
        with np.errstate(all="ignore"):
            return AffineIndex.from_table(
                next(iter(counters), None), function(*(each.values for each in operands))
            )

    def _moved(self, op: ops.Move, at: tuple[AffineIndex, ...]) -> AffineIndex:
        def source(number: int, index: AffineIndex) -> AffineIndex:
            return self.at(op.inputs[number], (*at[: op.axis], index, *at[op.axis + 1 :]))

        low, high = at[op.axis].range
        for each in op.segments:
            if each.to_step == 1 and each.to <= low and high < each.to + each.length:
                return source(
                    each.source, (at[op.axis] + AffineIndex(-each.to)) * each.step + AffineIndex(each.start)
                )
        if len(op.inputs) > 1 or not self._builder.scale.is_small(op.output.shape[op.axis]):
            raise Unknown
        origins = np.zeros(op.output.shape[op.axis], int)
        for each in op.segments:
            origins[each.to + each.to_step * np.arange(each.length)] = each.start + each.step * np.arange(
                each.length
            )
        return source(0, self._tabulated(origins.__getitem__, [at[op.axis]]))

    def _is_unneeded_floor_correction(self, op: Op, at: tuple[AffineIndex, ...]) -> bool:
        """Whether the op is the test `sign(x) != 1 and x % n != 0` of JAX's `//`, and `x` is never negative.

        The test is then always false, although neither half of it is constant.
        """
        applied = self._builder.applied
        tests = [applied(each, "ne") for each in op.inputs] if applied(op.output, "and") else [None, None]
        if not (tests[0] and tests[1]):
            return False
        sign, rest = applied(tests[0].inputs[0], "sign"), applied(tests[1].inputs[0], "rem")
        if not sign or not rest or sign.inputs[0] is not rest.inputs[0]:
            return False
        others = [self.at(test.inputs[1], at) for test in tests if test]
        return (
            others == [AffineIndex(1), AffineIndex()]
            and self.at(sign.inputs[0], at).range[0] >= 0 < self.at(rest.inputs[1], at).range[0]
        )

    def _applied(self, op: ops.Elementwise, at: tuple[AffineIndex, ...]) -> AffineIndex:
        name, first = op.function, self.at(op.inputs[0], at)
        if name == "select_n" and not first.terms:
            return self.at(op.inputs[1 + min(max(first.constant, 0), len(op.inputs) - 2)], at)
        if name == "and" and first == AffineIndex():
            return first
        operands, is_flag = [self.at(each, at) for each in op.inputs], op.output.dtype == bool
        if name in ("div", "rem") and operands[1].range[0] <= 0:
            raise Unknown
        if name == "not" and is_flag:
            return first * -1 + AffineIndex(1)
        if name == "convert_element_type" and is_flag:
            name, operands = "ne", [first, AffineIndex()]
        simple = _by_ranges(name, operands)
        return self._tabulated(_FUNCTIONS[name], operands) if simple is None else simple


def _by_ranges(name: str, operands: Sequence[AffineIndex]) -> AffineIndex | None:
    """The result of an elementwise function, if it follows from the operands' formulas and ranges alone."""
    x, y = operands[0], operands[-1]
    low, high = (x + y * -1).range
    match name:
        case "convert_element_type":
            return x
        case "add" | "sub":
            return x + y * (1 if name == "add" else -1)
        case "mul" if not (x.terms and y.terms):
            return y * x.constant if y.terms else x * y.constant
        case "div" | "rem" if not y.terms and x.range[0] >= 0:
            try:
                return divmod(x, y.constant)[name == "rem"]
            except Unknown:
                return None
        case "lt" | "le" | "gt" | "ge" | "eq" | "ne":
            # Comparing the difference with zero lets terms that both sides have cancel.
            least, most = interval_of(name, (low, high), (0, 0))
            return AffineIndex(int(least)) if least == most else None
        case "max" | "min" if low >= 0 or high <= 0:
            return x if (low >= 0) == (name == "max") else y
        case "clamp" if x.range[1] <= operands[1].range[0] and operands[1].range[1] <= y.range[0]:
            return operands[1]
    return None
