"""What a pass is, and how a rewrite rule for one op becomes a pass over a whole graph.

For example, this pass replaces `x - x` for integers:

    @rewrites(ops.Elementwise)
    def cancel_differences(builder, op):
        if op.function == "sub" and op.inputs[0] is op.inputs[1] and not is_inexact(op.output.dtype):
            return make.full(builder, 0, op.output.type)
        return None
"""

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
    """The user's request to have jaxDecomp do the FFTs.

    Attributes:
        backend: The name of jaxDecomp's back end.
        obstacle: Why it cannot do any FFT on this mesh, or "" if it can.
    """

    backend: str
    obstacle: str = ""


@dataclass(frozen=True)
class MemoryPolicy:
    """How much time a plan gives up in order to save memory. The default gives up none.

    Attributes:
        recomputes: Whether a gradient recomputes its residuals instead of storing them.
        keeps_grids: Whether it still stores the grids among them, and recomputes only the work on particles.
        slots: The number of checkpoints, or `None` to store the state at the start of every step.
        is_lean: Whether to also hoist nothing, share and overlap no FFTs, and use thin halos.
    """

    recomputes: bool = False
    keeps_grids: bool = False
    slots: int | None = None
    is_lean: bool = False

    @property
    def recomputes_steps(self) -> bool:
        """Whether whole steps are recomputed, including their grids."""
        return self.recomputes and not self.keeps_grids

    def __str__(self) -> str:
        stored = "the start of each" if self.slots is None else counted(self.slots, "checkpoint")
        done = {
            "recomputes the work on particles": self.recomputes and self.keeps_grids,
            f"recomputes steps from {stored}": self.recomputes_steps,
            "runs FFTs one at a time, with thin halos": self.is_lean,
        }
        return ", and ".join(text for text, applies in done.items() if applies)


@dataclass(frozen=True)
class Context:
    """What a pass may know apart from the graph.

    Attributes:
        scale: Which sizes count as small and as large in this program.
        mesh: The mesh that the program is planned for.
        delegate: The request to have jaxDecomp do the FFTs, if the user has made one.
        kernel_support: What generated kernels can compute, or `None` if XLA runs all regions.
        max_tile: The greatest number of rows that XLA processes at a time in a region.
        merges_constants: Whether this version of XLA rewrites `(x * a) * b` as `x * (a * b)` for constants, and
            likewise for sums. Kernels must then do the same, in order to round alike.
        platform: The devices' platform: "cpu", "cuda", "rocm" or "tpu".
        memory_policy: How much time to give up in order to save memory.
        reordering: Which loops may sort their particles: those that carry no lattice ("unless a lattice"), all for
            which it may pay ("any"), or all in every other iteration ("forced"), which is for tests.
        canonicalizers: The rules that apply to every op that a pass adds or changes.
        tiny_buffers: Whether to shrink the buffers for data from other devices, as tests do.
    """

    scale: Scale
    mesh: ProcessMesh
    delegate: Delegate | None = None
    kernel_support: KernelSupport | None = None
    max_tile: int = 4096
    merges_constants: bool = False
    platform: str = "cuda"
    memory_policy: MemoryPolicy = field(default_factory=MemoryPolicy)
    reordering: str = "unless a lattice"
    canonicalizers: tuple[Rule, ...] = ()
    tiny_buffers: bool = False


@dataclass(frozen=True)
class Pass:
    """A function from graph to graph, with a name.

    Attributes:
        name: The name by which `AUTOPM_SKIP_PASSES` and the dumps know it.
        doc: Its docstring, which must say when it is exact.
        run: The function.
        is_required: Whether results depend on it, so that it cannot be skipped.
        canonicalizer: Its rule, if that also applies to every op that other passes add or change.
    """

    name: str
    doc: str
    run: Callable[[Graph, Context], Graph]
    is_required: bool = False
    canonicalizer: Rule | None = field(default=None, repr=False)

    def __call__(self, graph: Graph, context: Context) -> Graph:
        return self.run(graph, context)


def graph_pass(run: Callable[[Graph, Context], Graph], required: bool = False) -> Pass:
    """A decorator that makes a pass of a function `(graph, context) -> graph`."""
    return Pass(run.__name__, run.__doc__ or "", run, required)


def rewrites(
    kind: type[AnOp], canonicalizes: bool = False, required: bool = False
) -> Callable[[Callable[[Builder, AnOp], Any]], Pass]:
    """A decorator that makes a pass of `rule(builder, op)`, which is called for each op of the class `kind`.

    The rule adds the ops that replace this one and returns their results, or returns `None` to keep it. Whatever
    it added before it gave up is dead code, which `prune` removes. If it `canonicalizes`, the rule also applies to
    every op that other passes add or change.
    """

    def decorate(own: Callable[[Builder, AnOp], Any]) -> Pass:
        def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
            results = own(builder, op) if isinstance(op, kind) else None
            return [results] if isinstance(results, Tensor) else results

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
    """Applies the rule to each op of the class `kind`, in order. The ops in a body come before their loop.

    The graph is returned itself, and not a copy, if nothing changes.
    """
    builder, replacements = Builder(context.scale, context.canonicalizers), dict[Tensor, Tensor]()

    def replay(graph: Graph) -> Graph:
        scope = builder.scopes[-1]
        for old in graph.ops:
            if not old.bodies and not isinstance(old, kind) and replacements.keys().isdisjoint(old.inputs):
                if (kept := builder.append(old)) is not old.outputs:
                    replacements.update(zip(old.outputs, kept))
                continue
            bodies = []
            for body in old.bodies:
                with builder.scope():
                    bodies.append(replay(body))
            inputs = tuple(map(replacements.get, old.inputs, old.inputs))
            is_same = inputs == old.inputs and tuple(bodies) == old.bodies
            op = old if is_same else old.but(inputs=inputs, bodies=tuple(bodies))
            builder.place = Place.of(op)
            if (results := rule(builder, op)) is None:
                results = builder.append(op) if is_same else builder.canonicalized(op)
            if results is not op.outputs:
                replacements.update(zip(op.outputs, results, strict=True))
        outputs = tuple(replacements.get(tensor, tensor) for tensor in graph.outputs)
        return (
            graph
            if (tuple(scope.ops), outputs) == (graph.ops, graph.outputs)
            else scope.graph(graph.inputs, outputs)
        )

    return replay(graph)
