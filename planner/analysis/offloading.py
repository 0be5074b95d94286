"""Finds the tensors that are stored in the host's memory."""

from planner.ir import ops
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor


def on_host(graph: Graph) -> set[Tensor]:
    """Return the tensors that take no memory on the device.

    An offloaded tensor stays on the host when it passes through a barrier, or is stacked or sliced by a scan. Any
    other op that reads it fetches it first.
    """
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
