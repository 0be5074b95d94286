"""Splits an FFT along an axis so long that the other axes have too few elements to shard over the devices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import Context, graph_pass, rewritten


@graph_pass
def split_long_ffts(graph: Graph, context: Context) -> Graph:
    """Turn the FFT of one long vector into FFTs along both axes of a matrix, with twiddle factors between them.

    That is the Cooley-Tukey algorithm. A length without suitable factors first becomes a convolution of a longer,
    suitable length, which is Bluestein's algorithm. Exact up to rounding.
    """

    def long_axis(op: Op) -> int | None:
        if not isinstance(op, ops.Fft) or not context.scale.is_large(max(op.inputs[0].size, op.output.size)):
            return None
        shape = (op.output if op.transform == "irfft" else op.inputs[0]).shape
        axis = max(op.axes, key=shape.__getitem__)
        return axis if math.prod(shape) // shape[axis] < context.mesh.size <= math.isqrt(shape[axis]) else None

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        axis = long_axis(op)
        return (
            [_LongFft(builder, axis, context.mesh.size).replacement(op)]
            if axis is not None and isinstance(op, ops.Fft)
            else None
        )

    return rewritten(graph, context, rule) if any(long_axis(op) is not None for op, _ in graph.walk()) else graph


class _LongFft:
    """Builds the ops for FFTs along one long `axis`, to be sharded over this many `devices`."""

    def __init__(self, builder: Builder, axis: int, devices: int) -> None:
        self.builder, self.axis, self.devices = builder, axis, devices

    def replacement(self, op: ops.Fft) -> Tensor:
        """The op's result, from a complex FFT along the long axis and an ordinary one along its other axes."""
        builder, axis, (x,) = self.builder, self.axis, op.inputs
        is_inverse, others = op.transform.startswith("i"), [each for each in op.axes if each != axis]

        def along_others(x: Tensor, transform: str, result: Type) -> Tensor:
            return make.fft(builder, x, transform, others, result) if others else x

        if axis != op.axes[-1] or op.transform in ("fft", "ifft"):
            if op.transform == "irfft":
                return along_others(self.cooley_tukey(x, True), op.transform, op.output.type)
            return self.cooley_tukey(along_others(x, op.transform, op.output.type), is_inverse)
        if is_inverse:
            modes = self.full_spectrum(along_others(x, "ifft", x.type), op.output.shape[axis])
            return make.apply(builder, "real", self.cooley_tukey(modes, True), dtype=op.output.dtype)
        modes = self.cooley_tukey(make.convert(builder, x, op.output.dtype), False)
        return along_others(make.sliced(builder, modes, axis, 0, op.output.shape[axis]), "fft", op.output.type)

    def full_spectrum(self, half: Tensor, length: int) -> Tensor:
        """Extends the half-spectrum of a real FFT to all `length` modes."""
        count = half.shape[self.axis]
        segments = [Segment(0, 0, 0, count), Segment(1, length - count, count, length - count, -1)]
        return make.move(self.builder, [half, make.apply(self.builder, "conj", half)], self.axis, length, segments)

    def cooley_tukey(self, x: Tensor, is_inverse: bool) -> Tensor:
        """A complex FFT along the long axis, through a matrix that is as nearly square as possible."""
        builder, axis, length = self.builder, self.axis, x.shape[self.axis]
        rows = next(size for size in range(math.isqrt(length), 0, -1) if length % size == 0)
        if rows < self.devices:
            return self.bluestein(x, is_inverse)
        shape, transform = (
            (*x.shape[:axis], rows, length // rows, *x.shape[axis + 1 :]),
            "ifft" if is_inverse else "fft",
        )
        columns = make.fft(builder, make.reshape(builder, x, shape), transform, [axis], Type(shape, x.dtype))
        first, second = (
            self.iota(shape, dim, np.int32 if length < 2**31 else np.int64) for dim in (axis, axis + 1)
        )
        twiddles = self.twiddles(make.apply(builder, "mul", first, second), length, is_inverse, x.dtype)
        both = make.fft(
            builder, make.apply(builder, "mul", twiddles, columns), transform, [axis + 1], columns.type
        )
        order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape))]
        return make.reshape(builder, make.transpose(builder, both, order), x.shape)

    def bluestein(self, x: Tensor, is_inverse: bool) -> Tensor:
        """The same FFT, as a convolution with a chirp, padded to a length that is a perfect square."""
        builder, axis, length = self.builder, self.axis, x.shape[self.axis]
        side = math.isqrt(2 * length) // self.devices + 1
        size, zero = (side * self.devices) ** 2, make.scalar(builder, 0, x.dtype)
        index = self.iota(x.shape, axis, np.int64)
        squares = make.apply(
            builder, "rem", make.apply(builder, "mul", index, index), make.scalar(builder, 2 * length, np.int64)
        )
        chirp = self.twiddles(squares, 2 * length, is_inverse, x.dtype)
        symmetric = [Segment(0, 0, 0, length), Segment(0, length - 1, size - length + 1, length - 1, -1)]
        kernel = make.move(builder, [make.apply(builder, "conj", chirp)], axis, size, symmetric, zero)
        padded = make.padded(builder, make.apply(builder, "mul", chirp, x), zero, axis, 0, size)
        product = make.apply(builder, "mul", *(self.cooley_tukey(each, False) for each in (kernel, padded)))
        result = make.apply(
            builder, "mul", chirp, make.sliced(builder, self.cooley_tukey(product, True), axis, 0, length)
        )
        return make.scaled(builder, result, 1 / length if is_inverse else 1)

    def iota(self, shape: Sequence[int], dim: int, dtype: type) -> Tensor:
        return make.iota(self.builder, dtype, tuple(size if i == dim else 1 for i, size in enumerate(shape)), dim)

    def twiddles(self, index: Tensor, period: int, is_inverse: bool, dtype: np.dtype) -> Tensor:
        """The twiddle factors exp(∓2πi × index / period)."""
        builder, step = self.builder, (2 if is_inverse else -2) * math.pi / period
        angle = make.scaled(builder, make.convert(builder, index, np.finfo(dtype).dtype), step)
        return make.apply(
            builder, "complex", *(make.apply(builder, name, angle) for name in ("cos", "sin")), dtype=dtype
        )
