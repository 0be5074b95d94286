"""The layouts that are worth considering for a shape.

A flat dimension often stands for a lattice: n³ particles in an array of shape (n³, 3), say. Its *digits* are then
the three factors of n, and splitting those gives pencils of particles that match the pencils of a grid.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from planner.ir import ops
from planner.ir.graph import Graph
from planner.kernel.nest import LoopNest
from planner.sharding.layout import Layout, Shape, Split
from planner.sharding.mesh import Axes, ProcessMesh
from planner.sharding.scale import SHORT, Scale

# Only the longest digits of a shape are split, and only this many assignments of mesh axes to them are tried.
MAX_SPLITTABLE_DIGITS = 4
MAX_CANDIDATES = 48


class Candidates:
    """Call it with a shape to get that shape's candidate layouts.

    It guesses which flat lengths are lattices from the program's reshapes and from the shapes of its grids. A
    wrong guess only costs planning time, since it merely adds layouts to choose from.
    """

    def __init__(self, graph: Graph, mesh: ProcessMesh, scale: Scale, real_space: Sequence[Axes] | None) -> None:
        self.mesh = mesh
        self._real_space = real_space
        self._lattices: dict[int, list[Shape]] = {}
        self._known: dict[Shape, tuple[Layout, ...]] = {}
        large_ops = [op for op, _ in graph.walk() if op.inputs and not scale.is_small(op.inputs[0].size)]
        for op in large_ops:
            if isinstance(op, ops.Reshape):
                for merged, parts in _merged_dims(op.inputs[0].shape, op.output.shape):
                    self._add_lattice(merged, parts)
        grids = dict.fromkeys(
            tuple(op.inputs[0].shape[dim] for dim in op.grid_dims) for op in large_ops if op.grid_dims
        )
        for length in dict.fromkeys(size for tensor in graph.tensors() for size in tensor.shape):
            if length not in self._lattices and not scale.is_small(length):
                for grid in grids:
                    self._add_lattice(length, _similar_lattice(grid, length))

    def _add_lattice(self, length: int, parts: Shape) -> None:
        if len(parts) > 1 and parts not in (known := self._lattices.setdefault(length, [])) and len(known) < 2:
            known.append(parts)

    def factorisations(self, length: int) -> list[Shape]:
        """Return the ways to read a length as a lattice. The finest is first, and `(length,)` is last."""
        found = [
            tuple(size for part in parts for size in self.factorisations(part)[0])
            for parts in self._lattices.get(length, ())
        ]
        return list(dict.fromkeys([*sorted(found, key=len, reverse=True), (length,)]))

    def digit_lists(self, shape: Shape) -> Iterator[list[Split]]:
        """Yield all the digits of a shape, once for each factorisation of its longest dimension."""
        longest = shape.index(max(shape)) if shape else 0
        for factorisation in self.factorisations(shape[longest]) if shape else [()]:
            per_dim = [factorisation if dim == longest else (size,) for dim, size in enumerate(shape)]
            yield [
                Split(dim, math.prod(sizes[i + 1 :]), size, ())
                for dim, sizes in enumerate(per_dim)
                for i, size in enumerate(sizes)
            ]

    def __call__(self, shape: Shape) -> tuple[Layout, ...]:
        """Return the candidates. The preferred layouts come first, and the replicated one last."""
        if shape not in self._known:
            found = [
                layout
                for digits in self.digit_lists(shape)
                for layout in self.assignments(shape, splittable_digits(digits))
            ]
            self._known[shape] = tuple(dict.fromkeys([*found, Layout(self.mesh, shape)]))
        return self._known[shape]

    def assignments(self, shape: Shape, digits: Sequence[Split], axes: Axes | None = None) -> list[Layout]:
        """Return the layouts that assign each mesh axis to one of the digits, the usual one first."""
        axes = self.mesh.live_axes if axes is None else axes
        if not digits:
            return []
        usual = self._usual(digits, axes)
        picks = itertools.product(range(len(digits)), repeat=len(axes))
        # The list is cut short, so layouts with all axes on one digit go first: the FFT of a long axis needs them.
        nearest = sorted(picks, key=lambda pick: (len(set(pick)) > 1, sum(map(int.__ne__, pick, usual))))
        return [
            Layout.of(
                self.mesh,
                shape,
                (
                    digit._replace(axes=tuple(a for a, at in zip(axes, pick) if at == i))
                    for i, digit in enumerate(digits)
                ),
            )
            for pick in [usual, *nearest[:MAX_CANDIDATES]]
        ]

    def _usual(self, digits: Sequence[Split], axes: Axes) -> tuple[int, ...]:
        """Return the pencil layout: the mesh axes split the first two of the three longest digits."""
        space = sorted(sorted(range(len(digits)), key=lambda i: (-digits[i].size, -i))[:3])
        cut = space[:2] if len(space) > 1 else space
        return tuple(cut[min(self.mesh.live_axes.index(axis), len(cut) - 1)] for axis in axes)

    def real_space(self, shape: Shape) -> Layout | None:
        """Return the layout that the user gave for grids, applied to this shape's longest dimensions."""
        if self._real_space is None:
            return None
        dims = [
            digit.dim for digit in splittable_digits([Split(dim, 1, size, ()) for dim, size in enumerate(shape)])
        ]
        dims = sorted(sorted(dims, key=lambda dim: (-shape[dim], -dim))[: max(3, len(self._real_space))])
        if any(self._real_space[len(dims) :]):
            return None
        axes = dict(zip(dims, self._real_space))
        return Layout.blocks(self.mesh, shape, [axes.get(dim, ()) for dim in range(len(shape))])

    def for_catalogue(self, shape: Shape) -> tuple[Layout, ...]:
        """Return uneven blocks, if the shape has one long dimension and the mesh does not divide it."""
        long = splittable_digits([Split(dim, 1, size, ()) for dim, size in enumerate(shape)])
        return (
            tuple(self.assignments(shape, long)[:1])
            if len(long) == 1 and self.at_boundary(shape)[0].replicas > 1
            else ()
        )

    def at_boundary(self, shape: Shape) -> tuple[Layout, ...]:
        """Return the layouts for an argument or result: even blocks, over as many devices as possible."""
        if (given := self.real_space(shape)) and given.is_even:
            return (given,)
        digits = [Split(dim, 1, size, ()) for dim, size in enumerate(shape) if size > 1]
        live = self.mesh.live_axes
        subsets = [axes for count in range(len(live), 0, -1) for axes in itertools.combinations(live, count)]
        for axes in sorted(subsets, key=self.mesh.parts, reverse=True):
            leading = [digit for digit in digits[:1] if digit not in splittable_digits(digits)]
            for choices in (
                [splittable_digits(digits), leading],
                [sorted(sorted(digits, key=lambda d: -d.size)[:5])],
            ):
                assignments = (layout for choice in choices for layout in self.assignments(shape, choice, axes))
                if even := [layout for layout in assignments if layout.is_even]:
                    return tuple(dict.fromkeys(even))
        return (Layout(self.mesh, shape),)


