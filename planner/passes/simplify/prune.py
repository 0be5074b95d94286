"""Dead-code elimination, including inside loops and branches."""

from collections.abc import Iterable, Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def prune(graph: Graph, _: Context) -> Graph:
    """Removes the ops, loop carries and results of branches that nothing needs.

    Always exact: the graph keeps its inputs, its outputs and its effects.
    """
    return _pruned(graph)


def _pruned(graph: Graph) -> Graph:
    live, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        wanted = [i for i, tensor in enumerate(op.outputs) if tensor in live]
        if wanted or op.effectful:
            kept.append(_with_results(op, wanted))
            live.update(kept[-1].reads)
    return Graph(graph.inputs, tuple(reversed(kept)), graph.outputs)


def _pick(tensors: Sequence[Tensor], positions: Iterable[int]) -> tuple[Tensor, ...]:
    return tuple(tensors[i] for i in positions)


def _with_outputs(body: Graph, positions: Iterable[int]) -> Graph:
    """The body with only the outputs at these positions, and without the ops that only the others need."""
    return _pruned(Graph(body.inputs, body.ops, _pick(body.outputs, positions)))


def _read_inputs(body: Graph) -> set[int]:
    """The positions of the inputs that the body uses."""
    read = set(Graph((), body.ops, body.outputs).captures)
    return {i for i, tensor in enumerate(body.inputs) if tensor in read}


def _with_results(op: Op, wanted: list[int]) -> Op:
    """The op with only the `wanted` results, as far as it can drop the others."""
    if isinstance(op, ops.Cond):
        return op.but(outputs=_pick(op.outputs, wanted), bodies=tuple(_with_outputs(b, wanted) for b in op.bodies))
    if isinstance(op, ops.Barrier):
        return op.but(inputs=_pick(op.inputs, wanted), outputs=_pick(op.outputs, wanted))
    if not isinstance(op, ops.Loop):
        return op
    *tests, step = op.bodies
    tests = [_pruned(test) for test in tests]
    carries = op.carries
    results = set(wanted).union(*map(_read_inputs, tests))
    # A carry that the body reads must be carried on, which may need further carries.
    while True:
        body = _with_outputs(step, sorted(results))
        read = _read_inputs(body)
        if not (more := {i for i in read if i < carries} - results):
            break
        results |= more
    carried = {i for i in results if i < carries}
    inputs = sorted(carried | read)
    return op.but(
        inputs=_pick(op.inputs, inputs),
        outputs=_pick(op.outputs, sorted(results)),
        bodies=tuple(Graph(_pick(b.inputs, inputs), b.ops, b.outputs) for b in (*tests, body)),
        carries=len(carried),
    )
