"""Calls Python code on the host from inside `shard_map`. Three hazards shape this module.

An exception on one device would leave the others waiting in their next collective. So the exception is caught, and
its text becomes the *status*: an array of bytes that all devices share, and that is zero until something fails.
Each call reads the status of the call before it, which also keeps the calls in order.

CPU devices that wait for a call can occupy every thread of JAX's CPU client, so a call that used this client could
wait for ever. Blocks therefore arrive as NumPy arrays, and the user's code runs on a spare device.

XLA aborts the process when a device has waited a minute in a collective. So the user's code runs on a thread of
its own, and the device that waits for it joins the others in a collective every few seconds.

A *ticket* is an integer by which the traced program refers to arrays or to a running call that the host holds.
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
from autopm.runtime.combine import from_device, max_over_devices
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh

STATUS = ShapeDtypeStruct((2048,), np.uint8)
TICKET = ShapeDtypeStruct((), np.int32)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Whole operands and results, by ticket and then by position. Several calls may be in progress at once.
_held: dict[int, dict[int, Any]] = {}
_tickets = itertools.count()
# How many seconds a device waits for a call before it checks in with the other devices.
PATIENCE = 2.0
_running: dict[int, Future[list[Any]]] = {}
_workers = ThreadPoolExecutor(2**10, "autopm-callback")
_host_call = compat.numpy_callback_primitive("autopm_host_call")


class CallbackError(RuntimeError):
    """Carries a callback's exception to every device. JAX raises it again as a runtime error."""


def ok_status() -> Array:
    """Return the status that says that nothing has failed."""
    return jnp.zeros(STATUS.shape, STATUS.dtype)


def is_ok(status: Array) -> Array:
    """Return whether nothing has failed so far."""
    return status[0] == 0


def status_after_check(holds: Array, text: str, status: Array) -> Array:
    """Return the status after a check that fails with `text`. An earlier failure takes precedence."""
    return jnp.where(holds | ~is_ok(status), status, _as_status(text))


def text_of(status: np.ndarray) -> str:
    """Return the message in a status."""
    return status.tobytes().rstrip(b"\0").decode(errors="ignore")


