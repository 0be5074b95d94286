"""Translates the body of a kernel program to LLVM IR. The CPU and CUDA targets share this.

Every value is a vector. Its lanes are either consecutive rows or, inside a parallel loop of a single row,
consecutive iterations. A value that is the same in all lanes has only one. Where lanes disagree about a condition
or a trip count, all of them run the body, under a mask.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import assert_never

from autopm.backend.targets import loops
from autopm.backend.targets.llvm import arithmetic, gathers, numbers, strided, updates
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.lanes import LanePlan, Partial
from autopm.backend.targets.llvm.memory import RowMemory
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.reductions import Reduction, selected
from autopm.backend.targets.llvm.vectors import splat
from planner.ir.ordering import operands_first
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
    Update,
    Value,
    Variable,
    When,
    While,
    Write,
    operands_of,
    values_used,
)

# Takes offsets, values and a mask. Each lane of the mask combines its values into consecutive cells of a grid.
Painter = Callable[[Vec, Sequence[Number], Vec], None]


class Body(RowMemory):
    """Emits the code for the `lanes` rows from number `first` on. A pure value is computed when first needed.

    `pointers` has the program's operands, its results, and its scratch buffers, which have room for all these
    rows. The `plan` of a single row may give lanes to its loops. `painters` has one for each of the paints.
    """

    def __init__(
        self,
        code: Code,
        program: KernelProgram,
        pointers: Sequence[str],
        first: str,
        lanes: int,
        plan: LanePlan | None = None,
        painters: Sequence[Painter] = (),
    ) -> None:
        scratch = len(program.operands) + len(program.results)
        outputs = scratch - len(program.outputs)
        super().__init__(code, program, pointers[:scratch], first, lanes)
        self._pointers = {"operands": pointers, "outputs": pointers[outputs:], "scratch": pointers[scratch:]}
        self._plan, self._painters = plan or LanePlan(program), painters
        self._width = lanes
        self._mask: Vec | None = None  # the active lanes, unless all are
        self._vector_loop: strided.VectorLoop | None = None
        self._subtotals: dict[Value, Number] = {}  # the current values of the plan's partial variables

    def value(self, value: Value) -> Number:
        """Computes a value, with a lane for each row."""
        return self._spread(self._computed(value), self.lanes)

    def run(self, is_new: Vec | None = None) -> None:
        """Runs the statements, paints and stores, in the rows that pass the guard and are new (`None` for all)."""
        program, self._mask = self.program, is_new
        with (
            contextlib.nullcontext() if program.guard is None else self._only_where(*self._computed(program.guard))
        ):
            self._run(program.statements)
            for number, paint in enumerate(program.paints):
                for offset, value in zip(paint.offsets, paint.values):
                    self._update(Update(Memory("paints", number), offset, value, paint.how))
            self.store_all(is_new)

    def _spread(self, number: Number, lanes: int) -> Number:
        return tuple(self.code.spread(part, lanes) for part in number)

    def _computed(self, value: Value) -> Number:
        for each in operands_first([value], self._operands_of, self._values):
            if each in self._subtotals:
                self._values[each] = self._reduction(each, self._plan.partials[each].how).total(
                    self._subtotals[each]
                )
            else:
                self._values[each] = self._evaluate(self.program.steps[each])
        return self._values[value]

    def _operands_of(self, value: Value) -> tuple[Value, ...]:
        return operands_of(self.program.steps[value])

    def _evaluate(self, step: Instruction) -> Number:
        match step:
            case Literal():
                return numbers.literal(step.value, step.dtype)
            case Coordinate():
                return (self._coordinate(step),)
            case Column():
                return self._column(step)
            case Load():
                is_gather = self.program.statements and self._values[step.offset][0].lanes > 1
                return self._gathered(step) if is_gather and numbers.parts(step.dtype) == 1 else self._load(step)
            case Apply(operands=operands):
                sources = [self.program.steps[each] for each in operands]
                return arithmetic.applied(self.code, step, sources, [self._values[each] for each in operands])
            case Variable() | Read():
                raise ValueError(f"%{step.number} is used outside the statement that defines it:\n{self.program}")
        assert_never(step)

    def _gathered(self, step: Load) -> Number:
        """Loads the whole entry that this load is part of, in the active lanes."""
        code, program = self.code, self.program
        if step not in self._loaded:
            entry, loop = gathers.entries(program)[step], self._vector_loop
            (starts,) = self._computed(entry.start)
            uniform = {value for value, number in self._values.items() if number[0].lanes == 1}
            stride = gathers.usual_stride(
                program, entry.start, loop.counter if loop else None, starts.lanes, uniform
            )
            table = gathers.Table(code, self.operands[step.operand], program.operands[step.operand])
            found = table.read(starts, max(entry.loads.values()) + 1, stride, self._mask)
            self._loaded |= {
                x: (numbers.from_memory(code, found[at], step.dtype),) for x, at in entry.loads.items()
            }
        return self._loaded[step]

    def _coordinate(self, step: Coordinate) -> Vec:
        code, element = self.code, numbers.element(step.dtype)
        if step.stride == 1 and step.size % self.lanes == 0:
            return self.rows(element, code.emit(f"urem i64 {self.first}, {step.size}"))
        is_shared = step.stride % self.lanes == 0
        rows = code.cast("trunc", code.vector("i64", self.first), element) if is_shared else self.rows(element)
        return code.op("urem", code.op("udiv", rows, step.stride), step.size)

    def _run(self, statements: Sequence[Statement]) -> None:
        for each, *others in updates.update_groups(self.program, statements):
            match each:
                case Fetch():
                    step = self.program.steps[each.value]
                    assert isinstance(step, Read)
                    self._values[each.value] = self._access(step.memory, step.offset).read(self._mask)
                case Write():
                    self._access(each.memory, each.offset).write(self._computed(each.value), self._mask)
                case Update():
                    self._update(each, [other.value for other in others if isinstance(other, Update)])
                case Prefetch() if not self.code.for_cuda:
                    self._access(each.memory, each.offset).prefetch()
                case When():
                    self._when(each)
                case Loop():
                    self._loop(each)
                case While():
                    self._while(each)

    def _update(self, update: Update, following: Sequence[Value] = ()) -> None:
        """The `following` values go into the next cells of a shared grid."""
        code, buffer = self.code, self.program.buffer(update.memory)
        values = (update.offset, update.value, *following)
        (offsets,), number, *others = (self._spread(self._computed(each), self._width) for each in values)
        mask = code.op("icmp ult", offsets, min(buffer.size - len(others), 2 ** (int(offsets.element[1:]) - 1)))
        mask = mask if self._mask is None else code.op("and", mask, self._mask)
        if update.memory.space == "paints":
            self._painters[update.memory.number](offsets, [number, *others], mask)
        else:
            pointer, offsets = (
                self._pointers[update.memory.space][update.memory.number],
                self._place(update.memory, offsets),
            )
            updates.update_lanes(code, pointer, buffer.dtype, update.how, offsets, number, mask)

    def _place(self, memory: Memory, offsets: Vec) -> Vec:
        """Where these offsets are in a buffer. The rows' scratch memories are interleaved."""
        if memory.space != "scratch" or self.lanes == 1:
            return offsets
        scaled = self.code.op("mul", self.code.spread(offsets, self.lanes), self.lanes)
        return self.code.op("add", scaled, Vec.counting(offsets.element, self.lanes))

    def _access(self, memory: Memory, offset: Value) -> strided.Access:
        pointer, dtype = self._pointers[memory.space][memory.number], self.program.buffer(memory).dtype
        loop = self._vector_loop
        if loop is None or (parts := loop.decompose(offset)) is None:
            return strided.Access(self.code, pointer, dtype, self._place(memory, self._computed(offset)[0]))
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

    def _while(self, loop: While) -> None:
        code = self.code
        self._hoist(loop)
        slots = self._start_carries(loop.carries)

        def active() -> Vec:
            self._load_carries(slots)
            (flags,) = self._computed(loop.condition)
            return flags if self._mask is None else code.op("and", self._mask, flags)

        with self._scope(), code.repeat([], lambda: code.reduced("or", active())):
            if self._width > 1:
                self._mask = active()
            self._iteration(loop.body, slots)
        self._load_carries(slots)

    def _loop(self, loop: Loop) -> None:
        code, (stop,), lanes = self.code, self._computed(loop.stop), self._plan.lanes.get(loop.counter, 1)
        self._hoist(loop)
        slots = self._start_carries(loop.carries)
        partials = [self._plan.partials.get(carry.variable) for carry in loop.carries]
        long, period = loops.long_sums(self.program, loop, max([1, *(each.lanes for each in partials if each)]))
        sums = {carry: self._reduction(carry.variable, "sum") for carry in long}
        totals = {carry: Slot(code, each.neutral(slots[carry].load()[0].lanes)) for carry, each in sums.items()}
        if stop.lanes > 1 and self._mask is not None:
            stop = code.select(self._mask, stop, stop.constant(0))
        longest = code.vector(stop.element, code.reduced("smax", stop)) if stop.lanes > 1 else stop
        trips = code.lane(code.cast("sext", longest, "i64"))
        with code.count(0, trips, lanes) as index, self._scope():
            if lanes > 1:
                self._vector_iteration(loop, slots, index, lanes)
            else:
                counter = code.cast("trunc", code.vector("i64", index), stop.element)
                self._values[loop.counter] = (counter,)
                if stop.lanes > 1:
                    self._mask = code.op("icmp slt", code.spread(counter, stop.lanes), stop)
                self._iteration(loop.body, slots)
            if sums:
                phase = code.emit(f"and i64 {index}, {period - 1}")
                with code.when(code.emit(f"icmp eq i64 {phase}, 0")):
                    for carry, reduction in sums.items():
                        reduction.carry_over(slots[carry], totals[carry])
        for carry, reduction in sums.items():
            slots[carry].store(reduction.combined(totals[carry].load(), slots[carry].load()))
        self._load_carries(slots)

    def _vector_iteration(self, loop: Loop, slots: dict[Carry, Slot], first: str, lanes: int) -> None:
        """Runs the `lanes` iterations from number `first` on. Each lane has its own subtotal of a reduction."""
        code, program, (stop,) = self.code, self.program, self._computed(loop.stop)
        self._width, counting = lanes, Vec.counting(stop.element, lanes)
        self._vector_loop = strided.VectorLoop(code, program, loop.counter, first, lanes, set(self._values))
        self._values[loop.counter] = (code.op("add", splat(code, first, counting), counting),)
        if (trips := loops.fixed_trips(program, loop)) is None or trips % lanes:
            left = code.op("sub", stop, splat(code, first, stop))
            self._mask = code.op("icmp slt", counting, code.spread(left, lanes))

        def add_term(carry: Carry) -> None:
            reduction, old = self._reduction(carry.variable, carry.how), slots[carry].load()
            term = self._spread(self._computed(carry.update), lanes)
            if carry.variable in self._plan.partials:
                slots[carry].store(selected(code, self._mask, reduction.combined(old, term), old))
            else:
                earlier, total = reduction.scanned(selected(code, self._mask, term, reduction.neutral(lanes)))
                self._values[carry.variable] = reduction.combined(self._spread(old, lanes), earlier)
                slots[carry].store(reduction.combined(old, total))

        # A running total is computed just before the first statement that reads it, where no lane is masked off.
        running = loops.running_totals(program, loop)
        for group in updates.update_groups(program, loop.body):
            read = loops.needed(program, values_used(group)) if running else set()
            for carry in running:
                if carry.variable in read and carry.variable not in self._values:
                    add_term(carry)
            self._run(group)
        for carry in dict.fromkeys([*running, *loop.carries]):
            if carry.variable not in self._values:
                add_term(carry)

    def _hoist(self, loop: Loop | While) -> None:
        """Computes before the loop what is the same in all its iterations."""
        for value in operands_first(values_used([loop]), self._operands_of, self._values):
            is_pure = value in self._subtotals or not isinstance(self.program.steps[value], Variable | Read)
            if is_pure and all(each in self._values for each in self._operands_of(value)):
                self._computed(value)

    def _reduction(self, variable: Value, how: str) -> Reduction:
        return Reduction(self.code, how, self.program.steps[variable].dtype)

    def _as_held(self, value: Value, partial: Partial | None) -> Number:
        """A value in the form in which a variable is held: as these subtotals, or else with all current lanes."""
        if partial is None:
            return self._spread(self._computed(value), self._width)
        if value in self._subtotals and self._plan.partials[value] == partial:
            return self._subtotals[value]
        return self._reduction(value, partial.how).subtotals(self._computed(value), partial.lanes)

    def _start_carries(self, carries: Sequence[Carry]) -> dict[Carry, Slot]:
        partials = self._plan.partials
        return {
            each: Slot(self.code, self._as_held(each.initial, partials.get(each.variable))) for each in carries
        }

    def _load_carries(self, slots: dict[Carry, Slot]) -> None:
        for carry, slot in slots.items():
            self._values.pop(carry.variable, None)
            (self._subtotals if carry.variable in self._plan.partials else self._values)[carry.variable] = (
                slot.load()
            )

    def _iteration(self, body: Sequence[Statement], slots: dict[Carry, Slot]) -> None:
        self._load_carries(slots)
        self._run(body)
        for carry, slot in slots.items():
            old, new = slot.load(), self._as_held(carry.update, self._plan.partials.get(carry.variable))
            new = self._reduction(carry.variable, carry.how).combined(old, new) if carry.how else new
            slot.store(selected(self.code, self._mask, new, old))
