"""Operations on LLVM vectors that take several instructions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.handlers import features


def lane_bits(code: Code, mask: Vec) -> str:
    """An i64 whose bit `i` is lane `i` of the mask."""
    return code.emit(f"zext i{mask.lanes} {code.emit(f'bitcast {mask} to i{mask.lanes}')} to i64")


def count_set(code: Code, mask: Vec) -> str:
    """The number of lanes in which the mask is true, as an i64."""
    return code.call("i64", "llvm.ctpop.i64", f"i64 {lane_bits(code, mask)}")


def compressed(code: Code, x: Vec, mask: Vec) -> Vec:
    """Moves the lanes in which the mask is true to the front. What follows them has no meaning.

    LLVM's own instruction for this is experimental, and aborts the process for some types.
    """
    if x.lanes == 1:
        return x
    counting = Vec.counting("i32", x.lanes)
    if features().get("avx512vl") and x.lanes >= 4:
        if x.element in ("i32", "float") or (x.element in ("i64", "double") and x.lanes <= 8):
            return code.intrinsic("x86.avx512.mask.compress", x, x.constant(0), mask)
        order = compressed(code, counting, mask)
    else:
        table = code.constant_bytes(f"compressing{x.lanes}", _compressing_orders(x.lanes))
        place, kind = code.at(f"[{x.lanes} x i8]", table, lane_bits(code, mask)), counting._replace(element="i8")
        order = code.cast("zext", kind._replace(name=code.emit(f"load {kind.type}, ptr {place}, align 1")), "i32")
    picked = (code.emit(f"extractelement {x}, i32 {code.lane(order, lane)}") for lane in range(x.lanes))
    return code.vector(x.element, *picked)


@functools.cache
def _compressing_orders(lanes: int) -> bytes:
    """For each mask, as a number, the lanes that are set and then the others."""
    orders = (sorted(range(lanes), key=lambda lane: ~bits >> lane & 1) for bits in range(2**lanes))
    return b"".join(map(bytes, orders))


def offsets_of(code: Code, offsets: Vec) -> Iterator[str]:
    """Each lane, unsigned, as an i64."""
    for lane in range(offsets.lanes):
        offset = code.lane(offsets, lane)
        yield offset if offsets.element == "i64" else code.emit(f"zext {offsets.element} {offset} to i64")


def offsets_by_stack(code: Code, offsets: Vec) -> Iterator[str]:
    """As `offsets_of`, but by loads from the stack. That takes longer, but leaves the vector units free."""
    element = offsets.element
    if offsets.lanes == 1:
        yield from offsets_of(code, offsets)
        return
    place = code.stack(offsets.type)
    code.do(f"store {offsets}, ptr {place}")
    for lane in range(offsets.lanes):
        offset = code.emit(f"load volatile {element}, ptr {code.at(element, place, lane)}")
        yield offset if element == "i64" else code.emit(f"zext {element} {offset} to i64")


def spilled(code: Code, x: Vec) -> Callable[[str], Vec]:
    """Stores a vector on the stack, and returns a function that loads the lane of a given number."""
    place = code.stack(x.type)
    code.do(f"store {x}, ptr {place}")
    return lambda lane: code.vector(
        x.element, code.emit(f"load {x.element}, ptr {code.at(x.element, place, lane)}")
    )


@contextlib.contextmanager
def each_set_lane(
    code: Code, mask: Vec, carried: Sequence[Vec] = ()
) -> Iterator[tuple[str, list[Vec], list[Vec]]]:
    """A loop over the lanes in which the mask is true, in increasing order.

    Yields the lane's number, the current values of the `carried` vectors (which hold the final values after the
    loop), and a list to which the block appends their next values.
    """
    starts = [("i64", lane_bits(code, mask)), *((each.type, each.name) for each in carried)]
    with code.repeat(starts, lambda bits, *_: code.emit(f"icmp ne i64 {bits}, 0")) as ((bits, *names), following):
        lane = code.call("i64", "llvm.cttz.i64", f"i64 {bits}", "i1 true")
        updated: list[Vec] = []
        yield lane, [each._replace(name=name) for each, name in zip(carried, names)], updated
        following.append(code.emit(f"and i64 {bits}, {code.emit(f'sub i64 {bits}, 1')}"))
        following += [each.name for each in updated]


def concatenated(code: Code, vectors: Sequence[Vec]) -> Vec:
    """Joins vectors of equal length, whose number is a power of two."""
    while len(vectors) > 1:
        vectors = [
            code.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def splat(code: Code, number: str, like: Vec) -> Vec:
    """An i64 in every lane of an integer vector of the same type as `like`."""
    return code.spread(code.cast("trunc", code.vector("i64", number), like.element), like.lanes)


def interleaved(code: Code, vectors: Sequence[Vec]) -> Vec:
    """Merges `[a0, a1]` and `[b0, b1]` into `[a0, b0, a1, b1]`, and likewise for any number of vectors."""
    count = len(vectors)
    result = Vec("poison", vectors[0].element, count * vectors[0].lanes)
    places = range(result.lanes)
    for j, vector in enumerate(vectors):
        spaced = code.shuffle(vector, None, [at // count if at % count == j else None for at in places])
        result = code.shuffle(result, spaced, [at + result.lanes * (at % count == j) for at in places])
    return result