def _as_status(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace")[: STATUS.size].ljust(STATUS.size, b"\0"), np.uint8)


def raise_on_failure(status: Array, results: Sequence[Array]) -> None:
    """Raise a failure on all devices, but only when their `results` are ready, so none is in a collective."""

    def fail(text: np.ndarray, *_: np.ndarray) -> list[Any]:
        raise CallbackError(text_of(text))

    # XLA cannot know this index, so it has to wait until all of each result is ready.
    at = status[0].astype(np.int32)
    samples = [lax.dynamic_slice(x, [at] * x.ndim, [1] * x.ndim) for x in map(_data, results) if x.size]
    _call_if(~is_ok(status), fail, [], status, *samples)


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
    """Run `fn` once, on whole operands, on the first device's host.

    Returns the new status, a ticket, and the results at the positions in `direct`. The results at the positions in
    `kept` stay on the host until `deliver` has fetched them with the ticket.
    """
    active = (position(mesh, mesh.live_axes) == 0) & is_ok(status)
    split = [i for i, (_, layout) in enumerate(operands) if layout.splits]
    whole = [i for i in range(len(operands)) if i not in split]
    ticket = _call_if(active, _hold, [TICKET])[0] if split else jnp.zeros((), np.int32)
    for i in split:
        ticket = _send_to_host(active, ticket, i, *operands[i])

    def run(ticket: np.ndarray, *values: np.ndarray) -> list[Any]:
        arrived = _held.pop(int(ticket), {})
        for value in arrived.values():
            if isinstance(value, MemoryError):
                raise value
        arrived |= dict(zip(whole, values))
        given = [jax.device_put(arrived.pop(i)) for i in range(len(operands))]
        results = checked(fn(*given), types)
        (issued,) = _hold({i: results[i] for i in kept}) if kept else (np.int32(0),)
        return [issued, *(results[i] for i in direct)]

    returned = [TICKET, *(types[i] for i in direct)]
    values = (_data(operands[i][0]) for i in whole)
    found = _call_and_poll(active, _catching(run, label, returned), [STATUS, *returned], mesh, ticket, *values)
    failure, ticket, *results = (from_device(value, 0, mesh, mesh.live_axes) for value in found)
    return status | failure, ticket, results


def deliver(ticket: Array, index: int, layout: Layout, dtype: Any) -> Array:
    """Return this device's block of a result that `call_once` has kept, or zeros if the call failed."""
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
        piece = from_device(_call_if(active, cut, [kind], ticket, at)[0], 0, mesh, mesh.live_axes)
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
    """Run `fn(device, *blocks)` on each device's own host, and return the new status and the results.

    `axes` are the mesh axes that split the arrays. Of devices that hold the same blocks, only the first makes the
    call, and it broadcasts its results to the others.
    """
    copies = tuple(axis for axis in mesh.live_axes if axis not in axes)
    active, device = (position(mesh, copies) == 0) & is_ok(status), position(mesh, mesh.live_axes)
    status, results = call_on_devices(fn, label, status, active, [device, *map(_data, blocks)], types, mesh)
    return status, [from_device(result, 0, mesh, copies) if copies else result for result in results]


def call_on_devices(
    fn: Callable[..., Sequence[Any]],
    label: str,
    status: Array,
    active: Array,
    operands: Sequence[Array],
    types: Sequence[ShapeDtypeStruct],
    mesh: ProcessMesh,
) -> tuple[Array, list[Array]]:
    """Run `fn(*operands)` on the host of each device on which `active` is true. The others get zeros.

    Returns the new status, which no device has until all the calls have ended, and this device's results.
    """
    failure, *results = _call_and_poll(active, _catching(fn, label, types), [STATUS, *types], mesh, *operands)
    device = position(mesh, mesh.live_axes)
    first = lax.pmin(jnp.where(is_ok(failure), mesh.size, device), mesh.names(mesh.live_axes))
    return jnp.where(is_ok(status), from_device(failure, first, mesh, mesh.live_axes), status), results


def checked(results: Sequence[Any], types: Sequence[ShapeDtypeStruct]) -> list[np.ndarray]:
    """Return a host function's results as NumPy arrays, or raise if they do not have the declared types."""
    arrays = [np.asarray(result) for result in results]
    arrays = [for_jax(array, "Its result") for array in arrays]
    if described(arrays) != described(types):
        raise TypeError(f"It returned {described(arrays)}, but has to return {described(types)}.")
    return arrays


def corner(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return a view of the first `shape[dim]` elements along each dimension."""
    index: Any = (*map(slice, shape), ...)
    return array[index]


def described(types: Sequence[Any]) -> str:
    """Return types as text for a message, such as "float32[8, 3], int32[]"."""
    return ", ".join(f"{each.dtype}{list(each.shape)}" for each in types) or "nothing"


def _data(block: Array) -> Array:
    return jax.random.key_data(block) if is_key(block.dtype) else block


def _call_if(
    active: Array, fn: Callable[..., list[Any]], types: Sequence[ShapeDtypeStruct], *args: Any
) -> list[Array]:
    """Call `fn` on the host if `active` is true on this device, and otherwise return zeros."""
    return lax.cond(
        active,
        lambda: _host_call.bind(*args, fn=fn, types=tuple(types)),
        lambda: [jnp.zeros(each.shape, each.dtype) for each in types],
    )


def _call_and_poll(
    active: Array, fn: Callable[..., list[Any]], types: Sequence[ShapeDtypeStruct], mesh: ProcessMesh, *args: Any
) -> list[Array]:
    """Like `_call_if`, but `fn` may take any length of time and may keep its operands.

    It runs on another thread, and all devices loop until it has finished everywhere. A ticket of 0 means finished.
    """

    def start(*operands: np.ndarray) -> list[Any]:
        copies = list(map(np.array, operands))
        try:
            _running[ticket := _new_ticket()] = _workers.submit(fn, *copies)
        except RuntimeError:  # Python is exiting and starts no more threads, but JAX still waits for the call.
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
        return [max_over_devices(ticket, mesh), ticket, *results]

    ticket, *results = _call_if(active, start, [TICKET, *types], *args)
    return lax.while_loop(
        lambda state: state[0] != 0, wait_again, [max_over_devices(ticket, mesh), ticket, *results]
    )[2:]


def _new_ticket() -> int:
    return next(_tickets) % (2**31 - 1) + 1


def _catching(
    fn: Callable[..., Sequence[Any]], label: str, types: Sequence[ShapeDtypeStruct]
) -> Callable[..., list[Any]]:
    """Return a version of `fn` that never raises, and returns a status in front of its results."""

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


def _hold(arrays: dict[int, Any] | None = None) -> list[Any]:
    """Keep some arrays on the host, and return their new ticket."""
    ticket = _new_ticket()
    _held[ticket] = arrays or {}
    return [np.int32(ticket)]


def _send_to_host(active: Array, ticket: Array, index: int, block: Array, layout: Layout) -> Array:
    """Assemble an operand on the host. The blocks go one at a time, so no device needs room for the whole."""

    def step(at: Array, ticket: Array) -> Array:
        piece = from_device(_data(block), at, layout.mesh, layout.axes)
        return _call_if(active, functools.partial(_store_block, index, layout), [TICKET], ticket, at, piece)[0]

    return lax.fori_loop(np.int32(0), np.int32(layout.mesh.parts(layout.axes)), step, ticket)


def _store_block(index: int, layout: Layout, ticket: np.ndarray, at: np.ndarray, block: np.ndarray) -> list[Any]:
    """Copy block number `at` into the operand at position `index`, which the first block allocates."""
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
    """Return two views of the elements of block number `at`: one into the whole array, and one into the block."""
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
