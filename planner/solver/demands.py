"""The layouts in which tensors are wanted, and the reshards that this costs."""

from __future__ import annotations

from dataclasses import dataclass, field

from planner.comm.costs import Costs
from planner.solver.problem import Choice, Problem

# A reader's reshard is free if one of this many earlier readers wants the same layout.
SHARERS = 8


@dataclass
class Demand:
    """One tensor, which comes as `source` and is `held` by the ops that follow it; they differ for arguments.

    A reshard is made once for each layout, outside the loops that do not change the tensor: `trips` times.
    """

    source: Choice
    held: Choice
    itemsize: int
    trips: float
    wanted: dict[Choice, None] = field(default_factory=dict)

    @property
    def targets(self) -> list[Choice]:
        return [choice for choice in dict.fromkeys([self.held, *self.wanted]) if choice != self.source]

    def charge_each_reader(self, problem: Problem) -> None:
        """An estimate in which no table has more than two variables."""
        for target in self.targets:
            problem.flow(self.source if target == self.held else self.held, target, self.itemsize, self.trips)

    def charge_each_layout(self, problem: Problem) -> None:
        targets = self.targets
        for i, target in enumerate(targets):
            problem.flow(self.source, target, self.itemsize, self.trips, targets[: min(i, SHARERS)])

    def paid(self, problem: Problem, costs: Costs) -> float:
        """What the reshards of a solved problem really cost."""
        source, layouts = problem.chosen(self.source), dict.fromkeys(map(problem.chosen, self.targets))
        return self.trips * sum(costs.resharding(source, layout, self.itemsize) for layout in layouts)
