"""Arithmetic: elementwise functions, reductions, tensor products and cumulative sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.comm.exchanges import Totals
from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op
from planner.ir.primitive import Primitive
from planner.ir.rows import Row, RowOp, RowValues, row_values
from planner.sharding.layout import Layout
from planner.sharding.reductions import accumulator
from planner.sharding.scale import MAX_WIDTH

# The elementwise functions that need no `Primitive`. These are the ones that a pass can introduce.
PLAIN_FUNCTIONS = frozenset(
    "add add_any and clamp complex conj convert_element_type div eq ge gt imag le lt max min mul ne neg not or "  # noqa: SIM905
    "real rem select_n shift_right_arithmetic sub xor".split()
)
# For each reduction, the elementwise function that combines two values.
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
# A dot is a matrix product if it does this many multiplications for each element of its largest tensor.
MATRIX_PRODUCTS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(RowOp):
    """Applies a function to each element, as in `Elementwise("add")`. The operands broadcast against each other.

    Attributes:
        function: The name of the JAX primitive.
        primitive: That primitive with its parameters. It is `None` if the name and the result's dtype say
            everything.
    """

    function: str
    primitive: Primitive | None = None
    kind = "elementwise"
    is_resizable = is_fusible = True

    def dims(self) -> Einsum:
        return pointwise([tensor.shape for tensor in self.inputs], self.output.shape)

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return outputs[0].local_size

    def batched(self) -> Op:
        return self

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return (self.function,)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        spread = [np.broadcast_to(each, row.shape) for each in inputs]
        apply = functools.partial(row.apply, self.function, dtype=self.output.dtype, primitive=self.primitive)
        return row_values(row.shape, lambda at: apply(*(each[at] for each in spread)))

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(RowOp):
    """Reduces some dimensions away: `Reduce("sum", (1,))` turns f32[4,8] into f32[4].

    Attributes:
        how: The reduction, which is a key of `COMBINERS`.
        axes: The dimensions that are reduced.
    """

    how: str
    axes: tuple[int, ...]
    kind = "reduce"
    is_resizable = absorbs_operands = True

    def dims(self) -> Einsum:
        labels = tuple(range(self.inputs[0].ndim))
        return Einsum((labels,), (tuple(dim for dim in labels if dim not in self.axes),), self.how)

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return inputs[0].local_size

    def batched(self) -> Op:
        return self.but(axes=tuple(axis + 1 for axis in self.axes))

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return (COMBINERS[self.how],)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        terms = np.moveaxis(inputs[0], self.axes, range(-len(self.axes), 0)).reshape(*row.shape, -1)
        return row_values(row.shape, lambda at: combined(row.apply, self.how, terms[at], self.output.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class Dot(RowOp):
    """A tensor product, as in `lax.dot_general`.

    Attributes:
        contracted: For each of the two operands, the dimensions that are summed over.
        batch: For each operand, the batch dimensions.
        primitive: The traced primitive, which has the precision and the result's type.
    """

    contracted: tuple[tuple[int, ...], tuple[int, ...]]
    batch: tuple[tuple[int, ...], tuple[int, ...]]
    primitive: Primitive
    kind = "dot"
    is_resizable = True

    @property
    def how(self) -> str:
        return "or" if self.output.dtype == bool else "sum"

    @property
    def has_algorithm(self) -> bool:
        """Whether the user has chosen an algorithm, such as bfloat16 products, that rounds in its own way."""
        return not isinstance(self.primitive.params.get("precision"), tuple | None)

    def dims(self) -> Einsum:
        inputs, free = [], []
        for side, tensor in enumerate(self.inputs):
            shared: dict[int, Hashable] = {dim: ("sum", i) for i, dim in enumerate(self.contracted[side])}
            shared |= {dim: ("batch", i) for i, dim in enumerate(self.batch[side])}
            inputs.append(tuple(shared.get(dim, (side, dim)) for dim in range(tensor.ndim)))
            free += [(side, dim) for dim in range(tensor.ndim) if dim not in shared]
        return Einsum(tuple(inputs), ((*(("batch", i) for i in range(len(self.batch[0]))), *free),), self.how)

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return 2 * outputs[0].local_size * math.prod(inputs[0].local_shape[dim] for dim in self.contracted[0])

    def batched(self) -> Op:
        contracted = tuple(tuple(dim + 1 for dim in side) for side in self.contracted)
        return self.but(contracted=contracted, batch=tuple((0, *(dim + 1 for dim in side)) for side in self.batch))

    @property
    def can_unroll(self) -> bool:
        """Whether a row has few enough products to unroll. A matrix product is better left to XLA."""
        rows = max(self.output.shape, default=1)
        summed = math.prod(self.inputs[0].shape[dim] for dim in self.contracted[0])
        width = summed * math.prod(size for size in self.output.shape if 2 * size <= rows)
        return width <= MAX_WIDTH and not self.is_matrix_product and not self.has_algorithm

    @property
    def is_matrix_product(self) -> bool:
        """Whether it does many multiplications for each element of its largest tensor, as a network's layer does.

        A weighted sum over corners does one, and a rotation three. Their time goes into memory traffic, which a
        kernel saves. The time of a matrix product goes into arithmetic, which XLA does faster.
        """
        products = self.output.size * math.prod(self.inputs[0].shape[dim] for dim in self.contracted[0])
        return products >= MATRIX_PRODUCTS * max(tensor.size for tensor in (*self.inputs, self.output))

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return ("mul", COMBINERS[self.how])

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        assert self.einsum
        summed, dtype = tuple(inputs[0].shape[dim] for dim in self.contracted[0]), self.output.dtype
        labels, wide = (*self.einsum.outputs[0], *(("sum", i) for i in range(len(summed)))), accumulator(dtype)
        sides = [(each, list(map(labels.index, own))) for each, own in zip(inputs, self.einsum.inputs)]

        def product(at: tuple[int, ...]) -> Any:
            factors = (each[tuple(at[i] for i in places)] for each, places in sides)
            return row.apply("mul", *(row.apply("convert_element_type", each, dtype=wide) for each in factors))

        terms = row_values((*row.shape, *summed), product).reshape(*row.shape, -1)
        return row_values(row.shape, lambda at: combined(row.apply, self.how, terms[at], dtype))

    def __str__(self) -> str:
        return f"dot[contracted={self.contracted}, batch={self.batch}]"


@dataclass(frozen=True, eq=False, repr=False)
class Cumulative(RowOp):
    """A running sum, product, maximum or minimum, such as `jnp.cumsum`.

    If the dimension is split, `expose_collectives` follows this op with an `ExclusiveScan` and a `CombinePrefix`.
    The op itself then stands for the running totals within each block.

    Attributes:
        how: A key of `COMBINERS`, or "logsumexp".
        axis: The dimension that it runs along.
        reverse: Whether it starts from the last element.
    """

    how: str
    axis: int
    reverse: bool
    kind = "cumulative"
    is_resizable = True

    def dims(self) -> Einsum:
        labels = tuple(range(self.output.ndim))
        return Einsum((labels,), (labels,), "", (self.axis,), Totals(self.axis))

    def batched(self) -> Op:
        return self.but(axis=self.axis + 1)

    @property
    def can_unroll(self) -> bool:
        return self.how in COMBINERS

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return (COMBINERS[self.how],)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        order = slice(None, None, -1 if self.reverse else 1)
        lines = np.moveaxis(inputs[0], self.axis, -1)[..., order]
        totals = row_values(
            lines.shape, lambda at: combined(row.apply, self.how, lines[at[:-1]][: at[-1] + 1], self.output.dtype)
        )
        return np.moveaxis(totals[..., order], -1, self.axis)


def combined(apply: Callable[..., Any], how: str, terms: Iterable[Any], dtype: Any) -> Any:
    """Return the reduction of some scalars, built with `apply(function, *operands, dtype=...)`."""
    wide = accumulator(dtype)
    widened = (apply("convert_element_type", term, dtype=wide) for term in terms)
    total = functools.reduce(functools.partial(apply, COMBINERS[how], dtype=wide), widened)
    return apply("convert_element_type", total, dtype=dtype)
