"""Explains where each tensor's layout came from.

The solver chooses all layouts at once, so it has no reason to give for any one of them, and reasons are worked out
afterwards. An op that moves no data *ties* the layouts of its tensors together. Some ops *demand* a layout, as an
annotation or an FFT does. Each tensor is explained by the strongest demand on any tensor that it is tied to, and
among equally strong demands by the nearest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from planner.ir import ops
from planner.ir.dims import Derived, Pinned
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.strays import StrayExchange, StrayRoute
from planner.sharding.scale import Scale

# The kinds of demand, the strongest first.
ANNOTATION, DEMAND, ALIGNMENT, BOUNDARY, CHOICE = range(5)
SMALL = "it is small, so every device holds all of it"


def reasons(graph: Graph, scale: Scale, arguments: Sequence[str], results: Sequence[str]) -> dict[Tensor, str]:
    """Returns the reason for the layout of every tensor in `graph`, given the names of its inputs and results."""
    steps = list(dict.fromkeys(op for op, _ in graph.walk()))
    tied: dict[Tensor, list[Tensor]] = defaultdict(list)
    seeds: dict[int, dict[Tensor, str]] = defaultdict(dict)
    for op in steps:
        for a, b in _ties(op):
            if set(a.layout.axes) == set(b.layout.axes) and (a.layout.axes or not _small(scale, a, b)):
                tied[a].append(b)
                tied[b].append(a)
        for strength, tensors, reason in _demands(op):
            for tensor in tensors:
                if strength == ANNOTATION or tensor.layout.axes or not _small(scale, tensor):
                    seeds[strength].setdefault(tensor, reason)
    for tensor, name in zip((*graph.inputs, *graph.outputs), (*arguments, *results)):
        if tensor.layout.axes or not _small(scale, tensor):
            seeds[BOUNDARY].setdefault(tensor, f"the layout of {name} outside the program")
    found: dict[Tensor, str] = {}
    for strength in sorted(seeds):
        queue = [tensor for tensor in seeds[strength] if tensor not in found]
        found |= {tensor: seeds[strength][tensor] for tensor in queue}
        for tensor in queue:
            for other in tied.get(tensor, ()):
                if other not in found:
                    found[other] = found[tensor]
                    queue.append(other)
    for op in reversed(steps):
        if is_reshard(op) and op.inputs[0] not in found and op.inputs[0].layout.axes:
            found[op.inputs[0]] = f"a stop on the way to layout {op.output.layout}"
    usual = "the cheapest layout that the planner found"
    found |= {
        t: "each device lists its own strays"
        for op in steps
        if isinstance(op, StrayRoute)
        for t in (*op.inputs, *op.outputs)
    }
    return {t: found.get(t) or (SMALL if _small(scale, t) else usual) for t in graph.tensors()}


def is_reshard(op: Op) -> bool:
    """Returns whether the planner added the op only to give one tensor another layout, whatever its class."""
    if (
        not op.is_auxiliary
        or op.bodies
        or isinstance(op, ops.HaloExchange)
        or not len(op.inputs) == len(op.outputs) == 1
    ):
        return False
    return op.inputs[0].shape == op.output.shape and op.inputs[0].layout != op.output.layout


def _small(scale: Scale, *tensors: Tensor) -> bool:
    return any(scale.is_small(tensor.size) for tensor in tensors)


def _ties(op: Op) -> Iterable[tuple[Tensor, Tensor]]:
    """Returns the pairs of tensors whose layouts the op keeps aligned."""
    if is_reshard(op) or isinstance(op, Launch | StrayRoute):
        return ()
    if isinstance(op, StrayExchange):
        return zip(op.inputs[op.route_arrays :], op.outputs)
    if op.bodies:
        entering = (pair for body in op.bodies for pair in zip(op.inputs, body.inputs))
        return [*entering, *zip(op.bodies[-1].outputs, op.outputs)]
    if isinstance(op, ops.Barrier):
        return zip(op.inputs, op.outputs)
    if isinstance(op, ops.Indexing) and not op.einsum:
        grid, *rows = op.inputs
        if isinstance(op, ops.Put):
            return [(grid, op.output), *((tensor, rows[-1]) for tensor in rows)]
        return ((tensor, op.output) for tensor in rows)
    return ((a, b) for a in op.inputs for b in op.outputs)


def _demands(op: Op) -> Iterator[tuple[int, Sequence[Tensor], str]]:
    """Yields the op's demands. Each has a strength, the tensors that it applies to, and the reason in words."""
    tensors = (*op.inputs, *op.outputs)
    if op.bodies or isinstance(op, ops.Constant | ops.Barrier | StrayRoute | StrayExchange):
        return
    if isinstance(op, ops.Annotation):
        yield ANNOTATION, tensors, f"the annotation at {op.source}"
    elif isinstance(op.dims(), Pinned | Derived):
        yield DEMAND, tensors, f"{op.name} at {op.source} declares it"
    elif isinstance(op, ops.Fft):
        yield DEMAND, tensors, f"{op.name} at {op.source} needs dimensions {list(op.axes)} whole"
    elif op.implementation == "replicated":
        yield (CHOICE if op.can_split else DEMAND), tensors, f"{op.name} at {op.source} runs on whole operands"
    elif op.implementation == "routed":
        yield ALIGNMENT, tensors, f"{op.name} at {op.source} works near each device's block of the grid"
    elif not is_reshard(op):
        yield CHOICE, op.outputs, f"the cheapest layout for {op.name} at {op.source}"
    elif op.inputs[0].layout.partial:
        yield CHOICE, op.outputs, f"it combines the devices' partial results of {op.source}"
