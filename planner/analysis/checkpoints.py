"""Finds the copies of its state that a library's loop keeps, such as the checkpoints of diffrax.

The library fixes their number when it is traced, so no plan can do with fewer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Graph
from planner.ir.tensor import Source, Tensor
from planner.sharding.scale import Scale

_DIFFRAX = (
    "With diffrax, lower max_steps, from which it chooses their number, or pass "
    "adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=n). If they are its results, ask SaveAt for fewer."
)
# For the libraries that are known to keep such copies, how the user sets their number.
OPTIONS = {
    "diffrax": _DIFFRAX,
    "equinox": _DIFFRAX,
    "blackjax": "For NUTS, their number is max_num_doublings.",
    "numpyro": "For NUTS, their number is max_tree_depth.",
}


class LibraryCheckpoints(NamedTuple):
    """The buffers in which one loop keeps copies of its state.

    Attributes:
        source: The user's line that calls the library.
        library: The name of the library's package.
        count: The number of copies.
        buffers: The buffers. Each has that many entries.
    """

    source: Source
    library: str
    count: int  # type: ignore[assignment]
    buffers: list[Tensor]

    @property
    def bytes(self) -> int:
        """What they take on each device."""
        return sum(buffer.local_bytes for buffer in self.buffers)

    @property
    def option(self) -> str:
        """A sentence on how to keep fewer."""
        return OPTIONS.get(self.library, f"Look for the option of {self.library} that sets their number.")


def library_checkpoints(graph: Graph, scale: Scale) -> LibraryCheckpoints | None:
    """Returns the largest such set of buffers in a planned graph, if it has any."""
    found = []
    # Equinox sorts its checkpoints before the backward pass, which makes a second copy of them.
    sorted_copies = {op.output.type: op.output for op, _ in graph.walk() if isinstance(op, ops.Take)}
    for op, _ in graph.walk():
        if isinstance(op, ops.Loop) and (library := _package(op.source)):
            carries = op.outputs[: op.carries]
            state = {each.shape for each in carries if not scale.is_small(each.size)}
            by_count: dict[int, list[Tensor]] = defaultdict(list)
            for carry in carries:
                if carry.shape[1:] in state and carry.shape[0] > 2:
                    by_count[carry.shape[0]] += filter(None, [carry, sorted_copies.get(carry.type)])
            found += [LibraryCheckpoints(op.source, library, *each) for each in by_count.items()]
    return max(found, key=lambda each: each.bytes, default=None)


def _package(source: Source) -> str:
    """The name of the installed package that a line calls or is part of, or "" if there is none."""
    found = re.search(r"(?:site|dist)-packages[\\/](\w+)", (source.library or source).file)
    return found[1] if found else ""
