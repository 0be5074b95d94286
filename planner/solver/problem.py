"""Layout decisions and the costs that tie them together."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.comm.costs import Costs
from planner.sharding.layout import Layout
from planner.solver.elimination import Scope, minimise

# Breaks ties towards the first option, which is the usual layout.
NUDGE = 1e-4
# The most entries in a table that says which readers of a tensor want the same layout.
SHARING_ENTRIES = 20_000


@dataclass(eq=False)
class Options:
    """A layout for each value of a variable. Equal options are one object, so tables can be shared."""

    layouts: tuple[Layout, ...]


class Choice(NamedTuple):
    variable: int
    options: Options


class Problem:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._domains: list[int] = []
        self._tables: dict[Scope, np.ndarray] = {}
        self._flows: dict[Scope, np.ndarray] = {}
        self._options: dict[tuple[Layout, ...], Options] = {}
        self._shared: dict[Hashable, np.ndarray] = {}
        self.values: list[int] = []

    def emptied(self) -> Problem:
        """A new problem that keeps this one's options and priced pairs of layouts."""
        problem = Problem(self._costs)
        problem._options, problem._shared = self._options, self._shared
        return problem

    def options(self, layouts: Iterable[Layout]) -> Options:
        key = tuple(layouts)
        return self._options.setdefault(key, Options(key))

    def variable(self, size: int, stake: float) -> int:
        self._domains.append(size)
        self.charge(len(self._domains) - 1, NUDGE * stake * np.arange(size))
        return len(self._domains) - 1

    def choice(self, layouts: Iterable[Layout], itemsize: int, trips: float) -> Choice:
        """A free choice of layout for a tensor, which pays for holding it."""
        options = self.options(dict.fromkeys(layouts))
        if (key := ("holding", options, itemsize)) not in self._shared:
            self._shared[key] = np.array([self._costs.holding(layout, itemsize) for layout in options.layouts])
        variable = self.variable(len(options.layouts), self._shared[key].min())
        self.charge(variable, trips * self._shared[key])
        return Choice(variable, options)

    def charge(self, variable: int, costs: np.ndarray) -> None:
        self._tables[variable,] = self._tables.get((variable,), 0.0) + costs

    def charge_pairs(
        self, a: Choice, b: Choice, key: Hashable, cost: Callable[[Layout, Layout], float], trips: float
    ) -> None:
        """Charge `cost` for each pair of layouts; `key` names that function."""
        scope = _scope([a, b])
        self._tables[scope] = self._tables.get(scope, 0.0) + trips * self._pairs(a, b, key, cost, scope)

    def _pairs(
        self, a: Choice, b: Choice, key: Hashable, cost: Callable[[Layout, Layout], float], scope: Scope
    ) -> np.ndarray:
        """The table of `cost`, with a dimension for each variable of `scope`."""
        same = a.variable == b.variable
        if (key := (key, a.options, b.options, same)) not in self._shared:
            if same:
                self._shared[key] = np.array(list(map(cost, a.options.layouts, b.options.layouts)))
            else:
                self._shared[key] = np.array([[cost(x, y) for y in b.options.layouts] for x in a.options.layouts])
        table = self._shared[key] if a.variable <= b.variable else self._shared[key].T
        return table.reshape([self._domains[v] if v in (a.variable, b.variable) else 1 for v in scope])

    def flow(
        self, source: Choice, target: Choice, itemsize: int, trips: float, paid: Sequence[Choice] = ()
    ) -> None:
        """Charge a reshard, unless one of `paid` has the target's layout; as many count as fit in a table."""
        if source == target:
            return
        scope = _scope([source, target])
        sharers: list[Choice] = []
        for other in paid:
            wider = _scope([source, target, *sharers, other])
            if math.prod(self._domains[variable] for variable in wider) <= SHARING_ENTRIES:
                scope, sharers = wider, [*sharers, other]
        table = trips * self._pairs(
            source, target, itemsize, lambda a, b: self._costs.resharding(a, b, itemsize), scope
        )
        for other in sharers:
            table = table * self._pairs(other, target, "differs", operator.ne, scope)
        self._flows[scope] = self._flows.get(scope, 0.0) + table

    def solve(self) -> float:
        """Sets `values`, and returns their cost without the flows, which may be estimates."""
        flows = {scope: table + self._tables.get(scope, 0.0) for scope, table in self._flows.items()}
        self.values = minimise(self._domains, self._tables | flows)
        return sum(table[tuple(self.values[v] for v in scope)] for scope, table in self._tables.items())

    def chosen(self, choice: Choice) -> Layout:
        return choice.options.layouts[self.values[choice.variable]]


def _scope(choices: Iterable[Choice]) -> Scope:
    return tuple(sorted({choice.variable for choice in choices}))
