"""From the layout of one of an op's tensors to those of all the others."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from planner.comm.traffic import Traffic
from planner.ir import ops
from planner.ir.dims import Derived, Einsum, Labels, Pinned
from planner.ir.graph import Op
from planner.sharding.layout import Layout, Shape, Split, digits_fit
from planner.sharding.mesh import ProcessMesh
from planner.solver.candidates import Candidates


class Strategy(NamedTuple):
    """One way to run an op. An input layout of `None` takes the input as it comes."""

    name: str
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    traffic: tuple[Traffic, ...] = ()
    detail: Any = None


def whole(op: Op, mesh: ProcessMesh) -> Strategy:
    inputs, outputs = (tuple(Layout(mesh, t.shape) for t in side) for side in (op.inputs, op.outputs))
    return Strategy("replicated", inputs, outputs)


def pinned(op: Op, layouts: Pinned) -> Strategy:
    traffic: Sequence[Traffic] = ()
    if layouts.exchange:
        given = [layout for layout in layouts.inputs if layout]
        traffic = layouts.exchange.traffic(given, layouts.outputs, op.inputs[0].dtype.itemsize)
    return Strategy(op.kind, layouts.inputs, layouts.outputs, tuple(traffic))


def following(op: Op, position: int, layout: Layout) -> Strategy | None:
    """The strategy in which tensor `position` of the inputs and then outputs has `layout`, if any."""
    if isinstance(op, ops.Reshape):
        source = layout.before_reshape(op.inputs[0].shape) if position else layout
        result = layout if position else layout.reshaped(op.output.shape)
        return Strategy("local", (source,), (result,)) if source and result else None
    if isinstance(op, ops.Annotation):
        bound = tuple(split for split in layout.splits if split.dim not in op.open_dims)
        return Strategy("annotated", (layout,), (layout,)) if bound == op.layout.splits else None
    if not (einsum := op.einsum):
        dims = op.dims()
        assert isinstance(dims, Derived)
        derived = dims.derive(layout)
        return pinned(op, derived) if derived else None
    by_label = splits_by_label((*einsum.inputs, *einsum.outputs)[position], layout, einsum.blocked)
    return None if by_label is None else _einsum(op, einsum, layout.mesh, by_label)


def splits_by_label(
    labels: Labels, layout: Layout, blocked: Sequence[Hashable] = ()
) -> dict[Hashable, tuple[Split, ...]] | None:
    by_label = {}
    for dim in dict.fromkeys(split.dim for split in layout.splits):
        if labels[dim] is None or (labels[dim] in blocked and not layout.is_blocked(dim)):
            return None
        by_label[labels[dim]] = layout.splits_of(dim)
    return by_label


def labelled(
    mesh: ProcessMesh,
    shape: Shape,
    labels: Labels,
    by_label: Mapping[Hashable, Sequence[Split]],
    blocked: Sequence[Hashable] = (),
) -> Layout:
    splits = []
    for dim, label in enumerate(labels):
        own = by_label.get(label, ())
        if label in blocked:
            splits.append(Split(dim, 1, shape[dim], tuple(axis for split in own for axis in split.axes)))
        else:
            splits.extend(split._replace(dim=dim) for split in own)
    return Layout.of(mesh, shape, splits)


def _einsum(op: Op, einsum: Einsum, mesh: ProcessMesh, by_label: Mapping[Hashable, Sequence[Split]]) -> Strategy:
    inputs, outputs = (
        tuple(labelled(mesh, t.shape, own, by_label, einsum.blocked) for t, own in zip(tensors, labels))
        for tensors, labels in ((op.inputs, einsum.inputs), (op.outputs, einsum.outputs))
    )
    kept = {label for labels in einsum.outputs for label in labels}
    reduced = [axis for label, own in by_label.items() if label not in kept for s in own for axis in s.axes]
    outputs = tuple(layout.awaiting(einsum.reduction, reduced) for layout in outputs)
    itemsize = max(tensor.dtype.itemsize for tensor in op.outputs)
    traffic = tuple(einsum.exchange.traffic(inputs, outputs, itemsize)) if einsum.exchange else ()
    name = "exchange" if traffic else "partial" if reduced else "local" if by_label else "replicated"
    return Strategy(name, inputs, outputs, traffic)


def unprompted(op: Op, candidates: Candidates) -> Iterator[Strategy | None]:
    """The strategies that the op's own shapes suggest."""
    mesh = candidates.mesh
    if isinstance(op, ops.Annotation):
        yield from (following(op, 0, layout) for layout in _completions(op, candidates))
        return
    if einsum := op.einsum:
        sizes: dict[Hashable, int] = {}
        for tensor, labels in zip((*op.outputs, *op.inputs), (*einsum.outputs, *einsum.inputs)):
            for label, size in zip(labels, tensor.shape):
                if label is not None:
                    sizes[label] = max(size, sizes.get(label, 0))
        for layout in candidates(tuple(sizes.values())):
            if (by_label := splits_by_label(tuple(sizes), layout, einsum.blocked)) is not None:
                yield _einsum(op, einsum, mesh, by_label)
        return
    for position, tensor in enumerate((op.inputs[0], op.output) if isinstance(op, ops.Reshape) else op.inputs[:1]):
        yield from (following(op, position, layout) for layout in candidates(tensor.shape))


def _completions(annotation: ops.Annotation, candidates: Candidates) -> Iterator[Layout]:
    layout = annotation.layout
    for other in candidates(layout.shape) if annotation.open_dims else ():
        more = [s for s in other.splits if s.dim in annotation.open_dims and set(s.axes).isdisjoint(layout.axes)]
        if digits_fit(layout.shape, (*layout.splits, *more)):
            yield layout.with_splits((*layout.splits, *more))
    yield layout
