"""Wraps a plan's graph in `shard_map`.

Usually one `shard_map` holds the whole graph. A *global* op, such as jaxDecomp's FFT, must run outside of it, so
the ops before and after it get one each. Between them, a value is the array that its blocks form side by side,
whatever its layout.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from autopm import compat
from autopm.backend.collective_order import in_one_order
from autopm.backend.emitter import Emitter, Env, calls_host, can_fail
from autopm.backend.targets import cpu
from autopm.backend.targets.llvm import huge_pages
from autopm.meshes import padded_shape, partition_spec
from autopm.runtime import host
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor


def launch(
    graph: Graph, settings: Settings, arrays: Sequence[Array], emitter: Callable[[Settings], Emitter] = Emitter
) -> tuple[list[Array], Array | None]:
    """Runs the graph on whole sharded arrays, under `jit`. Returns its results, and its status if it can fail."""
    launcher = _Launcher(emitter(settings))
    launcher.stops_scans = launcher.inner.stops_scans = calls_host(graph)
    arrays = [compat.with_weak_type(array, False) for array in arrays]
    if any(map(_has_global, graph.ops)):
        results = launcher.run(graph, arrays, {})
    else:
        results = launcher.on_each_device(graph, arrays)
    return cpu.when_compiled(results), launcher.status


def raise_from_devices(status: Array, results: Sequence[Array], graph: Graph, settings: Settings) -> None:
    """Makes the program raise JAX's runtime error if its status reports a failure."""
    specs = (PartitionSpec(), _specs(graph.outputs))
    on_each = jax.shard_map(
        host.raise_on_failure, mesh=settings.devices, in_specs=specs, out_specs=None, check_vma=False
    )
    on_each(status, results)


def _has_global(op: Op) -> bool:
    return op.is_global or any(_has_global(inner) for body in op.bodies for inner in body.ops)


def _with_huge_pages(results: list[Array], graph: Graph, settings: Settings) -> list[Array]:
    """Returns the graph's results, and on a CPU makes a program with large blocks ask for huge pages."""
    sizes = [tensor.local_bytes for op, _ in graph.walk() for tensor in op.outputs]
    generates_code = settings.platform == "cpu" and settings.kernels != "xla"
    if (
        results
        and generates_code
        and max(sizes, default=0) >= huge_pages.HUGE_PAGE_BYTES
        and huge_pages.is_available()
    ):
        return huge_pages.requested_for(results)
    return results


def _specs(tensors: Sequence[Tensor]) -> list[PartitionSpec]:
    return [partition_spec(tensor.layout) for tensor in tensors]


def _unless_empty(arrays: Sequence[Array]) -> list[Array | None]:
    """Replaces empty arrays by `None`. XLA's partitioner fails if a `shard_map` has no other kind."""
    return [array if array.size else None for array in arrays]


class _Launcher(Emitter):
    """Runs global ops, and the loops and branches around them, on whole arrays.

    Attributes:
        inner: The emitter that runs all other ops, on blocks, inside `shard_map`.
        constants: The op that defines each constant seen so far.
    """

    def __init__(self, inner: Emitter) -> None:
        super().__init__(inner.settings)
        self.inner = inner
        self.constants: dict[Tensor, Op] = {}

    def run(self, graph: Graph, blocks: Sequence[Array], outer: Env, fetched: int | None = None) -> list[Array]:
        self.inner.note_fetches(graph)
        self.constants |= {op.output: op for op in graph.ops if isinstance(op, ops.Constant)}
        env = dict(outer) | dict(zip(graph.inputs, map(self.constrained, graph.inputs, blocks)))
        last_read = {tensor: i for i, op in enumerate(graph.ops) for tensor in op.reads}
        last_read |= dict.fromkeys(graph.outputs, len(graph.ops))
        done = 0
        for is_global, group in itertools.groupby(graph.ops, _has_global):
            steps = tuple(group)
            done += len(steps)
            if is_global:
                for op in steps:
                    results = self.lower(op, [self.constrained(tensor, env[tensor]) for tensor in op.inputs], env)
                    env.update(zip(op.outputs, map(self.constrained, op.outputs, results), strict=True))
                continue
            outputs = tuple(tensor for op in steps for tensor in op.outputs if last_read.get(tensor, -1) >= done)
            read = Graph((), steps, outputs).captures
            # Constants are repeated in each `shard_map`, so that their values stay known while tracing.
            inputs = tuple(tensor for tensor in read if tensor not in self.constants)
            steps = (*(self.constants[tensor] for tensor in read if tensor in self.constants), *steps)
            env.update(zip(outputs, self.on_each_device(Graph(inputs, steps, outputs), [env[t] for t in inputs])))
        return [env[tensor] for tensor in graph.outputs]

    def on_each_device(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        """Runs a graph without global ops in one `shard_map`."""
        if self.status is None and can_fail(graph.ops):
            self.status = host.ok_status()

        def on_blocks(status: Array | None, blocks: list[Array | None]) -> tuple[Array | None, list[Array | None]]:
            given = [
                self.inner.blank(tensor) if block is None else block for tensor, block in zip(graph.inputs, blocks)
            ]
            status, results = self.inner.run_from(status, graph, given, {})
            results = _with_huge_pages(results, graph, self.settings)
            return status, _unless_empty(results)

        may_overtake = self.settings.platform == "cpu" and self.settings.mesh.size > 1
        self.status, results = jax.shard_map(
            functools.partial(in_one_order, on_blocks) if may_overtake else on_blocks,
            mesh=self.settings.devices,
            in_specs=(PartitionSpec(), _specs(graph.inputs)),
            out_specs=(PartitionSpec(), _specs(graph.outputs)),
            check_vma=False,
        )(self.status, _unless_empty(arrays))
        return [self.blank(tensor) if result is None else result for tensor, result in zip(graph.outputs, results)]

    def constrained(self, tensor: Tensor, array: Array) -> Array:
        """Constrains the array to the tensor's layout."""
        sharding = NamedSharding(self.settings.devices, partition_spec(tensor.layout))
        return lax.with_sharding_constraint(compat.with_weak_type(array, False), sharding)

    def blank(self, tensor: Tensor) -> Array:
        return self.constrained(tensor, jnp.zeros(padded_shape(tensor.layout), tensor.dtype))
