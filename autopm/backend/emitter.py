"""Runs a plan's graph on the blocks of one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend import jaxdecomp, lowerings  # noqa: F401
from autopm.backend.kernels import run_launch
from autopm.backend.lowerings.operators import host_operator
from autopm.backend.registry import lower
from autopm.backend.strays import run_exchange, run_route
from autopm.meshes import padded_shape
from autopm.runtime import fft, host, reshard
from autopm.runtime.blocks import is_key, masked
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.kernel.program import index_type
from planner.lower.particles.region import Region
from planner.lower.particles.strays import StrayExchange, StrayRoute

Env = Mapping[Tensor, Any]


def calls_host(graph: Graph) -> bool:
    return any(op.calls_host for op, _ in graph.walk())


def can_fail(steps: Sequence[Op]) -> bool:
    """Whether any of these ops, or of those in their bodies, calls the host or checks something."""
    return any(
        op.calls_host or isinstance(op, ops.Check) or any(can_fail(body.ops) for body in op.bodies) for op in steps
    )


def _types_used(op: Op) -> list[Any]:
    """Those of the op's tensors, and that of the positions along their dimensions."""
    tensors = (*op.inputs, *op.outputs)
    longest = max((size for tensor in tensors for size in padded_shape(tensor.layout)), default=0)
    return [index_type(0 if op.bodies else longest), *(tensor.dtype for tensor in tensors)]


def _is_on_host(block: Array) -> bool:
    return jax.typeof(block).memory_space == jax.memory.Space.Host


def _on_device(block: Array) -> Array:
    return jax.device_put(block, jax.memory.Space.Device) if _is_on_host(block) else block


def _operands(op: Op, env: Env) -> list[Array]:
    """Only a scan's stacks, and what is passed on as it is, stay in the host's memory."""
    fetched = op.carries if isinstance(op, ops.Scan) else 0 if isinstance(op, ops.Offload | ops.Barrier) else None
    blocks = [env[tensor] for tensor in op.inputs]
    return [block if fetched is not None and i >= fetched else _on_device(block) for i, block in enumerate(blocks)]


