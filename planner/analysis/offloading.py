"""Which tensors lie in the host's memory."""

from planner.ir import ops
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor


def on_host(graph: Graph) -> set[Tensor]:
    """What was offloaded stays there through barriers and as a scan's stacks. Any other reader fetches it."""
    found: set[Tensor] = set()

    def visit(graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op, ops.Offload) and op.to_host:
                found.add(op.output)
            elif isinstance(op, ops.Barrier):
                found.update(result for x, result in zip(op.inputs, op.outputs) if x in found)
            elif isinstance(op, ops.Scan):
                (body,), stacks = op.bodies, slice(op.carries, None)
                found.update(port for x, port in zip(op.inputs[stacks], body.inputs[stacks]) if x in found)
                visit(body)
                found.update(stack for y, stack in zip(body.outputs[stacks], op.outputs[stacks]) if y in found)
            else:
                for body in op.bodies:
                    visit(body)

    visit(graph)
    return found
