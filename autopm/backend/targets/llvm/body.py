"""Translates the body of a kernel program to LLVM IR. The CPU and CUDA targets share this.

Every value is a vector. Its lanes are either consecutive rows or, inside a parallel loop of a single row,
consecutive iterations. A value that is the same in all lanes has only one. Where lanes disagree about a condition
or a trip count, all of them run the body, under a mask.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import assert_never

from autopm.backend.targets.llvm import arithmetic, numbers, strided
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.memory import RowMemory
from autopm.backend.targets.llvm.numbers import Number
from planner.ir.ops import COMBINERS
from planner.kernel.program import (
    Apply,
    Carry,
    Column,
    Coordinate,
    Fetch,
    Instruction,
    KernelProgram,
    Literal,
    Load,
    Loop,
    Memory,
    Prefetch,
    Read,
    Statement,
    Value,
    Variable,
    When,
    Write,
    operands_of,
    values_used,
)


class Body(RowMemory):
    """Emits the code for the `lanes` rows from number `first` on. A pure value is computed when first needed.

    `pointers` has the program's operands, its results, and its scratch buffers. A parallel loop runs up to
    `loop_lanes` iterations at once.
    """

    def __init__(
        self,
        code: Code,
        program: KernelProgram,
        pointers: Sequence[str],
        first: str,
        lanes: int,
        loop_lanes: int = 1,
    ) -> None:
        scratch = len(program.operands) + len(program.results)
        outputs = scratch - len(program.outputs)
        super().__init__(code, program, pointers[:outputs], first, lanes)
        self._pointers = {"operands": pointers, "outputs": pointers[outputs:], "scratch": pointers[scratch:]}
        self._loop_lanes = loop_lanes
        self._has_run_statements = False
        self._width = lanes
        self._mask: Vec | None = None  # the active lanes, unless all are
        self._vector_loop: strided.VectorLoop | None = None

    def value(self, value: Value) -> Number:
        """Computes a value, with a lane for each row."""
        self.run_statements()
        return self._spread(self._computed(value), self.lanes)

    def run_statements(self) -> None:
        if not self._has_run_statements:
            self._has_run_statements = True
            self._run(self.program.statements)

    def _spread(self, number: Number, lanes: int) -> Number:
        return tuple(self.code.spread(part, lanes) for part in number)

    def _computed(self, value: Value) -> Number:
        stack = [value]
        while stack:
            if stack[-1] in self._values:
                stack.pop()
                continue
            step = self.program.steps[stack[-1]]
            if waiting := [each for each in operands_of(step) if each not in self._values]:
                stack += reversed(waiting)
            else:
                self._values[stack.pop()] = self._evaluate(step)
        return self._values[value]

    def _evaluate(self, step: Instruction) -> Number:
        match step:
            case Literal():
                return numbers.literal(step.value, step.dtype)
            case Coordinate():
                return (self._coordinate(step),)
            case Column():
                return self._column(step)
            case Load():
                return self._load(step)
            case Apply(operands=operands):
                dtypes = [self.program.steps[each].dtype for each in operands]
                return arithmetic.applied(self.code, step, dtypes, [self._values[each] for each in operands])
            case Variable() | Read():
                raise ValueError(f"%{step.number} is used outside the statement that defines it:\n{self.program}")
        assert_never(step)

    def _coordinate(self, step: Coordinate) -> Vec:
        code, element = self.code, numbers.element(step.dtype)
        if step.stride == 1 and step.size % self.lanes == 0:
            return self.rows(element, code.emit(f"urem i64 {self.first}, {step.size}"))
        is_shared = step.stride % self.lanes == 0
        rows = code.cast("trunc", code.vector("i64", self.first), element) if is_shared else self.rows(element)
        return code.op("urem", code.op("udiv", rows, step.stride), step.size)

    def _run(self, statements: Sequence[Statement]) -> None:
        for each in statements:
            match each:
                case Fetch():
                    step = self.program.steps[each.value]
                    assert isinstance(step, Read)
                    self._values[each.value] = self._access(step.memory, step.offset).read(self._mask)
                case Write():
                    self._access(each.memory, each.offset).write(self._computed(each.value), self._mask)
                case Prefetch() if not self.code.for_cuda:
                    self._access(each.memory, each.offset).prefetch()
                case When():
                    self._when(each)
                case Loop():
                    self._loop(each)

    def _access(self, memory: Memory, offset: Value) -> strided.Access:
        pointer, dtype = self._pointers[memory.space][memory.number], self.program.buffer(memory).dtype
        loop = self._vector_loop
        if loop is None or (parts := loop.decompose(offset)) is None:
            return strided.Access(self.code, pointer, dtype, self._computed(offset)[0])
        return loop.access(pointer, dtype, [self._computed(term)[0] for term, _ in parts.invariant], parts)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets afterwards what was computed inside, since that code does not run on every path."""
        state = {name: own.copy() if isinstance(own, dict) else own for name, own in vars(self).items()}
        yield
        vars(self).update(state)

    @contextlib.contextmanager
    def _only_where(self, flags: Vec) -> Iterator[None]:
        """The code inside is skipped if no active lane has its flag set, and is masked for the other lanes."""
        code = self.code
        with self._scope():
            if flags.lanes > 1:
                flags = self._mask = flags if self._mask is None else code.op("and", self._mask, flags)
            with code.when(code.reduced("or", flags) if flags.lanes > 1 else code.lane(flags)):
                yield

    def _when(self, when: When) -> None:
        (flags,) = self._computed(when.condition)
        slots = self._start_carries(when.carries)
        with self._only_where(flags):
            self._iteration(when.body, slots)
        self._load_carries(slots)

    def _loop(self, loop: Loop) -> None:
        code, (stop,) = self.code, self._computed(loop.stop)
        self._hoist(loop)
        known = self.program.steps[loop.stop]
        if loop.is_parallel and self._width == 1 and isinstance(known, Literal):
            lanes = math.gcd(self._loop_lanes, int(known.value))
            if lanes > 1:
                self._vectorized(loop, int(known.value), lanes)
                return
        slots = self._start_carries(loop.carries)
        if stop.lanes > 1 and self._mask is not None:
            stop = code.select(self._mask, stop, stop.constant(0))
        longest = code.vector(stop.element, code.reduced("smax", stop)) if stop.lanes > 1 else stop
        with code.count(0, code.lane(code.cast("sext", longest, "i64"))) as index, self._scope():
            counter = code.cast("trunc", code.vector("i64", index), stop.element)
            self._values[loop.counter] = (counter,)
            if stop.lanes > 1:
                self._mask = code.op("icmp slt", code.spread(counter, stop.lanes), stop)
            self._iteration(loop.body, slots)
        self._load_carries(slots)

    def _vectorized(self, loop: Loop, stop: int, lanes: int) -> None:
        """Runs `lanes` iterations at once. Each lane has its own total of a reduction until the loop ends."""
        code, element = self.code, numbers.element(self.program.steps[loop.counter].dtype)
        with self._scope():
            self._width = lanes
            slots = self._start_carries(loop.carries, are_partial=True)
            with code.count(0, stop // lanes) as index, self._scope():
                first = code.emit(f"mul i64 {index}, {lanes}")
                self._vector_loop = strided.VectorLoop(
                    code, self.program, loop.counter, first, lanes, set(self._values)
                )
                start = code.spread(code.cast("trunc", code.vector("i64", first), element), lanes)
                self._values[loop.counter] = (code.op("add", start, Vec.counting(element, lanes)),)
                self._iteration(loop.body, slots)
        self._load_carries(slots)
        for carry in loop.carries:
            total = self._values[carry.variable]
            while (half := total[0].lanes // 2) > 0:
                low, high = (tuple(code.shuffle(x, None, range(i, i + half)) for x in total) for i in (0, half))
                total = self._combined(carry, low, high)
            self._values[carry.variable] = self._combined(carry, self._computed(carry.initial), total)

    def _hoist(self, loop: Loop) -> None:
        """Computes before the loop what is the same in all its iterations."""
        steps, is_invariant = self.program.steps, dict[Value, bool]()
        stack = list(values_used([loop]))
        while stack:
            if (value := stack.pop()) not in is_invariant:
                is_invariant[value] = True
                stack += () if value in self._values else operands_of(steps[value])
        for value in sorted(is_invariant.keys() - self._values.keys()):
            is_pure = not isinstance(steps[value], Variable | Read)
            is_invariant[value] = is_pure and all(map(is_invariant.get, operands_of(steps[value])))
            if is_invariant[value]:
                self._computed(value)

    def _start_carries(self, carries: Sequence[Carry], are_partial: bool = False) -> dict[Carry, Number]:
        """Stores each carry's initial value on the stack. The names of the `Vec`s returned are the addresses."""
        slots = {}
        for carry in carries:
            start = self._computed(carry.initial)
            if are_partial and carry.how in ("sum", "xor", "prod"):  # the others may repeat their initial value
                start = numbers.literal(int(carry.how == "prod"), self.program.steps[carry.variable].dtype)
            start = self._spread(start, self._width)
            slots[carry] = tuple(part._replace(name=self.code.stack(part.type)) for part in start)
            for part, slot in zip(start, slots[carry]):
                self.code.do(f"store {part}, ptr {slot.name}")
        return slots

    def _load_carries(self, slots: dict[Carry, Number]) -> None:
        for carry, parts in slots.items():
            loaded = (part._replace(name=self.code.emit(f"load {part.type}, ptr {part.name}")) for part in parts)
            self._values[carry.variable] = tuple(loaded)

    def _iteration(self, body: Sequence[Statement], slots: dict[Carry, Number]) -> None:
        self._load_carries(slots)
        self._run(body)
        for carry, parts in slots.items():
            old, new = self._values[carry.variable], self._spread(self._computed(carry.update), self._width)
            for slot, before, after in zip(parts, old, self._combined(carry, old, new) if carry.how else new):
                kept = after if self._mask is None else self.code.select(self._mask, after, before)
                self.code.do(f"store {kept}, ptr {slot.name}")

    def _combined(self, carry: Carry, first: Number, second: Number) -> Number:
        dtype = self.program.steps[carry.variable].dtype
        return arithmetic.basic(self.code, COMBINERS[carry.how], dtype, first, second)
