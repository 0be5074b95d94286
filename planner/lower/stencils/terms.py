"""One element of an op's result as a formula of elements of its operands.

An op can be fused into a stencil if it has a rule here: `is_fusible` says whether the rule applies as the op is
laid out, and `formula` gives the term.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.comm.movement import Segment
from planner.ir import ops
from planner.ir.builder import is_uniform
from planner.ir.graph import Op
from planner.ir.ops.arithmetic import combined
from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor, category
from planner.kernel.support import KernelSupport
from planner.lower.stencils.indices import (
    MAX_REACH,
    Condition,
    Element,
    Index,
    NotAStencil,
    before_reshape,
    fixed,
    is_local,
    pieces_of_move,
    reshape_groups,
    spatial_dims,
)
from planner.sharding.layout import Shape
from planner.sharding.reductions import identity
from planner.sharding.scale import SHORT

# A window, convolution or reduction is unrolled if it has at most this many terms for a cell. Larger ones stay in
# XLA.
MAX_TERMS = 128


@dataclass(frozen=True)
class Access:
    """An element of a tensor."""

    tensor: Tensor
    element: Element


@dataclass(frozen=True, eq=False)
class Call:
    """An elementwise function, as in `ops.Elementwise`."""

    function: str
    dtype: Any
    operands: tuple[Term, ...]
    primitive: Primitive | None = None


@dataclass(frozen=True, eq=False)
class Number:
    value: Any
    dtype: Any


@dataclass(frozen=True, eq=False)
class Count:
    """An element of an iota of length `size`."""

    index: Index
    size: int
    dtype: Any


@dataclass(frozen=True, eq=False)
class Choice:
    """`chosen` where any of the conditions holds, and `otherwise` elsewhere."""

    conditions: tuple[Condition, ...]
    chosen: Term
    otherwise: Term


Term = Access | Call | Number | Count | Choice


def subterms(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Choice):
        return term.chosen, term.otherwise
    return term.operands if isinstance(term, Call) else ()


def accesses(term: Term) -> Iterator[Access]:
    stack = [term]
    while stack:
        if isinstance(each := stack.pop(), Access):
            yield each
        stack += reversed(subterms(each))


def access(tensor: Tensor, element: Sequence[int | Index]) -> Access:
    """Where an index into the tensor's components has only one value, that value takes its place."""
    spatial = spatial_dims(tensor.shape)
    own = (
        at if dim in spatial or tensor.shape[dim] == 1 else fixed(at, tensor.shape[dim])
        for dim, at in enumerate(element)
    )
    return Access(tensor, tuple(own))


def is_fusible(op: Op, support: KernelSupport | None) -> bool:
    """Whether a stencil kernel can compute the op, as it is laid out."""
    if len(op.outputs) != 1 or op.effectful or formula.dispatch(type(op)) is formula.dispatch(object):
        return False
    for tensor in (*op.inputs, op.output):
        layout = tensor.layout
        if not tensor.size or layout.partial or not all(map(layout.is_blocked, range(tensor.ndim))):
            return False
    # XLA has vectorised sines and exponentials, which are ten times as fast as calls of the C library.
    if support and (support.unsupported_reason(op) or support.calls_library(op)):
        return False
    return bool(op.output.ndim) and _has_stencil_form(op)


@functools.singledispatch
def formula(op: Op, element: Element) -> Term:
    """The term for one element of the op's result."""
    raise NotAStencil


@functools.singledispatch
def _has_stencil_form(op: Op) -> bool:
    return True


def _broadcast(tensor: Tensor, shape: Shape, element: Element, dims: Iterable[int]) -> Access:
    return access(tensor, [element[dim] if size == shape[dim] else 0 for size, dim in zip(tensor.shape, dims)])


@formula.register
def _elementwise(op: ops.Elementwise, element: Element) -> Term:
    operands = tuple(_broadcast(tensor, op.output.shape, element, range(tensor.ndim)) for tensor in op.inputs)
    return Call(op.function, op.output.dtype, operands, op.primitive)


@formula.register
def _combine(op: ops.Combine, element: Element) -> Term:
    return Call(ops.COMBINERS[op.how], op.output.dtype, tuple(access(tensor, element) for tensor in op.inputs))


@_has_stencil_form.register
def _combines_plainly(op: ops.Combine) -> bool:
    return op.how == "sum"


@formula.register
def _copy(op: ops.Copy | ops.Reshard, element: Element) -> Term:
    return access(op.inputs[0], element)


@_has_stencil_form.register
def _is_whole_already(op: ops.Reshard) -> bool:
    """A kernel can read its cells, and their neighbours, from an array that every device holds."""
    return not op.inputs[0].layout.axes