class Emitter:
    """`status` is that of the checks and the calls to the host so far, if there were any.

    If it `stops_scans`, they end early once one has failed. While loops always do.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.status: Array | None = None
        self.stops_scans = False
        self.fetched: dict[Tensor, set[int]] = {}  # by a callback's ticket, the large results that are read

    def run(self, graph: Graph, blocks: Sequence[Array], outer: Env, fetched: int | None = None) -> list[Array]:
        """The first `fetched` results, or all, are in the device's memory. The others may be in the host's."""
        self.note_fetches(graph)
        env = {tensor: outer[tensor] for tensor in graph.captures} | dict(zip(graph.inputs, blocks))
        for op in graph.ops:
            with compat.keeping(_types_used(op)):
                results = self.lower(op, _operands(op, env), env)
                for tensor, block in zip(op.outputs, results, strict=True):
                    env[tensor] = self.checked(op, tensor, block)
        with compat.keeping(tensor.dtype for tensor in graph.outputs):
            results = [compat.with_weak_type(jnp.asarray(env[tensor]), False) for tensor in graph.outputs]
            return [*map(_on_device, results[:fetched]), *(results[fetched:] if fetched is not None else ())]

    def note_fetches(self, graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op, ops.FromHost):
                self.fetched.setdefault(op.inputs[0], set()).add(op.index)

    def lower(self, op: Op, blocks: list[Array], env: Env) -> Sequence[Array]:
        if self.status is None and can_fail([op]):
            self.status = host.all_well()
        match op:
            case Region():
                return self.region(op, blocks)
            case Launch():
                return run_launch(op, blocks, self.settings)
            case StrayRoute():
                return run_route(op, blocks[0], self.settings)
            case StrayExchange():
                return run_exchange(op, blocks, self.settings)
            case ops.Scan():
                return self.scan(op, blocks, env)
            case ops.While():
                return self.while_loop(op, blocks, env)
            case ops.Cond():
                return self.cond(op, blocks[0], env)
            case ops.Fft():
                return [self.fft(op, jnp.asarray(blocks[0]))]
            case ops.Reshard():
                return [reshard.take_step(blocks[0], op.step, is_cpu=self.settings.platform == "cpu")]
            case ops.Callback():
                return self.callback(op, blocks)
            case ops.Check():
                assert self.status is not None
                self.status = host.failing_unless(blocks[0], str(op.finding), self.status)
                return blocks
            case ops.FromHost():
                return [host.deliver(blocks[0], op.index, op.output.layout, op.output.dtype)]
            case ops.HostOperator():
                assert self.status is not None
                self.status, results = host_operator(op, self.status, *blocks)
                return results
            case ops.Bind(primitive=primitive) | ops.Map(each=ops.Bind(primitive=primitive)):
                if self.status is not None and primitive.has_bodies:
                    # A small loop may never end on the zeros that a failed callback leaves.
                    blanks = [self.blank(tensor) for tensor in op.outputs]
                    return lax.cond(host.is_well(self.status), lambda: lower(op, blocks), lambda: blanks)
        return lower(op, blocks)

    def fft(self, op: ops.Fft, block: Array) -> Array:
        if op.transform == "irfft" and self.settings.platform != "cpu":
            block = fft.with_hermitian_planes(block, op.axes, op.output.shape[op.axes[-1]])
        return fft.transformed(block, op.transform, op.axes, op.output.shape)

    def region(self, op: Region, blocks: list[Array]) -> Sequence[Array]:
        return run_launch(op, blocks, self.settings, None if op.is_native else op.tile, op.initial)

    def callback(self, op: ops.Callback, blocks: list[Array]) -> list[Array]:
        assert self.status is not None
        operands = [(block, tensor.layout) for block, tensor in zip(blocks[: op.operands], op.inputs)]
        label, kept = f"{op.source}: {op.name}", self.fetched.get(op.outputs[0], ())
        types = [jax.ShapeDtypeStruct(*each) for each in op.types]
        self.status, ticket, results = host.call_once(
            op.function, label, self.status, operands, types, op.direct, kept, self.settings.mesh
        )
        return [ticket, *results]

    def run_from(
        self, status: Array | None, graph: Graph, blocks: Sequence[Array], env: Env, fetched: int | None = None
    ) -> tuple[Array | None, list[Array]]:
        """Runs a body, and returns its status too."""
        before, self.status = self.status, status
        results = self.run(graph, blocks, env, fetched)
        after, self.status = self.status, before
        return after, results

    def scan(self, op: ops.Scan, blocks: list[Array], env: Env) -> list[Array]:
        carries, stops = op.carries, self.stops_scans and self.status is not None

        def step(state: tuple[Array | None, list[Array]], xs: list[Array]) -> tuple[Any, list[Array]]:
            status, results = self.run_from(
                state[0], op.bodies[0], [*state[1], *xs], env, None if stops else carries
            )
            return (status, results[:carries]), results[carries:]

        start, xs = (self.status, blocks[:carries]), blocks[carries:]
        if not stops:
            (self.status, state), ys = lax.scan(step, start, xs, op.length, op.reverse, op.unroll)
        else:
            ys = [self.blank(tensor) for tensor in op.outputs[carries:]]
            (self.status, state), ys = _scan_while_well(step, start, xs, ys, op.length, op.reverse)
        return [*state, *ys]

    def while_loop(self, op: Op, blocks: list[Array], env: Env) -> list[Array]:
        test, step = op.bodies
        if self.status is None:
            return lax.while_loop(
                lambda state: self.run(test, state, env)[0], lambda state: self.run(step, state, env), blocks
            )

        # The test may call the host too, so it runs where it can pass its status on.
        def tested(status: Any, state: list[Array]) -> tuple[Array, Any, list[Array]]:
            status, (going,) = self.run_from(status, test, state, env)
            return going & host.is_well(status), status, state

        _, self.status, state = lax.while_loop(
            lambda each: each[0],
            lambda each: tested(*self.run_from(each[1], step, each[2], env)),
            tested(self.status, blocks),
        )
        return state

    def cond(self, op: Op, index: Array, env: Env) -> list[Array]:
        branches = [lambda body=body: self.run_from(self.status, body, (), env) for body in op.bodies]
        self.status, results = lax.switch(index, branches)
        return results

    def blank(self, tensor: Tensor) -> Array:
        return jnp.zeros(tensor.layout.local_shape, tensor.dtype)

    def checked(self, op: Op, tensor: Tensor, block: Array) -> Array:
        if (block.shape, block.dtype) != (tensor.layout.local_shape, tensor.dtype):
            raise TypeError(
                f"{op.source}: {op.name} gave a block of {block.dtype}{list(block.shape)}, but its share of "
                f"{tensor} in layout {tensor.layout} is {tensor.dtype}{list(tensor.layout.local_shape)}."
            )
        if self.settings.poison and not is_key(tensor.dtype) and not _is_on_host(block):
            inexact = jnp.issubdtype(tensor.dtype, jnp.inexact)
            return masked(block, tensor.layout, None, np.nan if inexact else np.array(77).astype(tensor.dtype))
        return block


def _scan_while_well(
    step: Callable[..., Any], start: Any, xs: list[Array], ys: list[Array], length: int, reverse: bool
) -> tuple[Any, list[Array]]:
    """A scan that stops when the status, which leads its state, tells of a failure."""

    def turn(each: tuple[Array, Any, list[Array]]) -> tuple[Array, Any, list[Array]]:
        count, state, ys = each
        at = length - 1 - count if reverse else count
        state, made = step(state, [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in xs])
        return (
            count + 1,
            state,
            jax.tree.map(lambda y, new: lax.dynamic_update_index_in_dim(y, new, at, 0), ys, made),
        )

    def is_going(each: tuple[Array, Any, list[Array]]) -> Array:
        return (each[0] < length) & host.is_well(each[1][0])

    return lax.while_loop(is_going, turn, (jnp.zeros((), np.int32), start, ys))[1:]
