"""`store` inside a traced function: a primitive with an effect and no results.

In a parallel function it becomes an op whose arrays stay in their blocks, and each device is one writer. The steps
of the writing are calls to the host. After each, the devices share a status, so that all wait for the step and
learn of a failure. Under a plain `jit` on one device, it is a single callback.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import Mesh

from autopm import compat, meshes
from autopm.backend.registry import Scope, lowering
from autopm.frontend.builder import Builder
from autopm.frontend.importer import DELICATE
from autopm.frontend.registry import Equation, rule
from autopm.frontend.rules.callbacks import already_ran, preceding_effect
from autopm.io import drafts, eager
from autopm.io.padded import Padded, without_padding
from autopm.io.requests import Request
from autopm.io.writing import Block, Writing
from autopm.runtime import host
from autopm.runtime.blocks import position
from autopm.runtime.combine import from_device
from planner.ir import ops
from planner.ir.tensor import Tensor, Type
from planner.sharding.layout import Layout

store_p = Primitive("autopm_store")
store_p.multiple_results = True
DELICATE.add(store_p.name)
_EFFECT = compat.ordered_effect("store")
CALL_ID = ShapeDtypeStruct((48,), np.uint8)
INTEGER = ShapeDtypeStruct((), np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class TracedStore:
    """A call of `store` in a trace. The primitive's operands are its JAX arrays, followed by its JAX scalars.

    Attributes:
        request: The call.
        constants: For each entry, its value if that is not an operand. NumPy arrays stay on the host, so that they
            keep their 64 bits.
    """

    request: Request
    constants: tuple[np.ndarray | None, ...]

    @property
    def arrays(self) -> int:
        """How many of the operands are arrays to write."""
        return sum(each is None for each in self.constants)

    def with_constants(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns the value of every entry, given those that are operands."""
        rest = iter(arrays)
        return [next(rest) if each is None else each for each in self.constants]

    def __call__(self, *operands: Any) -> list[Any]:
        eager.store(self.request, self.with_constants(operands[: self.arrays]), operands[self.arrays :])
        return []

    def __repr__(self) -> str:
        return "; ".join(self.request.described())


def store(request: Request, values: Sequence[Array | Padded | np.ndarray], numbers: Sequence[Array]) -> None:
    """Adds the call to the current trace."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"{request.source}: store is called inside shard_map, where each device would write its own block as "
            "if it were the array. Call it outside."
        )
    given = [without_padding(each) if isinstance(each, Padded) else each for each in values]
    given = [each if each.size else np.zeros(each.shape, each.dtype) for each in given]
    call = TracedStore(request, tuple(None if isinstance(each, Array) else each for each in given))
    # By the first parameter the front end recognises an effect that a derivative would repeat. It goes by the
    # second where a custom rule has traced the function again.
    identity = f"{request.source}: {call}"
    store_p.bind(*(each for each in given if isinstance(each, Array)), *numbers, callback=call, identity=identity)


store_p.def_impl(lambda *operands, callback, identity: callback(*operands))
store_p.def_effectful_abstract_eval(lambda *_, **__: ([], {_EFFECT}))
ad.primitive_jvps[store_p] = lambda primals, _, **params: (store_p.bind(*primals, **params), [])


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[list[Any], list[Any]]:
    """Under `vmap`, stores the members of the batch one after another."""
    call: TracedStore = params["callback"]
    if all(dim is None for dim in dims[call.arrays :]):
        raise ValueError(
            f"{call.request.source}: under vmap, store would write every member of the batch to the same place. "
            "Give each its own with fields or regions, or store the stacked result outside."
        )

    def one(members: list[Array | None]) -> None:
        store_p.bind(*(whole if own is None else own for own, whole in zip(members, operands)), **params)

    lax.map(one, [None if dim is None else jnp.moveaxis(each, dim, 0) for each, dim in zip(operands, dims)])
    return [], []


compat.register_batching(store_p, _batch)


@rule(store_p.name, how="")
def _translate(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    if not already_ran(builder, equation):
        call = equation.params["callback"]
        op = ops.Store(call, len(equation.inputs), repr(call), effectful=True, note="each host writes its blocks")
        builder.add(op, [*equation.inputs, *preceding_effect(builder)], [Type((), np.dtype(np.int32))])
    return []


@lowering(ops.Store, with_scope=True)
def _emit(scope: Scope, op: ops.Store, *blocks: Array) -> Array:
    emitter, devices = scope.emitter, scope.settings.devices
    assert emitter.status is not None
    layouts = [tensor.layout for tensor in op.inputs[: op.call.arrays]]
    emitter.status = _on_each_device(op.call, layouts, devices, emitter.status, blocks[: op.operands])
    return jnp.zeros((), np.int32)


def _on_each_device(
    call: TracedStore, layouts: Sequence[Layout], devices: Any, status: Array, operands: Sequence[Array]
) -> Array:
    """Runs the steps of the writing inside `shard_map`, and returns the new status."""
    request, mesh = call.request, meshes.resolve(devices, "auto")[0].mesh
    processes = (
        [each.process_index for each in devices.devices.flat] if isinstance(devices, Mesh) else [0] * mesh.size
    )
    blocks = [_blocks(each) for each in call.with_constants(layouts)]
    arrays, numbers = operands[: call.arrays], operands[call.arrays :]
    device = position(mesh, mesh.live_axes)

    def on_host(active: Any, status: Array, fn: Callable[..., Any], types: Any, *args: Any) -> tuple[Array, Any]:
        return host.call_on_devices(fn, f"{request.source}: store", status, active, args, types, mesh)

    def step(active: Any, status: Array, action: Callable[..., Any], *args: Any) -> Array:
        """Calls `action(writing, *args)` on the hosts of the active devices."""

        def run(call_id: np.ndarray, *rest: np.ndarray) -> list[Any]:
            writing = Writing(request, rest[: len(numbers)], blocks, host.text_of(call_id), len(set(processes)))
            action(writing, *rest[len(numbers) :])
            return []

        return on_host(active, status, run, [], call_id, *numbers, *args)[0]

    def in_turns(own: Array, count: Any, status: Array, method: Callable[..., None]) -> Array:
        """Calls `method(writing, writer, values)` with this device's blocks, in its `own` turn of `count`."""

        def action(writing: Writing, writer: np.ndarray, *held: np.ndarray) -> None:
            method(writing, int(writer), lambda at, _: call.with_constants(held)[at])

        def turn(at: Array, status: Array) -> Array:
            return step((at == own) & host.is_ok(status), status, action, device, *arrays)

        return lax.fori_loop(np.int32(0), count, turn, status)

    def schedule(writer: np.ndarray, *values: np.ndarray) -> list[Any]:
        """Returns a name for the call, of which the first device's is used, this device's turn, and the count."""
        name = drafts.new_call_id()
        turns = Writing(request, values, blocks, name, len(set(processes))).turns(processes)
        as_bytes = np.frombuffer(name.encode().ljust(CALL_ID.size, b"\0"), np.uint8)
        return [as_bytes, np.int32(turns[int(writer)]), np.int32(max(turns) + 1)]

    def finish(writing: Writing, is_complete: np.ndarray) -> None:
        try:
            if is_complete:
                writing.publish()
        finally:
            writing.discard()

    status, (name, own, count) = on_host(
        host.is_ok(status), status, schedule, [CALL_ID, INTEGER, INTEGER], device, *numbers
    )
    call_id, count = (from_device(each, 0, mesh, mesh.live_axes) for each in (name, count))
    if any(entry.is_in_place for entry in request.entries):
        slots = _numbered_within(processes)
        status = in_turns(jnp.asarray(slots)[device], slots.max() + 1, status, Writing.check)
    leads = (device == 0) & host.is_ok(status)
    status = step(leads, status, Writing.begin)
    status = in_turns(own, count, status, Writing.write)
    return step(leads, status, finish, host.is_ok(status))


