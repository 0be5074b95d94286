"""The memory accesses of `Read` and `Write`: vector loads and stores where lanes are close, gathers elsewhere."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from planner.kernel.program import Apply, KernelProgram, Literal, Value

# With lanes further apart than this many elements, a gather is cheaper than a wide load and a shuffle.
MAX_STRIDE = 4


class Access:
    """Reads or writes `pointer[offsets]`, lane by lane. Lanes outside a `mask` touch no memory."""

    def __init__(self, code: Code, pointer: str, dtype: Any, offsets: Vec) -> None:
        self.code, self.pointer, self.dtype, self.offsets = code, pointer, dtype, offsets
        self.element, self.parts = numbers.stored_element(dtype), numbers.parts(dtype)
        self.align = numbers.alignment(dtype)

    def _addresses(self, part: int, lanes: int) -> str:
        offsets = self.code.cast("sext", self.offsets, "i64")
        index = f"i64 {self.code.lane(offsets)}" if lanes == 1 else self.code.spread(offsets, lanes)
        return self.code.emit(
            f"getelementptr [{self.parts} x {self.element}], ptr {self.pointer}, {index}, i64 {part}"
        )

    def prefetch(self) -> None:
        """Brings the first lane's element into the second-level cache."""
        self.code.call("void", "llvm.prefetch.p0", f"ptr {self._addresses(0, 1)}", "i32 0", "i32 2", "i32 1")

    def read(self, mask: Vec | None) -> Number:
        code, lanes, found = self.code, self.offsets.lanes, []
        for part in range(self.parts):
            place, kind = self._addresses(part, lanes), Vec("zeroinitializer", self.element, lanes)
            if lanes == 1:
                loaded = code.emit(f"load {kind.type}, ptr {place}, align {self.align}")
            else:
                name, places = f"llvm.masked.gather.{kind.suffix}.v{lanes}p0", Vec(place, "ptr", lanes)
                loaded = code.call(kind.type, name, places, f"i32 {self.align}", mask or _all(lanes), kind)
            found.append(numbers.from_memory(code, kind._replace(name=loaded), self.dtype))
        return tuple(found)

    def write(self, number: Number, mask: Vec | None) -> None:
        code, lanes = self.code, max(self.offsets.lanes, number[0].lanes)
        for part, vector in enumerate(number):
            stored, place = numbers.to_memory(code, vector, self.dtype), self._addresses(part, lanes)
            if lanes == 1:
                code.do(f"store {stored}, ptr {place}, align {self.align}")
            else:
                stored, places = code.spread(stored, lanes), Vec(place, "ptr", lanes)
                name = f"llvm.masked.scatter.{stored.suffix}.v{lanes}p0"
                code.call("void", name, stored, places, f"i32 {self.align}", mask or _all(lanes))


