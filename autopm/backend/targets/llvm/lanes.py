"""Chooses which parallel loops of a single row run several iterations at once, in the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autopm.backend.targets import loops
from planner.kernel.program import KernelProgram, Loop, Statement, Update, Value, When, While

# A loop with fewer iterations than this would leave too many lanes idle.
MIN_TRIPS = 6


class Partial(NamedTuple):
    """Says that a variable is held as a subtotal in each of `lanes` lanes, to be combined by `how` when read."""

    how: str
    lanes: int


class LanePlan:
    """The loops that use up to `widest` lanes, and the variables that stay spread over lanes.

    A reduction's subtotals pass unchanged through the loops and conditions around it. So in
    `for cell: for neighbour: total += term`, the lanes of `total` are combined once, and not once for each cell.

    Args:
        program: The program.
        widest: The most lanes that a loop may use.
        masks_tails: Whether a loop may idle some lanes at its end. If not, it uses a divisor of its trip count.

    Attributes:
        lanes: For the counter of each such loop, its number of lanes.
        partials: The variables that are held as subtotals.
    """

    def __init__(self, program: KernelProgram, widest: int = 1, masks_tails: bool = True) -> None:
        self._program, self._widest, self._masks_tails = program, widest, masks_tails
        self.lanes: dict[Value, int] = {}
        self.partials: dict[Value, Partial] = {}
        if widest > 1:
            self._visit(program.statements)

    def _visit(self, statements: Sequence[Statement]) -> None:
        """Prefers the innermost loop, along which memory is most likely to be contiguous."""
        for each in statements:
            if not isinstance(each, Loop | When | While):
                continue
            before = len(self.lanes)
            self._visit(each.body)
            if len(self.lanes) == before and isinstance(each, Loop) and (lanes := self._lanes_for(each)) > 1:
                self.lanes[each.counter], running = lanes, loops.running_totals(self._program, each)
                self.partials |= {c.variable: Partial(c.how, lanes) for c in each.carries if c not in running}
                continue
            for carry in each.carries:
                if (partial := self.partials.get(carry.update)) and carry.how in ("", partial.how):
                    self.partials[carry.variable] = partial

    def _lanes_for(self, loop: Loop) -> int:
        if not loop.is_parallel or _sets_in_inner_loop(loop):
            return 1
        if (trips := loops.fixed_trips(self._program, loop)) is None:
            return self._widest
        if not self._masks_tails:
            return math.gcd(self._widest, trips)
        return min(self._widest, 1 << (trips - 1).bit_length()) if trips >= MIN_TRIPS else 1


def _sets_in_inner_loop(loop: Loop) -> bool:
    """Lanes would interleave the inner loop's iterations, and so change which value is set last."""
    inner = (each for each in loops.nested(loop.body) if isinstance(each, Loop | While))
    return any(isinstance(x, Update) and x.how == "set" for each in inner for x in loops.nested(each.body))
