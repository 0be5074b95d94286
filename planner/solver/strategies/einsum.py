"""Ops that label their dimensions as `einsum` does. Dimensions with the same label are split in the same way."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

from planner.ir import ops
from planner.ir.dims import Einsum, Labels
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout, Shape, Split
from planner.sharding.mesh import ProcessMesh
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.strategies.base import ListedStrategy, strategy_for

SplitsByLabel = Mapping[Hashable, Sequence[Split]]


@strategy_for(Einsum)
class EinsumStrategy(ListedStrategy[Op]):
    """A placement gives each label its splits. If a reduced label is split, the results await an all-reduce."""

    def __init__(self, op: Op) -> None:
        assert op.einsum
        super().__init__(op)
        self.einsum: Einsum = op.einsum

    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        """Treat the labels as the dimensions of one tensor, and take the candidates for its shape."""
        op, einsum = self.op, self.einsum
        sizes: dict[Hashable, int] = {}
        for tensor, labels in zip((*op.outputs, *op.inputs), (*einsum.outputs, *einsum.inputs)):
            for label, size in zip(labels, tensor.shape):
                if label is not None:
                    sizes[label] = max(size, sizes.get(label, 0))
        return (self._placement(tuple(sizes), layout) for layout in layouts(tuple(sizes.values())))

    def following(self, position: int, layout: Layout) -> Placement | None:
        return self._placement((*self.einsum.inputs, *self.einsum.outputs)[position], layout)

    def deserves_a_choice(self, model: Model, position: int) -> bool:
        op, einsum, scale, leader = self.op, self.einsum, model.scale, self.op.inputs[position]
        if not scale.is_large(leader.size) and any(scale.is_large(t.size) for t in (*op.inputs, *op.outputs)):
            return True
        # The result has a long dimension that the leader lacks, and that following could therefore not split.
        sizes = {label: size for t, own in zip(op.outputs, einsum.outputs) for label, size in zip(own, t.shape)}
        new = [size for label, size in sizes.items() if label not in einsum.inputs[position]]
        if max(new, default=0) > 4 * max(leader.shape, default=1):
            return True
        # The op's traffic depends on which dimension is split. Moves are exempt: most send only thin strips.
        communicates = einsum.exchange and not isinstance(op, ops.Move)
        return bool(communicates or (einsum.reduction and len(op.inputs) > 1))

    def faults(self) -> Iterator[str]:
        seen: dict[Hashable, object] = {}
        for tensor, dim, label in self._labelled_dims():
            layout = tensor.layout
            cut = layout.axes_of(dim) if label in self.einsum.blocked else [s[1:] for s in layout.splits_of(dim)]
            if (label is None and cut) or (tensor.shape[dim] and seen.setdefault(label, cut) != cut):
                yield f"dimension {dim} of {tensor} is split differently from the others with its label"

    @property
    def splits_every_dimension(self) -> bool:
        return all(tensor.shape[dim] == 1 or label is not None for tensor, dim, label in self._labelled_dims())

    def _labelled_dims(self) -> Iterator[tuple[Tensor, int, Hashable]]:
        tensors = zip((*self.op.inputs, *self.op.outputs), (*self.einsum.inputs, *self.einsum.outputs))
        return ((tensor, dim, label) for tensor, labels in tensors for dim, label in enumerate(labels))

    def _placement(self, labels: Labels, layout: Layout) -> Placement | None:
        """Return the placement in which dimensions with these labels have this layout, if the op allows that."""
        op, einsum = self.op, self.einsum
        by_label: dict[Hashable, Sequence[Split]] = {}
        for dim in dict.fromkeys(split.dim for split in layout.splits):
            if labels[dim] is None or (labels[dim] in einsum.blocked and not layout.is_blocked(dim)):
                return None
            by_label[labels[dim]] = layout.splits_of(dim)
        inputs, outputs = (
            tuple(layout_from_labels(layout.mesh, t.shape, own, by_label, einsum.blocked) for t, own in zip(*side))
            for side in ((op.inputs, einsum.inputs), (op.outputs, einsum.outputs))
        )
        kept = {label for own in einsum.outputs for label in own}
        reduced = [axis for label, own in by_label.items() if label not in kept for s in own for axis in s.axes]
        outputs = tuple(each.awaiting(einsum.reduction, reduced) for each in outputs)
        itemsize = max(tensor.dtype.itemsize for tensor in op.outputs)
        traffic = tuple(einsum.exchange.traffic(inputs, outputs, itemsize)) if einsum.exchange else ()
        name = "exchange" if traffic else "partial" if reduced else "local" if by_label else "replicated"
        return Placement(name, inputs, outputs, traffic)


def layout_from_labels(
    mesh: ProcessMesh, shape: Shape, labels: Labels, by_label: SplitsByLabel, blocked: Sequence[Hashable] = ()
) -> Layout:
    """Return the layout in which each dimension has the splits of its label.

    A `blocked` label keeps only its mesh axes, since the dimensions that have it may differ in size.
    """
    splits = []
    for dim, label in enumerate(labels):
        own = by_label.get(label, ())
        if label in blocked:
            splits.append(Split(dim, 1, shape[dim], tuple(axis for split in own for axis in split.axes)))
        else:
            splits.extend(split._replace(dim=dim) for split in own)
    return Layout.of(mesh, shape, splits)
