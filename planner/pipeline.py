"""graph ─passes→ graph ─solve→ layouts ─rewrite→ ─regions→ ─validate→ the graph that is printed and emitted."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planner.analysis.validate import validate
from planner.comm.costs import Costs
from planner.ir import ops
from planner.ir.graph import Graph
from planner.lower.order import AFTER_LAYOUTS
from planner.lower.reshards import rewrite
from planner.passes import order
from planner.passes.rewriting import Context
from planner.sharding.layout import Layout
from planner.sharding.target import Target
from planner.solver.candidates import Candidates, scale_of
from planner.solver.solve import solve

# Under a tight memory limit, a byte that is held counts so many times as much.
LEAN = 16
PASSES = {each.name: each for each in (*order.BEFORE_LAYOUTS, *AFTER_LAYOUTS)}


class Optimised(NamedTuple):
    """The graph's inputs are the program's arguments, then its large `constants`."""

    graph: Graph
    constants: list[Any]
    context: Context


class Partition(NamedTuple):
    """Every tensor has a layout, and all traffic is ops. `cost` is what the solver minimised."""

    graph: Graph
    cost: float


def checked_names(names: Iterable[str]) -> frozenset[str]:
    optional = [name for name, each in PASSES.items() if not each.is_required]
    if unknown := [name for name in names if name not in optional]:
        raise ValueError(
            f"AUTOPM_SKIP_PASSES names {unknown[0]!r}. The passes that can be skipped are {', '.join(optional)}."
        )
    return frozenset(names)


def optimise(graph: Graph, context: Context, skipped: Collection[str] = ()) -> Optimised:
    graph = order.run(order.BEFORE_LAYOUTS, graph, context, skipped)
    large = {op.output: op.value for op in graph.ops if isinstance(op, ops.LargeConstant)}
    steps = tuple(op for op in graph.ops if not isinstance(op, ops.LargeConstant))
    graph = Graph((*graph.inputs, *large), steps, graph.outputs)
    return Optimised(graph, list(large.values()), replace(context, scale=scale_of(graph, context.scale.largest)))


def partition(
    graph: Graph,
    context: Context,
    target: Target,
    arguments: Sequence[Layout | None],
    results: Sequence[Layout | None],
    skipped: Collection[str] = (),
) -> Partition:
    """`arguments` and `results` dictate boundary layouts where they are not `None`."""
    candidates = Candidates(graph, target.mesh, context.scale, target.real_space)
    costs = Costs(target.mesh, context.scale)
    if context.memory_policy.is_lean:
        costs, target = replace(costs, waste=LEAN * costs.waste), replace(target, reach=0.0)
    solution = solve(graph, candidates, costs, target, arguments, results)
    placed = order.run(AFTER_LAYOUTS, rewrite(graph, solution, candidates), context, skipped)
    validate(placed)
    return Partition(placed, float(solution.cost))
