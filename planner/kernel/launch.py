"""The op that launches a kernel."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel


@dataclass(frozen=True, eq=False, repr=False)
class Launch(Op):
    """Runs one `kernel` on each device. Its body lists the ops that were fused into it, for the plan to show.

    The kernel names its operands by the op's inputs, and its results by the body's outputs. It is `None` only
    while the lowering stage is still forming the op.
    """

    kernel: Kernel | None = field(default=None, kw_only=True)
    is_auxiliary = True

    @property
    def in_place_results(self) -> Collection[Tensor]:
        return ()
