"""Calls to the host from inside `shard_map`.

An exception on one device would leave the others waiting in their next collective. So it is caught,
and its text becomes the *status*: bytes that all devices share, zero while all is well. Each call
reads the status of the one before, which also keeps the calls in order.

CPU devices can hold every thread of JAX's CPU client while they wait for a call, so a call that
used that client could wait for ever. Blocks arrive as NumPy arrays, and users' code runs on a spare device.

XLA aborts the process when a device has waited a minute in a collective. So users' code runs on a thread of its
own, and the device that waits for it goes back to meet the others every few seconds.
"""

from __future__ import annotations

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from autopm import compat
from autopm.casting import for_jax
from autopm.runtime.blocks import is_key, position
from autopm.runtime.combine import everywhere_max, from_device
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh

STATUS = ShapeDtypeStruct((2048,), np.uint8)
TICKET = ShapeDtypeStruct((), np.int32)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Whole arrays on their way in or out, by ticket and position. Several runs may be under way.
_held: dict[int, dict[int, Any]] = {}
_tickets = itertools.count()
# A device waits so many seconds at a time for a call.
PATIENCE = 2.0
_running: dict[int, Future[list[Any]]] = {}
_workers = ThreadPoolExecutor(2**10, "autopm-callback")
_host_call = compat.numpy_callback_primitive("autopm_host_call")


class CallbackError(RuntimeError):
    """Carries a callback's exception to every device. JAX reraises it as a runtime error."""


def all_well() -> Array:
    return jnp.zeros(STATUS.shape, STATUS.dtype)


def is_well(status: Array) -> Array:
    return status[0] == 0


def failing_unless(holds: Array, text: str, status: Array) -> Array:
    """The status after a check. An earlier failure stays."""
    return jnp.where(holds | ~is_well(status), status, _as_status(text))


def text_of(status: np.ndarray) -> str:
    return status.tobytes().rstrip(b"\0").decode(errors="ignore")


