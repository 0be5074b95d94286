"""Finds the ops that work row by row on *wide* tensors, which have many values for each particle.

The shapes alone do not say which dimension holds the rows: in `f32[64,64,64,128]` it is not the longest. So each
dimension is followed through the ops, and the one along which most tensors need never exist whole is chosen.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import NotRowWise, RowDims, dims_of, put_dims, row_dims
from planner.ir.tensor import Tensor, category
from planner.sharding.scale import MAX_WIDTH, Scale

# A tensor is wide if it has this many values for each particle.
WIDE = 8


class RowSplit(NamedTuple):
    """One way to run an op on some of its rows.

    Attributes:
        inputs: The dimension of the rows in each input, or `None` for an input that all rows read whole.
        outputs: The same for each output. It is `None` for a result to which all rows contribute, such as the
            gradient of a matrix of weights.
    """

    inputs: RowDims
    outputs: RowDims


def row_splits(op: Op) -> list[RowSplit]:
    """All ways to run the op on some of its rows, without communication other than the routing of strays."""
    if op.bodies or op.effectful or op.calls_host or op.traffic or op.implementation == "masked":
        return []
    if not op.is_resizable or any(not x.size or category(x.dtype) == "key" for x in (*op.inputs, *op.outputs)):
        return []
    found = []
    for dim, size in enumerate(op.outputs[0].shape):
        with contextlib.suppress(NotRowWise):
            split = RowSplit(*row_dims(op, 0, dim))
            # A grid with a halo has other dimensions than the op's `passed` describes.
            if size > 1 and not (isinstance(op, ops.Indexing) and op.halo and split.inputs[0] is not None):
                found.append(split)
    if isinstance(op, ops.Put):
        for dim in range(op.rows.ndim):
            with contextlib.suppress(NotRowWise):
                found.append(RowSplit([None, *put_dims(op, dim)], [None]))
    elif isinstance(op, ops.Reduce | ops.Dot) and 2 * op.output.size <= max(x.size for x in op.inputs):
        assert op.einsum
        summed = (label for label in op.einsum.inputs[0] if label not in op.einsum.outputs[0])
        found += [RowSplit(dims_of(label, op.einsum.inputs), [None]) for label in summed]
    return found


def is_layer(op: Op) -> bool:
    """Whether the op multiplies many rows by one matrix with a long side, as a layer of a network does."""
    if not isinstance(op, ops.Dot) or op.batch[0]:
        return False
    weights, rows = sorted(op.inputs, key=lambda tensor: tensor.size)
    is_matrix = weights.ndim == 2 and min(weights.shape) > 1 and max(weights.shape) >= 2 * WIDE
    return (op.is_matrix_product or is_matrix) and rows.size > weights.size


class WideWork:
    """The ops of one graph that can run in tiles.

    Attributes:
        wide: The wide tensors.
        splits: How each of those ops runs on some of its rows.
    """

    def __init__(self, graph: Graph, scale: Scale, only_networks: bool) -> None:
        """With `only_networks`, a tensor is wide only if it is as large as an activation of some layer."""
        self._scale, self._results = scale, set(graph.outputs)
        self._producers = {tensor: op for op in graph.ops for tensor in op.outputs}
        self._users: dict[Tensor, list[Op]] = {}
        for op in graph.ops:
            for tensor in dict.fromkeys(op.reads):
                self._users.setdefault(tensor, []).append(op)
        activations = {size for op in graph.ops if is_layer(op) for size in _activation_sizes(op)}
        wide = [
            tensor
            for tensor in self._producers
            if tensor.size in activations or (not only_networks and tensor.size >= WIDE * scale.population)
        ]
        self.wide = set(wide)
        self.splits: dict[Op, RowSplit] = {}
        seen: set[Op] = set()
        for tensor in sorted(wide, key=lambda each: -each.size):
            if self._producers[tensor] not in seen and (family := self._best_family(tensor)):
                seen.update(family)
                self.splits |= {} if self._fits_a_region(family) else family
        self._add_links(graph)

    def by_rows(self, op: Op) -> Iterator[Tensor]:
        """The inputs that the op can take from their producers tile by tile."""
        return (tensor for tensor in op.inputs if self._takes_by_rows(op, tensor, self.splits))

    def _takes_by_rows(self, op: Op, tensor: Tensor, splits: dict[Op, RowSplit]) -> bool:
        producer = self._producers.get(tensor)
        if op not in splits or producer is None or producer not in splits:
            return False
        dim = splits[producer].outputs[producer.outputs.index(tensor)]
        return dim is not None and all(own == dim for x, own in zip(op.inputs, splits[op].inputs) if x is tensor)

    def _best_family(self, start: Tensor) -> dict[Op, RowSplit]:
        """Tries each dimension of a tensor as that of the rows. Of equally good ones, it takes the longest."""
        lengths = start.layout.local_shape
        dims = sorted((dim for dim in range(start.ndim) if lengths[dim] > 1), key=lambda dim: -lengths[dim])
        return max((self._family(start, dim) for dim in dims), key=self._avoided_bytes, default={})

    def _family(self, start: Tensor, start_dim: int) -> dict[Op, RowSplit]:
        """The ops that wide tensors connect to this one, if its rows are along this dimension."""
        family: dict[Op, RowSplit] = {}
        pending = [(start, start_dim)]
        for tensor, dim in pending:
            for op in filter(None, [self._producers.get(tensor), *self._users.get(tensor, ())]):
                if op in family or op in self.splits:
                    continue
                for split in row_splits(op):
                    ports = list(zip((*op.inputs, *op.outputs), (*split.inputs, *split.outputs)))
                    if (tensor, dim) in ports:
                        family[op] = split
                        pending += [(x, own) for x, own in ports if own is not None and x in self.wide]
                        break
        return family

    def _avoided_bytes(self, family: dict[Op, RowSplit]) -> int:
        """The size of the wide tensors that no op needs whole."""
        wide = (tensor for op in family for tensor in op.outputs if tensor in self.wide)
        return sum(
            tensor.local_bytes
            for tensor in wide
            if tensor not in self._results
            and all(self._takes_by_rows(user, tensor, family) for user in self._users.get(tensor, ()))
        )

    def _fits_a_region(self, family: dict[Op, RowSplit]) -> bool:
        """Whether the ops are the corners of a paint or read, which a particle region does not store either."""
        widest = max(tensor.size for op in family for tensor in op.outputs)
        return (
            any(isinstance(op, ops.Indexing) and op.grid_dims for op in family)
            and all(op.works_by_rows and not is_layer(op) for op in family)
            and widest <= MAX_WIDTH * self._scale.population
        )

    def _add_links(self, graph: Graph) -> None:
        """Adds the narrow row-wise ops that lead from wide work to more wide work.

        A loss that is a sum over rows then lets the forward and the backward pass share one loop.
        """
        links = []
        for op in graph.ops:
            if op in self.splits or isinstance(op, ops.Indexing) or not self.wide.isdisjoint(op.outputs):
                continue
            for split in row_splits(op) if any(self._producers.get(x) in self.splits for x in op.inputs) else ():
                self.splits[op] = split
                if split.outputs[0] is not None and any(self.by_rows(op)):
                    links.append(op)
                    break
                del self.splits[op]
        for op in reversed(links):
            uses = ((user, tensor) for tensor in op.outputs for user in self._users.get(tensor, ()))
            if not any(self._takes_by_rows(user, tensor, self.splits) for user, tensor in uses):
                del self.splits[op]


def _activation_sizes(layer: Op) -> Iterator[int]:
    """The sizes of the layer's rows before and after the product, where they have many features."""
    assert isinstance(layer, ops.Dot)
    weights, rows = sorted(layer.inputs, key=lambda tensor: tensor.size)
    before = math.prod(layer.inputs[0].shape[dim] for dim in layer.contracted[0])
    for tensor, features in ((rows, before), (layer.output, weights.size // before)):
        if features >= WIDE:
            yield tensor.size
