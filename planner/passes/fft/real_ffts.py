"""Replaces complex FFTs of real data by real FFTs, which halves their work, memory and traffic.

The real part of `ifftn(Y)` is `irfftn(H)`, where H(k) = (Y(k) + conj Y(-k)) / 2 on half of the modes. That holds
for any Y, so nothing is assumed about the user's k-space factors. It pays when Y is an elementwise function of
FFTs of real fields, because their values at -k are the conjugates of those at k.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, Type, category
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.widening import repeated

# For each dimension of a tensor: whether it runs over wavenumbers, and whether all or half of them are kept.
Modes = tuple[str, ...]
OTHER, ALL, HALF = "", "all", "half"
# The pass gives up if there are more ops than this between the forward FFTs and the inverse one.
MAX_OPS = 250
# A mode that is its own mirror image has the imaginary part +0, and its conjugate has -0. These functions give
# equal results for both.
CONTINUOUS = frozenset(
    "abs add add_any complex conj convert_element_type cos cosh eq exp expm1 ge gt imag is_finite le lt mul ne "  # noqa: SIM905
    "neg real select_n sin sinh square sub tanh".split()
)
# So do these on real numbers. On complex numbers they have branch cuts.
CONTINUOUS_IF_REAL = frozenset(["asinh", "atan", "erf", "log", "log1p", "logistic", "max", "min", "sqrt"])


class _Unsuitable(Exception):
    """The rewrite does not apply, or would not be exact."""


@rewrites(ops.Elementwise)
def use_real_ffts(builder: Builder, op: ops.Elementwise) -> Tensor | None:
    """Turn `ifftn(g(fftn(x))).real` into `irfftn(h(rfftn(x)))` for real x, and likewise for `.imag`.

    Exact for finite modes, if g is elementwise, has no branch cut, and does not tell +0 from -0.
    """
    if op.function not in ("real", "imag"):
        return None
    (x,) = op.inputs
    if given := _part_of_pair(builder, x, op.function):
        return given
    with contextlib.suppress(_Unsuitable):
        return None if builder.scale.is_small(x.size) else _part_of_fft(builder, x, op.function, op.output.dtype)
    return None


@rewrites(ops.Elementwise)
def cancel_norms(builder: Builder, op: ops.Elementwise) -> Tensor | None:
    """Turn `irfftn(y) * n / n` into `irfftn(y)`. jaxDecomp undoes JAX's normalisation before it applies its own.

    Exact up to rounding, unless the first product overflows or underflows.
    """
    if op.function not in ("mul", "div") or category(op.output.dtype) != "float":
        return None
    with contextlib.suppress(_Unsuitable), np.errstate(all="ignore"):
        scaled, second = _real_factor(builder, op)
        if earlier := builder.applied(scaled, "mul", "div"):
            x, first = _real_factor(builder, earlier)
            if builder.produced_by(x, ops.Fft) and x.type == op.output.type:
                return x if abs(float(first) * float(second) - 1) <= 2 * np.finfo(x.dtype).eps else None
    return None


def _part_of_pair(builder: Builder, x: Tensor, name: str) -> Tensor | None:
    """Simplifies `complex(a, b).real` to `a`, and `.imag` to `b`. The other part may then be dead code."""
    if op := builder.produced_by(x, ops.Transpose) or builder.produced_by(x, ops.Reshape):
        inner = _part_of_pair(builder, op.inputs[0], name)
        if inner and isinstance(op, ops.Transpose):
            return make.transpose(builder, inner, op.permutation)
        return inner and make.reshape(builder, inner, x.shape)
    pair = builder.applied(x, "complex")
    return pair.inputs[name == "imag"] if pair and pair.inputs[name == "imag"].shape == x.shape else None


def _real_factor(builder: Builder, op: ops.Elementwise) -> tuple[Tensor, np.ndarray]:
    """Writes a product with a real constant, or a quotient by one, as `x * factor`, and returns both."""
    for x, by in (op.inputs, op.inputs[::-1])[: 1 + (op.function == "mul")]:
        value = builder.uniform_value(by)
        if value is not None and value.imag == 0 and x.shape == op.output.shape:
            return x, value.real if op.function == "mul" else 1 / value.real
    raise _Unsuitable


def _part_of_fft(builder: Builder, x: Tensor, name: str, dtype: np.dtype) -> Tensor:
    """The "real" or "imag" part of a complex FFT, which may be transposed or scaled, by an inverse real FFT."""
    if moved := builder.produced_by(x, ops.Transpose):
        return make.transpose(builder, _part_of_fft(builder, moved.inputs[0], name, dtype), moved.permutation)
    if scaling := builder.applied(x, "mul", "div"):
        inner, factor = _real_factor(builder, scaling)
        return make.scaled(builder, _part_of_fft(builder, inner, name, dtype), factor)
    fft = builder.produced_by(x, ops.Fft)
    if not fft or min(x.shape[dim] for dim in fft.axes) < 2:
        raise _Unsuitable
    for real in reversed(fft.axes):
        modes = tuple(HALF if dim == real else ALL if dim in fft.axes else OTHER for dim in range(x.ndim))
        halves = _HalfSpectra(builder)
        if fft.transform in ("fft", "ifft") and halves.can_halve(fft.inputs[0], modes):
            break
    else:
        raise _Unsuitable
    here, opposite = (halves(fft.inputs[0], modes, mirrored) for mirrored in (False, True))
    # A forward FFT is the inverse FFT of the mirrored modes, times their number.
    count = 1 if fft.transform == "ifft" else math.prod(x.shape[dim] for dim in fft.axes)
    pair = (here, opposite) if fft.transform == "ifft" else (opposite, here)
    # `irfft` divides by that number. Scaling by its root before and after keeps the values in range.
    after = 2.0 ** (count.bit_length() // 2)
    hermitian = _hermitian(builder, *pair, name == "imag", count / after / 2)
    axes = [*(dim for dim in fft.axes if dim != real), real]
    return make.scaled(builder, make.fft(builder, hermitian, "irfft", axes, Type(x.shape, dtype)), after)


def _hermitian(builder: Builder, here: Tensor, opposite: Tensor, imaginary: bool, factor: float) -> Tensor:
    both = make.apply(builder, "sub" if imaginary else "add", here, make.apply(builder, "conj", opposite))
    return make.scaled(builder, both, -1j * factor if imaginary else factor)


def _depends_on_sign_of_zero(op: ops.Elementwise, signed: Sequence[bool]) -> bool:
    """Whether the result may depend on the sign of a zero in the `signed` operands."""
    is_real = all(category(tensor.dtype) != "complex" for tensor in op.inputs)
    if op.function == "div":
        return signed[1] and is_real
    if op.function == "integer_pow" and op.primitive:
        return op.primitive.params["y"] < 0 and is_real
    return op.function not in CONTINUOUS and not (is_real and op.function in CONTINUOUS_IF_REAL)


def _loses_signs(op: ops.Elementwise) -> bool:
    """Whether the result has the same bits for +0 and -0."""
    is_even = op.function == "square" or (
        op.function == "integer_pow" and op.primitive and op.primitive.params["y"] % 2 == 0
    )
    return (
        op.function == "abs" or op.output.dtype == bool or bool(is_even and category(op.output.dtype) != "complex")
    )


def _as_real(builder: Builder, x: Tensor) -> Tensor | None:
    """The real tensor that a complex one provably equals, if any. Gradients build such tensors as sums."""
    if op := builder.applied(x, "neg", "add_any"):
        terms = [_as_real(builder, term) for term in op.inputs]
        if None in terms or any(term.shape != x.shape for term in op.inputs):
            return None
        return make.apply(builder, "neg" if len(terms) == 1 else "add", *filter(None, terms))
    if not (op := builder.applied(x, "convert_element_type", "complex")):
        return None
    real, *imaginary = op.inputs
    if real.dtype != np.finfo(x.dtype).dtype or not all(_is_zero(builder, each) for each in imaginary):
        return None
    return make.broadcast(builder, real, x.shape, range(real.ndim))


def _is_zero(builder: Builder, x: Tensor) -> bool:
    if op := builder.applied(x, "imag"):
        return _as_real(builder, op.inputs[0]) is not None
    if op := builder.applied(x, "neg", "mul"):
        known = [builder.uniform_value(factor) for factor in op.inputs]
        rest = [factor for factor, value in zip(op.inputs, known) if value is None or not np.isfinite(value)]
        return len(rest) == 1 and _is_zero(builder, rest[0])
    return builder.uniform_value(x) == 0


class _HalfSpectra:
    """Rebuilds a tensor over wavenumbers k on half of them: at k, or if it is `mirrored`, at -k."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._signed: dict[tuple[Tensor, Modes], bool] = {}

    def can_halve(self, tensor: Tensor, modes: Modes) -> bool:
        """Whether the tensor is an elementwise function of FFTs of real fields, halved along their last axis."""
        self._signed.clear()
        self._fields = self._visited = 0
        try:
            self._has_signed_zeros(tensor, modes)
        except _Unsuitable:
            return False
        return self._fields > 0

    def _has_signed_zeros(self, tensor: Tensor, modes: Modes) -> bool:
        """Whether its zeros may change sign when it is computed from half of the modes.

        Raises `_Unsuitable` if it cannot be computed from them.
        """
        if not any(modes) or (tensor, modes) in self._signed:
            return self._signed.get((tensor, modes), False)
        self._visited += 1
        if self._visited > MAX_OPS:
            raise _Unsuitable
        op, signed = self._builder.producers.get(tensor), False
        if isinstance(op, ops.Fft):
            axes = tuple(dim for dim, mode in enumerate(modes) if mode)
            if op.axes != axes or modes[axes[-1]] != HALF or not self._real_input(op):
                raise _Unsuitable
            self._fields, signed = self._fields + 1, True
        elif (sources := self._modewise_operands(tensor, modes)) is not None:
            each = [self._has_signed_zeros(*source) for source in sources]
            signed = any(each)
            if signed and isinstance(op, ops.Elementwise):
                if _depends_on_sign_of_zero(op, each):
                    raise _Unsuitable
                signed = not _loses_signs(op)
        elif self._builder.scale.is_large(tensor.size) and self._host_value(tensor) is None:
            raise _Unsuitable
        self._signed[tensor, modes] = signed
        return signed

    def _real_input(self, op: ops.Fft) -> Tensor | None:
        return _as_real(self._builder, op.inputs[0]) if op.transform in ("fft", "ifft") else None

    def _host_value(self, tensor: Tensor) -> np.ndarray | None:
        op = self._builder.produced_by(tensor, ops.LargeConstant)
        return op.value if op and isinstance(op.value, np.ndarray) else None

    def _modewise_operands(self, tensor: Tensor, modes: Modes) -> list[tuple[Tensor, Modes]] | None:
        """The operands of the op that computes the tensor mode by mode, each with its own `Modes`, or `None`."""
        op = self._builder.producers.get(tensor)
        if op is None or len(op.outputs) != 1:
            return None
        if isinstance(op, ops.Elementwise | ops.Broadcast | ops.Transpose | ops.Lookup) and op.einsum:
            labels, (output,) = op.einsum.inputs, op.einsum.outputs
            by_label = dict(zip(output, modes))
            return [(t, tuple(by_label.get(label, OTHER) for label in own)) for t, own in zip(op.inputs, labels)]
        if isinstance(op, ops.Reshape) and [s for s in op.inputs[0].shape if s != 1] == [
            s for s in tensor.shape if s != 1
        ]:
            long = (mode for mode, size in zip(modes, tensor.shape) if size != 1)
            return [(op.inputs[0], tuple(OTHER if size == 1 else next(long) for size in op.inputs[0].shape))]
        return None

    def __call__(self, tensor: Tensor, modes: Modes, mirrored: bool) -> Tensor:
        if not any(modes):
            return tensor
        known, key = self._builder.scopes[-1].known, (tensor, modes, mirrored)  # FFTs share their k-space factors
        if key not in known:
            known[key] = (self._build(*key),)
        return known[key][0]

    def _build(self, tensor: Tensor, modes: Modes, mirrored: bool) -> Tensor:
        builder = self._builder
        shape = tuple(size // 2 + 1 if mode == HALF else size for size, mode in zip(tensor.shape, modes))
        if fft := builder.produced_by(tensor, ops.Fft):
            field = self._real_input(fft)
            assert field
            half = make.fft(builder, field, "rfft", fft.axes, Type(shape, tensor.dtype))
            if fft.transform == "ifft":
                half = make.scaled(builder, half, 1 / math.prod(tensor.shape[dim] for dim in fft.axes))
            return make.apply(builder, "conj", half) if mirrored != (fft.transform == "ifft") else half
        if (sources := self._modewise_operands(tensor, modes)) is not None:
            op = builder.producers[tensor]
            return repeated(builder, op, [self(*source, mirrored) for source in sources], [shape])[0]
        if (value := self._host_value(tensor)) is not None:
            picks = (
                -np.arange(n) % size if mode and mirrored else np.arange(n)
                for n, size, mode in zip(shape, tensor.shape, modes)
            )
            return builder.constant(np.asarray(value)[np.ix_(*picks)].astype(tensor.dtype))
        for dim, mode in enumerate(modes):
            backwards = [Segment(0, 0, 0, 1), Segment(0, tensor.shape[dim] - 1, 1, shape[dim] - 1, -1)]
            tensor = make.move(
                builder,
                [tensor],
                dim,
                shape[dim],
                backwards if mode and mirrored else [Segment(0, 0, 0, shape[dim])],
            )
        return tensor
