"""What the planner needs to know about an op, as data. An op without a signature runs whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from planner.layout import Layout
from planner.mesh import Axes

Labels = tuple[Hashable | None, ...]


class Traffic(NamedTuple):
    """Collectives over `axes` whose results add up to `size` bytes on each device."""

    size: int
    collectives: int
    axes: Axes


class Exchange(Protocol):
    """How an op talks to other devices when a dimension that it works along is split."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]: ...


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
class Reshape:
    pass


@dataclass(frozen=True)
class Fft:
    """`kind` is fft, ifft, rfft or irfft; the real transforms halve the last of `dims`."""

    kind: str
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Indexing:
    """A read (take) or a write (put) at computed indices, all within bounds.

    take: `grid, *indices -> rows`; put: `grid, *indices, valid, values -> grid`. Grid dimension d
    runs along rows dimension `passed[d]`, or, where that is `None`, has the next of the indices.
    These have the rank of the rows and broadcast against them. A put has a way to `combine`.
    """

    passed: tuple[int | None, ...]
    combine: str = ""

    @property
    def indexed(self) -> tuple[int, ...]:
        return tuple(dim for dim, along in enumerate(self.passed) if along is None)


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


@dataclass(frozen=True)
class Annotation:
    """An identity whose result has `layout`, but for further splits along the `open_dims`."""

    layout: Layout
    open_dims: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scan:
    """`*carries, *xs -> *carries, *ys`, and so does its one body."""

    carries: int
    length: int


@dataclass(frozen=True)
class While:
    """`*carries -> *carries`; its bodies are the test and the step."""


@dataclass(frozen=True)
class Cond:
    """`index -> *results`; its bodies are the branches, which take no arguments."""


Signature = Einsum | Reshape | Fft | Indexing | Pinned | Derived | Annotation | Scan | While | Cond


def labels_against(shape: Sequence[int], full: Sequence[int]) -> Labels:
    """Labels for a tensor that broadcasts against one of shape `full`, which is labelled 0, 1, …"""
    return tuple(dim if size == full[dim] else None for dim, size in enumerate(shape))


def pointwise(inputs: Sequence[Sequence[int]], full: Sequence[int], outputs: int = 1) -> Einsum:
    return Einsum(tuple(labels_against(shape, full) for shape in inputs), (tuple(range(len(full))),) * outputs)
