"""How each kind of op is split between devices. `base.py` has the interface; importing the others registers them."""

from planner.solver.strategies import control, declared, einsum, fft, indexing, shapes  # noqa: F401
from planner.solver.strategies.base import ListedStrategy, Strategy, add_graph, strategy_of

__all__ = ["ListedStrategy", "Strategy", "add_graph", "strategy_of"]