def splittable_digits(digits: Sequence[Split]) -> list[Split]:
    """Return the digits that are worth splitting, in order. Components and corners are usually too short."""
    longest = max((digit.size for digit in digits), default=0)
    if any(digit.size == 0 for digit in digits):
        return []
    long = [digit for digit in digits if digit.size > 1 and (digit.size > SHORT or 2 * digit.size > longest)]
    kept = sorted(long, key=lambda digit: -digit.size)[:MAX_SPLITTABLE_DIGITS]
    return [digit for digit in long if digit in kept]


def scale_of(graph: Graph, at_least: int) -> Scale:
    """Return what counts as small and large in this graph. Its largest size is taken to be `at_least` or more.

    That floor does not hold once loop nests have replaced the tensors of pairs, beside which particles were small.
    """
    nests = [op for op, _ in graph.walk() if isinstance(op, LoopNest)]
    shapes = {tensor.shape for tensor in graph.tensors()}
    long = (splittable_digits([Split(dim, 1, size, ()) for dim, size in enumerate(shape)]) for shape in shapes)
    bulk = max([1, *(math.prod(digit.size for digit in digits) for digits in long)])
    largest = max([1 if nests else at_least, *map(math.prod, shapes)])
    grids = (op.inputs[0] for op, _ in graph.walk() if op.grid_dims)
    drawn = (op.output for op, _ in graph.walk() if isinstance(op, ops.RandomBits))
    state = {tensor.shape for tensor in (*graph.inputs, *graph.outputs, *grids, *drawn)}
    state |= {(nest.rows,) for nest in nests}
    population = max((math.prod(n for n in shape if 16 * n >= max(shape)) for shape in state if shape), default=0)
    # A few parameters or a lookup table are not the program's particles or cells.
    is_population = population > SHORT**2 and 16 * population**2 >= largest
    if nests and is_population:
        # A list of neighbours or a cell table may still be many times as large as the particles.
        bulk = min(bulk, population)
    return Scale(largest, bulk, population if is_population else math.inf)


def _merged_dims(one: Shape, other: Shape) -> Iterator[tuple[int, Shape]]:
    """Yield each dimension of either shape that is several dimensions of the other, with their sizes."""
    for flat, folded in ((one, other), (other, one)):
        strides = [math.prod(folded[dim:]) for dim in range(len(folded) + 1)]
        for dim, size in enumerate(flat):
            outer, inner = math.prod(flat[dim:]), math.prod(flat[dim + 1 :])
            if outer in strides and inner in strides:
                yield size, tuple(part for part in folded[strides.index(outer) : strides.index(inner)] if part > 1)


def _similar_lattice(grid: Shape, length: int) -> Shape:
    """Return a lattice of `length` points with the proportions of `grid`, or `()` if there is none."""
    if len(grid) < 2:
        return ()
    ratio = (length / math.prod(grid)) ** (1 / len(grid))
    lattice = tuple(round(size * ratio) for size in grid)
    return lattice if math.prod(lattice) == length and min(lattice) > 1 and ratio > 0.2 else ()
