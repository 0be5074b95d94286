"""The counting sorts by which a CPU lists strays and ranks messages. XLA's own sort would be far slower.

Each is a program of a single row, so it runs on one thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, KernelProgram, Memory, Value

# Rows are tested for strays this many at a time, as the bits of one word.
WORD_BITS = 32


@functools.lru_cache(256)
def list_by_destination(rows: int, dtype: np.dtype, kinds: int, index: np.dtype) -> KernelProgram:
    """`destinations -> order, starts`, as `autopm.runtime.strays.listed_by_sorting` computes them."""
    builder = KernelBuilder()
    destinations = builder.operand("destinations", Buffer(dtype, (rows,)))
    order, starts = (
        builder.output("order", Buffer(index, (rows,))),
        builder.output("starts", Buffer(index, (kinds + 1,))),
    )
    ends = _zeros(builder, kinds + 1, index)

    def for_each_stray(visit: Callable[[Value, Value], object]) -> None:
        """Calls `visit` with a stray's row and its destination less one. Most rows stay, and cost no branch."""
        whole, rest = divmod(rows, WORD_BITS)
        for first, words, bits in ((0, whole, WORD_BITS), (rows - rest, int(rest > 0), rest)):
            if not words:
                continue
            with builder.loop(builder.literal(words, index)) as word_number:
                start = builder.by("add", builder.by("mul", word_number, WORD_BITS), first)
                with builder.loop(builder.literal(bits, index), is_parallel=True) as bit:
                    is_stray = builder.by("ne", builder.read(destinations, builder.apply("add", start, bit)), 0)
                    flag = builder.apply("shift_left", *(builder.convert(x, np.uint32) for x in (is_stray, bit)))
                    word = builder.reduce("or", builder.literal(0, np.uint32), flag)
                with builder.loop(builder.convert(builder.apply("population_count", word), index)):
                    left = builder.carry(word)
                    below = builder.by("sub", left, 1)
                    zeros = builder.apply(
                        "population_count", builder.apply("and", below, builder.apply("not", left))
                    )
                    row = builder.apply("add", start, builder.convert(zeros, index))
                    kind = builder.by("sub", builder.convert(builder.read(destinations, row), np.uint32), 1)
                    visit(row, builder.convert(builder.by("min", kind, kinds - 1), index))
                    builder.update(left, builder.apply("and", left, below))

    for_each_stray(lambda _, kind: _count(builder, ends, kind))
    with builder.loop(builder.literal(kinds + 1, index)) as kind:
        total = builder.carry(builder.literal(0, index))
        builder.update(total, builder.apply("add", total, builder.read(ends, kind)))
        builder.write(starts, kind, total)
        builder.write(ends, kind, total)
    for_each_stray(lambda row, kind: builder.write(order, _count(builder, ends, kind), row))
    return builder.kernel(1, {}, {}).program


@functools.lru_cache(256)
def rank_by_owner(messages: int, parts: int) -> KernelProgram:
    """`owners -> ranks, largest count`, as `autopm.runtime.routing.ranks_by_sorting` computes them."""
    builder, index = KernelBuilder(), np.dtype(np.int32)
    owners = builder.operand("owners", Buffer(index, (messages,)))
    ranks, largest = (
        builder.output("ranks", Buffer(index, (messages,))),
        builder.output("largest", Buffer(index, (1,))),
    )
    counts, zero = _zeros(builder, parts + 1, index), builder.literal(0, index)
    with builder.loop(builder.literal(messages, index)) as message:
        owner = builder.by("min", builder.convert(builder.read(owners, message), np.uint32), parts)
        builder.write(ranks, message, _count(builder, counts, builder.convert(owner, index)))
    with builder.loop(builder.literal(parts, index), is_parallel=True) as owner:
        most = builder.reduce("max", zero, builder.read(counts, owner))
    builder.write(largest, zero, most)
    return builder.kernel(1, {}, {}).program


def _zeros(builder: KernelBuilder, size: int, dtype: np.dtype) -> Memory:
    memory = builder.scratch(Buffer(dtype, (size,)))
    with builder.loop(builder.literal(size, dtype)) as position:
        builder.write(memory, position, builder.literal(0, dtype))
    return memory


def _count(builder: KernelBuilder, counts: Memory, position: Value) -> Value:
    """Adds one to a count, and returns what it was before."""
    before = builder.read(counts, position)
    builder.write(counts, position, builder.by("add", before, 1))
    return before
