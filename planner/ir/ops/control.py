"""Loops, branches and checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import Work
from planner.ir.dims import Einsum, Labels
from planner.ir.findings import Finding
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout

# Nothing says how often a while loop turns; costs and totals assume this many times.
WHILE_TRIPS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Op):
    """Its first `carries` inputs pass through the last of its bodies again and again, each in one layout."""

    carries: int
    can_split = True
    works_in_place = True


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Loop):
    """`*carries, *xs -> *carries, *ys`, and so does its one body, on one element of each of the xs."""

    length: int
    reverse: bool = False
    unroll: int = 1
    kind = "scan"

    @property
    def trips(self) -> int:
        return self.length

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """The carries stay in place. Each element of the xs and ys is copied once, out of or into its stack."""
        ends = ((self.inputs, inputs), (self.outputs, outputs))
        sizes = [[own.local_size * x.dtype.itemsize for x, own in zip(*end) if own] for end in ends]
        carries = sum(sum(own[: self.carries]) for own in sizes)
        total = sum(map(sum, sizes))
        return Work(total, total, untouched=2 * carries)

    def __str__(self) -> str:
        return f"scan[carries={self.carries}, length={self.length}{', reverse' * self.reverse}]"


@dataclass(frozen=True, eq=False, repr=False)
class While(Loop):
    """`*carries -> *carries`; its bodies are the test and the step. It is expected to make so many `turns`."""

    turns: int = WHILE_TRIPS
    kind = "while"

    @property
    def trips(self) -> int:
        return self.turns

    def __str__(self) -> str:
        return f"while[carries={self.carries}]"


@dataclass(frozen=True, eq=False, repr=False)
class Cond(Op):
    """`index -> *results`; its bodies are the branches, which take no arguments."""

    kind = "cond"
    can_split = runs_one_body = True


@dataclass(frozen=True, eq=False, repr=False)
class Map(Op):
    """Runs `each` on every index of the first dimension, which may be split. Inputs not `mapped` are shared.

    Each device loops over its own rows, unless `vmap` is known to give the same. If it `is_masked`, a further
    input says which rows to do; the others give zeros.
    """

    each: Op
    mapped: tuple[bool, ...]
    is_masked: bool = False
    kind = "map"

    def dims(self) -> Einsum:
        def labels(tensor: Tensor, is_mapped: bool = True) -> Labels:
            return tuple(0 if is_mapped and not dim else None for dim in range(tensor.ndim))

        return Einsum(tuple(map(labels, self.inputs, (*self.mapped, True))), tuple(map(labels, self.outputs)))

    def __str__(self) -> str:
        return f"map[{self.each}]"


@dataclass(frozen=True, eq=False, repr=False)
class Check(Op):
    """`holds -> holds`, a scalar. Unless it is true, the call raises this `finding`.

    If it `is_certain` to fail, planning raises already.
    """

    finding: Finding
    is_certain: bool = False
    kind = "check"

    def __str__(self) -> str:
        return f"check[{self.finding.code}]"
