"""The radix sort by which a CPU sorts lines of integers. XLA's own sort calls a function for each comparison.

It is stable, and looks at the keys before it chooses how to sort them:

| The keys of a line | What it does |
|---|---|
| are very few | Counts, for each key, those that belong before it. |
| are in order already | Copies them. |
| span fewer values than there are keys, as cell numbers do | One counting pass, if the counts stay in the cache. |
| are any others | One pass for each digit, the lowest first, over only the bits in which the keys differ. |
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Coordinate, KernelProgram, Memory, Value, index_type
from planner.sharding.layout import ceil_div

# Lines of up to this many keys are sorted by comparing all pairs.
SHORT_LINE = 32
# A pass writes to as many places at once as its digit has values. With more bits, they would not fit in the cache.
DIGIT_BITS = 11
# A single counting pass with up to this many counts stays in the cache, whatever the order of the keys.
CACHED_COUNTS = 2**16
# How many pairs of neighbouring keys are sampled, to tell whether a pass with more counts would stay there too.
SAMPLES = 256
# The lines are dealt to at most this many tasks, which threads take.
MAX_TASKS = 64
# A loop over a multiple of this many keys fills whole vectors.
LANES = 16


class _Line(NamedTuple):
    """Where the elements of a line are stored, before or after a pass.

    Attributes:
        keys: The memory that holds their keys.
        order: The memory that holds their original positions, or `None` if they have not moved yet.
        start: The offset of the line's first element in both.
    """

    keys: Memory
    order: Memory | None
    start: Value


@functools.lru_cache(256)
def radix_sort(lines: int, length: int, dtype: np.dtype) -> KernelProgram:
    """`keys -> sorted keys, order, *work space`, for integers of 32 or 64 bits and of shape `(lines, length)`.

    `order` has the position in its line from which each key came. The work space is among the results so that XLA
    allocates it, and counts it.
    """
    builder, index = KernelBuilder(), index_type(lines * length)
    lines_per_task = ceil_div(lines, MAX_TASKS)
    tasks = ceil_div(lines, lines_per_task)
    keys = builder.operand("keys", Buffer(dtype, (lines * length,)))
    results, spares = (
        [builder.output((name, i), Buffer(own, (count * length,))) for i, own in enumerate((dtype, index))]
        for name, count in (("result", lines), ("spare", tasks))
    )
    task = builder.add(Coordinate(index, 1, tasks))
    first = builder.by("mul", task, lines_per_task)
    count = builder.by("min", builder.apply("sub", builder.literal(lines, index), first), lines_per_task)
    with builder.loop(count) as line:
        start = builder.by("mul", builder.apply("add", first, line), length)
        source, result = _Line(keys, None, start), _Line(results[0], results[1], start)
        sorter = _LineSorter(builder, length, dtype, source, result)
        if length <= SHORT_LINE:
            sorter.by_all_pairs()
        else:
            sorter.by_digits(_Line(spares[0], spares[1], builder.by("mul", task, length)))
    return builder.kernel(tasks, {}, {}).program


class _LineSorter:
    """Writes the statements that sort one line from `source` into `result`."""

    def __init__(self, builder: KernelBuilder, length: int, dtype: np.dtype, source: _Line, result: _Line) -> None:
        self.builder, self.length, self.source, self.result = builder, length, source, result
        self.index, self.unsigned = builder.dtype(source.start), np.dtype(f"uint{8 * dtype.itemsize}")

    def by_all_pairs(self) -> None:
        builder = self.builder
        with builder.loop(self._number(self.length)) as own:
            key = self._key(self.source, own)
            with builder.loop(self._number(self.length), is_parallel=True) as other:
                rival = self._key(self.source, other)
                wins_tie = builder.all_of([builder.apply("eq", rival, key), builder.apply("lt", other, own)])
                is_before = builder.any_of([builder.apply("lt", rival, key), wins_tie])
                rank = builder.reduce("sum", self._number(0), builder.convert(is_before, self.index))
            self._write(self.result, rank, key, own)

    def by_digits(self, spare: _Line) -> None:
        builder = self.builder
        least, most, differing, is_unsorted = self._survey()
        with (
            builder.when(builder.apply("not", is_unsorted)),
            builder.loop(self._number(self.length), is_parallel=True) as position,
        ):
            self._write(self.result, position, self._key(self.source, position), position)
        with builder.when(is_unsorted):
            # The low bits that all keys share are skipped, as are the high bits of `key - least` that are zero.
            below_lowest = builder.apply("and", builder.by("sub", differing, 1), builder.apply("not", differing))
            shift = builder.apply("population_count", builder.convert(below_lowest, self.unsigned))
            span = builder.apply("shift_right_logical", self._distance(most, least), shift)
            is_counted = self._suits_one_pass(span, self._distance(most, least))
            with builder.when(is_counted):
                # One pass needs no spare line, so the counts take its place.
                assert spare.order is not None
                values = builder.by("add", builder.convert(span, self.index), 1)
                digit = _Digit(least, shift, builder.apply("not", builder.like(0, span)), values)
                self._pass(self.source, self.result, digit, spare.order, spare.start)
            with builder.when(builder.apply("not", is_counted)):
                self._passes(spare, least, shift, span)

    def _survey(self) -> tuple[Value, Value, Value, Value]:
        """The least and the greatest key, the bits in which any two differ, and whether any are out of order."""
        builder, pairs = self.builder, self.length - 1
        least = most = first = self._key(self.source, self._number(0))
        differing, descents = builder.like(0, first), self._number(0)
        for start, count in ((0, pairs - pairs % LANES), (pairs - pairs % LANES, pairs % LANES)):
            with builder.loop(self._number(count), is_parallel=True) as pair:
                before, key = (self._key(self.source, builder.by("add", pair, start + i)) for i in (0, 1))
                least, most = builder.reduce("min", least, key), builder.reduce("max", most, key)
                differing = builder.reduce("or", differing, builder.apply("xor", key, first))
                descends = builder.convert(builder.apply("lt", key, before), self.index)
                descents = builder.reduce("or", descents, descends)
        return least, most, differing, builder.by("ne", descents, 0)

    def _suits_one_pass(self, span: Value, extent: Value) -> Value:
        """Whether a count for each of the `span + 1` values fits in a line, and would mostly be in the cache.

        That is so if the counts are few, or if neighbouring keys are close compared with the keys' `extent`.
        """
        builder, samples = self.builder, min(SAMPLES, self.length - 1)
        is_cached = builder.literal(True, bool)
        if self.length > CACHED_COUNTS:
            with builder.loop(self._number(samples)) as sample:
                # An odd stride does not keep hitting the ends of a lattice's rows.
                at = builder.by("mul", sample, (self.length - 1) // samples - 1 | 1)
                pair = [self._key(self.source, builder.by("add", at, i)) for i in (0, 1)]
                jump = self._distance(builder.apply("max", *pair), builder.apply("min", *pair))
                is_far = builder.apply("gt", jump, builder.by("div", extent, 16))
                far_jumps = builder.reduce("sum", self._number(0), builder.convert(is_far, self.index))
            is_cached = builder.any_of(
                [builder.by("lt", span, CACHED_COUNTS), builder.by("lt", far_jumps, samples // 4)]
            )
        fits = builder.by("lt", span, min(self.length, np.iinfo(self.unsigned).max))
        return builder.all_of([fits, is_cached])

    def _passes(self, spare: _Line, least: Value, shift: Value, span: Value) -> None:
        """The passes alternate between the spare line and the result, and start so that they end in the result."""
        builder, widest = self.builder, min(DIGIT_BITS, self.length.bit_length() - 1)
        counts, zero = builder.scratch(Buffer(self.index, (2**widest,))), self._number(0)
        bits = builder.apply("sub", builder.like(8 * self.unsigned.itemsize, span), builder.apply("clz", span))
        passes = builder.by("div", builder.by("add", bits, widest - 1), widest)
        width = builder.apply("div", builder.by("sub", builder.apply("add", bits, passes), 1), passes)
        values = builder.apply("shift_left", builder.like(1, width), width)

        def run(number: Value, to_result: _Line, to_spare: _Line) -> None:
            own_shift = builder.apply("add", shift, builder.apply("mul", number, width))
            digit = _Digit(least, own_shift, builder.by("sub", values, 1), builder.convert(values, self.index))
            is_odd = builder.by("eq", builder.by("and", builder.apply("sub", passes, number), 1), 1)
            with builder.when(is_odd):
                self._pass(to_result, self.result, digit, counts, zero)
            with builder.when(builder.apply("not", is_odd)):
                self._pass(to_spare, spare, digit, counts, zero)

        run(builder.like(0, passes), self.source, self.source)
        with builder.loop(builder.by("sub", builder.convert(passes, self.index), 1)) as later:
            run(builder.by("add", builder.convert(later, self.unsigned), 1), spare, self.result)

    def _pass(self, source: _Line, target: _Line, digit: _Digit, counts: Memory, first_count: Value) -> None:
        """A stable counting sort by one digit."""
        builder = self.builder

        def count(key: Value) -> Value:
            """Adds one to the count of the key's digit, and returns what it was before."""
            high = builder.apply("shift_right_logical", self._distance(key, digit.least), digit.shift)
            value = builder.convert(builder.apply("and", high, digit.mask), self.index)
            before = builder.read(counts, at := builder.apply("add", first_count, value))
            builder.write(counts, at, builder.by("add", before, 1))
            return before

        with builder.loop(digit.values) as value:
            builder.write(counts, builder.apply("add", first_count, value), self._number(0))
        with builder.loop(self._number(self.length)) as position:
            count(self._key(source, position))
        with builder.loop(digit.values) as value:
            total, at = builder.carry(self._number(0)), builder.apply("add", first_count, value)
            builder.update(total, builder.apply("add", total, builder.read(counts, at)))
            builder.write(counts, at, total)
        with builder.loop(self._number(self.length)) as position:
            key, at = self._key(source, position), builder.apply("add", source.start, position)
            origin = position if source.order is None else builder.read(source.order, at)
            self._write(target, count(key), key, origin)

    def _number(self, value: int) -> Value:
        return self.builder.literal(value, self.index)

    def _key(self, line: _Line, position: Value) -> Value:
        return self.builder.read(line.keys, self.builder.apply("add", line.start, position))

    def _distance(self, key: Value, smaller: Value) -> Value:
        """`key - smaller`, without a sign, so that it cannot overflow."""
        return self.builder.apply("sub", *(self.builder.convert(each, self.unsigned) for each in (key, smaller)))

    def _write(self, line: _Line, position: Value, key: Value, origin: Value) -> None:
        assert line.order is not None
        self.builder.write(line.keys, at := self.builder.apply("add", line.start, position), key)
        self.builder.write(line.order, at, origin)


class _Digit(NamedTuple):
    """What one pass sorts by: `(key - least) >> shift & mask`.

    Attributes:
        least: The least key of the line.
        shift: The number of bits below the digit.
        mask: The digit's bits.
        values: How many values the digit can have.
    """

    least: Value
    shift: Value
    mask: Value
    values: Value
