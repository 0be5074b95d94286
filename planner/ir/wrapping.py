"""Finds the 32-bit indices, flat cell ids and counts that overflow their dtype.

Such a program gives the right answer at every size at which its author can test it on one device, and a silently
wrong one on a cluster. Two kinds of overflow are left alone: that of hashes, which is intended, and that of
integers narrower than 32 bits, which shows at small sizes too.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op, needed
from planner.ir.ranges import Digit, Range, hull, interval_of, overlap
from planner.ir.tensor import Tensor, category
from planner.sharding.scale import SHORT, Scale

# A sum of unknown integers is checked if it has at least this many terms. A histogram spreads its terms over many
# bins, so its threshold is higher.
MANY_TERMS, MANY_HISTOGRAM_TERMS = 2**24, 2**31
# A remainder or a bit mask that leaves more values than this is taken to be part of a hash, and not a cell index.
MOST_CELLS = 2**24
# A while loop is assumed to run for at most this many iterations.
MOST_ITERATIONS = 2**16
# At most this many of the ops that lead to one value are checked.
MOST_SUSPECTS = 16
# These functions give the right low bits even if their operands have wrapped.
MODULAR = ("add", "sub", "mul", "neg", "shift_left", "or", "convert_element_type")
_PASSED_ON = ops.Reshape | ops.Transpose | ops.Copy | ops.Annotation | ops.Offload | ops.Barrier


class Wrapping(NamedTuple):
    """The ops whose results overflow.

    Attributes:
        certain: The ops that must overflow, each with the largest value that it should have given.
        possible: The ops that might overflow, as an ordered set.
    """

    certain: dict[Op, float]
    possible: dict[Op, None]


def wrapping(graph: Graph, scale: Scale) -> Wrapping:
    """Finds the ops of the graph that must or might overflow."""
    analysis = _Analysis(graph, scale)
    analysis.visit(graph)
    return analysis.found


def _is_integer(tensor: Tensor) -> bool:
    return category(tensor.dtype) in ("int", "uint") and tensor.dtype.itemsize >= 4


def _is_32_bit(tensor: Tensor) -> bool:
    return _is_integer(tensor) and tensor.dtype.itemsize == 4


class _Analysis:
    """Propagates ranges through the graph.

    An intermediate result may overflow harmlessly, as in a hash or when a later subtraction undoes it. So an op
    that may have overflowed only becomes a *suspect*, and is judged when another op depends on the true value.

    Attributes:
        found: The verdicts so far.
        ranges: The range of each tensor.
        suspects: For each tensor that may have overflowed, the ops at which that may have happened.
    """

    def __init__(self, graph: Graph, scale: Scale) -> None:
        self.scale, self.found = scale, Wrapping({}, {})
        self.ranges: dict[Tensor, Range] = {}
        self.suspects: dict[Tensor, tuple[Op, ...]] = {}
        self.producers, self.users = graph.producers, graph.users

    def range_of(self, tensor: Tensor) -> Range:
        return Range.between(0, 1, is_tight=True) if tensor.dtype == bool else self.ranges.get(tensor, Range())

    def used(self, tensor: Tensor) -> Range:
        """The range of a tensor whose true value matters. This is where its suspects are judged."""
        found, suspects = self.range_of(tensor), self.suspects.get(tensor)
        if not suspects:
            return found
        if self.overflows_as_a_numbering(found, tensor):
            if found.is_tight:
                self.found.certain.setdefault(suspects[0], max(found.high, -found.low))
            else:
                self.found.possible.update(dict.fromkeys(suspects))
        return Range()

    def overflows_as_a_numbering(self, found: Range, tensor: Tensor) -> bool:
        """Whether a range that exceeds the tensor's dtype is that of a numbering, and not of a hash."""
        if (span := found.as_a_numbering()) is None or found.is_bounded:
            return span is not None
        # With digits of unknown span this is a guess. It is made only for three axes, or if the number of values
        # is near the size of the program's largest array.
        is_plausible = len(found.digits) > 2 or span <= 64 * self.scale.largest
        return is_plausible and span > np.iinfo(tensor.dtype).max + 1 > found.digits[-1].stride

    def visit(self, graph: Graph) -> list[Range]:
        """Analyses a graph or a body, and returns the ranges of its outputs."""
        for op in graph.ops:
            for tensor in op.outputs:
                self.suspects.pop(tensor, None)
            self.ranges.update(zip(op.outputs, self.results(op)))
        return list(map(self.used, graph.outputs))

    def results(self, op: Op) -> Sequence[Range]:
        """The ranges of the op's results."""
        if isinstance(op, _PASSED_ON | ops.Broadcast):
            self.suspects |= {y: self.suspects[x] for x, y in zip(op.inputs, op.outputs) if x in self.suspects}
            same = map(self.range_of, op.inputs)
            return [replace(each, total=math.inf) if isinstance(op, ops.Broadcast) else each for each in same]
        if isinstance(op, ops.Elementwise):
            return [self.elementwise(op)]
        if (flattened := self.weighted_sum(op)) is not None:
            return [self.computed(op, flattened)]
        given = list(map(self.used, op.inputs))
        match op:
            case ops.Constant() if op.value.dtype.kind in "iuf":
                return [Range.of(op.value)]
            case ops.Iota():
                return [self.positions(op)]
            case ops.Move():
                return [_moved(op, given)]
            case ops.Sort():
                return given
            case ops.Reduce(how="sum") | ops.Cumulative(how="sum") | ops.Put(how="sum") | ops.Dot():
                return [self.summed(op, given) if _is_integer(op.output) else Range()]
            case (
                ops.Take() | ops.DynamicSlice() | ops.Reduce(how="max" | "min") | ops.Cumulative(how="max" | "min")
            ):
                return [given[0].loosened]
            case ops.Bind() if op.primitive.name in ("gather", "dynamic_slice"):  # of a small array
                return [given[0].loosened]
            case ops.Put(how="set" | "max" | "min"):
                return [hull([given[0], given[-1]]).loosened]
            case ops.RandomBits() | ops.Reduce(how="xor"):
                return [Range(is_hash=True)]
            case ops.Cond():
                return [hull(each) for each in zip(*map(self.visit, op.bodies))]
            case ops.Loop():
                return self.loop(op, given)
        return [Range()] * len(op.outputs)

    def positions(self, op: ops.Iota) -> Range:
        result, found = op.output, Range.between(0, op.output.size - 1, is_tight=True)
        if _is_32_bit(result) and not found.fits(result.dtype):
            self.found.certain[op] = found.high
        return found if not _is_integer(result) or found.fits(result.dtype) else Range()

    def computed(self, op: Op, found: Range) -> Range:
        """Records that the op's result should have this range, and returns the range to continue with.

        A count that exceeds the dtype is judged at once. Anything else that does becomes a suspect.
        """
        result = op.output
        if category(result.dtype) == "float":
            return Range.between(float(found.low), float(found.high), found.is_tight)
        if not _is_integer(result):
            return found if result.dtype.kind in "iu" and found.fits(result.dtype) else Range()
        strides = (digit.stride for digit in found.digits)
        if any(2**80 < abs(number) < math.inf for number in (found.low, found.high, *strides)):
            return Range(is_hash=True)  # no numbering gets this large
        if found.fits(result.dtype) or not _is_32_bit(result):
            return found
        if found.is_count and found.is_bounded:
            return self.checked(op, found)
        is_conversion = isinstance(op, ops.Elementwise) and op.function == "convert_element_type"
        if is_conversion and result.dtype.kind == "u" and found.fits(np.dtype(np.int32)):
            return Range()  # a small negative number wraps at any size, as when -1 stands for the largest value
        earlier = (suspect for tensor in op.inputs for suspect in self.suspects.get(tensor, ()))
        if found.is_bounded or len(found.digits) > 1:
            self.suspects[result] = (*dict.fromkeys(earlier), op)[-MOST_SUSPECTS:]
        return found

    def checked(self, op: Op, count: Range) -> Range:
        """Judges a count that exceeds its dtype. If it passes the check at run time, it is within the dtype."""
        limits = np.iinfo(op.output.dtype)
        if count.low > limits.max:
            self.found.certain[op] = count.low
            return Range()
        if limits.min or count.high > limits.max:  # an unsigned difference may be meant to wrap below 0
            self.found.possible[op] = None
        return Range.between(max(count.low, limits.min), min(count.high, limits.max), is_count=True)

    def summed(self, op: Op, given: Sequence[Range]) -> Range:
        """The range of a reduction, a running sum, a histogram or a dot product of integers."""
        start, term, most = Range.between(0, 0), given[0], MANY_TERMS
        if isinstance(op, ops.Put):
            start, term, most, terms = given[0], given[-1], MANY_HISTOGRAM_TERMS, op.rows.size
        elif isinstance(op, ops.Dot):
            term, terms = term.times(given[1]), math.prod(op.inputs[0].shape[dim] for dim in op.contracted[0])
        elif isinstance(op, ops.Cumulative):
            terms = op.output.shape[op.axis]
        else:
            terms = op.inputs[0].size // max(op.output.size, 1)
        if given[0].is_hash or given[-1].is_hash:
            return Range(is_hash=True)
        if not (term.is_bounded and start.is_bounded):
            is_signed = category(op.output.dtype) == "int"
            if _is_32_bit(op.output) and terms >= (most if is_signed else 2**32):
                self.found.possible[op] = None
            return Range()
        added = min(terms * max(term.high, 0), term.total if term.low >= 0 else math.inf)
        # Only a reduction adds every term to every result.
        least = terms * term.low if term.low < 0 or isinstance(op, ops.Reduce | ops.Dot) else 0
        found = Range.between(start.low + least, start.high + added, is_count=True)
        if isinstance(op, ops.Put):
            found = replace(found, total=min(start.total, start.high * op.output.size) + added)
        elif isinstance(op, ops.Reduce) and term.low >= 0:
            found = replace(found, total=min(term.total, op.inputs[0].size * term.high))
        return self.computed(op, found)

    def weighted_sum(self, op: Op) -> Range | None:
        """The range of `cells @ strides` or `(cells * strides).sum(-1)`, which has a digit for each stride."""
        if isinstance(op, ops.Dot):
            factors, terms = op.inputs, math.prod(op.inputs[0].shape[dim] for dim in op.contracted[0])
        elif isinstance(op, ops.Reduce) and op.how == "sum":
            factors = self.operands(op.inputs[0], "mul")
            terms = op.inputs[0].size // max(op.output.size, 1)
        else:
            return None
        for cells, weights in (factors, factors[::-1]) if factors and _is_integer(op.output) else ():
            while isinstance(producer := self.producers.get(weights), ops.Broadcast | ops.Reshape):
                (weights,) = producer.inputs
            if isinstance(producer, ops.Constant) and 0 < producer.value.size == terms <= SHORT:
                if self.used(cells).is_hash:
                    return Range(is_hash=True)
                if isinstance(op, ops.Reduce):
                    self.suspects[op.inputs[0]] = (self.producers[op.inputs[0]],)
                return functools.reduce(Range.plus, map(self.used(cells).scaled, producer.value.ravel().tolist()))
        return None

    def operands(self, tensor: Tensor, function: str) -> tuple[Tensor, ...]:
        """The operands of the tensor's producer if that applies this elementwise function, and otherwise none."""
        op = self.producers.get(tensor)
        return op.inputs if isinstance(op, ops.Elementwise) and op.function == function else ()

    def elementwise(self, op: ops.Elementwise) -> Range:
        function, given = op.function, list(map(self.range_of, op.inputs))
        if function == "select_n":
            return self.selected(op)
        is_modular = function in MODULAR and _is_32_bit(op.output) and all(map(_is_integer, op.inputs))
        if not is_modular and not self.mixes(op):
            given = list(map(self.used, op.inputs))
        elif not is_modular:
            given = [Range(is_hash=True) if x in self.suspects else own for x, own in zip(op.inputs, given)]
        kinds = {category(tensor.dtype) for tensor in (*op.inputs, op.output)}
        if op.output.dtype == bool or not kinds.isdisjoint(("complex", "key")):
            return Range()
        found = _applied(op, given)
        if function == "mul" and not found.is_count and all(each.constant is None for each in given):
            is_integer = op.output.dtype.kind in "iu"
            return found if not is_integer or found.fits(op.output.dtype) else Range()
        return self.computed(op, found) if function in MODULAR else found

    def mixes(self, op: ops.Elementwise) -> bool:
        """Whether the op treats its operand as bits to be hashed, and not as a number."""
        if op.function == "rem":  # a remainder by one of its own strides takes a flat id apart again
            modulus, strides = self.range_of(op.inputs[1]).constant, self.range_of(op.inputs[0]).digits
            return not modulus or all(digit.stride != modulus for digit in strides) or math.log2(modulus) % 1 == 0
        if op.function.startswith("shift_right"):
            return any(
                isinstance(x, ops.Elementwise) and x.function == "xor" for x in self.users.get(op.output, ())
            )
        return op.function in ("xor", "and", "not", "bitcast_convert_type", "mulhi", "population_count")

    def selected(self, op: ops.Elementwise) -> Range:
        flag, *cases = op.inputs
        self.used(flag)
        if (which := self.range_of(flag).constant) is not None:
            return self.used(cases[min(max(int(which), 0), len(cases) - 1)])
        if len(cases) == 2 and (corrected := self.sign_corrected(flag, *cases)) is not None:
            return corrected
        found = []
        for case in cases:
            own = self.range_of(case)
            # Where a shifted copy leaves the dtype's range, it is probably not the case that gets selected.
            is_shifted = case in self.suspects and own.high - own.low <= np.iinfo(case.dtype).max
            is_sentinel = _is_32_bit(case) and own.constant in (np.iinfo(case.dtype).min, np.iinfo(case.dtype).max)
            found += [] if is_sentinel else [Range() if is_shifted else self.used(case)]
        return hull(found).loosened if found else Range()

    def sign_corrected(self, flag: Tensor, x: Tensor, shifted: Tensor) -> Range | None:
        """The range of a choice between `x` and a shifted `x`, as in JAX's `%`, `//` and negative indices."""
        added, subtracted = self.operands(shifted, "add"), self.operands(shifted, "sub")
        if x not in (terms := added or subtracted):
            return None
        by = self.range_of(terms[1] if terms[0] is x else terms[0])
        is_wrapped = bool(added) and by.low > 0 and self.tests_sign(flag, x)
        is_rounded_down = bool(subtracted) and by.constant == 1
        if not is_wrapped and not is_rounded_down:
            return None
        if (own := self.used(x)).low >= 0:
            return own
        if is_rounded_down:
            return own.loosened
        low, high = min(own.low + by.low, 0), max(own.high, by.high - 1 if _is_integer(x) else by.high)
        return Range.between(low, high, own.is_tight and by.constant is not None)

    def tests_sign(self, flag: Tensor, x: Tensor, depth: int = 4) -> bool:
        """Whether the flag is computed from `x < 0`."""
        op = self.producers.get(flag)
        if not depth or not isinstance(op, ops.Elementwise):
            return False
        if op.function == "lt":
            return op.inputs[0] is x and self.range_of(op.inputs[1]).constant == 0
        return op.function in ("and", "ne") and any(self.tests_sign(each, x, depth - 1) for each in op.inputs)

    def loop(self, op: ops.Loop, given: Sequence[Range]) -> list[Range]:
        """The ranges of a loop's results.

        Each integer carry is extrapolated from its growth in the first iteration. The bounds are kept if a trial
        of the last iteration stays within them. Otherwise the carry is unknown.
        """
        step, count = op.bodies[-1], op.carries
        iterations = op.trips if isinstance(op, ops.Scan) else MOST_ITERATIONS
        followed = [i for i in range(count) if _is_integer(op.inputs[i]) and given[i].is_bounded]
        ends = tuple(step.outputs[i] for i in followed)
        trial = Graph(step.inputs, needed(step.ops, ends), ends)

        def after(body: Graph, carries: dict[int, Range]) -> list[Range]:
            known = [carries.get(i, Range(is_hash=given[i].is_hash)) for i in range(count)]
            self.ranges.update(zip(body.inputs, [*known, *(replace(x, total=math.inf) for x in given[count:])]))
            return self.visit(body)

        with self.tentatively():
            once = dict(zip(followed, after(trial, {i: given[i] for i in followed}) if followed else ()))
            last = {i: self.grown(op, given[i], once[i], iterations - 1, op.inputs[i]) for i in followed}
            again = dict(zip(followed, after(trial, last) if followed else ()))
        final = {i: self.grown(op, given[i], once[i], iterations, op.inputs[i]) for i in followed}
        bounded = [i for i in followed if final[i].low <= again[i].low and again[i].high <= final[i].high]
        bounded += [i for i in followed if not last[i].fits(op.inputs[i].dtype) and last[i].is_tight]
        *_, results = (after(body, {i: last[i] for i in bounded}) for body in op.bodies)
        carried = (
            final[i] if i in bounded and final[i].fits(op.inputs[i].dtype) else Range() for i in range(count)
        )
        return [*carried, *(each.loosened for each in results[count:])]

    def grown(self, op: ops.Loop, start: Range, once: Range, iterations: int, carry: Tensor) -> Range:
        """Extrapolates a carry to this many iterations, from its range at the `start` and after running `once`.

        A carry that adds up the sizes of arrays is treated as a count.
        """
        if not once.is_bounded:
            return Range()
        down, up = min(once.low - start.low, 0), max(once.high - start.high, 0)
        low, high = start.low + iterations * down, start.high + iterations * up
        stride = once.low - start.low if once.low - start.low == once.high - start.high else 0
        if not once.is_count and not (1 < stride <= self.scale.largest and high > np.iinfo(carry.dtype).max):
            if not isinstance(op, ops.Scan) and (down or up):
                return Range()
            digits = (*start.digits, Digit(int(abs(stride)), iterations))
            return Range(low, high, tuple(sorted(digits)), start.is_tight) if stride else Range.between(low, high)
        limits, before = np.iinfo(carry.dtype), min(start.total, start.high * carry.size)
        count = Range.between(max(low, limits.min), min(high, limits.max), is_count=True)
        return replace(count, total=before + iterations * max(once.total - before, 0) if iterations else before)

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Verdicts that are reached inside the block are discarded."""
        kept, self.found = self.found, Wrapping({}, {})
        yield
        self.found = kept


def _moved(op: ops.Move, given: Sequence[Range]) -> Range:
    """The range of a slice, pad or concatenation."""
    found, sources = hull(given), op.sources
    lengths = [sum(each.length for each in op.segments if each.source == i) for i in range(len(sources))]
    sizes = [source.shape[op.axis] for source in sources]
    if any(length < size > SHORT for length, size in zip(lengths, sizes)):
        found = found.loosened
    if found.low < 0 or any(length > size for length, size in zip(lengths, sizes)):
        return found
    counts = [*(source.size for source in sources), op.output.size]
    return replace(found, total=sum(min(each.total, count * each.high) for each, count in zip(given, counts)))


def _applied(op: ops.Elementwise, given: Sequence[Range]) -> Range:
    """The range of an elementwise function of real numbers."""
    function, x, y, is_float = op.function, given[0], given[-1], category(op.output.dtype) == "float"
    by = y.constant
    if function == "rem" and 0 < y.low <= y.high <= MOST_CELLS:
        # The rule is for integers, whose remainder is at most y - 1. A float's comes arbitrarily close to y.
        low, high = interval_of("rem", x.interval, (y.low, y.high + is_float))
        return Range.between(low, high, by is not None and (x.is_tight or not x.is_bounded))
    if function == "and" and by is not None and 0 <= by <= MOST_CELLS:
        return Range.between(*interval_of("and", x.interval, y.interval), x.is_tight or not x.is_bounded)
    if any(each.is_hash for each in given):
        return Range(is_hash=not is_float)
    match function:
        case "add" | "sub":
            return x.plus(y if function == "add" else y.scaled(-1))
        case "or" if not overlap(sorted((*x.digits, *y.digits))) and x.digits != y.digits:
            return x.plus(y)
        case "neg":
            return x.scaled(-1)
        case "mul":
            return x.scaled(by) if by is not None else x.times(y) if x.constant is None else y.scaled(x.constant)
        case "shift_left" if by is not None and 0 <= by < 64:
            return x.scaled(2 ** int(by))
        case "div" | "shift_right_arithmetic" if by and 0 < by < (math.inf if function == "div" else 64):
            divisor = by if function == "div" else 2 ** int(by)
            quotient = Range.between(x.low / divisor, x.high / divisor, x.is_tight, x.is_count)
            return quotient if is_float else _truncated(quotient)
        case "min" | "max":
            has_constant_limit = any(each.constant is not None for each in given)
            is_tight = has_constant_limit and all(each.is_tight or not each.is_bounded for each in given)
            return _unless_a_guard(Range.between(*interval_of(function, x.interval, y.interval), is_tight), given)
        case "clamp":
            middle = given[1]
            low, high = interval_of("clamp", x.interval, middle.interval, y.interval)
            has_constant_limit = x.constant is not None and by is not None
            return _unless_a_guard(
                Range.between(low, high, has_constant_limit and (middle.is_tight or not middle.is_bounded)), given
            )
        case "floor" | "ceil" | "round":
            return x
        case "convert_element_type":
            is_rounded = category(op.inputs[0].dtype) == "float" and not is_float
            # A float is assumed to stay below its upper bound, as `x % 64.0` does, which gives 64 cells and not
            # 65.
            below = replace(x, high=max(x.low, math.nextafter(x.high, -math.inf))) if x.is_bounded else x
            return _unless_a_guard(_truncated(below), ()) if is_rounded else x
        case "abs" if x.is_bounded:
            return Range.between(*interval_of("abs", x.interval), is_count=x.is_count)
    is_mixed = function in ("xor", "or", "and", "rem", "bitcast_convert_type", "shift_right_logical", "mulhi")
    return Range(is_hash=is_mixed and not is_float)


def _truncated(x: Range) -> Range:
    """The range after rounding towards zero."""
    return Range.between(int(x.low), int(x.high), x.is_tight, x.is_count) if x.is_bounded else Range()


def _unless_a_guard(found: Range, given: Sequence[Range]) -> Range:
    """The range of a clamped value, unless the limits are far wider than any grid.

    Such limits only guard against garbage, and say nothing about the values that occur.
    """
    is_guard = found.is_bounded and found.high - found.low > MOST_CELLS
    if is_guard and not (given and all(each.is_bounded for each in given)):
        return Range()
    return replace(found, is_count=any(each.is_count for each in given))
