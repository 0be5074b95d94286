"""Rules for reshapes, transposes, broadcasts and iotas.

Values such as iotas depend on no large array, so they are recomputed in the layout of each op that reads them.
"""

from __future__ import annotations

import numpy as np

from autopm.frontend.builder import Builder
from autopm.frontend.registry import Equation, rule
from planner.ir import make, ops
from planner.ir.tensor import Tensor, Type


@rule("reshape", "squeeze", how="moves no data if each device's block keeps its elements", always=True)
def reshape(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        x = make.transpose(builder, x, equation.params["dimensions"])
    return make.reshape(builder, x, equation.shape)


@rule("transpose", how="local", always=True)
def transpose(builder: Builder, equation: Equation) -> Tensor:
    return make.transpose(builder, equation.inputs[0], equation.params["permutation"])


@rule("broadcast_in_dim", how="computed block by block", always=True)
def broadcast(builder: Builder, equation: Equation) -> Tensor:
    dims = [int(dim) for dim in equation.params["broadcast_dimensions"]]
    x = make.transpose(builder, equation.inputs[0], np.argsort(dims).tolist())
    return make.broadcast(builder, x, equation.shape, sorted(dims))


@rule("iota", how="computed block by block", always=True)
def iota(builder: Builder, equation: Equation) -> Tensor:
    return make.iota(builder, equation.dtype, equation.shape, equation.params["dimension"])


@rule("empty", "empty2", how="computed block by block, as zeros")
def empty(builder: Builder, equation: Equation) -> Tensor:
    return make.broadcast(builder, builder.add(ops.Empty(), [], [Type((), equation.dtype)])[0], equation.shape, ())
