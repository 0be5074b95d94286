"""The planner's stages, in order.

    graph ─passes→ graph ─solve→ layouts ─lower→ plan

`optimise` runs the passes, which need no layouts. `partition` chooses the layouts and lowers the graph to the one
that is printed and emitted.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planner.analysis.validate import validate
from planner.comm.costs import Costs
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.lower.order import AFTER_LAYOUTS
from planner.lower.reshards import rewrite
from planner.passes import order
from planner.passes.rewriting import Context
from planner.sharding.layout import Layout
from planner.sharding.scale import Scale
from planner.sharding.target import Target
from planner.solver.candidates import Candidates, scale_of
from planner.solver.solve import solve

# Under a lean memory policy, the solver weighs memory this many times as heavily as usual.
LEAN_MEMORY_WEIGHT = 16
PASSES = {each.name: each for each in (*order.BEFORE_LAYOUTS, *AFTER_LAYOUTS)}


class Optimised(NamedTuple):
    """A graph after the passes.

    Attributes:
        graph: The graph. Its inputs are the program's arguments, followed by its large constants.
        constants: The values of those constants.
        context: The passes' context, with a scale that reflects the new graph's sizes.
    """

    graph: Graph
    constants: list[Any]
    context: Context


class Partition(NamedTuple):
    """A lowered graph.

    Attributes:
        graph: The graph. Every tensor has a layout, and all communication is explicit.
        cost: The cost that the solver minimised.
    """

    graph: Graph
    cost: float


def checked_names(names: Iterable[str]) -> frozenset[str]:
    """The names of passes to skip, as a set. Raises `ValueError` if one is unknown or cannot be skipped."""
    optional = [name for name, each in PASSES.items() if not each.is_required]
    if unknown := [name for name in names if name not in optional]:
        raise ValueError(
            f"AUTOPM_SKIP_PASSES names {unknown[0]!r}. The passes that can be skipped are {', '.join(optional)}."
        )
    return frozenset(names)


def optimise(graph: Graph, context: Context, skipped: Collection[str] = ()) -> Optimised:
    """Runs the passes that need no layouts, and turns large constants into inputs so that they can be sharded."""
    graph = order.run(order.BEFORE_LAYOUTS, graph, context, skipped)
    scale = scale_of(graph, context.scale.largest)
    if scale.largest < context.scale.largest:
        graph = _rejudged(graph, scale)
    large = {op.output: op.value for op in graph.ops if isinstance(op, ops.LargeConstant)}
    steps = tuple(op for op in graph.ops if not isinstance(op, ops.LargeConstant))
    graph = Graph((*graph.inputs, *large), steps, graph.outputs)
    return Optimised(graph, list(large.values()), replace(context, scale=scale))


def _rejudged(graph: Graph, scale: Scale) -> Graph:
    """Lets constants and tables be split that were small only beside tensors which have since been fused away."""

    def rejudged(op: Op) -> Op:
        if isinstance(op, ops.Constant) and scale.is_large(op.output.size):
            return op.recast(ops.LargeConstant)
        if isinstance(op, ops.Lookup) and scale.is_large(op.inputs[0].size):
            return op.recast(ops.Take)
        return op.but(bodies=tuple(_rejudged(body, scale) for body in op.bodies)) if op.bodies else op

    return Graph(graph.inputs, tuple(map(rejudged, graph.ops)), graph.outputs)


def partition(
    graph: Graph,
    context: Context,
    target: Target,
    arguments: Sequence[Layout | None],
    results: Sequence[Layout | None],
    skipped: Collection[str] = (),
) -> Partition:
    """Chooses layouts for an optimised graph, inserts the reshards between them, and runs the lowering passes.

    `arguments` and `results` fix the layouts of the graph's inputs and outputs. Where they have `None`, the solver
    chooses.
    """
    candidates = Candidates(graph, target.mesh, context.scale, target.real_space)
    costs = Costs(target.mesh, context.scale)
    if context.memory_policy.is_lean:
        costs, target = replace(costs, waste=LEAN_MEMORY_WEIGHT * costs.waste), replace(target, reach=0.0)
    solution = solve(graph, candidates, costs, target, arguments, results)
    lowered = order.run(AFTER_LAYOUTS, rewrite(graph, solution, candidates), context, skipped)
    validate(lowered, target.pads_results)
    return Partition(lowered, float(solution.cost))
