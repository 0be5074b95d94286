"""Runs a plan's graph on the blocks of one device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.emit.regions import Region
from autopm.rules.registry import LOWERINGS
from autopm.runtime.blocks import is_key, masked
from autopm.settings import Settings
from planner.graph import Graph, Op, Tensor
from planner.signature import Cond, Scan, While

Env = Mapping[Tensor, Any]


class Emitter:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, graph: Graph, blocks: Sequence[Array], outer: Env) -> list[Array]:
        env = {tensor: outer[tensor] for tensor in graph.captures} | dict(zip(graph.inputs, blocks))
        for op in graph.ops:
            results = self.lower(op, [env[tensor] for tensor in op.inputs], env)
            for tensor, block in zip(op.outputs, results, strict=True):
                env[tensor] = self.checked(op, tensor, block)
        return [compat.with_weak_type(jnp.asarray(env[tensor]), False) for tensor in graph.outputs]

    def lower(self, op: Op, blocks: list[Array], env: Env) -> Sequence[Array]:
        if op.kind == "region":
            return Region(op, blocks, self.settings.platform).run()[0]
        if isinstance(op.signature, Scan):
            return self.scan(op, op.signature.carries, blocks, env)
        if isinstance(op.signature, While):
            test, step = op.bodies
            return lax.while_loop(
                lambda state: self.run(test, state, env)[0], lambda state: self.run(step, state, env), blocks
            )
        if isinstance(op.signature, Cond):
            return lax.switch(blocks[0], [lambda body=body: self.run(body, (), env) for body in op.bodies])
        results = LOWERINGS[op.kind](op, *blocks)
        return results if isinstance(results, list | tuple) else [results]

    def scan(self, op: Op, carries: int, blocks: list[Array], env: Env) -> list[Array]:
        def step(state: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = self.run(op.bodies[0], [*state, *xs], env)
            return results[:carries], results[carries:]

        state, ys = lax.scan(step, blocks[:carries], blocks[carries:], op.trips, **op.params)
        return [*state, *ys]

    def checked(self, op: Op, tensor: Tensor, block: Array) -> Array:
        if (block.shape, block.dtype) != (tensor.layout.local_shape, tensor.dtype):
            raise TypeError(
                f"{op.source}: {op.name} gave a block of {block.dtype}{list(block.shape)}, but its share of "
                f"{tensor} in layout {tensor.layout} is {tensor.dtype}{list(tensor.layout.local_shape)}."
            )
        if self.settings.poison and not is_key(tensor.dtype):
            inexact = jnp.issubdtype(tensor.dtype, jnp.inexact)
            return masked(block, tensor.layout, None, np.nan if inexact else np.array(77).astype(tensor.dtype))
        return block
