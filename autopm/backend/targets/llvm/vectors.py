"""Operations on LLVM vectors that take several instructions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from autopm.backend.targets.llvm.code import Code, Vec


def lane_bits(code: Code, mask: Vec) -> str:
    """An i64 whose bit `i` is lane `i` of the mask."""
    return code.emit(f"zext i{mask.lanes} {code.emit(f'bitcast {mask} to i{mask.lanes}')} to i64")


def count_set(code: Code, mask: Vec) -> str:
    """The number of lanes in which the mask is true, as an i64."""
    return code.call("i64", "llvm.ctpop.i64", f"i64 {lane_bits(code, mask)}")


def compressed(code: Code, x: Vec, mask: Vec) -> Vec:
    """Moves the lanes in which the mask is true to the front. Zeros follow them."""
    return x if x.lanes == 1 else code.intrinsic("experimental.vector.compress", x, mask, x.constant(0))


def offsets_of(code: Code, offsets: Vec) -> Iterator[str]:
    """Each lane, unsigned, as an i64. They go through the stack, since loading is cheaper than extracting."""
    element = offsets.element
    if offsets.lanes == 1:
        yield code.lane(code.cast("zext", offsets, "i64"))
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
