"""Runs the passes of FFTs slab by slab, on a CPU device that has only one core.

XLA's FFT takes only trailing dimensions, and fuses with nothing. So around each pass it would go over the whole
block several times: to join the pieces that an all-to-all has delivered, to multiply by k-space factors, to
transpose, and to cut the result into pieces again or copy it into a block with a halo. Here one loop does all of
that on a slab that stays in the cache. Like XLA's own fusion, this changes neither the plan nor what is sent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopm import compat
from autopm.backend.cores import has_no_spare_cores
from autopm.backend.kernels import uninitialised
from autopm.backend.registry import lower
from autopm.runtime import fft, halos, reshard
from autopm.runtime.slabs import Slab, Storage, fill_by_slabs, token_of
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.ops.arithmetic import PLAIN_FUNCTIONS
from planner.ir.ordering import operands_first
from planner.ir.tensor import Tensor
from planner.kernel.program import Buffer

# A slab has at most this many modes, unless one plane has more.
SLAB_MODES = 2**14 + 2**12
# A block that would give fewer slabs than this is transformed whole.
MIN_SLABS = 6
# Each piece of an all-to-all adds to the code of the loop, so with more pieces XLA is left to copy them.
MAX_PIECES = 8
# A slab is at least this many elements thick along the last dimension, so that it reads whole cache lines.
MIN_RUN = 8


class SlabFfts:
    """Emits the large FFTs of one graph, and the all-to-alls and halos that take their results.

    Args:
        graph: The graph or body that is being emitted.
        block_of: Returns the block of a tensor that has been emitted.
        settings: The mesh and the user's options.
    """

    def __init__(self, graph: Graph, block_of: Callable[[Tensor], Array], settings: Settings) -> None:
        self._graph, self._block_of, self._settings = graph, block_of, settings
        ffts = [op for op in graph.ops if isinstance(op, ops.Fft)] if has_no_spare_cores(settings) else []
        self._slabs: dict[Op, tuple[int, int]] = {op: found for op in ffts if (found := _slabs_of(op))}
        self._fused = _fused_into(self._slabs, graph) if self._slabs else {}
        # The tensors that are kept in another form than one plain block. What is not read of them is dead code.
        self._stored: dict[Tensor, tuple[Storage, Sequence[Array]]] = {}
        # The token of the latest loop.
        self._token: Array | float = 0.0

    def lower(self, op: Op) -> list[Array] | None:
        """Returns the blocks of the op's outputs, or `None` if it is to be lowered as usual."""
        storage, buffers = self._stored.get(op.inputs[0], (None, ())) if op.inputs else (None, ())
        if isinstance(op, ops.Fft) and op in self._slabs:
            self._stored[op.output] = self._transform(op)
        elif isinstance(op, ops.Reshard) and storage and storage.pieces > 1 and storage == _sent_by(op):
            assert op.step.removed
            received = Storage(op.output.layout.local_shape, pieces=storage.pieces, cut_dim=op.step.removed.dim)
            self._stored[op.output] = received, reshard.exchange_pieces(buffers, op.step)
        elif isinstance(op, ops.HaloFill) and storage and storage.margins:
            return [halos.fill_in_place(buffers[0], op.exchange)]
        else:
            return None
        storage, buffers = self._stored[op.output]
        return [storage.read(buffers)]

    def _storage_for(self, op: ops.Fft) -> Storage:
        """The form in which the readers of an FFT's result can best use it."""
        shape, users = op.output.layout.local_shape, self._graph.users.get(op.output, [])
        if op.output in self._graph.outputs:
            return Storage(shape)
        if len(users) == 1:
            (user,) = users
            if isinstance(user, ops.Reshard) and (sent := _sent_by(user)) and sent.cut_dim != self._slabs[op][0]:
                return sent
            if isinstance(user, ops.HaloFill) and (margins := halos.margins(user.exchange)):
                return Storage(shape, margins=margins)
        # The next FFT is usually along the same dimensions, so two transposes are saved by leaving these last.
        if all(user in self._slabs or (len(user.outputs) == 1 and user.output in self._fused) for user in users):
            return Storage(shape, order=(*(dim for dim in range(len(shape)) if dim not in op.axes), *op.axes))
        return Storage(shape)

    def _transform(self, op: ops.Fft) -> tuple[Storage, list[Array]]:
        """Emits the loop of one FFT, and returns its result."""

        def operands(tensor: Tensor) -> tuple[Tensor, ...]:
            return step.inputs if isinstance(step := self._fused.get(tensor), ops.Elementwise) else ()

        needed = list(operands_first(op.inputs, operands))
        broadcast = [self._fused[x].inputs[0] for x in needed if isinstance(self._fused.get(x), ops.Broadcast)]
        blocks = {x: jnp.asarray(self._block_of(x)) for x in (*needed, *broadcast) if x not in self._fused}

        def transformed(slab: Slab) -> Array:
            values: dict[Tensor, Array] = {}
            for tensor in needed:
                step = self._fused.get(tensor)
                if isinstance(step, ops.Elementwise):
                    (values[tensor],) = lower(step, [values[x] for x in step.inputs])
                elif step:
                    values[tensor] = slab.of(*lower(step, [blocks[x] for x in step.inputs]))
                elif tensor in self._stored:
                    storage, buffers = self._stored[tensor]
                    values[tensor] = storage.read(buffers, slab)
                else:
                    values[tensor] = slab.of(blocks[tensor])
            return fft.local_fft(values[op.inputs[0]], op.transform, op.axes, op.output.shape)

        storage, largest = self._storage_for(op), max(blocks, key=lambda tensor: tensor.local_bytes)
        source = self._stored[largest][1][0] if largest in self._stored else blocks[largest]
        with compat.keeping(tensor.dtype for tensor in needed):
            buffers = self._allocated(storage, op.output.dtype, source)
            buffers, self._token = fill_by_slabs(storage, buffers, *self._slabs[op], transformed)
        return storage, buffers

    def _allocated(self, storage: Storage, dtype: np.dtype, source: Array) -> list[Array]:
        """Returns buffers with undefined contents, which must wait for the `source` and for the latest loop.

        Otherwise XLA would allocate the results of all loops at the start, and run them in an order that keeps
        more of them alive than the plan's.
        """
        after = [source, jnp.asarray(self._token, np.float32)]
        buffers = uninitialised([Buffer(dtype, storage.buffer_shape)] * storage.pieces, after, self._settings)
        return buffers or [jnp.full(storage.buffer_shape, self._token + token_of(source), dtype)] * storage.pieces


