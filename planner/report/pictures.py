"""Draws a layout in SVG as a bar, a sheet or a box, with the boundaries of the blocks and device 0's block."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from planner.sharding.layout import Layout
from planner.words import clipped, printable

MAX_CUTS = 32
# The position on the page of the corner where all indices are 0, and the three edges that start there.
ORIGIN, DIRECTIONS = (62, 44), ((0, 84), (84, 0), (36, -28))


class Edge(NamedTuple):
    """One edge of the drawing, which stands for a dimension or for a factor of one.

    Attributes:
        size: Its length, in elements.
        parts: The number of blocks that it is cut into.
        share: The fraction of the length that one block takes.
        axes: The names of the mesh axes that shard it.
    """

    size: int
    parts: int = 1
    share: float = 1.0
    axes: str = ""


def edges_of(layout: Layout) -> list[Edge]:
    """Returns the edges to draw. There are at most three, and sharded dimensions are preferred."""
    mesh, edges = layout.mesh, []
    for dim, size in enumerate(layout.shape):
        if layout.is_blocked(dim):
            pieces = [(size, layout.axes_of(dim), layout.local_shape[dim])]
        else:
            pieces = []
            for factor in layout.factors[dim]:
                # An unsharded factor only lengthens the blocks of the factor before it.
                if pieces and not factor.axes:
                    extent, axes, block = pieces.pop()
                    pieces.append((extent * factor.size, axes, block * factor.size))
                else:
                    pieces.append((factor.size, factor.axes, factor.block))
        edges += [
            Edge(extent, mesh.parts(axes), block / max(extent, 1), "+".join(map(str, mesh.names(axes))))
            for extent, axes, block in pieces
        ]
    kept = sorted(range(len(edges)), key=lambda i: (edges[i].parts == 1, -edges[i].size))[:3]
    return [edges[i] for i in sorted(kept)]


def drawing(layout: Layout, colour: str) -> tuple[str, str]:
    """Returns the SVG elements of the shape and of its labels, for a view box of 230 by 150."""
    edges = edges_of(layout) or [Edge(1)]
    reach = (1.0, 1.0 if len(edges) > 1 else 0.25, 1.0 if len(edges) > 2 else 0.0)
    cuts = [*edges, Edge(1), Edge(1)][:3]

    def point(at: dict[int, float]) -> tuple[float, float]:
        x, y = (ORIGIN[i] + sum(t * reach[e] * DIRECTIONS[e][i] for e, t in at.items()) for i in range(2))
        return round(x, 1), round(y, 1)

    def path(corners: Sequence[dict[int, float]]) -> str:
        return "M" + "L".join("{} {}".format(*point(corner)) for corner in corners)

    parts = []
    faces: list[tuple[int, int, dict[int, float]]] = [(0, 1, {}), (1, 2, {}), (0, 2, {1: 1.0})]
    for a, b, base in faces[: 3 if len(edges) > 2 else 1]:

        def patch(s: float, t: float, a: int = a, b: int = b, base: dict[int, float] = base) -> str:
            return path([base | {a: u, b: v} for u, v in ((0, 0), (s, 0), (s, t), (0, t))]) + "Z"

        parts.append(f'<path d="{patch(1, 1)}" fill="{colour}" stroke="#39424e"/>')
        if not base or cuts[1].parts == 1:
            parts.append(f'<path d="{patch(cuts[a].share, cuts[b].share)}" fill="#16202b" opacity=".45"/>')
        lines = [
            path([base | {along: at, across: 0}, base | {along: at, across: 1}])
            for along, across in ((a, b), (b, a))
            for at in _cuts(cuts[along])
        ]
        parts.append(f'<path d="{"".join(lines)}" stroke="#39424e" stroke-width=".6" fill="none"/>')
    labels = []
    for edge, (x, y, anchor) in zip(edges, ((57, 86, "end"), (104, 142, "middle"), (168, 130, "start"))):
        axes = clipped(printable(edge.axes), 7)
        text = f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="11">{edge.size}'
        second = f'x="{x}" dy="13"' if anchor != "middle" else 'dx="4"'
        labels.append(text + (f"<tspan {second}>over {escape(axes)}</tspan>" if axes else "") + "</text>")
    return "".join(parts), "".join(labels)


def _cuts(edge: Edge) -> list[float]:
    """Returns the positions of the block boundaries along an edge, thinned out to at most `MAX_CUTS`."""
    every = -(-edge.parts // MAX_CUTS)
    return [i * edge.share for i in range(every, edge.parts, every) if i * edge.share < 1]
