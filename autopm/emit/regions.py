"""Runs a particle region: a loop over tiles of rows, then another over the rows that strayed.

The first loop serves every index from the halo. A row with any index past it writes nothing and is
flagged; the second loop does those rows again with their indices routed, and usually never turns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.emit.access import Far, Near, frame_of
from autopm.emit.rows import Rows, as_rows
from autopm.runtime import strays
from autopm.runtime.combine import everywhere_max
from autopm.runtime.indexing import counted_once
from autopm.runtime.routing import NOWHERE
from planner import views
from planner.graph import Op
from planner.layout import ceil_div
from planner.signature import Indexing
from planner.views import View

# Rows in a tile. On a CPU a tile's vectors stay in cache; an accelerator needs enough to fill it.
CPU_TILE, ACCELERATOR_TILE = 4096, 2**21
# A tile's temporaries are some hundred bytes a row, so it is at most this share of the rows.
MIN_TILES = 16


class _Chain(NamedTuple):
    """Puts that follow each other into one grid."""

    puts: list[tuple[Op, View]]
    how: str


class _State(NamedTuple):
    grids: list[Array]
    columns: list[Array]


class Region:
    def __init__(self, op: Op, blocks: Sequence[Array], platform: str) -> None:
        (self.body,) = op.bodies
        self.views: dict[Op, View] = op.params["views"]
        self.stored = dict(zip(op.inputs, blocks))
        self.outputs = op.outputs
        self.mesh = op.outputs[0].layout.mesh
        makers = {each.output: each for each in self.body.ops}
        self.sinks = [makers[tensor] for tensor in op.outputs if makers[tensor].kind != "put"]
        self.chains = []
        for last in (makers[tensor] for tensor in op.outputs if makers[tensor].kind == "put"):
            puts = [last]
            while puts[0].inputs[0] in makers and makers[puts[0].inputs[0]].kind == "put":
                puts.insert(0, makers[puts[0].inputs[0]])
            assert isinstance(last.signature, Indexing)
            self.chains.append(_Chain([(put, self.views[put]) for put in puts], last.signature.combine))
        self.total = views.row_count(self.views[makers[op.outputs[0]]])
        largest = CPU_TILE if platform == "cpu" else ACCELERATOR_TILE
        self.tile = min(self.total, largest, ceil_div(self.total, MIN_TILES * strays.WORD) * strays.WORD)
        self.tiles = ceil_div(self.total, self.tile)
        self.leaks = any(each.kind in ("take", "put") and frame_of(each).leaky_dims for each in self.body.ops)

    def run(self, observe: Callable[[Near, Array], Array] | None = None) -> tuple[list[Array], Array | None]:
        """`observe` sees each tile and its fresh rows; what it returns is stacked beside the results."""
        firsts = [chain.puts[0][0] for chain in self.chains]
        state = _State(
            [jnp.ravel(counted_once(self.stored[put.inputs[0]], put.output.layout)) for put in firsts],
            [lax.empty(self._folded(sink), sink.output.dtype) for sink in self.sinks],
        )
        state, (words, seen) = lax.scan(
            lambda state, index: self._tile(state, index, observe), state, lax.iota(np.int32, self.tiles)
        )
        if self.leaks:
            state = self._mend(state, words)
        made = dict(zip((chain.puts[-1][0].output for chain in self.chains), state.grids))
        made |= dict(zip((sink.output for sink in self.sinks), state.columns))
        return [made[tensor].reshape(tensor.layout.local_shape) for tensor in self.outputs], seen

    def _folded(self, sink: Op) -> tuple[int, ...]:
        shape = as_rows(sink.output.layout.local_shape, self.views[sink])
        assert shape
        return shape

    def _first_row(self, tile: Array) -> Array:
        """The last tile overlaps the one before it rather than run past the end."""
        return jnp.minimum(tile * np.int32(self.tile), np.int32(self.total - self.tile))

    def _results(self, rows: Rows) -> list[Array]:
        results = []
        for sink in self.sinks:
            before, _, after = self._folded(sink)
            vectors = rows.value(sink.output, self.views[sink]).reshape(before, after)
            results.append(jnp.stack([jnp.stack([rows.spread(v) for v in group], -1) for group in vectors]))
        return results

    def _tile(
        self, state: _State, index: Array, observe: Callable[[Near, Array], Array] | None
    ) -> tuple[_State, tuple[Array | None, Array | None]]:
        start = self._first_row(index)
        rows = Near(self.body, self.stored, self.total, start + lax.iota(np.int32, self.tile), start)
        results = self._results(rows)
        writes = [rows.writes(chain.puts) for chain in self.chains]
        places = [rows.places(each) for each in writes]
        fresh = rows.numbers >= index * np.int32(self.tile) if self.total % self.tile else np.True_
        strayed = rows.strayed() & fresh if self.leaks else np.False_
        wanted = fresh & ~strayed
        state = _State(
            [rows.put(*each, wanted, chain.how) for *each, chain in zip(state.grids, writes, places, self.chains)],  # type: ignore[call-arg]
            [
                lax.dynamic_update_slice_in_dim(old, new, start, 1, allow_negative_indices=False)
                for old, new in zip(state.columns, results)
            ],
        )
        return state, (strays.packed(strayed) if self.leaks else None, observe(rows, fresh) if observe else None)  # type: ignore[arg-type]

    def _mend(self, state: _State, words: Array) -> _State:
        per_tile, words = words.shape[1], words.ravel()
        count = strays.counts(words).sum(dtype=np.int32)
        batch = min(self.total, max(self.tile, 16 * self.mesh.size))
        rounds = everywhere_max(ceil_div(count, batch), self.mesh)
        totals = lax.cond(
            count > 0, lambda: jnp.cumsum(strays.counts(words)), lambda: jnp.zeros(len(words), np.int32)
        )

        def again(index: Array, state: _State) -> _State:
            ranks = index * np.int32(batch) + lax.iota(np.int32, batch)
            word, bit = strays.nth_flagged(words, totals, ranks)
            active = ranks < count
            numbers = jnp.where(active, self._first_row(word // per_tile) + bit * per_tile + word % per_tile, 0)
            rows = Far(active, self.body, self.stored, self.total, numbers)
            targets = jnp.where(active, numbers, NOWHERE)
            return _State(
                [
                    rows.put(grid, rows.writes(chain.puts), chain.how)
                    for grid, chain in zip(state.grids, self.chains)
                ],
                [
                    old.at[:, targets].set(new, mode="drop", wrap_negative_indices=False)
                    for old, new in zip(state.columns, self._results(rows))
                ],
            )

        return lax.fori_loop(np.int32(0), rounds, again, state)
