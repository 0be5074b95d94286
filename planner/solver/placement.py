"""A placement is one way to run one op: a layout for each of its tensors, and the traffic that this takes."""

from __future__ import annotations

from typing import Any, NamedTuple

from planner.comm.traffic import Traffic
from planner.ir.graph import Op
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh


class Placement(NamedTuple):
    """One way to run an op.

    Attributes:
        name: What plans show as the op's `implementation`, such as "local" or "routed".
        inputs: The layout that each input is needed in, or `None` if any layout will do.
        outputs: The layout that each result is produced in. It may still await a reduction.
        traffic: What the op itself sends, apart from reshards before and after it.
        detail: Whatever else the op's strategy has chosen, such as the passes of an FFT or the halo of a paint.
    """

    name: str
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    traffic: tuple[Traffic, ...] = ()
    detail: Any = None


def replicated(op: Op, mesh: ProcessMesh) -> Placement:
    """Return the placement in which every device runs the op on whole operands. It works for any op."""
    inputs, outputs = (tuple(Layout(mesh, t.shape) for t in side) for side in (op.inputs, op.outputs))
    return Placement("replicated", inputs, outputs)
