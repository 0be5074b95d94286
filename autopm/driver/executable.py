"""Wraps a planned graph in `jax.jit`. XLA compiles it when it is first called or lowered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from autopm import compat
from autopm.backend.cores import compiler_options
from autopm.backend.emitter import Emitter, calls_host
from autopm.backend.launch import launch, raise_from_devices
from autopm.driver import collector, review
from autopm.driver.placement import padded, with_zero_padding
from autopm.driver.traced import Traced
from autopm.meshes import padded_shape, partition_spec
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph
from planner.ir.ops.host import Store
from planner.ir.tensor import Tensor
from planner.sharding.layout import Shape

Jitted = Callable[..., list[Array]]
MakeEmitter = Callable[[Settings], Emitter]


def build_executable(traced: Traced, settings: Settings, graph: Graph) -> Executable:
    """Works out, once, everything about `graph` that each call needs."""
    global_ops = {type(op) for op, _ in graph.walk() if op.is_global}
    stores = any(isinstance(op, Store) for op, _ in graph.walk())
    return Executable(
        traced,
        settings,
        graph,
        in_shardings=_shardings(graph.inputs, settings),
        in_shapes=tuple(padded_shape(tensor.layout) for tensor in graph.inputs),
        out_shardings=_shardings(graph.outputs, settings),
        returns_status=stores or (bool(review.checks(graph)) and not calls_host(graph)),
        only_jaxdecomp_partitions=global_ops == {ops.DelegatedFft},
    )


def _shardings(tensors: Sequence[Tensor], settings: Settings) -> list[NamedSharding]:
    return [NamedSharding(settings.devices, partition_spec(tensor.layout)) for tensor in tensors]


@dataclass(frozen=True, eq=False)
class Executable:
    """A planned graph as a JAX function. Its inputs are the traced function's arguments, then its large constants.

    Attributes:
        traced: The function that was planned.
        settings: The mesh and options that it was planned for.
        graph: The lowered graph that runs.
        in_shardings: The sharding of each input.
        in_shapes: The shape of each input, padded so that its blocks are equal.
        out_shardings: The sharding of each result.
        returns_status: Whether the jitted function has one more result, which says if a run-time check failed.
            Unlike a callback that raises, such a result compiles for any mesh. A program that stores has it too,
            so that its call returns only when the files are complete, even if it has no other result.
        only_jaxdecomp_partitions: Whether every use of `custom_partitioning` is jaxDecomp's. Its partitioning
            depends only on what the program shows, so the program can go in JAX's compilation cache.
    """

    traced: Traced
    settings: Settings
    graph: Graph
    in_shardings: Sequence[NamedSharding]
    in_shapes: Sequence[Shape]
    out_shardings: Sequence[NamedSharding]
    returns_status: bool
    only_jaxdecomp_partitions: bool

    @cached_property
    def jitted(self) -> Jitted:
        """The function that an ordinary call runs. It is kept because JAX caches compilations by function."""
        return self.jit(self.traced.donated)

    @cached_property
    def without_donation(self) -> Jitted:
        """The same function for callers that need the arguments again, as a derivative does."""
        return self.jit(()) if self.traced.donated else self.jitted

    def jit(self, donated: Sequence[int], emitter: MakeEmitter = Emitter) -> Jitted:
        """Returns a new jitted function. The profiler passes an `emitter` of its own."""

        def run(*arrays: Array) -> list[Array]:
            return self.emit(*arrays, emitter=emitter, returns_status=self.returns_status)

        run.__name__ = self.traced.name
        status = [NamedSharding(self.settings.devices, jax.P())] if self.returns_status else []
        return jax.jit(
            run,
            in_shardings=self.in_shardings,
            out_shardings=[*self.out_shardings, *status],
            donate_argnums=donated,
            compiler_options=compiler_options(self.settings, self.graph) or None,
        )

    @collector.paused()
    def emit(self, *arrays: Array, emitter: MakeEmitter = Emitter, returns_status: bool = False) -> list[Array]:
        """Adds the distributed program to the current `jit` trace, given all its inputs as global arrays."""
        results, status = launch(self.graph, self.settings, list(map(padded, arrays, self.in_shapes)), emitter)
        if status is not None and not returns_status:
            raise_from_devices(status, results, self.graph, self.settings)
        results = [with_zero_padding(x, aval.shape) for x, aval in zip(results, self.traced.out_types)]
        results = [compat.with_weak_type(x, aval.weak_type) for x, aval in zip(results, self.traced.out_types)]
        return [*results, status] if returns_status and status is not None else results

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Sets the JAX options under which the function is lowered and called, whatever the caller has set."""
        devices = self.settings.devices
        with (
            compat.mesh_context(),
            compat.without_call_stacks(isinstance(devices, Mesh) and devices.is_multi_process),
            compat.without_partitioner_addresses(self.only_jaxdecomp_partitions),
        ):
            yield

    def lower(self, **options: Any) -> jax.stages.Lowered:
        """Lowers `jitted` for the types that a call would pass, so that the call can reuse the compilation."""
        weak = {i for i, aval in enumerate(self.traced.in_types) if aval.weak_type}
        types = [
            jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding, weak_type=i in weak and shape == x.shape)
            for i, (x, shape, sharding) in enumerate(zip(self.graph.inputs, self.in_shapes, self.in_shardings))
        ]
        with self.context():
            return self.jitted.trace(*types).lower(**options)  # type: ignore[attr-defined]


def held_bytes(compiled: Any) -> int:
    """Returns the memory that a compiled program needs on each device, as XLA counts it."""
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    return int(held - used.alias_size_in_bytes)
