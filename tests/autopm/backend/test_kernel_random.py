"""Random kernel programs with nested loops give the same on the CPU as on the XLA target."""

import random

import jax
import numpy as np
import pytest

from autopm.backend.targets.cpu import CpuTarget, when_compiled
from autopm.backend.targets.llvm import nests
from autopm.backend.targets.xla import XlaTarget
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Coordinate, Memory, Paint, Store

I32, WIDTH, ENTRIES = np.dtype("i4"), 9, 67


class RandomProgram:
    """Computes with integers, and paints only small ones, so that every order of operations gives the same."""

    def __init__(self, seed):
        self.rng, self.builder = rng, builder = random.Random(seed), KernelBuilder()
        self.rows = rng.choice([1, 7, 48, 203])
        column, self.row = Buffer(I32, (1, self.rows, 1)), builder.add(Coordinate(I32, 1, self.rows))
        x = builder.column("x", column)
        self.paints = [
            Paint(Buffer(np.dtype(dtype), (3 * rng.choice([2, 500]),)), how, (), ())
            for dtype, how in rng.sample(
                [("f4", "sum"), ("f8", "sum"), ("c8", "sum"), ("i4", "sum"), ("f4", "max"), ("i1", "min")], 2
            )
        ]
        # Only one statement updates each of the row's own memories, since only its order is defined.
        scratch, first = builder.scratch(Buffer(I32, (WIDTH,))), builder.by("mul", self.row, WIDTH)
        output = builder.output("output", Buffer(I32, (self.rows * WIDTH,)))
        self.unused = [(scratch, self.number(0)), (output, first)]
        with builder.loop(self.number(WIDTH), is_parallel=True) as k:
            for memory, start in self.unused:
                builder.write(memory, builder.apply("add", start, k), k)
        values = self.block([x, self.row], 3)[2:]
        values += [builder.read(scratch, self.number(k)) for k in range(WIDTH)]
        stores = {"store": Store(Buffer(I32, (1, self.rows, len(values))), tuple(values))}
        self.is_guarded = rng.random() < 0.3
        guard = builder.by("gt", x, 0) if self.is_guarded else None
        self.kernel = builder.kernel(self.rows, stores, dict(enumerate(self.paints)), guard=guard)

    def number(self, value):
        return self.builder.literal(value, I32)

    def pick(self, values):
        return self.rng.choice(values[-4:] if self.rng.random() < 0.6 else values)

    def mixed(self, values):
        return self.builder.apply(
            self.rng.choice(["add", "add", "xor", "sub"]), self.pick(values), self.pick(values)
        )

    def below(self, values, stop):
        return self.builder.by("rem", self.builder.by("and", self.mixed(values), 0xFFFF), stop)

    def flag(self, values):
        return self.builder.by("lt", self.below(values, 7), self.rng.choice([1, 4, 6]))

    def block(self, values, depth):
        """Adds statements, and returns the values that are then in scope."""
        values, simple = list(values), [self.load, self.load, self.paint, self.update]
        for _ in range(self.rng.randint(1, 3)):
            kinds = [self.loop, self.loop, self.loop, self.when, self.repeat] * (depth > 0) + simple * (depth < 3)
            values += self.rng.choice(kinds)(values, depth - 1)
        return values

    def load(self, values, _):
        builder, components = self.builder, self.rng.choice([1, 2, 3, 3, 5])
        entry = builder.apply("clamp", self.number(0), self.mixed(values), self.number(ENTRIES - 1))
        entry = self.rng.choice([entry, self.below(values, ENTRIES)])
        offsets = [builder.offset([entry, self.number(i)], (ENTRIES, components)) for i in range(components)]
        return [builder.load(components, Buffer(I32, (ENTRIES * components,)), at) for at in offsets]

    def paint(self, values, _):
        builder, number, flag = self.builder, self.rng.randrange(2), self.flag(values)
        buffer, how, _, _ = self.paints[number]
        start = builder.by("mul", builder.by("sub", self.below(values, buffer.size // 3 + 2), 1), 3)
        for i in range(self.rng.choice([1, 3, 3, 3, 4])):
            offset = builder.where(flag, builder.by("add", start, i), self.number(-1))
            term = builder.convert(builder.by("sub", self.below(values, 7), 3), buffer.dtype)
            builder.combine(Memory("paints", number), offset, term, how)
        return []

    def update(self, values, _):
        if self.unused:
            builder, (memory, start) = self.builder, self.unused.pop(self.rng.randrange(len(self.unused)))
            offset = builder.where(
                self.flag(values), builder.apply("add", start, self.below(values, WIDTH)), self.number(-1)
            )
            builder.combine(memory, offset, self.mixed(values), self.rng.choice(["set", "set", "sum", "xor"]))
        return []

    def carrying(self, outside, inside, depth):
        """A body with a carry, which is often both the start and the result of an inner statement."""
        variable = self.builder.carry(self.pick(outside))
        last = self.block([*inside, variable], depth)
        self.builder.update(variable, self.rng.choice([last[-1], self.mixed(last)]))
        return [variable]

    def loop(self, values, depth):
        builder, rng = self.builder, self.rng
        stops = [self.number(rng.choice([0, 3, 8, 16, 19])), builder.by("sub", self.below(values, 23), 2)]
        with builder.loop(rng.choice(stops), is_parallel := rng.random() < 0.6) as counter:
            if not is_parallel:
                return self.carrying(values, [*values, counter], depth)
            inside, how = self.block([*values, counter], depth), rng.choice(["sum", "sum", "max", "xor"])
            total = builder.reduce(how, rng.choice([values[-1], self.number(0)]), inside[-1])
            if rng.random() < 0.4:
                self.block([*inside, total], min(depth, 1))
        return [total]

    def when(self, values, depth):
        with self.builder.when(self.flag(values)):
            return self.carrying(values, values, depth)

    def repeat(self, values, depth):
        builder = self.builder
        with builder.repeat(self.flag(values)) as goes_on:
            left = builder.carry(self.below(values, 4))
            builder.update(left, builder.by("sub", left, 1))
            builder.update(goes_on, builder.by("gt", left, 0))
            return self.carrying(values, [*values, left], depth)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(i, marks=pytest.mark.slow) for i in range(8, 48))])
def test_the_cpu_agrees_with_xla(seed, written_as, monkeypatch):
    made, rng = RandomProgram(seed), np.random.default_rng(seed)
    written_as("gpu" if seed % 8 == 7 else "three threads")
    widest = nests._register_lanes(made.kernel.program)
    monkeypatch.setattr(nests, "_register_lanes", lambda _: widest >> seed % 2)
    program = made.kernel.program
    buffers = (*program.operands, *(paint.buffer for paint in program.paints))
    arrays = [rng.integers(-9, 60, each.shape).astype(each.dtype) for each in buffers]
    got, want = (
        jax.jit(lambda *own, target=target: when_compiled(target.run(program, own)))(*arrays)
        for target in (CpuTarget(), XlaTarget(32))
    )
    ran = arrays[made.kernel.operands.index("x")].ravel() > 0 if made.is_guarded else slice(None)
    for i, results in enumerate(zip(got, want)):
        own = [np.reshape(each, (made.rows, -1))[ran] for each in results] if i in (0, 3) else results
        np.testing.assert_array_equal(*own, str(program))
