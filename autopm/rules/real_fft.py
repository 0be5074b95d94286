"""Real FFTs where a program has complex ones on real data: half the work, memory and traffic.

The real part of `ifftn(Y)` is `irfftn(H)`, where H(k) = (Y(k) + conj Y(-k)) / 2 on half of the modes.
That holds for any Y, so nothing is assumed about the user's kernels. It pays when Y is elementwise
in transforms of real fields, whose values at -k are the conjugates of those at k.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopm.rules.elementwise import elementwise
from autopm.rules.fft import transform
from autopm.rules.registry import Equation, Type, rule
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.importer import expand
from autopm.tracing.unchunk import repeated
from planner.graph import Op, Tensor
from planner.movement import Segment
from planner.signature import Einsum, Fft

# For each dimension: whether it runs over wavenumbers, and if so over all or half of them.
Modes = tuple[str, ...]
OTHER, ALL, HALF = "", "all", "half"
# A longer way from transform to transform is left as it is.
MAX_OPS = 250


class _Unsuitable(Exception):
    pass


@rule("real", "imag", how="elementwise; that of an FFT of real fields times kernels is a real FFT", always=True)
def part(builder: Builder, equation: Equation) -> Tensor | tuple[Tensor, ...]:
    (x,) = equation.inputs
    name = equation.primitive.name
    if given := _given_part(builder, x, name):
        return given
    if not builder.scale.is_small(x.size):
        try:
            return _part_of_transform(builder, x, name, equation.dtype)
        except _Unsuitable:
            pass
    return elementwise(builder, equation)


def _given_part(builder: Builder, x: Tensor, name: str) -> Tensor | None:
    """A part of a number that was put together from its parts; the other may then be dead code."""
    if op := builder.made_by(x, "transpose") or builder.made_by(x, "reshape"):
        inner = _given_part(builder, op.inputs[0], name)
        if inner and op.kind == "transpose":
            return ops.transpose(builder, inner, op.params["order"])
        return inner and ops.reshape(builder, inner, x.shape)
    pair = _elementwise(builder, x, "complex")
    return pair.inputs[name == "imag"] if pair and pair.inputs[name == "imag"].shape == x.shape else None


def _elementwise(builder: Builder, tensor: Tensor, *names: str) -> Op | None:
    op = builder.made_by(tensor, "elementwise")
    return op if op and op.params["primitive"].name in names else None


def _real_factor(builder: Builder, op: Op) -> tuple[Tensor, np.ndarray]:
    """The operand and the constant of a product with, or quotient by, a real constant."""
    for x, by in (op.inputs, op.inputs[::-1])[: 1 + (op.params["primitive"].name == "mul")]:
        value = builder.uniform_value(by)
        if value is not None and value.imag == 0 and x.shape == op.output.shape:
            return x, value.real if op.params["primitive"].name == "mul" else 1 / value.real
    raise _Unsuitable


def _times(builder: Builder, x: Tensor, factor: float | np.ndarray) -> Tensor:
    return x if factor == 1 else expand(builder, _scaled, x, factor=float(factor))[0]


def _scaled(x: Array, factor: float) -> Array:
    return x * factor


def _part_of_transform(builder: Builder, x: Tensor, name: str, dtype: np.dtype) -> Tensor:
    if moved := builder.made_by(x, "transpose"):
        return ops.transpose(
            builder, _part_of_transform(builder, moved.inputs[0], name, dtype), moved.params["order"]
        )
    if scaling := _elementwise(builder, x, "mul", "div"):
        inner, factor = _real_factor(builder, scaling)
        return _times(builder, _part_of_transform(builder, inner, name, dtype), factor)
    op = builder.made_by(x, "fft")
    if not op or not isinstance(fft := op.signature, Fft) or min(x.shape[dim] for dim in fft.dims) < 2:
        raise _Unsuitable
    for real in reversed(fft.dims):
        modes = tuple(HALF if dim == real else ALL if dim in fft.dims else OTHER for dim in range(x.ndim))
        halves = _Halves(builder)
        if fft.kind in ("fft", "ifft") and halves.suits(op.inputs[0], modes):
            break
    else:
        raise _Unsuitable
    here, opposite = (halves(op.inputs[0], modes, mirrored) for mirrored in (False, True))
    # A forward transform is the inverse of the mirrored modes, times their number.
    count = 1 if fft.kind == "ifft" else math.prod(x.shape[dim] for dim in fft.dims)
    pair = (here, opposite) if fft.kind == "ifft" else (opposite, here)
    (hermitian,) = expand(builder, _hermitian, *pair, imaginary=name == "imag", factor=count / 2)
    return transform(
        builder, hermitian, "irfft", [*(d for d in fft.dims if d != real), real], Type(x.shape, dtype)
    )


def _hermitian(here: Array, opposite: Array, imaginary: bool, factor: float) -> Array:
    return (here - opposite.conj()) * (-1j * factor) if imaginary else (here + opposite.conj()) * factor


def _as_real(builder: Builder, x: Tensor) -> Tensor | None:
    """The real array that a complex one equals, if that shows. A gradient builds them from parts, by sums."""
    if op := _elementwise(builder, x, "neg", "add_any"):
        terms = [_as_real(builder, term) for term in op.inputs]
        if None in terms or any(term.shape != x.shape for term in op.inputs):
            return None
        return expand(builder, jnp.negative if len(terms) == 1 else jnp.add, *filter(None, terms))[0]
    if not (op := _elementwise(builder, x, "convert_element_type", "complex")):
        return None
    real, *imaginary = op.inputs
    if real.dtype != np.finfo(x.dtype).dtype or not all(_is_zero(builder, each) for each in imaginary):
        return None
    return ops.broadcast(builder, real, x.shape, range(real.ndim))


def _is_zero(builder: Builder, x: Tensor) -> bool:
    if op := _elementwise(builder, x, "imag"):
        return _as_real(builder, op.inputs[0]) is not None
    if op := _elementwise(builder, x, "neg", "mul"):
        known = [builder.uniform_value(factor) for factor in op.inputs]
        rest = [factor for factor, value in zip(op.inputs, known) if value is None or not np.isfinite(value)]
        return len(rest) == 1 and _is_zero(builder, rest[0])
    return builder.uniform_value(x) == 0


class _Halves:
    """A tensor over wavenumbers, on half of them or on their opposites."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._done: dict[tuple[Tensor, Modes, bool], Tensor] = {}

    def suits(self, tensor: Tensor, modes: Modes) -> bool:
        """Whether the tensor is elementwise in transforms of real fields, with their last dimension halved."""
        pending, seen, fields = [(tensor, modes)], set(), 0
        while pending:
            tensor, modes = key = pending.pop()
            if key in seen or not any(modes):
                continue
            seen.add(key)
            if len(seen) > MAX_OPS:
                return False
            if (op := self._builder.made_by(tensor, "fft")) and isinstance(op.signature, Fft):
                dims = tuple(dim for dim, mode in enumerate(modes) if mode)
                if op.signature.dims != dims or modes[dims[-1]] != HALF or not self._real_source(op):
                    return False
                fields += 1
            elif (sources := self._sources(tensor, modes)) is not None:
                pending += sources
            elif self._builder.scale.is_large(tensor.size) and self._host_value(tensor) is None:
                return False
        return fields > 0

    def _real_source(self, op: Op) -> Tensor | None:
        assert isinstance(op.signature, Fft)
        return _as_real(self._builder, op.inputs[0]) if op.signature.kind in ("fft", "ifft") else None

    def _host_value(self, tensor: Tensor) -> np.ndarray | None:
        found = (value for lifted, value in self._builder.lifted.values() if lifted is tensor)
        return next((value for value in found if isinstance(value, np.ndarray)), None)

    def _sources(self, tensor: Tensor, modes: Modes) -> list[tuple[Tensor, Modes]] | None:
        op = self._builder.makers.get(tensor)
        if op is None or len(op.outputs) != 1:
            return None
        if op.kind in ("elementwise", "broadcast", "transpose", "take") and isinstance(op.signature, Einsum):
            labels, (output,) = op.signature.inputs, op.signature.outputs
            by_label = dict(zip(output, modes))
            return [(t, tuple(by_label.get(label, OTHER) for label in own)) for t, own in zip(op.inputs, labels)]
        if op.kind == "reshape" and [s for s in op.inputs[0].shape if s != 1] == [
            s for s in tensor.shape if s != 1
        ]:
            long = (mode for mode, size in zip(modes, tensor.shape) if size != 1)
            return [(op.inputs[0], tuple(OTHER if size == 1 else next(long) for size in op.inputs[0].shape))]
        return None

    def __call__(self, tensor: Tensor, modes: Modes, mirrored: bool) -> Tensor:
        if not any(modes):
            return tensor
        if (key := (tensor, modes, mirrored)) not in self._done:
            self._done[key] = self._made(*key)
        return self._done[key]

    def _made(self, tensor: Tensor, modes: Modes, mirrored: bool) -> Tensor:
        builder = self._builder
        shape = tuple(size // 2 + 1 if mode == HALF else size for size, mode in zip(tensor.shape, modes))
        if (op := builder.made_by(tensor, "fft")) and isinstance(fft := op.signature, Fft):
            field = self._real_source(op)
            assert field
            half = transform(builder, field, "rfft", fft.dims, Type(shape, tensor.dtype))
            if fft.kind == "ifft":
                half = _times(builder, half, 1 / math.prod(tensor.shape[dim] for dim in fft.dims))
            return expand(builder, jnp.conj, half)[0] if mirrored != (fft.kind == "ifft") else half
        if (sources := self._sources(tensor, modes)) is not None:
            op = builder.makers[tensor]
            return repeated(builder, op, [self(*source, mirrored) for source in sources], [shape])[0]
        if (value := self._host_value(tensor)) is not None:
            picks = (
                -np.arange(n) % size if mode and mirrored else np.arange(n)
                for n, size, mode in zip(shape, tensor.shape, modes)
            )
            return builder.constant(np.asarray(value)[np.ix_(*picks)].astype(tensor.dtype))
        for dim, mode in enumerate(modes):
            backwards = [Segment(0, 0, 0, 1), Segment(0, tensor.shape[dim] - 1, 1, shape[dim] - 1, -1)]
            tensor = ops.move(
                builder,
                [tensor],
                dim,
                shape[dim],
                backwards if mode and mirrored else [Segment(0, 0, 0, shape[dim])],
            )
        return tensor
