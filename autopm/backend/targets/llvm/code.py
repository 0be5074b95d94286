"""Writes LLVM IR as text. Every value is a vector, with several lanes on a CPU and one on a GPU."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_SUFFIXES = {"float": "f32", "double": "f64"}


class Vec(NamedTuple):
    """An LLVM vector value. It prints with its type, as an operand does: `<8 x float> %v3`."""

    name: str
    element: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    @property
    def suffix(self) -> str:
        """Its type as it is written in the name of an intrinsic."""
        return f"v{self.lanes}{_SUFFIXES.get(self.element, self.element)}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @classmethod
    def counting(cls, element: str, lanes: int) -> Vec:
        """The constant 0, 1, 2, …"""
        return cls(f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>", element, lanes)

    def constant(self, value: Any) -> Vec:
        """This value in every lane of a vector of the same type."""
        text = f"0x{struct.pack('>d', value).hex()}" if self.element in _SUFFIXES else int(value)
        return self._replace(name=f"splat ({self.element} {text})")


class Code:
    """An LLVM module that is being written, for the host or `for_cuda`."""

    def __init__(self, for_cuda: bool = False) -> None:
        self.for_cuda = for_cuda
        self.uses_maths = False
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers, self._block, self._entry = itertools.count(), "", 0

    def __str__(self) -> str:
        return "\n".join([*self._declarations.values(), *self._lines])

    def do(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str) -> str:
        name = self._fresh("%v")
        self.do(f"{name} = {text}")
        return name

    def _fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._block = label
        self.do(f"{label}:")

    @contextlib.contextmanager
    def function(self, head: str, result: str = "void") -> Iterator[None]:
        self.do(f"define {head} {{")
        self._start(self._fresh("entry"))
        self._entry = len(self._lines)
        yield
        self.do(f"ret {result}\n}}")

    def stack(self, kind: str) -> str:
        """Reserves stack memory, once for the whole function even if this is inside a loop."""
        name = self._fresh("%v")
        self._lines[self._entry - 1] += f"\n{name} = alloca {kind}, align 64"
        return name

    def call(self, result: str, name: str, *operands: Any, attributes: str = "") -> str:
        """Calls a function of another module. Each operand is a `Vec`, or text such as "i64 3"."""
        types = (each.type if isinstance(each, Vec) else each.split()[0] for each in operands)
        self._declarations[name] = f"declare {result} @{name}({', '.join(types)}) {attributes}"
        text = f"call {result} @{name}({', '.join(map(str, operands))})"
        return self.emit(text) if result != "void" else self.do(text) or ""  # type: ignore[func-returns-value]

    def constant_bytes(self, name: str, contents: bytes) -> str:
        """Defines a constant array, once for the module, and returns the pointer to it."""
        text = "".join(f"\\{byte:02x}" for byte in contents)
        self._declarations[name] = f'@{name} = private constant [{len(contents)} x i8] c"{text}"'
        return f"@{name}"

    def at(self, kind: str, base: str, index: Any) -> str:
        return self.emit(f"getelementptr {kind}, ptr {base}, i64 {index}")

    @contextlib.contextmanager
    def when(self, flag: str, is_rare: bool = False) -> Iterator[None]:
        inside, after = self._fresh("then"), self._fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * is_rare
        self.do(f"br i1 {flag}, label %{inside}, label %{after}{weights}")
        self._start(inside)
        yield
        self.do(f"br label %{after}")
        self._start(after)

    @contextlib.contextmanager
    def repeat(
        self, starts: Sequence[tuple[str, Any]], going: Callable[..., str]
    ) -> Iterator[tuple[list[str], list[str]]]:
        """A while loop with a variable for each `(type, initial value)`, which runs while `going(*names)` holds.

        Yields the variables' names, and a list to which the body appends their next values.
        """
        test, inside, last, after = map(self._fresh, ("test", "body", "last", "after"))
        before, names = self._block, [self._fresh("%v") for _ in starts]
        self.do(f"br label %{test}")
        self._start(test)
        place = len(self._lines) - 1
        self.do(f"br i1 {going(*names)}, label %{inside}, label %{after}")
        self._start(inside)
        following: list[str] = []
        yield names, following
        for name, (kind, start), then in zip(names, starts, following, strict=True):
            self._lines[place] += f"\n{name} = phi {kind} [{start}, %{before}], [{then}, %{last}]"
        self.do(f"br label %{last}\n{last}:\nbr label %{test}")
        self._start(after)

    @contextlib.contextmanager
    def count(self, first: Any, stop: Any, step: int = 1) -> Iterator[str]:
        with self.repeat([("i64", first)], lambda index: self.emit(f"icmp slt i64 {index}, {stop}")) as (
            names,
            following,
        ):
            yield names[0]
            following.append(self.emit(f"add i64 {names[0]}, {step}"))

    def op(self, instruction: str, a: Vec, b: Vec | float) -> Vec:
        other = b if isinstance(b, Vec) else a.constant(b)
        name = self.emit(f"{instruction} {a}, {other.name}")
        return Vec(name, "i1" if instruction[1:4] == "cmp" else a.element, a.lanes)

    def select(self, mask: Vec, a: Vec, b: Vec) -> Vec:
        return a._replace(name=self.emit(f"select {mask}, {a}, {b}"))

    def cast(self, instruction: str, x: Vec, element: str) -> Vec:
        result = x._replace(element=element)
        return x if result == x else result._replace(name=self.emit(f"{instruction} {x} to {result.type}"))

    def intrinsic(self, name: str, x: Vec, *more: Any) -> Vec:
        return x._replace(name=self.call(x.type, f"llvm.{name}.{x.suffix}", x, *more))

    def shuffle(self, a: Vec, b: Vec | None, picks: Sequence[int | None]) -> Vec:
        order = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in picks)
        other = b or a._replace(name="poison")
        return Vec(self.emit(f"shufflevector {a}, {other}, <{len(picks)} x i32> <{order}>"), a.element, len(picks))

    def spread(self, x: Vec, lanes: int) -> Vec:
        return x if x.lanes == lanes else self.shuffle(x, None, [0] * lanes)

    def vector(self, element: str, *scalars: str) -> Vec:
        result = Vec("poison", element, len(scalars))
        for lane, scalar in enumerate(scalars):
            result = result._replace(name=self.emit(f"insertelement {result}, {element} {scalar}, i32 {lane}"))
        return result

    def lane(self, x: Vec, lane: int = 0) -> str:
        return self.emit(f"extractelement {x}, i32 {lane}")

    def reduced(self, how: str, x: Vec) -> str:
        return self.call(x.element, f"llvm.vector.reduce.{how}.{x.suffix}", x)

    def maths(self, name: str, *operands: Vec) -> Vec:
        """A function of the C library, or on a GPU of libdevice, lane by lane."""
        self.uses_maths, element = True, operands[0].element
        return self.by_lanes("__nv_" * self.for_cuda + name + "f" * (element == "float"), *operands)

    def by_lanes(self, function: str, *operands: Vec) -> Vec:
        """Calls a pure function of scalars for each lane."""
        element, pure = operands[0].element, "memory(none) nounwind willreturn"
        lanes = ([f"{element} {self.lane(x, lane)}" for x in operands] for lane in range(operands[0].lanes))
        return self.vector(element, *[self.call(element, function, *each, attributes=pure) for each in lanes])


class Slot:
    """A variable on the stack, which LLVM moves to registers. It holds a few vectors, and starts as `initial`."""

    def __init__(self, code: Code, initial: tuple[Vec, ...]) -> None:
        self._code, self._places = code, [part._replace(name=code.stack(part.type)) for part in initial]
        self.store(initial)

    def load(self) -> tuple[Vec, ...]:
        return tuple(at._replace(name=self._code.emit(f"load {at.type}, ptr {at.name}")) for at in self._places)

    def store(self, vectors: tuple[Vec, ...]) -> None:
        for part, place in zip(vectors, self._places, strict=True):
            self._code.do(f"store {part}, ptr {place.name}")


def parsed(source: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
    module = llvm.parse_assembly(
        f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{source}', context
    )
    module.verify()
    return module


def optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int) -> None:
    """Runs LLVM's passes without its vectoriser and unroller, since the code has had both already."""
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = (
        False
    )
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
