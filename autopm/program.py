"""A function of flat arguments with fixed types: its jaxpr, its plan and its executable, each made once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from autopm import cluster, compat, review
from autopm.emit.emitter import Emitter
from autopm.emit.launch import launch
from autopm.meshes import partition_spec
from autopm.placement import placed
from autopm.rules import families  # noqa: F401
from autopm.settings import Settings
from autopm.tracing.builder import Builder
from autopm.tracing.importer import inline, survey, tensor_type
from planner.candidates import scale_of
from planner.findings import Finding
from planner.graph import Graph, Tensor
from planner.layout import Layout
from planner.pipeline import partition
from planner.prune import prune
from planner.scale import Scale
from planner.signature import Annotation

# Devices must start programs in the same order, or their collectives wait for each other.
_dispatch = threading.RLock()


class Imported(NamedTuple):
    """The graph's inputs are the program's arguments, then its large `constants`."""

    graph: Graph
    scale: Scale
    constants: list[Any]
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
        self._as_written = trace.as_written
        self.settings, self.name, self.donated = settings, name, tuple(donated)
        self.in_types = [var.aval for var in self.jaxpr.invars]
        self.out_types = [var.aval for var in self.jaxpr.outvars]
        self._agreed = False
        self.variant: Any = None  # what stands for it under JAX's transformations

    def on_one_device(self, *args: Array) -> list[Array]:
        return compat.evaluate(self._as_written, *args)

    @cached_property
    def imported(self) -> Imported:
        builder = Builder(self.settings, Scale(survey(self.jaxpr).largest))
        builder.repeats = self.root and self.root.jaxpr
        inputs = [Tensor(*tensor_type(aval), parameter=True) for aval in self.in_types]
        with compat.mesh_context():
            outputs = inline(builder, self.jaxpr, inputs, self.consts)
        whole = builder.scopes[0].graph(inputs, outputs)
        lifted = dict(builder.lifted.values())
        graph = prune(whole)
        self._dictated = _dictated(whole)
        with_constants = Graph((*inputs, *graph.captures), graph.ops, graph.outputs)
        return Imported(
            with_constants,
            scale_of(with_constants, builder.scale.largest),
            [lifted[tensor] for tensor in graph.captures],
            builder.findings,
        )

    @cached_property
    def graph(self) -> Graph:
        """The plan's graph, once its findings have had their say."""
        review.enforce(self.findings, self.settings)
        return self.partitioned

    @cached_property
    def findings(self) -> list[Finding]:
        traced, scale, _, found = self.imported
        return list(dict.fromkeys([*found, *review.review(traced, self.partitioned, scale, self.settings)]))

    @cached_property
    def partitioned(self) -> Graph:
        """Every tensor has a layout, and all traffic is ops."""
        graph, scale, *_ = self.imported
        arguments, results = (
            [self._dictated.get(tensor) for tensor in side] for side in (graph.inputs, graph.outputs)
        )
        return partition(graph, scale, self.settings.target, arguments, results)

    def shardings(self, tensors: Sequence[Tensor]) -> list[NamedSharding]:
        return [NamedSharding(self.settings.devices, partition_spec(tensor.layout)) for tensor in tensors]

    @cached_property
    def in_shardings(self) -> list[NamedSharding]:
        return self.shardings(self.graph.inputs)

    def distributed(self, *arrays: Array, emitter: Callable[[Settings], Emitter] = Emitter) -> list[Array]:
        """The program on whole sharded arrays, constants included, for use under `jit`."""
        results = launch(self.graph, self.settings, arrays, emitter)
        return [compat.with_weak_type(result, aval.weak_type) for result, aval in zip(results, self.out_types)]

    @cached_property
    def executable(self) -> Callable[..., list[Array]]:
        return self.jitted(self.donated)

    @cached_property
    def sparing(self) -> Callable[..., list[Array]]:
        """The executable without donation: under a derivative the arguments are needed again."""
        return self.jitted(()) if self.donated else self.executable

    def jitted(
        self, donated: Sequence[int], emitter: Callable[[Settings], Emitter] = Emitter
    ) -> Callable[..., list[Array]]:
        def run(*arrays: Array) -> list[Array]:
            return self.distributed(*arrays, emitter=emitter)

        run.__name__ = self.name
        return jax.jit(
            run,
            in_shardings=self.in_shardings,
            out_shardings=self.shardings(self.graph.outputs),
            donate_argnums=donated,
        )

    @cached_property
    def constants(self) -> list[Array]:
        with jax.ensure_compile_time_eval():
            return list(map(placed, self.imported.constants, self.in_shardings[len(self.in_types) :]))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What an executable is lowered under, whatever the caller's settings."""
        several = isinstance(self.settings.devices, Mesh) and self.settings.devices.is_multi_process
        with compat.mesh_context(), compat.without_call_stacks(several):
            yield

    def lower(self, **options: Any) -> jax.stages.Lowered:
        weak = [aval.weak_type for aval in self.in_types] + [False] * len(self.imported.constants)
        types = [
            jax.ShapeDtypeStruct(tensor.shape, tensor.dtype, sharding=sharding, weak_type=is_weak)
            for tensor, sharding, is_weak in zip(self.graph.inputs, self.in_shardings, weak)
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

    def agree(self, args: Sequence[Any] = ()) -> None:
        """Before its first run, the processes of a job check that they have the same program."""
        with _dispatch:
            if not self._agreed:
                cluster.agree(self.settings, self.name, self.graph, self.imported.constants, args)
                self._agreed = True

    def __call__(self, *args: Any, executable: Callable[..., list[Array]] | None = None) -> list[Array]:
        platform = self.devices.devices.flat[0].platform
        self.agree(args)
        with self.context():
            executable, constants = executable or self.executable, self.constants
            with _dispatch:
                results = executable(*map(placed, args, self.in_shardings), *constants)
                if compat.CPU_QUEUE_CAN_DEADLOCK and platform == "cpu":
                    jax.block_until_ready(results)
        return results


def _dictated(graph: Graph) -> dict[Tensor, Layout]:
    """An annotation of an argument or result also says how it crosses the boundary, if JAX allows that."""
    layouts: dict[Tensor, Layout] = {}
    for op in graph.ops:
        if (
            isinstance(signature := op.signature, Annotation)
            and signature.layout.is_even
            and not signature.open_dims
            and op.output.size  # XLA replicates an empty array, whatever it is told
        ):
            layouts[op.output] = signature.layout
            if op.inputs[0].parameter:
                layouts.setdefault(op.inputs[0], signature.layout)
    return layouts
