"""The stages that take a traced function to a running one, in order.

    fn ─trace→ Traced ─import→ Imported ─plan→ Planned ─check→ Graph ─compile→ Executable

Each stage is a plain function of the values before it. `calls.trace` is the first, and the others are below.
`Program`, at the end, runs each stage when its result is first needed and keeps that result. So `validate` stops
after planning, `plan` stops after checking, and neither needs devices. `cache.py` keeps a `Program` for each
signature.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh

from autopm import compat, meshes
from autopm.backend import jaxdecomp
from autopm.backend.targets import selection
from autopm.cluster import agreement
from autopm.driver import collector, debugging, placement, review
from autopm.driver.executable import Executable, Jitted, build_executable, held_bytes
from autopm.driver.traced import Traced
from autopm.frontend.builder import Builder
from autopm.frontend.importer import inline, survey, tensor_type
from autopm.frontend.rules import families  # noqa: F401
from autopm.settings import Settings
from planner import budget
from planner.analysis.constants import host_constants
from planner.analysis.memory import peak_of
from planner.analysis.replication import REPLICATED_OP
from planner.budget import Attempt
from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph
from planner.ir.printer import show
from planner.ir.tensor import Tensor
from planner.lower.particles.region import ACCELERATOR_TILE, CPU_TILE
from planner.passes.remat.segments import MAX_SEGMENTS
from planner.passes.rewriting import Context, MemoryPolicy
from planner.pipeline import Optimised, checked_names, optimise, partition
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale
from planner.solver.candidates import Candidates

# All devices must start programs in the same order, or their collectives wait for each other.
_dispatch_lock = threading.RLock()
# Autotuning on GPUs waits for the other processes, and its timings would make the memory differ between them.
WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


class Imported(NamedTuple):
    """A jaxpr translated into the planner's graph, before any pass.

    Attributes:
        traced: The function that was translated.
        settings: The mesh and options that it was translated for.
        graph: Its ops.
        scale: Which tensor sizes count as small or large in this program.
        findings: The errors and warnings that the translation found.
    """

    traced: Traced
    settings: Settings
    graph: Graph
    scale: Scale
    findings: list[Finding]


class Planned(NamedTuple):
    """The plan that was chosen, with everything that is wrong with it.

    Attributes:
        imported: What was planned.
        chosen: The optimised graph, the lowered graph and the memory peak of the plan.
        findings: Every error and warning, including those of the import.
        measured: The plan's executable, if it has been compiled already to measure its memory.
    """

    imported: Imported
    chosen: Attempt
    findings: list[Finding]
    measured: Executable | None

    @property
    def peak_bytes(self) -> int:
        return self.chosen.peak_bytes


@collector.paused()
def import_jaxpr(traced: Traced, settings: Settings, largest: int | None = None) -> Imported:
    """Translates each equation into ops. Sizes are judged against `largest`, or else the largest array's."""
    scale = Scale(largest or survey(traced.jaxpr).largest)
    candidates = Candidates(Graph((), (), ()), settings.mesh, scale, settings.target.real_space)
    builder = Builder(settings, scale, candidates, repeats=traced.primal.jaxpr if traced.primal else None)
    inputs = [Tensor(*tensor_type(aval), parameter=True) for aval in traced.in_types]
    with compat.mesh_context():
        outputs = inline(builder, traced.jaxpr, inputs, traced.consts)
    return Imported(traced, settings, builder.scopes[0].graph(inputs, outputs), builder.scale, builder.findings)


def plan_at_true_scale(imported: Imported) -> Planned:
    """Plans the program, and imports it once more if its largest arrays have turned out not to be stored.

    Beside all their pairs the particles look small, so the importer leaves a sort or a gather of them unsplit.
    """
    first = plan(imported)
    largest = first.chosen.optimised.context.scale.largest
    if largest >= imported.scale.largest or all(each.code != REPLICATED_OP for each in first.findings):
        return first
    second = plan(import_jaxpr(imported.traced, imported.settings, largest))
    return min(first, second, key=lambda each: sum(x.code == REPLICATED_OP for x in each.findings))


def plan(imported: Imported) -> Planned:
    """Optimises the graph, chooses its layouts and lowers it. Problems are collected here, and not raised."""
    plan_with, limit = _planner(imported), imported.settings.memory_limit
    if limit is None:
        chosen, measured = plan_with(MemoryPolicy()), None
    else:
        chosen, measured = _plan_within(limit, imported, plan_with)
    return Planned(imported, chosen, _find_problems(imported, chosen), measured)


