"""Wraps a plan's graph in `shard_map`."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import Array

from autopm import compat
from autopm.emit.emitter import Emitter
from autopm.meshes import partition_spec
from autopm.settings import Settings
from planner.graph import Graph


def launch(graph: Graph, settings: Settings, arrays: Sequence[Array]) -> list[Array]:
    """The graph on whole sharded arrays, for use under `jit`."""

    def per_device(*blocks: Array) -> list[Array]:
        return Emitter(settings).run(graph, [compat.with_weak_type(block, False) for block in blocks], {})

    return jax.shard_map(
        per_device,
        mesh=settings.devices,
        in_specs=tuple(partition_spec(tensor.layout) for tensor in graph.inputs),
        out_specs=[partition_spec(tensor.layout) for tensor in graph.outputs],
        check_vma=False,
    )(*arrays)
