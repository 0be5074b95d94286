"""Translates a plan's graph, op by op, into the JAX code that one device runs on its blocks.

The planner has made every decision by now. The emitter looks each op up in the table of lowerings, and keeps
track of the blocks, of the memory space that they are in, and of whether a check or a callback has failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend import jaxdecomp, kernels, lowerings, nests, reorders, strays  # noqa: F401
from autopm.backend.half_length import HalfLengthFfts
from autopm.backend.lowerings import by_platform, callbacks, control_flow  # noqa: F401
from autopm.backend.registry import Env, Scope, lower
from autopm.backend.slabs import SlabFfts
from autopm.meshes import padded_shape
from autopm.runtime import host
from autopm.runtime.blocks import is_key, masked
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.program import index_type
from planner.lower.nests.launch import NestLaunch


def calls_host(graph: Graph) -> bool:
    return any(op.calls_host for op, _ in graph.walk())


def can_fail(op_list: Sequence[Op]) -> bool:
    """Whether any of these ops, or of the ops in their bodies, calls the host or checks something."""
    return any(
        op.calls_host or isinstance(op, ops.Check) or any(can_fail(body.ops) for body in op.bodies)
        for op in op_list
    )


class Emitter:
    """Runs graphs on one device's blocks, while JAX traces.

    Attributes:
        settings: The mesh, the platform and the user's options.
        status: Says whether one of the checks and callbacks so far has failed. `None` until there is one.
        stops_scans: Whether scans end early after such a failure. While loops always do.
        fetched: For each callback's ticket, the numbers of its large results that the graph reads.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.status: Array | None = None
        self.stops_scans = False
        self.fetched: dict[Tensor, set[int]] = {}

    def run(self, graph: Graph, blocks: Sequence[Array], outer: Env, fetched: int | None = None) -> list[Array]:
        """Returns the blocks of the graph's outputs, given those of its inputs and of the `outer` graphs.

        The first `fetched` results, or all by default, are in device memory. The others may be in host memory.
        """
        self.note_fetches(graph)
        env = {tensor: outer[tensor] for tensor in graph.captures} | dict(zip(graph.inputs, blocks))

        def block_of(tensor: Tensor) -> Array:
            return _on_device(env[tensor])

        slabs, halves = SlabFfts(graph, block_of, self.settings), HalfLengthFfts(graph, block_of, self.settings)
        for op in graph.ops:
            with compat.keeping(_types_used(op)):
                emitted = slabs.lower(op) or halves.lower(op)
                results = emitted or self.lower(op, halves.operands(op, _operands(op, env)), env)
                for tensor, block in zip(op.outputs, results, strict=True):
                    env[tensor] = self.checked(op, tensor, block)
        with compat.keeping(tensor.dtype for tensor in graph.outputs):
            results = [compat.with_weak_type(jnp.asarray(env[tensor]), False) for tensor in graph.outputs]
            return [*map(_on_device, results[:fetched]), *(results[fetched:] if fetched is not None else ())]

    def run_from(
        self, status: Array | None, graph: Graph, blocks: Sequence[Array], env: Env, fetched: int | None = None
    ) -> tuple[Array | None, list[Array]]:
        """Runs a body that starts with this status, and returns its final status with its results."""
        before, self.status = self.status, status
        results = self.run(graph, blocks, env, fetched)
        after, self.status = self.status, before
        return after, results

    def note_fetches(self, graph: Graph) -> None:
        """Records which results of each callback are read, since the host need keep only those."""
        for op in graph.ops:
            if isinstance(op, ops.FromHost):
                self.fetched.setdefault(op.inputs[0], set()).add(op.index)

    def lower(self, op: Op, blocks: list[Array], env: Env) -> Sequence[Array]:
        """Returns the blocks of the op's outputs."""
        if self.status is None and can_fail([op]):
            self.status = host.ok_status()
        scope = Scope(self, env)
        if self.status is not None and _may_loop(op):
            # A failed callback leaves zeros, on which a loop that knows nothing of the status may never end.
            blanks = [self.blank(tensor) for tensor in op.outputs]
            return lax.cond(host.is_ok(self.status), lambda: lower(op, blocks, scope), lambda: blanks)
        return lower(op, blocks, scope)

    def blank(self, tensor: Tensor) -> Array:
        """Zeros in place of a tensor that is not computed."""
        return jnp.zeros(tensor.layout.local_shape, tensor.dtype)

    def checked(self, op: Op, tensor: Tensor, block: Array) -> Array:
        """Checks the block's shape and type against the plan. In tests, also fills its padding with garbage."""
        if (block.shape, block.dtype) != (tensor.layout.local_shape, tensor.dtype):
            raise TypeError(
                f"{op.source}: {op.name} gave a block of {block.dtype}{list(block.shape)}, but its share of "
                f"{tensor} in layout {tensor.layout} is {tensor.dtype}{list(tensor.layout.local_shape)}."
            )
        if self.settings.poison and not is_key(tensor.dtype) and not _is_on_host(block):
            inexact = jnp.issubdtype(tensor.dtype, jnp.inexact)
            return masked(block, tensor.layout, None, np.nan if inexact else np.array(77).astype(tensor.dtype))
        return block


def _may_loop(op: Op) -> bool:
    """Whether the op has a kernel with while loops, or binds a primitive whose bodies were not opened."""
    if isinstance(op, NestLaunch):
        return op.has_while_loops
    inner = op.each if isinstance(op, ops.Map) else op
    return isinstance(inner, ops.Bind) and inner.primitive.has_bodies


def _types_used(op: Op) -> list[Any]:
    """The types of the op's tensors, and the integer type that can index their longest dimension."""
    tensors = (*op.inputs, *op.outputs)
    longest = max((size for tensor in tensors for size in padded_shape(tensor.layout)), default=0)
    return [index_type(0 if op.bodies else longest), *(tensor.dtype for tensor in tensors)]


def _is_on_host(block: Array) -> bool:
    return jax.typeof(block).memory_space == jax.memory.Space.Host


def _on_device(block: Array) -> Array:
    return jax.device_put(block, jax.memory.Space.Device) if _is_on_host(block) else block


def _operands(op: Op, env: Env) -> list[Array]:
    """The blocks of the op's inputs, fetched from the host's memory where the op computes with them.

    A scan's stacked inputs may stay there, and so may whatever an op only passes on.
    """
    fetched = op.carries if isinstance(op, ops.Scan) else 0 if isinstance(op, ops.Offload | ops.Barrier) else None
    blocks = [env[tensor] for tensor in op.inputs]
    return [block if fetched is not None and i >= fetched else _on_device(block) for i, block in enumerate(blocks)]
