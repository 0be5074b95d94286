"""Warns of annotations that are legal but wasteful: they are mostly padding, or force a reshard inside a loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source
from planner.sharding.scale import Scale
from planner.words import in_bytes

# Blaming one line takes one more run of the planner. With more lines than this, they are only blamed together.
MAX_LINES = 8


def padding(traced: Graph) -> Iterator[Finding]:
    """Yield a warning for each annotation that makes more than a third of what the devices hold padding."""
    for op, _ in traced.walk():
        if not isinstance(op, ops.Annotation):
            continue
        tensor, layout = op.output, op.layout
        held = layout.local_size * layout.mesh.parts(layout.axes)
        if 2 * held > 3 * tensor.size:
            split = max(layout.splits, key=lambda s: -s.size % layout.mesh.parts(s.axes) / s.size)
            parts = layout.mesh.parts(split.axes)
            message = (
                f"{op.name} cuts dimension {split.dim} of {tensor}, of size {split.size}, into {parts} blocks of "
                f"{layout.local_shape[split.dim]}: {1 - tensor.size / held:.0%} of what the devices hold, "
                f"{in_bytes((held - tensor.size) * tensor.dtype.itemsize)} in all, is padding."
            )
            remedy = f"Split a longer dimension, or make this one a multiple of {parts}."
            yield Finding("warning", "mostly-padding", op.source, message, remedy)


def forced_reshards(
    traced: Graph, planned: Graph, scale: Scale, replan: Callable[[Graph], Graph]
) -> Iterator[Finding]:
    """Yield a warning for each annotation that forces a reshard in every iteration of a loop.

    To find out what an annotation forces, the program is planned again without it.
    """
    suspects: dict[Source, tuple[ops.Annotation, int]] = {}
    for op, trips in traced.walk():
        if trips > 1 and isinstance(op, ops.Annotation) and not scale.is_small(op.output.size):
            suspects.setdefault(op.source, (op, trips))
    if not suspects or not (total := _resharded_in_loops(planned)):
        return

    def saving(lines: list[Source]) -> int:
        """Return the bytes that are no longer sent without these lines. A tiny saving is only less padding."""
        saved = total - _resharded_in_loops(replan(_without(traced, lines)))
        least = min(op.output.nbytes * trips for op, trips in map(suspects.__getitem__, lines))
        return saved if 2 * saved * suspects[lines[0]][0].layout.mesh.size >= least else 0

    if not (joint := saving(list(suspects))):
        return
    blamed = {line: saving([line]) for line in suspects} if 1 < len(suspects) <= MAX_LINES else {}
    alone = any(blamed.values())
    for line, (op, trips) in suspects.items():
        if saved := blamed[line] if alone else joint:
            subject = (
                op.name if alone or len(suspects) == 1 else f"{op.name}, with the other annotations in loops,"
            )
            message = (
                f"{subject} forces a reshard of {op.output} in a loop of {trips} iterations: each device moves "
                f"{in_bytes(saved // trips)} more in each iteration, {in_bytes(saved)} a call."
            )
            remedy = "Annotate before or after the loop, or use the layout that the loop's other ops need."
            yield Finding("warning", "reshard-in-loop", line, message, remedy)


def _resharded_in_loops(graph: Graph) -> int:
    """Return the bytes that reshards inside loops deliver to one device in one call."""
    steps = ((op, trips) for op, trips in graph.walk() if trips > 1 and isinstance(op, ops.Reshard))
    return sum(trips * each.size for op, trips in steps for each in op.traffic)


def _without(graph: Graph, lines: Container[Source]) -> Graph:
    """Return the graph with the annotations on these lines replaced by plain copies."""

    def freed(op: Op) -> Op:
        if isinstance(op, ops.Annotation) and op.source in lines:
            return ops.Copy(inputs=op.inputs, outputs=op.outputs, name=op.name, source=op.source)
        return op.but(bodies=tuple(_without(body, lines) for body in op.bodies))

    return Graph(graph.inputs, tuple(map(freed, graph.ops)), graph.outputs)
