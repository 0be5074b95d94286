"""Lets several FFTs share one pass, and with it the distributed transpose next to that pass.

A factor that does not vary along an axis commutes with the FFT along that axis. Real space is sharded along its
first axis, so the pass along that axis is the one that a transpose separates from the others.

Moving a factor across a pass may change the order of a product. In physical units that can overflow or underflow:
`x * 1e-25 * 1e25` is fine where `x * 1e25` is not. So two factors swap places only if one of them is known to be
of order one, as a wavenumber is.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.constants import estimated_value
from planner.sharding.scale import Scale

# A factor is of order one if all its magnitudes are 0 or between these, like wavenumbers in cells or h/Mpc.
SMALLEST_OF_ORDER_ONE, LARGEST_OF_ORDER_ONE = 2.0**-14, 2.0**5


class Factor(NamedTuple):
    """A small tensor that multiplies a spectrum.

    Attributes:
        tensor: The factor, which broadcasts against the spectrum.
        is_conjugated: Whether its complex conjugate is what multiplies.
        is_of_order_one: Whether it is known to change magnitudes too little to cause overflow or underflow.
    """

    tensor: Tensor
    is_conjugated: bool = False
    is_of_order_one: bool = False

    def varies(self, axis: int) -> bool:
        return self.tensor.ndim > 0 and self.tensor.shape[axis] > 1


class Product(NamedTuple):
    """A spectrum, written as a product.

    Attributes:
        base: The modes, as one complex tensor or as their real and imaginary parts.
        factors: What multiplies them, in the order in which it is applied.
        is_conjugated: Whether the spectrum is the complex conjugate of the whole product.
    """

    base: tuple[Tensor, ...]
    factors: tuple[Factor, ...] = ()
    is_conjugated: bool = False

    def along(self, axis: int, varying: bool = True) -> tuple[Factor, ...]:
        """The factors that vary along the axis, or with `varying=False` those that do not."""
        return tuple(factor for factor in self.factors if factor.varies(axis) == varying)

    def can_start_with(self, first: Sequence[Factor]) -> bool:
        """Whether these factors can be applied first without changing the magnitude of any partial product."""
        reordered = [*first, *(factor for factor in self.factors if factor not in first)]
        before, after = ([f for f in order if not f.is_of_order_one] for order in (self.factors, reordered))
        return before == after


@graph_pass
def share_inverse_passes(graph: Graph, context: Context) -> Graph:
    """Compute the first pass once for inverse FFTs whose inputs differ only by factors along other axes.

    For example, `irfftn(ky * p)` and `irfftn(kz * p)` become `irfft2(ky * q)` and `irfft2(kz * q)`, with
    `q = ifft(p, axis=0)`.

    Exact up to the order of a product's factors: each factor that moves is constant along the axis of the pass.
    """
    products, first_passes = _Products(graph, context.scale), dict[Tensor, Hashable]()
    for body in graph.nested_graphs() if context.mesh.size > 1 else ():
        for op in body.ops:
            if isinstance(op, ops.Fft) and op.transform in ("ifft", "irfft") and _has_transpose(op, context):
                product, axis = products.of(op.inputs[0]), op.axes[0]
                if product.can_start_with(product.along(axis)):
                    first_passes[op.output] = body, axis, product._replace(factors=product.along(axis))
    users_of_pass = Counter(first_passes.values())
    shared = {result for result, first in first_passes.items() if users_of_pass[first] > 1}

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not isinstance(op, ops.Fft) or op.output not in shared:
            return None
        products.producers = builder.producers
        product, (axis, *rest) = products.of(op.inputs[0]), op.axes
        base = product.base[0] if len(product.base) == 1 else _complex(builder, *product.base)
        modes = _conjugate(builder, _times(builder, base, product.along(axis)), product.is_conjugated)
        partial_fft = make.fft(builder, modes, "ifft", [axis], modes.type)
        others = (Factor(f.tensor, f.is_conjugated != product.is_conjugated) for f in product.along(axis, False))
        return [make.fft(builder, _times(builder, partial_fft, others), op.transform, rest, op.output.type)]

    return rewritten(graph, context, rule) if shared else graph


@graph_pass
def share_forward_passes(graph: Graph, context: Context) -> Graph:
    """Add forward FFTs before their last pass, if their factors differ only along other axes.

    For example, `ky * rfftn(a) + kz * rfftn(b)` becomes `fft(ky * rfft2(a) + kz * rfft2(b), axis=0)`. Such sums
    occur in gradients.

    Exact up to the order of sums and products: each factor that moves is constant along the axis of the pass.
    """
    products = _Products(graph, context.scale)
    sums = [op for op, _ in graph.walk() if _is_sum(op)]
    roots = {op.output for op in sums} - {t for op in sums for t in op.inputs if products.uses[t] == 1}

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not _is_sum(op) or op.output not in roots:
            return None
        products.producers, groups = builder.producers, defaultdict[Hashable, list[Tensor]](list)
        for term in products.terms(op):
            product = products.of(term)
            fft = builder.produced_by(product.base[0], ops.Fft)
            has_one_user = (
                products.uses[term] == 1 == products.uses[product.base[0]] and fft in builder.scopes[-1].ops
            )
            is_forward = fft and fft.transform in ("fft", "rfft") and term.type == op.output.type
            is_ordered = fft and product.can_start_with(product.along(fft.axes[0], False))
            if fft and has_one_user and is_forward and is_ordered and _has_transpose(fft, context):
                groups[fft.axes[0], product.along(fft.axes[0]), product.is_conjugated].append(term)
            else:
                groups[len(groups)].append(term)
        if all(len(terms) == 1 for terms in groups.values()):
            return None
        merged = [
            _sum_with_shared_pass(builder, list(map(products.of, group))) if group[1:] else group[0]
            for group in groups.values()
        ]
        return [_sum(builder, merged)]

    return rewritten(graph, context, rule) if roots and context.mesh.size > 1 else graph


def _sum_with_shared_pass(builder: Builder, products: Sequence[Product]) -> Tensor:
    """The sum of these products of forward FFTs, with one last pass for all of them."""
    partial_ffts = []
    for product in products:
        fft = builder.produced_by(product.base[0], ops.Fft)
        assert fft
        axis, *rest = fft.axes
        partial_fft = make.fft(builder, fft.inputs[0], fft.transform, rest, fft.output.type)
        partial_ffts.append(_times(builder, partial_fft, product.along(axis, False)))
    whole = make.fft(builder, _sum(builder, partial_ffts), "fft", [axis], partial_ffts[0].type)
    return _conjugate(builder, _times(builder, whole, product.along(axis)), product.is_conjugated)


def _has_transpose(op: ops.Fft, context: Context) -> bool:
    return len(op.axes) > 1 and op.axes[0] == min(op.axes) and context.scale.is_large(op.output.size)


def _is_sum(op: Op | None) -> bool:
    if not isinstance(op, ops.Elementwise) or op.function not in ("add", "add_any"):
        return False
    return category(op.output.dtype) == "complex" and op.output.ndim > 1


class _Products:
    """Factorises spectra. It stops at a tensor with other users, since that has to be computed anyway."""

    def __init__(self, graph: Graph, scale: Scale) -> None:
        self._scale = scale
        self.producers = graph.producers
        self.uses = Counter(t for op, _ in graph.walk() for t in op.inputs)
        self.uses.update(t for body in graph.nested_graphs() for t in body.outputs)

    def _operands(self, tensor: Tensor, function: str) -> tuple[Tensor, ...]:
        op = self.producers.get(tensor)
        return op.inputs if isinstance(op, ops.Elementwise) and op.function == function else ()

    def terms(self, total: Op) -> Iterator[Tensor]:
        """The terms of a sum, with inner sums that have no other user flattened."""
        stack = list(total.inputs[::-1])
        while stack:
            op = self.producers.get(term := stack.pop())
            if op and _is_sum(op) and self.uses[term] == 1:
                stack += op.inputs[::-1]
            else:
                yield term

    def of(self, tensor: Tensor) -> Product:
        """Peels factors and conjugations off a spectrum, for as long as that is possible."""
        base: tuple[Tensor, ...] = (tensor,)
        factors: list[Factor] = []
        is_conjugated = False
        while all(self.uses[part] <= 1 for part in base):
            if inner := self._operands(base[0], "conj"):
                base, is_conjugated = inner, not is_conjugated
            elif (parts := self._operands(base[0], "complex")) and parts[0].shape == parts[1].shape:
                base = parts
            elif peeled := self._common_factor(base):
                factors[:0] = [Factor(each, is_conjugated) for each in self._split_factor(peeled[0])]
                base = peeled[1]
            else:
                break
            if base[1:] and (whole := self._operands(base[0], "real")) == self._operands(base[1], "imag") != ():
                base = whole
        if category(base[0].dtype) != "complex" and not base[1:]:
            return Product((tensor,))
        inside = (
            Factor(f, category(f.dtype) == "complex" and flag != is_conjugated, self._is_of_order_one(f))
            for f, flag, _ in factors
        )
        return Product(base, tuple(inside), is_conjugated)

    def _common_factor(self, base: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """A smaller tensor that multiplies every part of the base, and the parts without it."""
        pairs = [sorted(self._operands(part, "mul"), key=lambda t: t.size) for part in base]
        for pair, part in zip(pairs, base):
            if not pair or pair[0] is not pairs[0][0] or pair[0].size == part.size or pair[1].type != part.type:
                return None
        return pairs[0][0], tuple(pair[1] for pair in pairs)

    def _split_factor(self, factor: Tensor) -> list[Tensor]:
        """Splits a factor such as `kx * ky` in two if either is of order one, even after a cast to complex."""
        converted = self._operands(factor, "convert_element_type")
        is_real = converted and converted[0].dtype == np.finfo(factor.dtype).dtype
        operands = self._operands(converted[0] if is_real else factor, "mul")
        if any(each.size == factor.size for each in operands) or not any(map(self._is_of_order_one, operands)):
            return [factor]
        return [part for each in operands for part in self._split_factor(each)]

    def _is_of_order_one(self, factor: Tensor) -> bool:
        value = estimated_value(factor, self.producers, self._scale)
        if value is None:
            return False
        sizes = np.abs(value[value != 0])
        return bool(np.all((sizes >= SMALLEST_OF_ORDER_ONE) & (sizes <= LARGEST_OF_ORDER_ONE)))


def _complex(builder: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    return make.apply(builder, "complex", real, imaginary, dtype=np.result_type(real.dtype, np.complex64))


def _conjugate(builder: Builder, x: Tensor, is_wanted: bool) -> Tensor:
    return make.apply(builder, "conj", x) if is_wanted and category(x.dtype) == "complex" else x


def _times(builder: Builder, modes: Tensor, factors: Iterable[Factor]) -> Tensor:
    for tensor, is_conjugated, _ in factors:
        if category(tensor.dtype) == "complex":
            modes = make.apply(builder, "mul", _conjugate(builder, tensor, is_conjugated), modes)
        else:
            parts = (make.apply(builder, name, modes, dtype=tensor.dtype) for name in ("real", "imag"))
            modes = _complex(builder, *(make.apply(builder, "mul", tensor, part) for part in parts))
    return modes


def _sum(builder: Builder, terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(functools.partial(make.apply, builder, "add"), terms)
