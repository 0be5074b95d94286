"""Minimises a sum of cost tables over discrete variables.

Variable elimination is exact, and quick while the graph of shared tables is nearly a tree. Where a
table would outgrow `limit`, a variable is fixed greedily instead and local search mends the result.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

Scope = tuple[int, ...]


def minimise(domains: Sequence[int], tables: Mapping[Scope, np.ndarray], limit: int = 200_000) -> list[int]:
    """Each scope lists its variables in rising order, as the dimensions of its table. Ties go to 0."""
    pool = _Pool(domains, tables)
    values = [0] * len(domains)
    queue = [(pool.weight(variable), variable) for variable in range(len(domains))]
    heapq.heapify(queue)
    done, choices, exact = set(), [], True
    while queue:
        weight, variable = heapq.heappop(queue)
        if variable in done or weight != pool.weight(variable):
            continue
        if weight > limit:
            heapq.heappush(queue, (weight, variable))
            variable = max(pool.scope_of(variable), key=lambda other: len(pool.scope_of(other)))
            neighbours, exact = pool.scope_of(variable), False
            values[variable] = pool.fix(variable)
        else:
            neighbours = pool.scope_of(variable)
            choices.append((variable, *pool.eliminate(variable)))
        done.add(variable)
        for other in neighbours:
            if other not in done:
                heapq.heappush(queue, (pool.weight(other), other))
    for variable, scope, best in reversed(choices):
        values[variable] = int(best[tuple(values[other] for other in scope)])
    return values if exact else _improve(values, _Pool(domains, tables))


class _Pool:
    def __init__(self, domains: Sequence[int], tables: Mapping[Scope, np.ndarray]) -> None:
        self.domains = domains
        self.tables: dict[Scope, np.ndarray] = {}
        self.scopes: list[dict[Scope, None]] = [{} for _ in domains]
        for scope, table in tables.items():
            # A variable with one value is no choice. Left in, many of them would pass NumPy's 64 dimensions.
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
        return tuple(sorted({variable, *(other for scope in self.scopes[variable] for other in scope)}))

    def weight(self, variable: int) -> float:
        if len(self.scopes[variable]) > 64:  # a hub: too dear to measure at each change, and to eliminate
            return math.inf
        return math.prod(self.domains[other] for other in self.scope_of(variable))

    def eliminate(self, variable: int) -> tuple[Scope, np.ndarray]:
        joint = self.scope_of(variable)
        total = np.zeros([self.domains[other] for other in joint])
        for scope, table in self.remove(variable):
            total += table.reshape([self.domains[other] if other in scope else 1 for other in joint])
        rest = tuple(other for other in joint if other != variable)
        self.add(rest, total.min(joint.index(variable)))
        return rest, total.argmin(joint.index(variable))

    def fix(self, variable: int) -> int:
        removed = self.remove(variable)
        hope = np.zeros(self.domains[variable])
        for scope, table in removed:
            hope += table.min(tuple(i for i, other in enumerate(scope) if other != variable))
        value = int(hope.argmin())
        for scope, table in removed:
            self.add(
                tuple(other for other in scope if other != variable), table.take(value, scope.index(variable))
            )
        return value


def _improve(values: list[int], pool: _Pool, sweeps: int = 20) -> list[int]:
    for _ in range(sweeps):
        before = list(values)
        for variable, scopes in enumerate(pool.scopes):
            cost = np.zeros(pool.domains[variable])
            for scope in scopes:
                cost += pool.tables[scope][tuple(slice(None) if v == variable else values[v] for v in scope)]
            if cost.min() < cost[values[variable]]:
                values[variable] = int(cost.argmin())
        if values == before:
            break
    return values