class StridedAccess(Access):
    """Lane i accesses `pointer[distances[i]]`. The distances rise from 0, so one vector covers them all."""

    def __init__(self, code: Code, pointer: str, dtype: Any, distances: Sequence[int]) -> None:
        listed = ", ".join(f"i64 {distance}" for distance in distances)
        super().__init__(code, pointer, dtype, Vec(f"<{listed}>", "i64", len(distances)))
        self.distances = list(distances)
        self.span = Vec("zeroinitializer", self.element, (distances[-1] + 1) * self.parts)
        # For each element of the span, the lane that accesses it.
        lanes = {distance: lane for lane, distance in enumerate(distances)}
        self.owners = [lanes.get(at // self.parts) for at in range(self.span.lanes)]
        self.is_one_to_one = len(lanes) == len(distances)

    def _span_mask(self, mask: Vec | None) -> Vec:
        mask, unused = mask or _all(len(self.distances)), len(self.distances)
        return self.code.shuffle(
            mask, mask.constant(0), [unused if lane is None else lane for lane in self.owners]
        )

    def read(self, mask: Vec | None) -> Number:
        code, span, place = self.code, self.span, f"ptr {self.pointer}"
        if mask is None:
            loaded = code.emit(f"load {span.type}, {place}, align {self.align}")
        elif self.is_one_to_one:
            name = f"llvm.masked.load.{span.suffix}.p0"
            loaded = code.call(span.type, name, place, f"i32 {self.align}", self._span_mask(mask), span)
        else:
            return super().read(mask)
        picks = ([at * self.parts + part for at in self.distances] for part in range(self.parts))
        vectors = (code.shuffle(span._replace(name=loaded), None, own) for own in picks)
        return tuple(numbers.from_memory(code, vector, self.dtype) for vector in vectors)

    def write(self, number: Number, mask: Vec | None) -> None:
        code, lanes, place = self.code, len(self.distances), f"ptr {self.pointer}"
        real, *imaginary = (code.spread(numbers.to_memory(code, part, self.dtype), lanes) for part in number)
        picks = [None if lane is None else lane + at % self.parts * lanes for at, lane in enumerate(self.owners)]
        stored = code.shuffle(real, imaginary[0] if imaginary else None, picks)

        def store_masked() -> None:
            name = f"llvm.masked.store.{stored.suffix}.p0"
            code.call("void", name, stored, place, f"i32 {self.align}", self._span_mask(mask))

        if None in self.owners:
            store_masked()
        elif mask is None:
            code.do(f"store {stored}, {place}, align {self.align}")
        else:
            # Most vectors have all their lanes active, and a masked store is slow on CPUs without AVX-512.
            is_full = code.reduced("and", mask)
            with code.when(is_full):
                code.do(f"store {stored}, {place}, align {self.align}")
            with code.when(code.emit(f"xor i1 {is_full}, true")):
                store_masked()


def _all(lanes: int) -> Vec:
    return Vec("", "i1", lanes).constant(1)


class Offset(NamedTuple):
    """`sum(invariant) + (scale * counter + shift) // divisor`, where the invariant values are loop constants."""

    invariant: tuple[Value, ...] = ()
    scale: int = 0
    shift: int = 0
    divisor: int = 1


class VectorLoop(NamedTuple):
    """A parallel loop whose lanes are the iterations from `first` on. `invariant` has the earlier values."""

    code: Code
    program: KernelProgram
    counter: Value
    first: str
    lanes: int
    invariant: Container[Value]

    def decompose(self, value: Value) -> Offset | None:
        """The offset as a function of the counter, if its lanes are close together, at fixed distances."""
        found = self._decomposed(value)
        if found is None or not 0 < found.scale <= MAX_STRIDE * found.divisor:
            return None
        return None if found.scale * self.lanes % found.divisor else found

    def _decomposed(self, value: Value) -> Offset | None:
        step = self.program.steps[value]
        if value == self.counter:
            return Offset(scale=1)
        if isinstance(step, Literal):
            return Offset(shift=int(step.value))
        if value in self.invariant:
            return Offset((value,))
        if not isinstance(step, Apply) or step.function not in ("add", "mul", "div"):
            return None
        left, right = map(self._decomposed, step.operands)
        if left is None or right is None:
            return None
        if step.function == "add":
            fixed, other = sorted((left, right), key=lambda each: each.scale != 0)
            shift = other.shift + fixed.shift * other.divisor
            return (
                None
                if fixed.scale
                else Offset(fixed.invariant + other.invariant, other.scale, shift, other.divisor)
            )
        if left.invariant or left.divisor > 1 or left.scale <= 0 or right != Offset(shift=right.shift):
            return None
        if step.function == "mul":
            return Offset((), left.scale * right.shift, left.shift * right.shift)
        return left._replace(divisor=right.shift) if left.shift >= 0 and right.shift > 0 else None

    def access(self, pointer: str, dtype: Any, invariant: Sequence[Vec], offset: Offset) -> StridedAccess:
        """The terms are added to the address one by one, which lets the CPU's addressing modes absorb them."""
        code, (_, scale, shift, divisor) = self.code, offset
        moving = code.emit(f"udiv exact i64 {code.emit(f'mul i64 {self.first}, {scale}')}, {divisor}")
        for term in (*(code.lane(code.cast("sext", each, "i64")) for each in invariant), moving, shift // divisor):
            pointer = code.at(f"[{dtype.itemsize} x i8]", pointer, term)
        distances = [(scale * lane + shift) // divisor - shift // divisor for lane in range(self.lanes)]
        return StridedAccess(code, pointer, dtype, distances)