def _fused_into(ffts: Collection[Op], graph: Graph) -> dict[Tensor, Op]:
    """The elementwise ops and broadcasts that the loops of these FFTs compute for each slab, by their results."""
    # For each op whose result nothing else reads, the FFTs that need it.
    readers = {op: {op} for op in ffts}
    for op in reversed(graph.ops):
        if isinstance(op, ops.Elementwise | ops.Broadcast) and op.output not in graph.outputs:
            users = graph.users.get(op.output, [])
            if all(x in ffts or (x in readers and _is_read_in_slabs(op.output, x)) for x in users):
                readers[op] = {each for user in users for each in readers[user]}

    fused: dict[Tensor, Op] = {}
    # For each fused tensor, the blocks in memory that it is computed from.
    sources: dict[Tensor, set[Tensor]] = {}
    # What XLA does not store, such as a shifted block, it would have to store for a loop to read it.
    unstored: set[Tensor] = set()
    for op in graph.ops:
        if not isinstance(op, ops.Elementwise | ops.Broadcast):
            unstored.update(op.outputs if op.is_fusible else ())
            continue
        found = {source for x in op.inputs if _is_read_in_slabs(x, op) for source in sources.get(x, [x])}
        # Several loops each compute a shared op if it is cheap, and reads little more than storing it would.
        is_cheap = isinstance(op, ops.Broadcast) or op.function in PLAIN_FUNCTIONS
        is_light = sum(x.local_bytes for x in found) <= 3 * op.output.local_bytes
        if not unstored.isdisjoint(found):
            unstored.add(op.output)
        elif op in readers and (len(readers[op]) == 1 or (is_cheap and is_light)):
            fused[op.output], sources[op.output] = op, found
    return fused


def _is_read_in_slabs(tensor: Tensor, op: Op) -> bool:
    """Whether the op is elementwise and this operand is as large as its result, unlike a k-space factor."""
    return isinstance(op, ops.Elementwise) and tensor.shape == op.output.shape


def _slabs_of(op: ops.Fft) -> tuple[int, int] | None:
    """The dimension along which to take slabs, and their thickness, if the block is large enough."""
    shape = (op.output if op.transform == "rfft" else op.inputs[0]).layout.local_shape
    batch = [dim for dim, size in enumerate(shape) if dim not in op.axes and size > 1]
    if not batch or not math.prod(shape):
        return None
    dim = max(batch, key=lambda dim: (math.prod(shape[dim + 1 :]) >= MIN_RUN, shape[dim]))
    thickness = max(SLAB_MODES * shape[dim] // math.prod(shape), math.ceil(MIN_RUN / math.prod(shape[dim + 1 :])))
    return (dim, thickness) if shape[dim] >= MIN_SLABS * thickness else None


def _sent_by(op: ops.Reshard) -> Storage | None:
    """The pieces that an all-to-all sends, if it splits one whole dimension and joins another."""
    step, shape = op.step, op.inputs[0].layout.local_shape
    if step.kind != "all_to_all" or not step.added or not step.removed:
        return None
    parts = step.source.mesh.parts(step.axes)
    if parts > min(MAX_PIECES, step.added.size):
        return None
    for split, whole in (step.added, step.source), (step.removed, step.target):
        is_in_blocks = split.stride * split.size == whole.shape[split.dim] and (
            split.stride == 1 or split.size == parts
        )
        if not is_in_blocks or whole.splits_of(split.dim):
            return None
    return Storage(shape, pieces=parts, cut_dim=step.added.dim)