def _as_status(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace")[: STATUS.size].ljust(STATUS.size, b"\0"), np.uint8)


def raise_unless_well(status: Array, results: Sequence[Array]) -> None:
    """Raises on all devices, once they have their `results` and so have left every collective."""

    def fail(text: np.ndarray, *_: np.ndarray) -> list[Any]:
        raise CallbackError(text_of(text))

    # An index that XLA cannot know makes it wait for all of each result.
    at = status[0].astype(np.int32)
    samples = [lax.dynamic_slice(x, [at] * x.ndim, [1] * x.ndim) for x in map(_data, results) if x.size]
    _when(~is_well(status), fail, [], status, *samples)


def call_once(
    fn: Callable[..., Sequence[Any]],
    label: str,
    status: Array,
    operands: Sequence[tuple[Array, Layout]],
    types: Sequence[ShapeDtypeStruct],
    direct: Sequence[int],
    kept: Collection[int],
    mesh: ProcessMesh,
) -> tuple[Array, Array, list[Array]]:
    """Runs `fn` on whole operands, on the first device's host. Gives a status, a ticket and `direct` results.

    The results at the positions `kept` stay on the host, until `deliver` is given the ticket for each.
    """
    active = (position(mesh, mesh.live_axes) == 0) & is_well(status)
    split = [i for i, (_, layout) in enumerate(operands) if layout.splits]
    whole = [i for i in range(len(operands)) if i not in split]
    ticket = _when(active, _open, [TICKET])[0] if split else jnp.zeros((), np.int32)
    for i in split:
        ticket = _collect(active, ticket, i, *operands[i])

    def run(ticket: np.ndarray, *values: np.ndarray) -> list[Any]:
        arrived = _held.pop(int(ticket), {})
        for value in arrived.values():
            if isinstance(value, MemoryError):
                raise value
        arrived |= dict(zip(whole, values))
        given = [jax.device_put(arrived.pop(i)) for i in range(len(operands))]
        results = checked(fn(*given), types)
        (issued,) = _open({i: results[i] for i in kept}) if kept else (np.int32(0),)
        return [issued, *(results[i] for i in direct)]

    returned = [TICKET, *(types[i] for i in direct)]
    values = (_data(operands[i][0]) for i in whole)
    found = _patiently(active, _caught(run, label, returned), [STATUS, *returned], mesh, ticket, *values)
    failure, ticket, *results = (from_device(value, 0, mesh, mesh.live_axes) for value in found)
    return status | failure, ticket, results


def deliver(ticket: Array, index: int, layout: Layout, dtype: Any) -> Array:
    """This device's block of a result that `call_once` kept; zeros if the call failed."""
    mesh, kind = layout.mesh, ShapeDtypeStruct(layout.local_shape, dtype)
    active, parts = (position(mesh, mesh.live_axes) == 0) & (ticket != 0), mesh.parts(layout.axes)

    def cut(ticket: np.ndarray, at: np.ndarray) -> list[Any]:
        held, block = _held[int(ticket)], np.zeros(kind.shape, dtype)
        there, here = _views(held[index], block, layout, int(at))
        here[...] = there
        if int(at) == parts - 1:
            del held[index]
            if not held:
                _held.pop(int(ticket), None)
        return [block]

    def step(at: Array, block: Array) -> Array:
        piece = from_device(_when(active, cut, [kind], ticket, at)[0], 0, mesh, mesh.live_axes)
        return jnp.where(position(mesh, layout.axes) == at, piece, block)

    return lax.fori_loop(np.int32(0), np.int32(parts), step, jnp.zeros(kind.shape, dtype))


def call_for_each_block(
    fn: Callable[..., Sequence[Any]],
    label: str,
    status: Array,
    blocks: Sequence[Array],
    types: Sequence[ShapeDtypeStruct],
    mesh: ProcessMesh,
    axes: Collection[int],
) -> tuple[Array, list[Array]]:
    """Runs `fn(device, *blocks)` on each device's own host; of those that agree along `axes`, only the first."""
    copies = tuple(axis for axis in mesh.live_axes if axis not in axes)
    active, device = (position(mesh, copies) == 0) & is_well(status), position(mesh, mesh.live_axes)
    failure, *results = _patiently(
        active, _caught(fn, label, types), [STATUS, *types], mesh, device, *map(_data, blocks)
    )
    first = lax.pmin(jnp.where(is_well(failure), mesh.size, device), mesh.names(mesh.live_axes))
    shared = [from_device(result, 0, mesh, copies) if copies else result for result in results]
    return status | from_device(failure, first, mesh, mesh.live_axes), shared


def checked(results: Sequence[Any], types: Sequence[ShapeDtypeStruct]) -> list[np.ndarray]:
    arrays = [np.asarray(result) for result in results]
    arrays = [for_jax(array, "Its result") for array in arrays]
    if described(arrays) != described(types):
        raise TypeError(f"It returned {described(arrays)}, but has to return {described(types)}.")
    return arrays


def corner(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A view of the first elements along each dimension."""
    index: Any = (*map(slice, shape), ...)
    return array[index]


def described(types: Sequence[Any]) -> str:
    return ", ".join(f"{each.dtype}{list(each.shape)}" for each in types) or "nothing"


def _data(block: Array) -> Array:
    return jax.random.key_data(block) if is_key(block.dtype) else block


def _when(
    active: Array, fn: Callable[..., list[Any]], types: Sequence[ShapeDtypeStruct], *args: Any
) -> list[Array]:
    return lax.cond(
        active,
        lambda: _host_call.bind(*args, fn=fn, types=tuple(types)),
        lambda: [jnp.zeros(each.shape, each.dtype) for each in types],
    )


def _patiently(
    active: Array, fn: Callable[..., list[Any]], types: Sequence[ShapeDtypeStruct], mesh: ProcessMesh, *args: Any
) -> list[Array]:
    """As `_when`, for an `fn` that may take any time and keep its operands. Ticket 0 says that it has finished."""

    def start(*operands: np.ndarray) -> list[Any]:
        copies = list(map(np.array, operands))
        try:
            _running[ticket := _new_ticket()] = _workers.submit(fn, *copies)
        except RuntimeError:  # Python is exiting and starts no more threads, but JAX still waits for the call
            return [np.int32(0), *fn(*copies)]
        return resume(ticket)

    def resume(ticket: Any) -> list[Any]:
        if wait([_running[int(ticket)]], PATIENCE).done:
            return [np.int32(0), *_running.pop(int(ticket)).result()]
        return [np.int32(ticket), *(np.zeros(each.shape, each.dtype) for each in types)]

    def wait_again(state: list[Array]) -> list[Array]:
        ticket, *results = lax.cond(
            state[1] != 0, lambda: _host_call.bind(state[1], fn=resume, types=(TICKET, *types)), lambda: state[1:]
        )
        return [everywhere_max(ticket, mesh), ticket, *results]

    ticket, *results = _when(active, start, [TICKET, *types], *args)
    return lax.while_loop(
        lambda state: state[0] != 0, wait_again, [everywhere_max(ticket, mesh), ticket, *results]
    )[2:]


def _new_ticket() -> int:
    return next(_tickets) % (2**31 - 1) + 1


def _caught(
    fn: Callable[..., Sequence[Any]], label: str, types: Sequence[ShapeDtypeStruct]
) -> Callable[..., list[Any]]:
    """`fn`, with a status in front of its results."""

    def run(*args: np.ndarray) -> list[Any]:
        try:
            with jax.default_device(compat.spare_cpu()), compat.mesh_context():
                return [np.zeros(STATUS.shape, STATUS.dtype), *fn(*args)]
        except BaseException as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_PACKAGE)]
            text = f"{label} failed with {type(error).__name__}: {error}\n"
            text += "".join(traceback.format_list(frames[-3:]))
            return [_as_status(text), *(np.zeros(each.shape, each.dtype) for each in types)]

    return run


def _open(arrays: dict[int, Any] | None = None) -> list[Any]:
    ticket = _new_ticket()
    _held[ticket] = arrays or {}
    return [np.int32(ticket)]


def _collect(active: Array, ticket: Array, index: int, block: Array, layout: Layout) -> Array:
    """The blocks go to the host one at a time, so no device has room set aside for the whole."""

    def step(at: Array, ticket: Array) -> Array:
        piece = from_device(_data(block), at, layout.mesh, layout.axes)
        return _when(active, functools.partial(_place, index, layout), [TICKET], ticket, at, piece)[0]

    return lax.fori_loop(np.int32(0), np.int32(layout.mesh.parts(layout.axes)), step, ticket)


def _place(index: int, layout: Layout, ticket: np.ndarray, at: np.ndarray, block: np.ndarray) -> list[Any]:
    held = _held[int(ticket)]
    if index not in held:
        try:
            held[index] = np.empty((*layout.shape, *block.shape[len(layout.shape) :]), block.dtype)
        except MemoryError as error:
            held[index] = error
    if isinstance(held[index], np.ndarray):
        there, here = _views(held[index], block, layout, int(at))
        there[...] = here
    return [ticket]


def _views(whole: np.ndarray, block: np.ndarray, layout: Layout, at: int) -> tuple[np.ndarray, np.ndarray]:
    """The elements that block number `at` has in common with the whole, as they lie in each."""
    mesh, factors = layout.mesh, [factor for own in layout.factors for factor in own]
    sizes = [mesh.shape[axis] for axis in layout.axes]
    place = dict(zip(layout.axes, np.unravel_index(at, sizes))) if sizes else {}
    there: list[slice] = []
    for factor in factors:
        number = functools.reduce(lambda n, axis: n * mesh.shape[axis] + int(place[axis]), factor.axes, 0)
        there.append(slice(number * factor.block, (number + 1) * factor.block))
    words = whole.shape[len(layout.shape) :]
    index: Any = (*there, ...)
    common = whole.reshape([*(factor.size for factor in factors), *words])[index]
    folded = block.reshape([*(factor.block for factor in factors), *words])
    return common, corner(folded, common.shape)