def _blocks(layout: Layout | np.ndarray) -> list[Block]:
    """Returns the distinct blocks of an array in this layout. The first device writes a constant."""
    if isinstance(layout, np.ndarray):
        return [Block(0, tuple(slice(0, size) for size in layout.shape))]
    writers = (device for device in range(layout.mesh.size) if layout.replica_id(device) == 0)
    return [Block(device, layout.slices(device)) for device in writers]  # type: ignore[arg-type]


def _numbered_within(processes: Sequence[int]) -> np.ndarray:
    """Returns the position of each device among those of its process."""
    seen, numbers = Counter[int](), []
    for process in processes:
        numbers.append(seen[process])
        seen[process] += 1
    return np.array(numbers, np.int32)


def _lower(context: Any, *operands: Any, callback: TracedStore, identity: str) -> list[Any]:
    """Lowers a call that is under `jit`, but in no parallel function."""
    devices = compat.devices_of(context)
    if len(devices) < 2:
        return compat.ordered_callback(context, _EFFECT, callback, operands, context.avals_in, [])
    # The status comes from one ordered callback and goes to another, which keeps the writing in program order.
    kind, mesh = jax.core.ShapedArray(host.STATUS.shape, host.STATUS.dtype), Mesh(devices, ("autopm_store",))
    start = compat.ordered_callback(context, _EFFECT, lambda: [np.zeros(kind.shape, kind.dtype)], [], [], [kind])
    types = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    inner = compat.without_effects(context, [kind, *types], [kind])
    end = mlir.lower_fun(functools.partial(_in_slabs, callback, mesh), False)(inner, *start, *operands)
    return compat.ordered_callback(context, _EFFECT, lambda _: [], end, [kind], [], follows=True)


def _in_slabs(call: TracedStore, devices: Mesh, status: Array, *operands: Array) -> Array:
    """Stores arrays that XLA has sharded as it saw fit, by asking for each in one slab on every device."""
    mesh = meshes.resolve(devices, "auto")[0].mesh

    def slabs(shape: Sequence[int]) -> Layout:
        cut = next((dim for dim, size in enumerate(shape) if size >= mesh.size), None)
        return Layout.blocks(mesh, shape, [(0,) * (dim == cut) for dim in range(len(shape))])

    def padded(array: Array, layout: Layout) -> Array:
        widths = [(0, new - old, 0) for old, new in zip(array.shape, meshes.padded_shape(layout))]
        return lax.pad(array, jnp.zeros((), array.dtype), widths)

    def on_blocks(status: Array, blocks: Sequence[Array]) -> Array:
        status = _on_each_device(call, layouts[: call.arrays], devices, status, blocks)
        host.raise_on_failure(status, [])
        return status

    layouts = [slabs(each.shape) for each in operands]
    specs = (jax.P(), list(map(meshes.partition_spec, layouts)))
    with compat.mesh_context(devices.abstract_mesh):
        run = jax.shard_map(on_blocks, mesh=devices, in_specs=specs, out_specs=jax.P(), check_vma=False)
        return run(status, list(map(padded, operands, layouts)))


mlir.register_lowering(store_p, _lower, cacheable=False)
compat.lowers_with_devices(store_p)