@formula.register
def _constant(op: ops.Constant, element: Element) -> Term:
    first = op.value.flat[0]
    if is_uniform(op.value):
        return Number(first, op.output.dtype)
    # It is an iota that was folded while planning. As a formula it is known not to be negative.
    counts: Iterable[Term] = (
        Number(at, op.output.dtype) if isinstance(at, int) else Count(at, size, op.output.dtype)
        for at, size in zip(element, op.output.shape)
        if size > 1
    )
    return functools.reduce(lambda *pair: Call("add", op.output.dtype, pair), counts)


@_has_stencil_form.register
def _has_formula(op: ops.Constant) -> bool:
    """Whether it has one value throughout, or is the sum of its coordinates. Any other is read from memory."""
    is_count = category(op.output.dtype) == "int" and np.array_equal(op.value, sum(np.indices(op.value.shape)))
    return is_count or is_uniform(op.value)


@formula.register
def _spread(op: ops.Broadcast, element: Element) -> Term:
    return _broadcast(op.inputs[0], op.output.shape, element, op.axes)


@formula.register
def _iota(op: ops.Iota, element: Element) -> Term:
    (index,), dtype = element, op.output.dtype
    return Number(index, dtype) if isinstance(index, int) else Count(index, op.output.size, dtype)


@formula.register
def _transpose(op: ops.Transpose, element: Element) -> Term:
    return access(op.inputs[0], [element[op.permutation.index(dim)] for dim in range(len(element))])


@_has_stencil_form.register
def _moves_only_components(op: ops.Transpose) -> bool:
    order = [op.permutation[dim] for dim in spatial_dims(op.output.shape)]
    return order == sorted(order)


@formula.register
def _reshape(op: ops.Reshape, element: Element) -> Term:
    return access(op.inputs[0], before_reshape(element, op.inputs[0].shape, op.output.shape))


@_has_stencil_form.register
def _keeps_spatial_dims(op: ops.Reshape) -> bool:
    """It may split short factors off a spatial dimension, for restriction, or join them, for prolongation."""
    shapes = op.inputs[0].shape, op.output.shape
    for group in reshape_groups(*shapes):
        before, after = ([dim in spatial_dims(shape) for dim in own] for shape, own in zip(shapes, group))
        if before[0] != after[0] or any(before[1:]) or any(after[1:]):
            return False
    return True


def _moved(
    element: Element,
    dim: int,
    size: int,
    segments: Sequence[Segment],
    source_sizes: Sequence[int],
    read: Callable[[int, Element], Term],
    fill: Term | None,
) -> Term:
    """An element of a move along `dim`. `read(source, element)` gives the term for an element of a source."""
    pieces, is_covered = pieces_of_move(element[dim], size, segments, source_sizes)
    terms = [read(piece.source, (*element[:dim], piece.position, *element[dim + 1 :])) for piece in pieces]
    result = terms.pop() if is_covered or fill is None else fill
    for piece, term in zip(pieces, terms):
        result = Choice(piece.conditions, term, result)
    return result


@formula.register
def _move(op: ops.Move, element: Element) -> Term:
    sizes, fill = [source.shape[op.axis] for source in op.sources], Access(op.fill, ()) if op.fill else None

    def read(source: int, at: Element) -> Term:
        return access(op.inputs[source], at)

    return _moved(element, op.axis, op.output.shape[op.axis], op.segments, sizes, read, fill)


@_has_stencil_form.register
def _moves_nearby(op: ops.Move) -> bool:
    size, sizes = op.output.shape[op.axis], [source.shape[op.axis] for source in op.sources]
    if not any(op.axis in spatial_dims(tensor.shape) for tensor in (op.output, *op.sources)):
        return not op.traffic
    return all(is_local(segment, size, sizes[segment.source]) for segment in op.segments)


def call(function: str, *operands: Term, dtype: Any) -> Term:
    return Call(function, dtype, operands)


@formula.register
def _reduce(op: ops.Reduce, element: Element) -> Term:
    source, kept = op.inputs[0], iter(element)
    choices = [range(size) if dim in op.axes else [next(kept)] for dim, size in enumerate(source.shape)]
    return combined(call, op.how, (access(source, at) for at in itertools.product(*choices)), op.output.dtype)


@_has_stencil_form.register
def _reduces_components(op: ops.Reduce) -> bool:
    source = op.inputs[0]
    is_local_sum = not any(source.layout.splits_of(dim) or dim in spatial_dims(source.shape) for dim in op.axes)
    return is_local_sum and source.size <= MAX_TERMS * op.output.size


