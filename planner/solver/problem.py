"""The optimisation problem: discrete variables that choose layouts, and tables of costs over those variables."""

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

# Each later option costs this share more, so that a tie goes to the first, which is the usual layout.
TIE_BREAK = 1e-4
# The largest table that may be used to find out which readers of a tensor need the same layout.
SHARING_ENTRIES = 20_000


@dataclass(eq=False)
class Options:
    """A layout for each value of a variable. Equal options are the same object, so their tables can be cached."""

    layouts: tuple[Layout, ...]


class Choice(NamedTuple):
    """A tensor's layout, as a function of one variable. Many tensors may depend on the same variable.

    Attributes:
        variable: The number of the variable.
        options: The layout for each of its values.
    """

    variable: int
    options: Options


class Problem:
    """A sum of cost tables to be minimised.

    Attributes:
        values: After `solve`, the value of each variable.
    """

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._domains: list[int] = []
        self._tables: dict[Scope, np.ndarray] = {}
        self._reshard_tables: dict[Scope, np.ndarray] = {}
        self._options: dict[tuple[Layout, ...], Options] = {}
        self._price_cache: dict[Hashable, np.ndarray] = {}
        self.values: list[int] = []

    def emptied(self) -> Problem:
        """Return a problem with no variables that shares this one's options and cached prices."""
        problem = Problem(self._costs)
        problem._options, problem._price_cache = self._options, self._price_cache
        return problem

    def options(self, layouts: Iterable[Layout]) -> Options:
        """Return the one `Options` object for these layouts."""
        key = tuple(layouts)
        return self._options.setdefault(key, Options(key))

    def variable(self, size: int, typical_cost: float) -> int:
        """Add a variable with `size` values, and return its number. `typical_cost` scales the tie break."""
        self._domains.append(size)
        self.charge(len(self._domains) - 1, TIE_BREAK * typical_cost * np.arange(size))
        return len(self._domains) - 1

    def choice(self, layouts: Iterable[Layout], itemsize: int, trips: float) -> Choice:
        """Add a variable that chooses among these layouts for a tensor, and charge for holding the tensor."""
        options = self.options(dict.fromkeys(layouts))
        if (key := ("holding", options, itemsize)) not in self._price_cache:
            self._price_cache[key] = np.array(
                [self._costs.holding(layout, itemsize) for layout in options.layouts]
            )
        variable = self.variable(len(options.layouts), self._price_cache[key].min())
        self.charge(variable, trips * self._price_cache[key])
        return Choice(variable, options)

    def charge(self, variable: int, costs: np.ndarray) -> None:
        """Add a cost for each value of a variable."""
        self._tables[variable,] = self._tables.get((variable,), 0.0) + costs

    def charge_pairs(
        self, a: Choice, b: Choice, key: Hashable, cost: Callable[[Layout, Layout], float], trips: float
    ) -> None:
        """Charge `cost` for each pair of layouts of `a` and `b`. Tables are cached under the function's `key`."""
        scope = _scope([a, b])
        self._tables[scope] = self._tables.get(scope, 0.0) + trips * self._pairs(a, b, key, cost, scope)

    def _pairs(
        self, a: Choice, b: Choice, key: Hashable, cost: Callable[[Layout, Layout], float], scope: Scope
    ) -> np.ndarray:
        """Return the table of `cost`, shaped to have a dimension for each variable of `scope`."""
        same = a.variable == b.variable
        if (key := (key, a.options, b.options, same)) not in self._price_cache:
            if same:
                self._price_cache[key] = np.array(list(map(cost, a.options.layouts, b.options.layouts)))
            else:
                self._price_cache[key] = np.array(
                    [[cost(x, y) for y in b.options.layouts] for x in a.options.layouts]
                )
        table = self._price_cache[key] if a.variable <= b.variable else self._price_cache[key].T
        return table.reshape([self._domains[v] if v in (a.variable, b.variable) else 1 for v in scope])

    def charge_reshard(
        self, source: Choice, target: Choice, itemsize: int, trips: float, paid: Sequence[Choice] = ()
    ) -> None:
        """Charge for a reshard, unless one of the choices that have been `paid` for has the same layout as
        `target`.

        Only as many of those are considered as fit in a table of `SHARING_ENTRIES`.
        """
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
        self._reshard_tables[scope] = self._reshard_tables.get(scope, 0.0) + table

    def solve(self) -> float:
        """Set `values`, and return their cost without the reshards, whose charges may be only estimates."""
        reshards = {scope: table + self._tables.get(scope, 0.0) for scope, table in self._reshard_tables.items()}
        self.values = minimise(self._domains, self._tables | reshards)
        return sum(table[tuple(self.values[v] for v in scope)] for scope, table in self._tables.items())

    def chosen(self, choice: Choice) -> Layout:
        """Return the layout that the solution gives to this choice."""
        return choice.options.layouts[self.values[choice.variable]]


def _scope(choices: Iterable[Choice]) -> Scope:
    return tuple(sorted({choice.variable for choice in choices}))
