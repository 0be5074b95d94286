"""Indices that are known while planning, as formulas of counters, however many elements they have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.exact import EXACT
from planner.ir.graph import Op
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
    pass


class Counter(NamedTuple):
    """It runs from 0 to below `size`."""

    name: Any
    size: int


@dataclass(frozen=True)
class AffineIndex:
    """A constant, and for some counters a factor or a table from 0: `3 + 16 * i + (0, 1, 0)[j]`."""

    constant: int = 0
    terms: frozenset[tuple[Counter, int | tuple[int, ...]]] = frozenset()

    @classmethod
    def of(cls, counter: Counter) -> AffineIndex:
        return cls(0, frozenset([(counter, 1)] if counter.size > 1 else []))

    @classmethod
    def tabled(cls, counter: Counter | None, values: Any) -> AffineIndex:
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
        ends = [
            term if isinstance(term, tuple) else (0, term * (counter.size - 1)) for counter, term in self.terms
        ]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))

    @property
    def values(self) -> np.ndarray:
        """For each value of its one counter."""
        lines = (
            term if isinstance(term, tuple) else term * np.arange(counter.size) for counter, term in self.terms
        )
        return np.asarray(self.constant + sum(map(np.asarray, lines)))

    def __add__(self, other: AffineIndex) -> AffineIndex:
        total, terms = self.constant + other.constant, dict(self.terms)
        for counter, term in other.terms:
            earlier = terms.pop(counter, 0)
            if isinstance(earlier, int) and isinstance(term, int) and earlier + term:
                terms[counter] = earlier + term
            elif isinstance(earlier, tuple) or isinstance(term, tuple):
                lines = (AffineIndex(0, frozenset([(counter, each)])).values for each in (earlier, term))
                terms.update(AffineIndex.tabled(counter, sum(lines)).terms)
        return AffineIndex(total, frozenset(terms.items()))

    def __mul__(self, by: int) -> AffineIndex:
        return self._each(lambda value: value * by) if by else AffineIndex()

    def _each(self, change: Callable[[int], int]) -> AffineIndex:
        terms = (
            (c, tuple(map(change, term)) if isinstance(term, tuple) else change(term)) for c, term in self.terms
        )
        return AffineIndex(change(self.constant), frozenset(terms))

    def __divmod__(self, by: int) -> tuple[AffineIndex, AffineIndex]:
        """Rounded down, if the terms that `by` does not divide never carry."""
        whole = frozenset((counter, term) for counter, term in self.terms if not np.any(np.asarray(term) % by))
        rest = AffineIndex(self.constant, self.terms - whole)
        low, high = (end // by for end in rest.range)
        if low != high:
            raise Unknown
        return AffineIndex(low * by, whole)._each(lambda value: value // by), rest + AffineIndex(-low * by)


def digits(flat: AffineIndex, shape: Shape) -> tuple[AffineIndex, ...]:
    found: list[AffineIndex] = []
    for size in reversed(shape):
        flat, last = divmod(flat, size)
        found.insert(0, last)
    return tuple(found)


def flattened(at: Sequence[AffineIndex], shape: Shape) -> AffineIndex:
    total = AffineIndex()
    for index, size in zip(at, shape):
        total = total * size + index
    return total


class AffineIndices:
    """`forms.at(tensor, indices)` is the element there, or raises `Unknown`. `ports` has a body's inputs."""

    def __init__(
        self,
        builder: Builder,
        ports: Mapping[Tensor, Callable[[tuple[AffineIndex, ...]], AffineIndex]] | None = None,
    ) -> None:
        self._builder, self._ports, self._depth = builder, ports or {}, 0
        self._known: dict[tuple[Tensor, tuple[AffineIndex, ...]], AffineIndex | None] = {}

    def at(self, tensor: Tensor, indices: Sequence[AffineIndex]) -> AffineIndex:
        """A tensor of lower rank or with dimensions of one broadcasts."""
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
        form = self._known[key]
        least, most = (0, 1) if tensor.dtype == bool else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
        if form is None or form.range[0] < least or form.range[1] > min(most, 2**62):
            raise Unknown
        return form

    def _evaluated(self, tensor: Tensor, at: tuple[AffineIndex, ...]) -> AffineIndex:
        if tensor in self._ports:
            return self._ports[tensor](at)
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
                return AffineIndex() if self._is_idle_correction(op, at) else self._applied(op, at)
        raise Unknown

    def _tabulated(self, function: Callable[..., Any], operands: Sequence[AffineIndex]) -> AffineIndex:
        counters = {counter for each in operands for counter in each.counters}
        if len(counters) > 1 or not all(self._builder.scale.is_small(each.size) for each in counters):
            raise Unknown
        # The tables are computed in 64 bits, where the product of two such numbers still fits.
        if any(abs(end) > 2**31 for each in operands for end in each.range):
            raise Unknown
        with np.errstate(all="ignore"):
            return AffineIndex.tabled(next(iter(counters), None), function(*(each.values for each in operands)))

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

    def _is_idle_correction(self, op: Op, at: tuple[AffineIndex, ...]) -> bool:
        """`sign(x) != 1 and x % n != 0`, by which a quotient is rounded down, is false unless x is negative."""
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
    """The result, where it follows without a look at each value."""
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
            answers = {bool(EXACT[name](each, 0)) for each in (low, min(max(low, 0), high), high)}
            return AffineIndex(int(answers.pop())) if len(answers) == 1 else None
        case "max" | "min" if low >= 0 or high <= 0:
            return x if (low >= 0) == (name == "max") else y
        case "clamp" if x.range[1] <= operands[1].range[0] and operands[1].range[1] <= y.range[0]:
            return operands[1]
    return None
