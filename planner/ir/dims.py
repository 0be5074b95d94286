"""How the dimensions of an op's tensors go together, which tells the solver how it can be split."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from planner.comm.traffic import Exchange
from planner.sharding.layout import Layout

Labels = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Einsum:
    """Dimensions with the same label are split alike; those labelled `None` must be whole.

    A label that no output has is reduced: split, it leaves the outputs awaiting `reduction`.
    `blocked` labels may differ in size between tensors, and are split only into contiguous blocks,
    between which the op does its own `exchange`.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    reduction: str = ""
    blocked: tuple[Hashable, ...] = ()
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Pinned:
    """The layouts are dictated. `None` takes an input as it comes."""

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Derived:
    """The layouts follow from that of the first input; `derive` returns `None` to refuse one."""

    derive: Callable[[Layout], Pinned | None]


Dims = Einsum | Pinned | Derived


def labels_against(shape: Sequence[int], full: Sequence[int]) -> Labels:
    """Labels for a tensor that broadcasts against one of shape `full`, which is labelled 0, 1, …"""
    return tuple(dim if size == full[dim] else None for dim, size in enumerate(shape))


def pointwise(inputs: Sequence[Sequence[int]], full: Sequence[int], outputs: int = 1) -> Einsum:
    """The dims of an op that works on each element by itself."""
    return Einsum(tuple(labels_against(shape, full) for shape in inputs), (tuple(range(len(full))),) * outputs)
