"""Two environment variables for whoever works on a pass.

`AUTOPM_VERIFY=1` checks the graph after every pass, and names the first pass that leaves it malformed. The tests
set it.

`AUTOPM_DUMP=folder` writes the printed graph after every pass. `003-07-merge_moves.txt` is the graph after the
seventh pass of the third list of passes that this process has run. Each plan runs two such lists: one before
layouts are chosen, and one after.
"""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from planner.ir.graph import Graph
from planner.ir.printer import show
from planner.ir.verifier import InvalidGraph, verify

_dumped_runs = itertools.count(1)


class Observer:
    """Verifies and dumps the graphs of one list of passes, as far as the environment asks for that."""

    def __init__(self, graph: Graph) -> None:
        self._verifies = os.environ.get("AUTOPM_VERIFY", "") not in ("", "0")
        self._folder = os.environ.get("AUTOPM_DUMP", "")
        self._run = next(_dumped_runs) if self._folder else 0
        self._positions = itertools.count()
        self._verified: Graph | None = None
        self._observe(graph, "input", "The stage before the passes")

    def after(self, name: str, graph: Graph) -> None:
        """Observes the graph that the pass of this name has returned."""
        self._observe(graph, name, f"The pass {name}")

    def _observe(self, graph: Graph, name: str, author: str) -> None:
        # The dump comes first, so that a malformed graph can be read.
        if self._folder:
            path = Path(self._folder, f"{self._run:03}-{next(self._positions):02}-{name}.txt")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(show(graph) + "\n", encoding="utf-8")
        if self._verifies and graph is not self._verified:
            try:
                verify(graph)
            except InvalidGraph as error:
                raise InvalidGraph(f"{author} made an invalid graph: {error}. Please report this.") from None
            self._verified = graph