@dataclass(frozen=True)
class _Window:
    """How a window slides along one dimension of its operand, with the parameters of `lax.reduce_window`."""

    dim: int
    length: int
    stride: int
    padding: int
    base_dilation: int
    window_dilation: int

    def segment(self, tap: int, source_size: int, size: int) -> Segment:
        """The move that gives one tap of every window."""
        first = tap * self.window_dilation - self.padding
        if self.base_dilation == 1:
            return Segment(0, first, 0, size, self.stride).reading_in(0, source_size)
        return Segment(0, 0, -first, source_size, 1, self.base_dilation).landing_in(0, size)

    @property
    def is_small(self) -> bool:
        reach = max(abs(self.padding), (self.length - 1) * self.window_dilation - self.padding)
        factors = self.stride, self.base_dilation
        return reach <= MAX_REACH and min(factors) == 1 and max(factors) <= SHORT


def _windows(dims: Iterable[int], lengths: Iterable[int], params: Any, dilations: Sequence[str]) -> list[_Window]:
    paddings = (low for low, _ in params["padding"])
    columns = dims, lengths, params["window_strides"], paddings, *(params[name] for name in dilations)
    return [_Window(*map(int, row)) for row in zip(*columns)]


def _tap(source: Tensor, element: Element, taps: Sequence[tuple[_Window, int, int]], fill: Term) -> Term:
    """One element of a window. `taps` has each dimension's window, the tap in it, and the number of windows."""
    if not taps:
        return access(source, element)
    (window, tap, size), source_size = taps[0], source.shape[taps[0][0].dim]
    segments = [each for each in [window.segment(tap, source_size, size)] if each.length]
    return _moved(
        element, window.dim, size, segments, [source_size], lambda _, at: _tap(source, at, taps[1:], fill), fill
    )


def _pool_windows(op: ops.Pool) -> list[_Window]:
    params = op.primitive.params
    return _windows(
        range(op.output.ndim), params["window_dimensions"], params, ("base_dilation", "window_dilation")
    )


@formula.register
def _pool(op: ops.Pool, element: Element) -> Term:
    how, dtype, windows = op.primitive.name.removeprefix("reduce_window_"), op.output.dtype, _pool_windows(op)
    fill = Number(identity(how, dtype), dtype)
    taps = itertools.product(*(range(window.length) for window in windows))
    terms = (_tap(op.inputs[0], element, list(zip(windows, own, op.output.shape)), fill) for own in taps)
    return combined(call, how, terms, dtype)


@_has_stencil_form.register
def _pools_nearby(op: ops.Pool) -> bool:
    windows, is_real = _pool_windows(op), category(op.output.dtype) in ("float", "int", "uint")
    return is_real and math.prod(each.length for each in windows) <= MAX_TERMS and all(w.is_small for w in windows)


def _convolution_windows(op: ops.Convolution) -> list[_Window]:
    params = op.primitive.params
    lhs, rhs, _ = params["dimension_numbers"]
    lengths = (op.inputs[1].shape[dim] for dim in rhs[2:])
    return _windows(lhs[2:], lengths, params, ("lhs_dilation", "rhs_dilation"))


@formula.register
def _convolution(op: ops.Convolution, element: Element) -> Term:
    (source, weights), dtype, windows = op.inputs, op.output.dtype, _convolution_windows(op)
    lhs, rhs, out = op.primitive.params["dimension_numbers"]
    filters, channels = weights.shape[rhs[0]], weights.shape[rhs[1]]
    if not isinstance(own_filter := fixed(element[out[1]], filters), int):
        raise NotAStencil
    first_channel = own_filter * op.primitive.params["feature_group_count"] // filters * channels

    def product(channel: int, *taps: int) -> Term:
        at = dict(zip(lhs, (element[out[0]], first_channel + channel, *(element[dim] for dim in out[2:]))))
        own = list(zip(windows, taps, (op.output.shape[dim] for dim in out[2:])))
        value = _tap(source, tuple(at[dim] for dim in sorted(at)), own, Number(0, dtype))
        weight = dict(zip(rhs, (own_filter, channel, *taps)))
        return Call("mul", dtype, (value, Access(weights, tuple(weight[dim] for dim in sorted(weight)))))

    terms = itertools.starmap(product, np.ndindex(channels, *(window.length for window in windows)))
    return combined(call, "sum", terms, dtype)


@_has_stencil_form.register
def _convolves_nearby(op: ops.Convolution) -> bool:
    (source, weights), params = op.inputs, op.primitive.params
    is_plain = params["batch_group_count"] == 1 and isinstance(params.get("precision"), tuple | None)
    has_one_type = source.dtype == weights.dtype == op.output.dtype and source.dtype in (np.float32, np.float64)
    is_small = weights.size <= MAX_TERMS and not weights.layout.axes
    has_few_filters = params["dimension_numbers"][2][1] not in spatial_dims(op.output.shape)
    is_near = all(window.is_small for window in _convolution_windows(op))
    # In float64, XLA multiplies each group by zeros for the others, so a NaN spreads to them. Only XLA does the
    # same.
    spreads_nan = params["feature_group_count"] > 1 and source.dtype == np.float64
    return is_plain and not spreads_nan and has_one_type and is_small and has_few_filters and is_near
