"""What a kernel target can compute, as plain data that the planner reads."""

from __future__ import annotations

from dataclasses import dataclass

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import category


@dataclass(frozen=True)
class KernelSupport:
    """The types and functions of the generated kernels on one platform.

    Attributes:
        platform: "cpu" or "cuda".
        dtypes: The names of the supported types.
        functions: The supported pairs of an elementwise function and a category of type, such as ("add", "float").
        library_calls: The pairs among those that call a maths library, once for each element.
        has_library: Whether that library was found. On a GPU it is CUDA's libdevice.
    """

    platform: str
    dtypes: frozenset[str]
    functions: frozenset[tuple[str, str]]
    library_calls: frozenset[tuple[str, str]]
    has_library: bool = True

    def calls_library(self, op: Op) -> bool:
        return (
            isinstance(op, ops.Elementwise) and (op.function, category(op.inputs[0].dtype)) in self.library_calls
        )

    def unsupported_reason(self, op: Op) -> str:
        """Why a kernel cannot compute this op, or an empty string if it can."""
        for tensor in (*op.inputs, *op.outputs):
            if tensor.dtype.name not in self.dtypes:
                return f"a kernel has no type {tensor.dtype.name}"
        for function in op.arithmetic if isinstance(op, RowOp) else ():
            dtype = op.inputs[0].dtype
            pair, is_complex = (function, category(dtype)), category(dtype) == "complex"
            if pair not in self.functions or (is_complex and _is_negative_power(op)):
                return f"a kernel has no {function} of {dtype.name}"
            if self.platform == "cuda" and is_complex and isinstance(op, ops.Put) and op.how != "sum":
                return f"a GPU has no atomic {function} of {dtype.name}"
            if pair in self.library_calls and not self.has_library:
                return f"{function} needs CUDA's libdevice, which was not found"
        return ""


def _is_negative_power(op: Op) -> bool:
    return isinstance(op, ops.Elementwise) and op.primitive is not None and op.primitive.params.get("y", 0) < 0
