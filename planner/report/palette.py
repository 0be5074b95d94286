"""Gives each kind of layout a name, an explanation and a colour, the same in Graphviz and on the web page."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from planner.report.records import TensorRecord
from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes

WHOLE, GREY = "whole on every device", "#d5d9de"
COLOURS = (
    "#8ec1ee",
    "#f5b971",
    "#8fd3ae",
    "#e7a1c8",
    "#ece07a",
    "#b4a7ea",
    "#f09a8a",
    "#7fd4d9",
    "#c4d98a",
    "#d2b398",
)


class Swatch(NamedTuple):
    """The colour of one kind of layout, and a tensor that has such a layout."""

    colour: str
    example: TensorRecord


def layout_name(tensor: TensorRecord | None) -> str:
    """Returns a name that layouts share if they differ only in trailing dimensions that are not sharded."""
    if not tensor or not tensor.layout.splits:
        return WHOLE
    return re.sub(r"(, -1)*\]$", ", ...]", str(tensor.layout.settled))


def layout_in_words(layout: Layout) -> str:
    """Says in whole sentences what the notation of a layout means."""

    def over(axes: Axes) -> str:
        return f"mesh ax{'is' if len(axes) == 1 else 'es'} {' and '.join(map(str, layout.mesh.names(axes)))}"

    sentences = []
    for dim, factors in enumerate(layout.factors):
        split = [factor for factor in factors if factor.axes]
        if split and layout.is_blocked(dim):
            sentences.append(f"Dimension {dim} is split over {over(layout.axes_of(dim))}.")
        elif split:
            shape = " × ".join(str(factor.size) for factor in factors)
            parts = (f"factor {i} is split over {over(x.axes)}" for i, x in enumerate(factors, 1) if x.axes)
            sentences.append(f"Dimension {dim} is viewed as {shape}: {', and '.join(parts)}.")
    return " ".join(sentences) or "Every device holds the whole array."


def swatches(tensors: Iterable[TensorRecord]) -> dict[str, Swatch]:
    """Returns a swatch for each layout name, in order of first use.

    Its example is a tensor of the layout that accounts for the most elements in the program.
    """
    alike: dict[Layout, list[TensorRecord]] = defaultdict(list)
    for tensor in tensors:
        alike[tensor.layout].append(tensor)
    named: dict[str, list[list[TensorRecord]]] = defaultdict(list)
    for group in alike.values():
        named[layout_name(group[0])].append(group)
    examples = {
        name: max(groups, key=lambda group: len(group) * group[0].layout.local_size)[0]
        for name, groups in named.items()
    }
    order = sorted(examples, key=lambda name: name == WHOLE)
    return {
        name: Swatch(GREY if name == WHOLE else COLOURS[i % len(COLOURS)], examples[name])
        for i, name in enumerate(order)
    }


def stroke_width(size: int, largest: int) -> float:
    return round(0.6 + 5 * math.sqrt(size / max(largest, 1)), 2)
