"""Reads and writes of single elements on other devices, in rounds of fixed capacity.

Messages are grouped by owner, and each round one `all_to_all` carries as many for each owner as
fit. Memory stays that of the messages however they are spread: a crowded owner costs more rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import everywhere_max, gather, scatter
from planner.layout import ceil_div
from planner.mesh import Axes, ProcessMesh

NOWHERE = np.int32(2**31 - 1)
# Capacity beyond an even share, so that evenly spread messages need one round.
SLACK = 1.125


class Post:
    """Message i is for element `offsets[i]` of device `owners[i]` along `axes`, if it is `active`."""

    def __init__(self, mesh: ProcessMesh, axes: Axes, owners: Array, offsets: Array, active: Array) -> None:
        self._names, self._offsets = mesh.names(axes), offsets
        parts, count = mesh.parts(axes), len(owners)
        self._capacity = min(count, int(SLACK * count / parts) + 8)
        self._order, self._starts = _grouped(jnp.where(active, owners, np.int32(parts)), parts)
        self._rounds = everywhere_max(ceil_div(jnp.diff(self._starts).max(), self._capacity), mesh)

    def _swap(self, parcels: Array) -> Array:
        return lax.all_to_all(parcels, self._names, 0, 0, tiled=True)

    def _each_round(self, step: Callable[[Any, Array, Array], Any], state: Any) -> Any:
        def body(index: Array, state: Any) -> Any:
            slots = self._starts[:-1, None] + index * self._capacity + lax.iota(np.int32, self._capacity)
            used = slots < self._starts[1:, None]
            messages = gather(self._order, slots)
            asked = self._swap(jnp.where(used, gather(self._offsets, messages), NOWHERE))
            return step(state, jnp.where(used, messages, NOWHERE), asked)

        return lax.fori_loop(np.int32(0), self._rounds, body, state)

    def fetch(self, blocks: Sequence[Array]) -> list[Array]:
        """What each of these flat blocks holds at the messages' places."""

        def step(found: list[Array], messages: Array, asked: Array) -> list[Array]:
            answers = (self._swap(gather(block, asked)) for block in blocks)
            return [scatter(old, messages.ravel(), new.ravel(), "set") for old, new in zip(found, answers)]

        return self._each_round(step, [jnp.zeros(len(self._offsets), block.dtype) for block in blocks])

    def deliver(self, block: Array, values: Array, how: str) -> Array:
        def step(block: Array, messages: Array, asked: Array) -> Array:
            return scatter(block, asked.ravel(), self._swap(gather(values, messages)).ravel(), how)

        return self._each_round(step, block)


def _grouped(owners: Array, parts: int) -> tuple[Array, Array]:
    """The messages in order of owner, and where each owner's begin; owner `parts` comes last."""
    count, bounds = len(owners), lax.iota(np.int32, parts + 1)
    serial = lax.iota(np.int32, count)
    if (parts + 1) * count < 2**31:  # one key sorts faster than a pair
        keys = lax.sort(owners * np.int32(count) + serial, is_stable=False)
        order, bounds = lax.rem(keys, np.int32(count)), bounds * np.int32(count)
    else:
        keys, order = lax.sort((owners, serial), num_keys=1)
    return order, jnp.searchsorted(keys, bounds).astype(np.int32)
