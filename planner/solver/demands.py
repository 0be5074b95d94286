"""The layouts in which a tensor's readers need it, and the cost of the reshards that this takes."""

from __future__ import annotations

from dataclasses import dataclass, field

from planner.comm.costs import Costs
from planner.solver.problem import Choice, Problem

# A reader's reshard is free if one of the first this many readers needs the same layout.
MAX_SHARING_READERS = 8


@dataclass
class Demand:
    """The layouts of one tensor. It is resharded once for each layout, outside any loop that does not change it.

    Attributes:
        source: The layout in which it is produced or passed in.
        held: The layout that the ops which follow it use. This differs from `source` only for an argument.
        itemsize: The bytes of one element.
        trips: How many times it is produced in one call.
        wanted: The layouts that its readers need, as an ordered set.
    """

    source: Choice
    held: Choice
    itemsize: int
    trips: float
    wanted: dict[Choice, None] = field(default_factory=dict)

    @property
    def targets(self) -> list[Choice]:
        """The choices that may need a reshard."""
        return [choice for choice in dict.fromkeys([self.held, *self.wanted]) if choice != self.source]

    def charge_each_reader(self, problem: Problem) -> None:
        """Charge every reader for its own reshard. That overestimates, but keeps each table to two variables."""
        for target in self.targets:
            problem.charge_reshard(
                self.source if target == self.held else self.held, target, self.itemsize, self.trips
            )

    def charge_each_layout(self, problem: Problem) -> None:
        """Charge once for readers that need the same layout. That is more exact, but needs larger tables."""
        targets = self.targets
        for i, target in enumerate(targets):
            problem.charge_reshard(
                self.source, target, self.itemsize, self.trips, targets[: min(i, MAX_SHARING_READERS)]
            )

    def paid(self, problem: Problem, costs: Costs) -> float:
        """Return what the reshards really cost, once the problem is solved."""
        source, layouts = problem.chosen(self.source), dict.fromkeys(map(problem.chosen, self.targets))
        return self.trips * sum(costs.resharding(source, layout, self.itemsize) for layout in layouts)
