"""Minimises a sum of cost tables over discrete variables, by variable elimination.

To eliminate a variable, add up the tables that mention it and keep its best value for each combination of the
other variables in them. That is exact, and it is fast as long as the tables link the variables almost like a tree.
Where such a sum would be too large, one variable is fixed greedily instead, and a local search improves the
result.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

# The variables that a table depends on, in increasing order. The table has a dimension for each.
Scope = tuple[int, ...]


def minimise(domains: Sequence[int], tables: Mapping[Scope, np.ndarray], limit: int = 200_000) -> list[int]:
    """Return a value for each variable. Variable i has `domains[i]` values, and ties go to the lower one.

    The result is exact unless an intermediate table would have more than `limit` entries.
    """
    remaining = _Tables(domains, tables)
    values = [0] * len(domains)
    queue = [(remaining.table_size(variable), variable) for variable in range(len(domains))]
    heapq.heapify(queue)
    done, choices, exact = set(), [], True
    while queue:
        table_size, variable = heapq.heappop(queue)
        if variable in done or table_size != remaining.table_size(variable):
            continue
        if table_size > limit:
            heapq.heappush(queue, (table_size, variable))
            variable = max(remaining.scope_of(variable), key=lambda other: len(remaining.scope_of(other)))
            neighbours, exact = remaining.scope_of(variable), False
            values[variable] = remaining.fix(variable)
        else:
            neighbours = remaining.scope_of(variable)
            choices.append((variable, *remaining.eliminate(variable)))
        done.add(variable)
        for other in neighbours:
            if other not in done:
                heapq.heappush(queue, (remaining.table_size(other), other))
    for variable, scope, best in reversed(choices):
        values[variable] = int(best[tuple(values[other] for other in scope)])
    return values if exact else _improve(values, _Tables(domains, tables))


class _Tables:
    """The tables that are left, and for each variable the scopes of those that mention it."""

    def __init__(self, domains: Sequence[int], tables: Mapping[Scope, np.ndarray]) -> None:
        self.domains = domains
        self.tables: dict[Scope, np.ndarray] = {}
        self.scopes: list[dict[Scope, None]] = [{} for _ in domains]
        for scope, table in tables.items():
            # Drop variables with only one value. Many of them would exceed NumPy's limit of 64 dimensions.
            choices = tuple(variable for variable in scope if domains[variable] > 1)
            self.add(choices, np.squeeze(table, tuple(i for i, each in enumerate(scope) if each not in choices)))

    def add(self, scope: Scope, table: np.ndarray) -> None:
        self.tables[scope] = self.tables.get(scope, 0.0) + table
        for variable in scope:
            self.scopes[variable][scope] = None

    def remove(self, variable: int) -> list[tuple[Scope, np.ndarray]]:
        removed = [(scope, self.tables.pop(scope)) for scope in self.scopes[variable]]
        for scope, _ in removed:
            for other in scope:
                del self.scopes[other][scope]
        return removed

    def scope_of(self, variable: int) -> Scope:
        """Return the variable and all those that share a table with it."""
        return tuple(sorted({variable, *(other for scope in self.scopes[variable] for other in scope)}))

    def table_size(self, variable: int) -> float:
        """Return the size of the table that eliminating the variable would need."""
        # A variable in this many tables is too expensive to eliminate, and even to measure after each change.
        if len(self.scopes[variable]) > 64:
            return math.inf
        return math.prod(self.domains[other] for other in self.scope_of(variable))

    def eliminate(self, variable: int) -> tuple[Scope, np.ndarray]:
        """Remove the variable. Return its neighbours, and its best value for each combination of theirs."""
        joint = self.scope_of(variable)
        total = np.zeros([self.domains[other] for other in joint])
        for scope, table in self.remove(variable):
            total += table.reshape([self.domains[other] if other in scope else 1 for other in joint])
        rest = tuple(other for other in joint if other != variable)
        self.add(rest, total.min(joint.index(variable)))
        return rest, total.argmin(joint.index(variable))

    def fix(self, variable: int) -> int:
        """Remove the variable by giving it the value that looks best on its own, and return that value."""
        removed = self.remove(variable)
        lower_bound = np.zeros(self.domains[variable])
        for scope, table in removed:
            lower_bound += table.min(tuple(i for i, other in enumerate(scope) if other != variable))
        value = int(lower_bound.argmin())
        for scope, table in removed:
            self.add(
                tuple(other for other in scope if other != variable), table.take(value, scope.index(variable))
            )
        return value


def _improve(values: list[int], remaining: _Tables, sweeps: int = 20) -> list[int]:
    """Change one variable at a time for as long as that lowers the cost."""
    for _ in range(sweeps):
        before = list(values)
        for variable, scopes in enumerate(remaining.scopes):
            cost = np.zeros(remaining.domains[variable])
            for scope in scopes:
                cost += remaining.tables[scope][tuple(slice(None) if v == variable else values[v] for v in scope)]
            if cost.min() < cost[values[variable]]:
                values[variable] = int(cost.argmin())
        if values == before:
            break
    return values
