"""Runs loop nests: in one launch if their tables and grids are whole, and otherwise in rounds, with ghosts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.kernels import Arrays, run_kernel, types_used, uninitialised
from autopm.backend.registry import Scope, lowering
from autopm.runtime import ghosts
from autopm.runtime.attempts import Window, active_rows, next_window
from autopm.runtime.combine import max_over_devices
from autopm.settings import Settings
from planner.kernel.builder import Kernel
from planner.kernel.program import Buffer, index_type
from planner.lower.nests.ghosts import GhostNest
from planner.lower.nests.launch import NestLaunch
from planner.lower.nests.paged import ACTIVE, DONE, FLAG, Directory, Result, Wanted
from planner.lower.nests.stepping import FIRST_ROW

# The name under which the rounds appear in XLA's profiles.
SCOPE = "ghosts"
# A schedule marks the pages with which it was built by its age in iterations, and later ones as added.
ADDED = 255
# A schedule cannot tell which of its pages are still needed. So it is built anew at this age, or once it has grown
# by this share.
MAX_AGE, STALE_GROWTH = 12, 0.25


@lowering(NestLaunch, with_scope=True)
def loop_nest(scope: Scope, op: NestLaunch, *blocks: Array) -> list[Array]:
    assert op.kernel
    # The kernel names a grid by its position among the inputs, which may also be that of a row output.
    kernel = op.kernel._replace(stores=tuple(map(Result, op.kernel.stores)))  # type: ignore[arg-type]
    return _outputs(op, run_kernel(kernel, dict(enumerate(blocks)), scope.settings, op.xla_tile), len(blocks))


@lowering(GhostNest, with_scope=True)
def ghost_nest(scope: Scope, op: GhostNest, *blocks: Array) -> list[Array]:
    return run_with_ghosts(op, blocks, scope.settings)[0]


def _outputs(op: NestLaunch, results: Arrays, inputs: int) -> list[Array]:
    """The nest's own outputs, given the kernel's results and the number of the nest's own inputs."""
    rows = (name for name in results if isinstance(name, Result))
    names = (*sorted(rows, key=lambda name: name.output), *range(inputs - op.grids, inputs))
    return [results[name].reshape(tensor.layout.local_shape) for name, tensor in zip(names, op.outputs)]


class Counts(NamedTuple):
    """What one device has done for a nest.

    Attributes:
        rounds: The rounds, which are the same on all devices.
        rows: The rows that it has attempted. A row counts again each time.
        pages: For each split array, the ghosts that it has made room for.
    """

    rounds: Array
    rows: Array
    pages: list[Array]


def run_with_ghosts(op: GhostNest, blocks: Sequence[Array], settings: Settings) -> tuple[list[Array], Counts]:
    assert op.kernel
    with compat.keeping(types_used(op.kernel.program)), jax.named_scope(SCOPE):
        return _Rounds(op, op.kernel, blocks, settings).run()


class _State(NamedTuple):
    """What passes from one round to the next. The lists have an item for each split array.

    Attributes:
        goes_on: Whether any device had rows to run in the last round.
        window: This device's rows in the last round.
        caches: Its pages.
        wanted: The pages that those rows missed.
        kept: The ghosts that it had when it completed its rows, if it did so in one window.
        results: The other arrays that the kernels update in place, in the order of `_Rounds.names`.
        counts: What it has done so far.
    """

    goes_on: Array
    window: Window
    caches: list[ghosts.Cache]
    wanted: list[Array]
    kept: list[Array]
    results: list[Array]
    counts: Counts


