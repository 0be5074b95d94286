"""Runs a particle region: a loop over tiles of rows, then another over the rows that strayed.

The first loop serves every index from the halo. A row with any index past it writes nothing and is
flagged; the second loop does those rows again with their indices routed, and usually never turns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.emit.access import Far, Near, frame_of
from autopm.emit.rows import Rows, as_rows
from autopm.runtime import strays
from autopm.runtime.indexing import counted_once
from autopm.runtime.routing import NOWHERE, rounds_for
from planner import views
from planner.graph import Op
from planner.layout import ceil_div
from planner.signature import Indexing
from planner.views import View

Observer = Callable[[Near, Array], Any]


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
        self.outputs, self.platform = op.outputs, platform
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
        self.tile = views.tile_rows(self.total, platform)
        self.tiles = ceil_div(self.total, self.tile)
        self.leaks = any(each.kind in ("take", "put") and frame_of(each).leaky_dims for each in self.body.ops)

    def run(self, observe: Observer | None = None) -> tuple[list[Array], Any]:
        """`observe` sees each tile and its fresh rows; what it returns is stacked beside the results."""
        firsts = [chain.puts[0][0] for chain in self.chains]
        state = _State(
            [jnp.ravel(counted_once(self.stored[put.inputs[0]], put.output.layout)) for put in firsts],
            [lax.empty(self._folded(sink), sink.output.dtype) for sink in self.sinks],
        )

        def step(carry: tuple[_State, Array], index: Array) -> tuple[tuple[_State, Array], Any]:
            state, rows, fresh, words = self._tile(carry[0], index)
            count = carry[1] if words is None else carry[1] + strays.counts(words).sum(dtype=np.int32)
            return (state, count), (words, observe(rows, fresh) if observe else None)

        (state, count), (words, seen) = lax.scan(step, (state, jnp.int32(0)), lax.iota(np.int32, self.tiles))
        if self.leaks:
            state = self._mend(state, words, count)
        made = dict(zip((chain.puts[-1][0].output for chain in self.chains), state.grids))
        made |= dict(zip((sink.output for sink in self.sinks), state.columns))
        return [made[tensor].reshape(tensor.layout.local_shape) for tensor in self.outputs], seen

    def _folded(self, sink: Op) -> tuple[int, ...]:
        shape = as_rows(sink.output.layout.local_shape, self.views[sink])
        assert shape
        return shape

    def _first_row(self, tile: Array) -> Array:
        """The last tile overlaps the one before it rather than run past the end."""
        return lax.min(tile * np.int32(self.tile), np.int32(self.total - self.tile))

    def _results(self, rows: Rows) -> list[Array]:
        results = []
        for sink in self.sinks:
            before, _, after = self._folded(sink)
            vectors = rows.value(sink.output, self.views[sink]).reshape(before, after)
            results.append(jnp.stack([jnp.stack([rows.kept(v) for v in group], -1) for group in vectors]))
        return results

    def _tile(self, state: _State, index: Array) -> tuple[_State, Near, Any, Any]:
        start = self._first_row(index)
        rows = Near(self.body, self.stored, self.total, start + lax.iota(np.int32, self.tile), start)
        results = self._results(rows)
        writes = [rows.writes(chain.puts) for chain in self.chains]
        places = [rows.places(each) for each in writes]
        fresh = rows.numbers >= index * np.int32(self.tile) if self.total % self.tile else np.True_
        words = strays.packed(rows.all_of([rows.strayed(), fresh])) if self.leaks else None
        # Read back from the words, or XLA would work out the flag again for every corner.
        wanted = (
            fresh
            if words is None
            else lax.optimization_barrier(rows.all_of([fresh, ~strays.unpacked(words, self.tile)]))
        )
        grids = [
            rows.put(grid, own, at, wanted, chain.how)
            for grid, own, at, chain in zip(state.grids, writes, places, self.chains)
        ]
        columns = [
            lax.dynamic_update_slice_in_dim(old, new, start, 1, allow_negative_indices=False)
            for old, new in zip(state.columns, results)
        ]
        return _State(grids, columns), rows, fresh, words

    def _mend(self, state: _State, words: Array, count: Array) -> _State:
        per_tile, words = np.int32(words.shape[1]), words.ravel()
        batch = min(self.total, max(self.tile, 16 * self.mesh.size))

        def again(_: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            state, start = carry
            positions = strays.flagged(words, start, batch, self.platform)
            active, word, bit = positions >= 0, lax.max(positions, np.int32(0)) >> 5, positions & 31
            numbers = self._first_row(lax.div(word, per_tile)) + bit * per_tile + lax.rem(word, per_tile)
            rows = Far(active, self.platform, self.body, self.stored, self.total, numbers)
            targets = lax.select(active, numbers, lax.full_like(numbers, NOWHERE))
            grids = [
                rows.put(grid, rows.writes(chain.puts), chain.how) for grid, chain in zip(state.grids, self.chains)
            ]
            columns = [
                old.at[:, targets].set(new, mode="drop", wrap_negative_indices=False)
                for old, new in zip(state.columns, self._results(rows))
            ]
            return _State(grids, columns), lax.select(
                active[-1], positions[-1] + 1, np.int32(strays.WORD * len(words))
            )

        return lax.fori_loop(np.int32(0), rounds_for(count, batch, self.mesh), again, (state, np.int32(0)))[0]
