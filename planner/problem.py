"""Layout decisions and the costs that tie them together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.costs import Costs
from planner.elimination import Scope, minimise
from planner.layout import Layout

# Breaks ties towards the first option, which is the usual layout.
NUDGE = 1e-4


@dataclass(eq=False)
class Menu:
    """A layout for each value of a variable. Equal menus are one object, so tables can be shared."""

    layouts: tuple[Layout, ...]


class Choice(NamedTuple):
    variable: int
    menu: Menu


class Problem:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._domains: list[int] = []
        self._tables: dict[Scope, np.ndarray] = {}
        self._menus: dict[tuple[Layout, ...], Menu] = {}
        self._shared: dict[Hashable, np.ndarray] = {}
        self.values: list[int] = []

    def menu(self, layouts: Iterable[Layout]) -> Menu:
        key = tuple(layouts)
        return self._menus.setdefault(key, Menu(key))

    def variable(self, size: int, stake: float) -> int:
        self._domains.append(size)
        self.charge(len(self._domains) - 1, NUDGE * stake * np.arange(size))
        return len(self._domains) - 1

    def choice(self, layouts: Iterable[Layout], itemsize: int, trips: float) -> Choice:
        """A free choice of layout for a tensor, which pays for holding it."""
        menu = self.menu(dict.fromkeys(layouts))
        if (key := ("holding", menu, itemsize)) not in self._shared:
            self._shared[key] = np.array([self._costs.holding(layout, itemsize) for layout in menu.layouts])
        variable = self.variable(len(menu.layouts), self._shared[key].min())
        self.charge(variable, trips * self._shared[key])
        return Choice(variable, menu)

    def charge(self, variable: int, costs: np.ndarray) -> None:
        self._tables[variable,] = self._tables.get((variable,), 0.0) + costs

    def tie(
        self, a: Choice, b: Choice, key: Hashable, cost: Callable[[Layout, Layout], float], trips: float
    ) -> None:
        """Charge `cost` for each pair of layouts; `key` names that function."""
        same = a.variable == b.variable
        if (key := (key, a.menu, b.menu, same)) not in self._shared:
            if same:
                self._shared[key] = np.array(list(map(cost, a.menu.layouts, b.menu.layouts)))
            else:
                self._shared[key] = np.array([[cost(x, y) for y in b.menu.layouts] for x in a.menu.layouts])
        table = trips * self._shared[key]
        scope = tuple(sorted({a.variable, b.variable}))
        self._tables[scope] = self._tables.get(scope, 0.0) + (table if a.variable <= b.variable else table.T)

    def flow(self, source: Choice, target: Choice, itemsize: int, trips: float) -> None:
        if source != target:
            self.tie(source, target, itemsize, lambda a, b: self._costs.resharding(a, b, itemsize), trips)

    def solve(self) -> None:
        self.values = minimise(self._domains, self._tables)

    def chosen(self, choice: Choice) -> Layout:
        return choice.menu.layouts[self.values[choice.variable]]
