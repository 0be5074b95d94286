"""How each kind of op is split. `base.py` has the interface, and importing the other modules registers them."""

from planner.solver.strategies import control, declared, einsum, fft, indexing, nests, shapes, sorting  # noqa: F401
from planner.solver.strategies.base import ListedStrategy, Strategy, add_graph, strategy_of

__all__ = ["ListedStrategy", "Strategy", "add_graph", "strategy_of"]
