"""`store` outside a traced function. Each process is one writer, and they meet through the job's coordinator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from autopm.cluster import agreement
from autopm.cluster.fingerprint import Part, digest
from autopm.io import drafts
from autopm.io.padded import Padded
from autopm.io.requests import Request
from autopm.io.writing import Block, Writing
from planner.sharding.layout import Shape


def store(request: Request, values: Sequence[Array | Padded | np.ndarray], numbers: Sequence[Any]) -> None:
    """Writes the values of the request's entries. `numbers` are those of its JAX scalars."""
    arrays = [each.padded if isinstance(each, Padded) else each for each in values]
    devices: list[Any] = [
        device for each in arrays if isinstance(each, Array) for device in each.sharding.device_set
    ]
    group = tuple(sorted({jax.process_index(), *(device.process_index for device in devices)}))
    me, numbers = group.index(jax.process_index()), list(map(np.asarray, numbers))
    agreement.compare("store", group, lambda: [Part(text, digest(text)) for text in request.described(numbers)])
    call_id = agreement.from_leader(group, drafts.new_call_id())
    blocks = [_blocks(array, entry.shape, group) for array, entry in zip(arrays, request.entries)]

    def read(position: int, block: Block) -> np.ndarray:
        if not isinstance(array := arrays[position], Array):
            return array
        shape = request.entries[position].shape
        return np.asarray(next(s.data for s in array.addressable_shards if _inside(s.index, shape) == block.box))

    def prepare() -> tuple[Writing, list[int]]:
        writing = Writing(request, numbers, blocks, call_id, len(group))
        writing.check(me, read)
        return writing, writing.turns(group)

    def on_first(action: Callable[[], None]) -> None:
        agreement.on_all(group, action if me == 0 else lambda: None)

    writing, turns = agreement.on_all(group, prepare)
    try:
        on_first(writing.begin)
        before = [rank for rank, turn in enumerate(turns) if 0 <= turn == turns[me] - 1]
        agreement.on_all(group, lambda: writing.write(me, read), before)
        on_first(lambda: _publish(writing))
    finally:
        if me == 0:
            writing.discard()


def _publish(writing: Writing) -> None:
    """Also tidies up, so that the other processes find no leftovers when their calls return."""
    writing.publish()
    writing.discard()


def _inside(index: Sequence[slice], shape: Shape) -> tuple[slice, ...]:
    """Returns the part of an index that is within `shape`, with every bound given."""
    return tuple(slice(*span.indices(size)[:2]) for span, size in zip(index, shape))


def _blocks(array: Array | np.ndarray, shape: Shape, group: tuple[int, ...]) -> list[Block]:
    """Returns the distinct blocks of an array, without padding. If each process has it all, the first writes."""
    if not isinstance(array, Array):
        return [Block(0, tuple(slice(0, size) for size in shape))]
    ranks = {process: rank for rank, process in enumerate(group)}
    found: dict[str, Block] = {}
    indices: Any = array.sharding.devices_indices_map(array.shape)
    for device in sorted(indices, key=lambda device: device.id):
        index = _inside(indices[device], shape)
        found.setdefault(
            repr(index), Block(0 if array.is_fully_addressable else ranks[device.process_index], index)
        )
    return list(found.values())