def check(planned: Planned) -> Graph:
    """Raises the plan's errors, issues its warnings, and returns the graph that may run."""
    review.enforce(planned.findings, planned.imported.settings)
    return planned.chosen.partition.graph


def compile_graph(planned: Planned, graph: Graph) -> Executable:
    """Makes the checked graph a JAX function, reusing the one that was compiled for a memory limit."""
    return planned.measured or build_executable(planned.imported.traced, planned.imported.settings, graph)


def _planner(imported: Imported) -> Callable[[MemoryPolicy], Attempt]:
    """Returns a function that plans the graph under a memory policy.

    The search for a plan within a memory limit tries many policies. Each is planned once, and policies that lead
    to the same optimised graph share one run of the solver.
    """
    settings, skipped = imported.settings, checked_names(imported.settings.skipped)
    context = Context(
        imported.scale,
        settings.mesh,
        delegate=jaxdecomp.delegate(settings),
        kernel_support=selection.kernel_support(settings),
        max_tile=CPU_TILE if settings.platform == "cpu" else ACCELERATOR_TILE,
        platform=settings.platform,
        merges_constants=compat.MERGES_CONSTANTS,
        tiny_buffers=settings.tiny_buffers,
        reordering=settings.reordering,
    )
    attempts: dict[MemoryPolicy, Attempt] = {}

    @collector.paused()
    def plan_with(policy: MemoryPolicy) -> Attempt:
        if policy not in attempts:
            optimised = optimise(imported.graph, replace(context, memory_policy=policy), skipped)
            # These are the only parts of a policy that the solver and the lowering see.
            seen = policy.is_lean, policy.recomputes
            earlier = (each for other, each in attempts.items() if (other.is_lean, other.recomputes) == seen)
            same = next((each for each in earlier if show(each.optimised.graph) == show(optimised.graph)), None)
            attempts[policy] = same or _partition(imported, optimised)
        return attempts[policy]

    return plan_with


def _partition(imported: Imported, optimised: Optimised) -> Attempt:
    """Chooses the layouts of an optimised graph, lowers it, and estimates its memory."""
    settings, annotated = imported.settings, _boundary_layouts(imported.graph)
    arguments = [annotated.get(tensor) for tensor in optimised.graph.inputs]
    results = [annotated.get(tensor) for tensor in imported.graph.outputs]
    lowered = partition(optimised.graph, optimised.context, settings.target, arguments, results, settings.skipped)
    return Attempt(optimised, lowered, peak_of(lowered.graph, imported.traced.donated, settings.has_cufft))


def _boundary_layouts(graph: Graph) -> dict[Tensor, Layout]:
    """Returns the layouts in which annotated arguments and results cross the `jit` boundary, where JAX allows."""
    layouts: dict[Tensor, Layout] = {}
    for op in graph.ops:
        if (
            isinstance(op, ops.Annotation)
            and op.layout.is_even
            and not op.open_dims
            and op.output.size  # XLA replicates an empty array, whatever sharding it is given.
        ):
            layouts[op.output] = op.layout
            if op.inputs[0].parameter:
                layouts.setdefault(op.inputs[0], op.layout)
    return layouts


def _plan_within(
    limit: float, imported: Imported, plan_with: Callable[[MemoryPolicy], Attempt]
) -> tuple[Attempt, Executable | None]:
    """Returns the fastest plan that fits in `limit` bytes, and its executable if that was compiled on the way.

    XLA's own count decides whether a plan fits, if the mesh has devices. In a job of several processes each
    compiles the same program and gets the same count, so they need not wait for each other here.
    """
    devices, latest = imported.settings.devices, None

    def measure(attempt: Attempt) -> int:
        nonlocal latest
        if not isinstance(devices, Mesh) or not devices.local_devices:
            return attempt.peak_bytes
        latest = build_executable(imported.traced, imported.settings, attempt.partition.graph)
        is_tuned_together = devices.is_multi_process and imported.settings.platform != "cpu"
        return held_bytes(latest.lower().compile(WITHOUT_AUTOTUNING if is_tuned_together else None))

    longest_loop = max([MAX_SEGMENTS, *(op.trips for op, _ in imported.graph.walk())])
    chosen = budget.as_compiled(limit, plan_with, longest_loop, measure)
    return chosen, latest if latest and latest.graph is chosen.partition.graph else None


