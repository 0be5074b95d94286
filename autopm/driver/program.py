"""A function of flat arguments with fixed types: its jaxpr, its plan and its executable, each made once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from autopm import compat
from autopm.backend import jaxdecomp
from autopm.backend.emitter import Emitter, calls_host
from autopm.backend.launch import launch, raise_from_devices
from autopm.backend.targets import native
from autopm.cluster import agreement as cluster
from autopm.driver import collector, debugging, review
from autopm.driver.calls import Call
from autopm.driver.placement import padded, placed
from autopm.frontend.builder import Builder
from autopm.frontend.importer import inline, survey, tensor_type
from autopm.frontend.rules import families  # noqa: F401
from autopm.io import reading
from autopm.meshes import padded_shape, partition_spec, resolve
from autopm.settings import Settings
from planner import budget
from planner.analysis.constants import host_constants
from planner.analysis.memory import peak_of
from planner.budget import Attempt
from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph
from planner.ir.printer import show
from planner.ir.tensor import Tensor
from planner.lower.particles.region import ACCELERATOR_TILE, CPU_TILE
from planner.passes.remat.segments import MAX_SEGMENTS
from planner.passes.rewriting import Context, MemoryPolicy
from planner.pipeline import Optimised, Partition, checked_names, optimise, partition
from planner.sharding.layout import Layout, Shape
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale

# Devices must start programs in the same order, or their collectives wait for each other.
_dispatch = threading.RLock()


class Imported(NamedTuple):
    """The graph as the jaxpr has it, before any pass."""

    graph: Graph
    scale: Scale
    findings: list[Finding]


class Program:
    def __init__(
        self,
        trace: compat.Trace,
        settings: Settings,
        name: str,
        donated: Sequence[int] = (),
        root: Program | None = None,
    ) -> None:
        """A program with a `root` is a derivative of that one, which has run already and had its effects."""
        self.root = root
        self.jaxpr, self.consts = compat.opened(trace.expanded)
        self._trace = trace
        self.settings, self.name, self.donated = settings, name, tuple(donated)
        self.in_types = [var.aval for var in self.jaxpr.invars]
        self.out_types = [var.aval for var in self.jaxpr.outvars]
        self._agreed = False
        self._attempts: dict[MemoryPolicy, Attempt] = {}
        self._compiled: Program | None = None
        self.in_slabs: Program | None = None  # what stands for it inside a sampler's `jit`
        self.variant: Any = None  # what stands for it under JAX's transformations

    def with_settings(self, settings: Settings) -> Program:
        return Program(self._trace, settings, self.name, self.donated, self.root)

    def on_one_device(self, *args: Array) -> list[Array]:
        return compat.evaluate(
            self._trace.as_written, *(reading.whole(x) if reading.is_stored(x) else x for x in args)
        )

    @cached_property
    @collector.paused()
    def imported(self) -> Imported:
        builder = Builder(self.settings, Scale(survey(self.jaxpr).largest))
        builder.repeats = self.root and self.root.jaxpr
        inputs = [Tensor(*tensor_type(aval), parameter=True) for aval in self.in_types]
        with compat.mesh_context():
            outputs = inline(builder, self.jaxpr, inputs, self.consts)
        return Imported(builder.scopes[0].graph(inputs, outputs), builder.scale, builder.findings)

    @cached_property
    def _context(self) -> Context:
        settings = self.settings
        max_tile = CPU_TILE if settings.platform == "cpu" else ACCELERATOR_TILE
        helpers = jaxdecomp.delegate(settings), native.kernel_support(settings)
        return Context(
            self.imported.scale, settings.mesh, *helpers, max_tile, compat.MERGES_CONSTANTS, compat.embeds
        )

    @collector.paused()
    def attempt(self, memory_policy: MemoryPolicy) -> Attempt:
        """The plan that gives up so much for memory. Where that changes nothing, an earlier one serves."""
        if memory_policy not in self._attempts:
            skipped = checked_names(self.settings.skipped)
            optimised = optimise(self.imported.graph, replace(self._context, memory_policy=memory_policy), skipped)
            alike = (each for other, each in self._attempts.items() if other.is_lean == memory_policy.is_lean)
            same = next((each for each in alike if show(each.optimised.graph) == show(optimised.graph)), None)
            self._attempts[memory_policy] = same or self._partitioned(optimised)
        return self._attempts[memory_policy]

    def _partitioned(self, optimised: Optimised) -> Attempt:
        dictated = _dictated(self.imported.graph)
        ends = ([dictated.get(t) for t in side] for side in (optimised.graph.inputs, self.imported.graph.outputs))
        found = self._partition(optimised.graph, optimised.context, *ends)
        return Attempt(optimised, found, peak_of(found.graph, self.donated, self.settings.has_cufft))

    @cached_property
    def planned(self) -> Attempt:
        if (limit := self.settings.memory_limit) is None:
            return self.attempt(MemoryPolicy())
        steps = max([MAX_SEGMENTS, *(op.trips for op, _ in self.imported.graph.walk())])
        best = budget.as_compiled(limit, self.attempt, steps, self._as_compiled)
        self._attempts.clear()
        return best

    def _as_compiled(self, attempt: Attempt) -> int:
        """XLA's own count, if this process can compile alone. The executable is kept for the call."""
        if not isinstance(self.settings.devices, Mesh) or self.settings.devices.is_multi_process:
            return attempt.peak_bytes
        trial = self.with_settings(self.settings)
        trial.planned, trial.graph = attempt, attempt.partition.graph
        self._compiled = trial
        return held_bytes(trial.lower().compile())

    @property
    def optimised(self) -> Optimised:
        return self.planned.optimised

    @property
    def partitioned(self) -> Partition:
        return self.planned.partition

    @property
    def scale(self) -> Scale:
        return self.optimised.context.scale

    @cached_property
    def graph(self) -> Graph:
        """The plan's graph, once its findings have had their say."""
        review.enforce(self.findings, self.settings)
        return self.partitioned.graph

    @cached_property
    def findings(self) -> list[Finding]:
        planned = self.partitioned.graph
        ends = [[tensor.layout for tensor in side] for side in (planned.inputs, planned.outputs)]
        found = review.review(
            self.optimised.graph,
            planned,
            self.scale,
            self.settings,
            lambda other: self._partition(other, self.optimised.context, *ends).graph,
        )
        on_host = [
            x
            for x, value in zip(self.optimised.graph.inputs[len(self.in_types) :], self.optimised.constants)
            if _is_whole(value)
        ]
        found += host_constants(self.optimised.graph, on_host, self.scale) if self.settings.mesh.size > 1 else []
        found += review.excess(self.planned.peak, self.settings, self._least_on)
        return list(dict.fromkeys([*self.imported.findings, *found]))

    def _least_on(self, mesh: ProcessMesh) -> int:
        """The peak on another mesh, with the same things given up."""
        target, devices = replace(self.settings.target, mesh=mesh), resolve(mesh, "auto")[1]
        other = self.with_settings(replace(self.settings, target=target, devices=devices))
        return other.attempt(self.optimised.context.memory_policy).peak_bytes

    def _partition(
        self, graph: Graph, context: Context, arguments: Sequence[Layout | None], results: Sequence[Layout | None]
    ) -> Partition:
        return partition(graph, context, self.settings.target, arguments, results, self.settings.skipped)

    def shardings(self, tensors: Sequence[Tensor]) -> list[NamedSharding]:
        return [NamedSharding(self.settings.devices, partition_spec(tensor.layout)) for tensor in tensors]

    @cached_property
    def in_shardings(self) -> list[NamedSharding]:
        return self.shardings(self.graph.inputs)

    @cached_property
    def in_shapes(self) -> list[Shape]:
        return [padded_shape(tensor.layout) for tensor in self.graph.inputs]

    def placed(self, args: Sequence[Any], first: int = 0) -> list[Array]:
        """As the executable takes them, from its input number `first` on."""
        reading.check_in_memory(self.name, args)
        if not any(map(reading.is_stored, args)):
            return list(map(placed, args, self.in_shardings[first:], self.in_shapes[first:]))
        # A fault in one process's block must raise in all, or the others would wait for it in a collective.
        arrays = dict(enumerate(args))
        files = [i for i, arg in arrays.items() if reading.is_stored(arg)]

        def read() -> None:
            arrays.update(
                {i: placed(args[i], self.in_shardings[first + i], self.in_shapes[first + i]) for i in files}
            )

        cluster.on_all(cluster.processes_of(self.devices), read)
        return self.placed(list(arrays.values()), first)

    @cached_property
    def _returns_status(self) -> bool:
        """Whether the last result tells of failed checks. Unlike a callback, that compiles anywhere."""
        return bool(review.checks(self.graph)) and not calls_host(self.graph)

    @collector.paused()
    def distributed(
        self, *arrays: Array, emitter: Callable[[Settings], Emitter] = Emitter, returns_status: bool = False
    ) -> list[Array]:
        """The program on whole sharded arrays, constants included, for use under `jit`."""
        results, status = launch(self.graph, self.settings, list(map(padded, arrays, self.in_shapes)), emitter)
        if status is not None and not returns_status:
            raise_from_devices(status, results, self.graph, self.settings)
        results = [compat.with_weak_type(result, aval.weak_type) for result, aval in zip(results, self.out_types)]
        return [*results, status] if returns_status and status is not None else results

    @cached_property
    def executable(self) -> Callable[..., list[Array]]:
        graph, trial = self.graph, self._compiled
        return trial.executable if trial and trial.graph is graph else self.jitted(self.donated)

    @cached_property
    def sparing(self) -> Callable[..., list[Array]]:
        """The executable without donation: under a derivative the arguments are needed again."""
        return self.jitted(()) if self.donated else self.executable

    def jitted(
        self, donated: Sequence[int], emitter: Callable[[Settings], Emitter] = Emitter
    ) -> Callable[..., list[Array]]:
        def run(*arrays: Array) -> list[Array]:
            return self.distributed(*arrays, emitter=emitter, returns_status=self._returns_status)

        run.__name__, status = self.name, [NamedSharding(self.settings.devices, jax.P())] * self._returns_status
        return jax.jit(
            run,
            in_shardings=self.in_shardings,
            out_shardings=[*self.shardings(self.graph.outputs), *status],
            donate_argnums=donated,
            compiler_options=dict(self.settings.compiler_options) or None,
        )

    @cached_property
    def constants(self) -> list[Array]:
        with jax.ensure_compile_time_eval():
            return self.placed(self.optimised.constants, len(self.in_types))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What an executable is lowered under, whatever the caller's settings."""
        several = isinstance(self.settings.devices, Mesh) and self.settings.devices.is_multi_process
        with (
            compat.mesh_context(),
            compat.without_call_stacks(several),
            compat.without_partitioner_addresses(self._only_delegates),
        ):
            yield

    @cached_property
    def _only_delegates(self) -> bool:
        """Whether all custom partitioning is jaxDecomp's, which depends only on what the program shows."""
        kinds = {type(op) for op, _ in self.graph.walk() if op.is_global}
        return kinds == {ops.DelegatedFft}

    def lower(self, **options: Any) -> jax.stages.Lowered:
        weak = [aval.weak_type for aval in self.in_types] + [False] * len(self.optimised.constants)
        types = [
            jax.ShapeDtypeStruct(
                shape, tensor.dtype, sharding=sharding, weak_type=is_weak and shape == tensor.shape
            )
            for tensor, shape, sharding, is_weak in zip(self.graph.inputs, self.in_shapes, self.in_shardings, weak)
        ]
        with self.context():
            return self.executable.trace(*types).lower(**options)  # type: ignore[attr-defined]

    @property
    def devices(self) -> Mesh:
        if not isinstance(self.settings.devices, Mesh):
            raise TypeError(
                f"{self.name} was parallelized for {self.settings.mesh}, a mesh without devices, which can plan "
                "but not run. To run it, pass a jax.sharding.Mesh."
            )
        return self.settings.devices

    def agree(self) -> None:
        """Before its first run, the processes of a job check that they have the same program."""
        with _dispatch:
            if not self._agreed:
                cluster.agree(self.settings, self.name, self.graph, self.optimised.constants)
                self._agreed = True

    def __call__(self, *args: Any, executable: Callable[..., list[Array]] | None = None) -> list[Array]:
        platform = self.devices.devices.flat[0].platform
        if tests := debugging.tests():
            with debugging.off():
                results = self(*args, executable=executable or self.sparing)
            debugging.check(results, tests, lambda: self.on_one_device(*args), self.name)
            return results
        self.agree()
        with self.context():
            executable, constants = executable or self.executable, self.constants
            with _dispatch:
                cluster.agree_on_arguments(self.devices, self.name, args)
                results = executable(*self.placed(args), *constants)
                # Waiting keeps ordered callbacks ahead of those of the next call.
                if (compat.CPU_QUEUE_CAN_DEADLOCK and platform == "cpu") or compat.are_ordered(self.jaxpr.effects):
                    jax.block_until_ready(results)
        if self._returns_status:
            *results, status = results
            review.enforce_checks(status, self.graph, self.settings)
        return results


def held_bytes(compiled: Any) -> int:
    """What a compiled program needs on each device, by XLA's count."""
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    return int(held - used.alias_size_in_bytes)


def _is_whole(constant: Any) -> bool:
    return isinstance(constant, jax.core.Tracer) or not isinstance(constant, Array) or constant.is_fully_replicated


def _dictated(graph: Graph) -> dict[Tensor, Layout]:
    """An annotation of an argument or result also says how it crosses the boundary, if JAX allows that."""
    layouts: dict[Tensor, Layout] = {}
    for op in graph.ops:
        if (
            isinstance(op, ops.Annotation)
            and op.layout.is_even
            and not op.open_dims
            and op.output.size  # XLA replicates an empty array, whatever it is told
        ):
            layouts[op.output] = op.layout
            if op.inputs[0].parameter:
                layouts.setdefault(op.inputs[0], op.layout)
    return layouts


class Prepared(NamedTuple):
    """A program, the flat arguments for it, the call that they came from, and the pytree of its results."""

    program: Program
    leaves: list[Any]
    call: Call
    results: Any
