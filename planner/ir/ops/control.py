"""Control flow: loops, branches and run-time checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import Work
from planner.ir.dims import Einsum, Labels
from planner.ir.findings import Finding
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout

# The trip count of a while loop is not known while planning. Costs and totals assume this one.
WHILE_TRIPS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Op):
    """The base class of loops. The last of its bodies is the step, which takes the carries and returns their next
    values.

    Attributes:
        carries: How many of its first inputs and outputs are carried from one iteration to the next. Each carry
            has the same layout in every iteration.
    """

    carries: int
    can_split = True
    works_in_place = True


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Loop):
    """`*carries, *xs -> *carries, *ys`, as in `lax.scan`. Its one body takes and gives one element of the xs and
    ys.

    Attributes:
        length: The trip count, which is the length of the xs and ys.
        reverse: Whether it starts from their last elements.
        unroll: How many iterations XLA is asked to unroll.
    """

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
    """`*carries -> *carries`, as in `lax.while_loop`. Its two bodies are the condition and the step.

    Attributes:
        expected_trips: The trip count that costs and totals assume.
    """

    expected_trips: int = WHILE_TRIPS
    kind = "while"

    @property
    def trips(self) -> int:
        return self.expected_trips

    def __str__(self) -> str:
        return f"while[carries={self.carries}]"


@dataclass(frozen=True, eq=False, repr=False)
class Cond(Op):
    """`index -> *results`, as in `lax.switch`. Its bodies are the branches, which capture what they need."""

    kind = "cond"
    can_split = runs_one_body = True


@dataclass(frozen=True, eq=False, repr=False)
class Map(Op):
    """Runs an op once for each row, which is an index of the first dimension. That dimension may be split.

    Each device loops over its own rows, or uses `vmap` where that is known to give the same result.

    Attributes:
        each: The op for one row.
        mapped: For each input, whether it has an element for each row. The other inputs are shared by all rows.
        is_masked: Whether a further, last input says which rows to compute. The other rows give zeros.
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
    """`condition -> condition`: makes the call raise an error unless this scalar is true.

    Attributes:
        finding: The error.
        is_certain: Whether the check is known to fail, in which case planning already raises.
    """

    finding: Finding
    is_certain: bool = False
    kind = "check"

    def __str__(self) -> str:
        return f"check[{self.finding.code}]"