def _find_problems(imported: Imported, chosen: Attempt) -> list[Finding]:
    """Returns every finding about the plan. Two kinds of advice compare it with a plan for a changed program."""
    settings, optimised, lowered = imported.settings, chosen.optimised, chosen.partition.graph
    context = optimised.context

    def replan(changed: Graph) -> Graph:
        arguments, results = ([tensor.layout for tensor in side] for side in (lowered.inputs, lowered.outputs))
        return partition(changed, context, settings.target, arguments, results, settings.skipped).graph

    def peak_on(mesh: ProcessMesh) -> int:
        larger = replace(
            settings, target=replace(settings.target, mesh=mesh), devices=meshes.resolve(mesh, "auto")[1]
        )
        return _planner(import_jaxpr(imported.traced, larger))(context.memory_policy).peak_bytes

    found = [*imported.findings, *review.review(optimised.graph, lowered, context.scale, settings, replan)]
    if settings.mesh.size > 1:
        constants = zip(optimised.graph.inputs[len(imported.traced.in_types) :], optimised.constants)
        unsharded = [tensor for tensor, value in constants if not _is_sharded(value)]
        found += host_constants(optimised.graph, unsharded, context.scale)
    found += review.over_memory_limit(chosen, settings, peak_on)
    return list(dict.fromkeys(found))


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Array) and not isinstance(value, jax.core.Tracer) and not value.is_fully_replicated


class Program:
    """A traced function on a mesh. It runs each stage at most once, and only when the result is needed."""

    def __init__(self, traced: Traced, settings: Settings) -> None:
        self.traced, self.settings = traced, settings
        self.name = traced.name
        # `autopm.transforms` keeps here what it derives from this program, so that both are freed together.
        self.variant: Any = None
        self._has_agreed = False

    @cached_property
    def imported(self) -> Imported:
        return import_jaxpr(self.traced, self.settings)

    @cached_property
    def planned(self) -> Planned:
        return plan_at_true_scale(self.imported)

    @cached_property
    def graph(self) -> Graph:
        return check(self.planned)

    @cached_property
    def compiled(self) -> Executable:
        return compile_graph(self.planned, self.graph)

    @property
    def optimised(self) -> Optimised:
        return self.planned.chosen.optimised

    @property
    def findings(self) -> list[Finding]:
        return self.planned.findings

    @property
    def devices(self) -> Mesh:
        """The mesh to run on. It is an error to ask if the mesh has no devices."""
        if not isinstance(self.settings.devices, Mesh):
            raise TypeError(
                f"{self.name} was parallelized for {self.settings.mesh}, a mesh without devices, which can plan "
                "but not run. To run it, pass a jax.sharding.Mesh."
            )
        return self.settings.devices

    @cached_property
    def constants(self) -> list[Array]:
        """The large constants, which are copied to the devices once and passed to every call."""
        with jax.ensure_compile_time_eval():
            return self.placed(self.optimised.constants, first=len(self.traced.in_types))

    def placed(self, values: Sequence[Any], first: int = 0) -> list[Array]:
        """Shards and pads `values` as the executable's inputs, starting at input number `first`."""
        compiled = self.compiled
        return placement.place_all(self.name, values, compiled.in_shardings[first:], compiled.in_shapes[first:])

    def agree(self) -> None:
        """Checks, before the first run, that all processes of the job have this same program."""
        with _dispatch_lock:
            if not self._has_agreed:
                agreement.agree(self.settings, self.name, self.graph, self.optimised.constants)
                self._has_agreed = True

    def __call__(self, *args: Any, executable: Jitted | None = None) -> list[Array]:
        """Runs the program on flat arguments. `executable` is a function to run in place of `compiled.jitted`."""
        devices, compiled = self.devices, self.compiled
        if tests := debugging.enabled_tests():
            with debugging.disabled():
                results = self(*args, executable=executable or compiled.without_donation)
            debugging.check(results, tests, lambda: self.traced.on_one_device(*args), self.name)
            return results
        self.agree()
        with compiled.context():
            constants = self.constants
            with _dispatch_lock:
                agreement.agree_on_arguments(devices, self.name, placement.process_local_values(args))
                results = (executable or compiled.jitted)(*self.placed(args), *constants)
                can_deadlock = compat.CPU_QUEUE_CAN_DEADLOCK and devices.devices.flat[0].platform == "cpu"
                # Waiting also keeps this call's ordered callbacks ahead of those of the next call.
                if can_deadlock or compat.are_ordered(self.traced.jaxpr.effects):
                    jax.block_until_ready(results)
        if compiled.returns_status:
            *results, status = results
            review.enforce_checks(status, compiled.graph, self.settings)
        return results