class _Rounds:
    """In a round, each device makes room for the pages that it has missed, fetches them, and attempts its rows.

    Attributes:
        inputs: The blocks of the nest's own inputs, by their positions.
        schedule: The block of the schedule, if there is one.
        hows: The reduction of each split array, or "" for a table.
        names: The names of the row outputs, the whole grids, the flags of complete rows, and what rows save.
    """

    def __init__(self, op: GhostNest, kernel: Kernel, blocks: Sequence[Array], settings: Settings) -> None:
        self.op, self.kernel, self.settings = op, kernel, settings
        self.inputs: Arrays = dict(enumerate(blocks[: len(blocks) - op.has_schedule]))
        self.schedule = blocks[-1] if op.has_schedule else None
        self.rows, self.batch = kernel.program.rows, op.stepping.program.rows if op.stepping else 0
        self.pagings = list(op.pagings.values())
        hows = {name: paint.how for name, paint in zip(kernel.paints, kernel.program.paints)}
        self.hows = [hows.get(position, "") for position in op.pagings]
        longest = op.stepping or kernel
        outputs = zip(longest.stores, longest.program.outputs)
        self.outputs = {name: buffer for name, buffer in outputs if not isinstance(name, Wanted)}
        self.names = [*self.outputs, *(name for name in hows if name in self.inputs and name not in op.pagings)]

    def run(self) -> tuple[list[Array], Counts]:
        last = lax.while_loop(lambda state: state.goes_on, self._round, self._first_state())
        results: Arrays = dict(zip(self.names, last.results))
        for (position, paging), cache in zip(self.op.pagings.items(), last.caches):
            results[position] = cache.buffer[: paging.own_pages].ravel()[: paging.layout.local_size]
        outputs = _outputs(self.op, results, len(self.inputs))
        if self.schedule is not None:
            outputs.append(_next_schedule(self.schedule, jnp.concatenate(last.kept)))
        return outputs, last.counts

    def _first_state(self) -> _State:
        zero, none, index = jnp.zeros((), np.int32), jnp.zeros((), np.float32), index_type(self.rows)
        nothing = [jnp.zeros(each.pages, bool) for each in self.pagings]
        wanted, is_sample = nothing, jnp.asarray(self.op.samples_rows)
        if self.schedule is not None:
            wanted = jnp.split(self.schedule != 0, np.cumsum([each.pages for each in self.pagings])[:-1])
            is_sample &= ~self.schedule.any()
        blocks = [self.inputs[position] for position in self.op.pagings]
        # Most of the room for ghosts is usually never touched, so it is not filled either.
        buffers = [Buffer(x.dtype, (each.slots, each.page_size)) for x, each in zip(blocks, self.pagings)]
        memory = uninitialised(buffers, blocks, self.settings) or [lax.empty(x.shape, x.dtype) for x in buffers]
        caches = list(map(ghosts.empty_cache, self.pagings, blocks, memory))
        results = [
            (lax.empty if isinstance(name, Result) else jnp.zeros)(buffer.shape, buffer.dtype)
            for name, buffer in self.outputs.items()
        ]
        results += [self.inputs[name] for name in self.names[len(results) :]]
        window = Window(jnp.zeros((), index), jnp.asarray(self.rows, index), is_sample, jnp.asarray(False))
        counts = Counts(zero, none, [none] * len(caches))
        return _State(jnp.asarray(True), window, caches, wanted, nothing, results, counts)

    def _round(self, state: _State) -> _State:
        wanted = self._with_read_ahead(state)
        counts = list(map(ghosts.counts_by_owner, self.pagings, wanted))
        window, overflows, evicts = self._next_window(state, [own.sum(dtype=np.int32) for own in counts])
        wanted, counts = [own & ~overflows for own in wanted], [jnp.where(overflows, 0, own) for own in counts]
        is_last = evicts & (window.start == self.rows)
        due = [evicts if each.can_overflow else is_last for each in self.pagings]
        leaving = [own & is_due for own, is_due in zip(map(ghosts.ghost_pages, self.pagings, state.caches), due)]
        had_one_window = is_last & (state.window.size == self.rows) & ~state.window.is_stepping
        kept = [old | (new & had_one_window) for old, new in zip(state.kept, leaving)]

        # A table sends the pages that are admitted, and a grid those that are evicted.
        sent = [
            ghosts.counts_by_owner(paging, old) if how else new
            for paging, how, old, new in zip(self.pagings, self.hows, leaving, counts)
        ]
        has_rows = (window.start < self.rows)[None]
        goes_on, *messages = self._agreed([has_rows, *map(ghosts.messages_for, self.pagings, sent)])
        caches = []
        for i, (paging, how, cache) in enumerate(zip(self.pagings, self.hows, state.caches)):
            cache = ghosts.flush(paging, cache, leaving[i], sent[i], messages[i], how) if how else cache
            cache = ghosts.evicted(paging, cache, due[i])
            caches.append(ghosts.admit(paging, cache, wanted[i], counts[i], messages[i], how))

        arrays, attempted = self._attempt(window, caches, state.results)
        return _State(
            goes_on[0] > 0,
            window,
            [cache._replace(buffer=arrays[position]) for position, cache in zip(self.op.pagings, caches)],
            [arrays[Wanted(position)] != 0 for position in self.op.pagings],
            kept,
            [arrays[name] for name in self.names],
            Counts(
                state.counts.rounds + 1,
                state.counts.rows + attempted,
                [old + new.sum(dtype=np.int32) for old, new in zip(state.counts.pages, counts)],
            ),
        )

    def _next_window(self, state: _State, missed: Sequence[Array]) -> tuple[Window, Array, Array]:
        """Returns the next window, whether the `missed` numbers of pages overflow, and whether to evict."""
        fills = [each for each in zip(self.pagings, state.caches, missed) if each[0].can_overflow]
        overflows = _any(cache.ghosts + more > paging.capacity for paging, cache, more in fills)
        is_roomy = ~_any(cache.ghosts > paging.capacity // 3 for paging, cache, _ in fills)
        is_complete = ~_any(count > 0 for count in missed) & (state.counts.rounds > 0)
        window, evicts = next_window(state.window, self.rows, self.batch, is_complete, overflows, is_roomy)
        return window, overflows, evicts

    def _with_read_ahead(self, state: _State) -> list[Array]:
        """Rows that step read ahead. In the rounds that one step takes, that fills at most half a buffer."""
        if not self.batch:
            return state.wanted
        rounds = sum(self.op.pages_per_step.values())

        def read_ahead() -> list[Array]:
            arrays = zip(self.pagings, state.caches, state.wanted)
            return [
                ghosts.with_following(each, cache, own, each.capacity // (2 * rounds))
                for each, cache, own in arrays
            ]

        return lax.cond(state.window.is_stepping, read_ahead, lambda: state.wanted)

    def _agreed(self, vectors: Sequence[Array]) -> list[Array]:
        """The maxima over all devices, from one collective."""
        maxima = max_over_devices(jnp.concatenate([each.astype(np.int32) for each in vectors]), self.settings.mesh)
        return jnp.split(maxima, np.cumsum(list(map(len, vectors)))[:-1])

    def _attempt(
        self, window: Window, caches: Sequence[ghosts.Cache], results: Sequence[Array]
    ) -> tuple[Arrays, Array]:
        """Runs both kernels, one of them on no rows. Returns all arrays, and how many rows the main kernel ran."""
        arrays = self.inputs | dict(zip(self.names, results))
        for (position, paging), cache in zip(self.op.pagings.items(), caches):
            arrays |= {position: cache.buffer, Directory(position): cache.directory}
            arrays[Wanted(position)] = jnp.zeros(paging.pages, FLAG)
        active = active_rows(window, arrays[DONE], jnp.where(window.is_stepping, 0, window.size))
        arrays |= self._run(self.kernel, arrays | {ACTIVE: active})
        if self.op.stepping:
            stepping = active_rows(window, arrays[DONE], jnp.where(window.is_stepping, self.batch, 0))
            first = jnp.minimum(window.start, self.rows - self.batch)[None]
            arrays |= self._run(self.op.stepping, arrays | {ACTIVE: stepping, FIRST_ROW: first})
        return arrays, active.sum(dtype=np.float32)

    def _run(self, kernel: Kernel, arrays: Arrays) -> Arrays:
        tile = self.op.xla_tile and min(self.op.xla_tile, kernel.program.rows)
        results = run_kernel(kernel, arrays, self.settings, tile)
        return {name: result.reshape(arrays[name].shape) for name, result in results.items()}


def _any(flags: Iterable[Array]) -> Array:
    return functools.reduce(operator.or_, flags, jnp.asarray(False))


def _next_schedule(schedule: Array, kept: Array) -> Array:
    age = jnp.where(schedule == ADDED, 0, schedule).max()
    is_added = (age > 0) & (schedule != age)
    built, added = ((kept & each).sum(dtype=np.float32) for each in (~is_added, is_added))
    is_fresh = (age < MAX_AGE) & (added <= STALE_GROWTH * built)
    return jnp.where(kept & is_fresh, jnp.where(is_added, FLAG.type(ADDED), age + 1), FLAG.type(0))
