"""The memory accesses of `Read` and `Write`: vector loads and stores where lanes are close, gathers elsewhere."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.vectors import concatenated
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
        # For each element of the vector that covers them, the lane that accesses it.
        lanes = {distance: lane for lane, distance in enumerate(distances)}
        self.owners = [lanes.get(at // self.parts) for at in range((distances[-1] + 1) * self.parts)]
        self.is_one_to_one = len(lanes) == len(distances)

    def _masked_chunks(self, mask: Vec | None) -> Iterator[tuple[str, range, Vec]]:
        """The address, element numbers and mask of each register's worth. LLVM is slow on masks of other sizes."""
        code, lanes = self.code, len(self.distances)
        # Flags are shuffled as integers, since a CPU cannot shuffle the bits of a mask register.
        flags = code.cast("sext", mask or _all(lanes), "i32")
        for first in range(0, len(self.owners), lanes):
            owners = [*self.owners, *[None] * lanes][first : first + lanes]
            own = code.shuffle(flags, flags.constant(0), [lanes if lane is None else lane for lane in owners])
            yield (
                code.at(self.element, self.pointer, first),
                range(first, first + lanes),
                code.op("icmp ne", own, 0),
            )

    def read(self, mask: Vec | None) -> Number:
        code, chunk = self.code, Vec("zeroinitializer", self.element, len(self.distances))
        if mask is None:
            span = chunk._replace(lanes=len(self.owners))
            span = span._replace(name=code.emit(f"load {span.type}, ptr {self.pointer}, align {self.align}"))
        elif self.is_one_to_one:
            name, align = f"llvm.masked.load.{chunk.suffix}.p0", f"i32 {self.align}"
            loads = (
                code.call(chunk.type, name, f"ptr {at}", align, own, chunk)
                for at, _, own in self._masked_chunks(mask)
            )
            chunks = [chunk._replace(name=each) for each in loads]
            span = concatenated(code, chunks + [chunk] * (2 ** (len(chunks) - 1).bit_length() - len(chunks)))
        else:
            return super().read(mask)
        picks = ([at * self.parts + part for at in self.distances] for part in range(self.parts))
        return tuple(numbers.from_memory(code, code.shuffle(span, None, own), self.dtype) for own in picks)

    def write(self, number: Number, mask: Vec | None) -> None:
        code, lanes, place = self.code, len(self.distances), f"ptr {self.pointer}"
        real, *imaginary = (code.spread(numbers.to_memory(code, part, self.dtype), lanes) for part in number)
        picks = [None if lane is None else lane + at % self.parts * lanes for at, lane in enumerate(self.owners)]

        def elements(numbers_wanted: Iterable[int]) -> Vec:
            own = [picks[at] if at < len(picks) else None for at in numbers_wanted]
            return code.shuffle(real, imaginary[0] if imaginary else None, own)

        def store_all() -> None:
            code.do(f"store {elements(range(len(picks)))}, {place}, align {self.align}")

        def store_masked() -> None:
            for at, wanted, own in self._masked_chunks(mask):
                name = f"llvm.masked.store.{real.suffix}.p0"
                code.call("void", name, elements(wanted), f"ptr {at}", f"i32 {self.align}", own)

        if None in self.owners:
            store_masked()
        elif mask is None:
            store_all()
        else:
            # Most vectors have all their lanes active, and a masked store is slow on CPUs without AVX-512.
            is_full = code.reduced("and", mask)
            with code.when(is_full):
                store_all()
            with code.when(code.emit(f"xor i1 {is_full}, true")):
                store_masked()


def _all(lanes: int) -> Vec:
    return Vec("", "i1", lanes).constant(1)


class Offset(NamedTuple):
    """`sum(value * factor for value, factor in invariant) + (scale * counter + shift) // divisor`."""

    invariant: tuple[tuple[Value, int], ...] = ()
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
            return Offset(((value, 1),))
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
        if left.divisor > 1 or left.scale <= 0 or right != Offset(shift=right.shift):
            return None
        if step.function == "mul":
            invariant = tuple((each, factor * right.shift) for each, factor in left.invariant)
            return Offset(invariant, left.scale * right.shift, left.shift * right.shift)
        is_floor = not left.invariant and left.shift >= 0 and right.shift > 0
        return left._replace(divisor=right.shift) if is_floor else None

    def access(self, pointer: str, dtype: Any, invariant: Sequence[Vec], offset: Offset) -> StridedAccess:
        """The terms are added to the address one by one, which lets the CPU's addressing modes absorb them."""
        code, (terms, scale, shift, divisor) = self.code, offset
        for value, (_, factor) in zip(invariant, terms):
            index = code.lane(code.op("mul", code.cast("sext", value, "i64"), factor))
            pointer = code.at(f"[{dtype.itemsize} x i8]", pointer, index)
        moving = code.emit(f"udiv exact i64 {code.emit(f'mul i64 {self.first}, {scale}')}, {divisor}")
        for term in (moving, shift // divisor):
            pointer = code.at(f"[{dtype.itemsize} x i8]", pointer, term)
        distances = [(scale * lane + shift) // divisor - shift // divisor for lane in range(self.lanes)]
        return StridedAccess(code, pointer, dtype, distances)
