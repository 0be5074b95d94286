"""How the dimensions of an op's tensors correspond to each other, which tells the solver how to split it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from planner.comm.traffic import Exchange
from planner.sharding.layout import Layout

Labels = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Einsum:
    """A label for each dimension, as in `jnp.einsum`. Dimensions with the same label are split in the same way.

    A dimension that is labelled `None` must be whole on each device. A label that no output has is reduced. For
    example, a matrix product is `Einsum((("i", "k"), ("k", "j")), (("i", "j"),), "sum")`.

    Attributes:
        inputs: The labels of each input.
        outputs: The labels of each output.
        reduction: The all-reduce that the outputs need if a reduced label is split, such as "sum".
        blocked: The labels that the op works along, as a slice or a convolution does. Their dimensions may differ
            in size between tensors, and are only split into contiguous blocks.
        exchange: What the op sends between those blocks.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    reduction: str = ""
    blocked: tuple[Hashable, ...] = ()
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Pinned:
    """The op accepts only one set of layouts.

    Attributes:
        inputs: The layout of each input, or `None` if any layout will do.
        outputs: The layout of each output.
        exchange: What the op sends.
    """

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Derived:
    """All of the op's layouts follow from the layout of its first input.

    Attributes:
        derive: Returns those layouts, or `None` to refuse the one that it is given.
    """

    derive: Callable[[Layout], Pinned | None]


Dims = Einsum | Pinned | Derived


def labels_against(shape: Sequence[int], full: Sequence[int]) -> Labels:
    """Return the labels of a tensor that broadcasts against one of shape `full`, whose labels are 0, 1, and so on.

    For example, `labels_against((1, 8), (4, 8))` is `(None, 1)`.
    """
    return tuple(dim if size == full[dim] else None for dim, size in enumerate(shape))


def pointwise(inputs: Sequence[Sequence[int]], full: Sequence[int], outputs: int = 1) -> Einsum:
    """Return the dims of an elementwise op with inputs of these shapes, and `outputs` results of shape `full`."""
    return Einsum(tuple(labels_against(shape, full) for shape in inputs), (tuple(range(len(full))),) * outputs)
