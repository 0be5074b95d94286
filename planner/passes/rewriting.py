"""What a pass is, and how a rule for one op becomes a pass over a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from planner.ir.builder import AnOp, Builder, Place, Rule
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.support import KernelSupport
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale
from planner.words import counted


class Delegate(NamedTuple):
    """jaxDecomp's `backend`, and what keeps it from doing any transform, if anything does."""

    backend: str
    obstacle: str = ""


@dataclass(frozen=True)
class MemoryPolicy:
    """What is given up for memory.

    If it `recomputes`, a gradient makes its residuals again, though it `keeps_grids` at first. It stores each
    step's state, or only as many as there are `slots`. If it `is_lean`, nothing is hoisted, shared or overlapped.
    """

    recomputes: bool = False
    keeps_grids: bool = False
    slots: int | None = None
    is_lean: bool = False

    @property
    def recomputes_steps(self) -> bool:
        return self.recomputes and not self.keeps_grids

    def __str__(self) -> str:
        stored = "each one's start" if self.slots is None else counted(self.slots, "checkpoint")
        done = {
            "does the work on particles again": self.recomputes and self.keeps_grids,
            f"does steps again from {stored}": self.recomputes_steps,
            "runs transforms in turn, with thin halos": self.is_lean,
        }
        return ", and ".join(text for text, applies in done.items() if applies)


@dataclass(frozen=True)
class Context:
    """What a pass may know beside the graph. The `canonicalizers` rules see every op that it adds or changes.

    `kernel_support` says what generated kernels can compute; it is `None` if XLA runs all regions.
    """

    scale: Scale
    mesh: ProcessMesh
    delegate: Delegate | None = None
    kernel_support: KernelSupport | None = None
    max_tile: int = 4096
    merges_constants: bool = False
    memory_policy: MemoryPolicy = field(default_factory=MemoryPolicy)
    canonicalizers: tuple[Rule, ...] = ()


@dataclass(frozen=True)
class Pass:
    """A function from graph to graph. One that `is_required` cannot be switched off.

    The `rule` of a canonicalizers pass also applies to whatever later passes add.
    """

    name: str
    doc: str
    run: Callable[[Graph, Context], Graph]
    is_required: bool = False
    canonicalizer: Rule | None = field(default=None, repr=False)

    def __call__(self, graph: Graph, context: Context) -> Graph:
        return self.run(graph, context)


def graph_pass(run: Callable[[Graph, Context], Graph], required: bool = False) -> Pass:
    return Pass(run.__name__, run.__doc__ or "", run, required)


def rewrites(
    kind: type[AnOp], canonicalizes: bool = False, required: bool = False
) -> Callable[[Callable[[Builder, AnOp], Any]], Pass]:
    """Makes a pass of `rule(builder, op)`, which adds what replaces an op of this class and returns its results.

    A rule returns `None` to keep the op. Whatever it added before it gave up is dead code.
    """

    def decorate(own: Callable[[Builder, AnOp], Any]) -> Pass:
        def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
            made = own(builder, op) if isinstance(op, kind) else None
            return [made] if isinstance(made, Tensor) else made

        def run(graph: Graph, context: Context) -> Graph:
            applies = any(isinstance(op, kind) for op, _ in graph.walk())
            return rewritten(graph, context, rule, kind) if applies else graph

        return Pass(own.__name__, own.__doc__ or "", run, required, rule if canonicalizes else None)

    return decorate


def use_counts(graph: Graph) -> Counter[Tensor]:
    """How often each tensor is an operand or a graph's output. A use in a body counts for its op too."""
    uses = Counter(graph.outputs)
    for op, _ in graph.walk():
        uses.update(op.reads)
        for body in op.bodies:
            uses.update(body.outputs)
    return uses


def rewritten(graph: Graph, context: Context, rule: Rule, kind: type[Op] = Op) -> Graph:
    """Offers each op of this class to the rule, after those before it and those in its bodies."""
    builder, env = Builder(context.scale, context.canonicalizers), dict[Tensor, Tensor]()

    def replay(graph: Graph) -> Graph:
        scope = builder.scopes[-1]
        for old in graph.ops:
            if not old.bodies and not isinstance(old, kind) and env.keys().isdisjoint(old.inputs):
                if (kept := builder.append(old)) is not old.outputs:
                    env.update(zip(old.outputs, kept))
                continue
            bodies = []
            for body in old.bodies:
                with builder.scope():
                    bodies.append(replay(body))
            inputs = tuple(map(env.get, old.inputs, old.inputs))
            is_same = inputs == old.inputs and tuple(bodies) == old.bodies
            op = old if is_same else old.but(inputs=inputs, bodies=tuple(bodies))
            builder.place = Place.of(op)
            if (made := rule(builder, op)) is None:
                made = builder.append(op) if is_same else builder.canonicalized(op)
            if made is not op.outputs:
                env.update(zip(op.outputs, made, strict=True))
        outputs = tuple(env.get(tensor, tensor) for tensor in graph.outputs)
        return (
            graph
            if (tuple(scope.ops), outputs) == (graph.ops, graph.outputs)
            else scope.graph(graph.inputs, outputs)
        )

    return replay(graph)
