"""Every rewrite, in the order in which they run. AUTOPM_SKIP_PASSES=unchunk,real_transforms switches some off."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from planner.ir.graph import Graph
from planner.lower.regions import form_regions, lone_regions
from planner.lower.strays import route_strays
from planner.passes.fft.delegation import delegate_transforms
from planner.passes.fft.long_transforms import fold_long_transforms
from planner.passes.fft.real_transforms import real_transforms
from planner.passes.fft.serial import serialise_transforms
from planner.passes.fft.shared_transforms import share_forward_passes, share_inverse_passes
from planner.passes.indexing.last_write import last_write_wins
from planner.passes.indexing.overflow import check_overflow
from planner.passes.indexing.static_indexing import static_indexing
from planner.passes.indexing.stencils import shift_stencils
from planner.passes.remat.checkpoints import recompute_turns
from planner.passes.remat.segments import recompute_segments, recompute_within_turns
from planner.passes.rewriting import Context, Pass
from planner.passes.simplify.arithmetic import (
    hide_constant_masks,
    hide_looped_masks,
    mask_products,
    reduce_components_first,
)
from planner.passes.simplify.constants import fold_constants
from planner.passes.simplify.hoisting import hoist_invariants
from planner.passes.simplify.loops import simplify_scans, unroll_searches, unroll_stencils
from planner.passes.simplify.merging import (
    merge_gradient_sums,
    merge_moves,
    merge_shapes,
    share_common_ops,
    split_concatenations,
    transform_in_place,
)
from planner.passes.simplify.prune import prune
from planner.passes.vectorize.counted import uncount
from planner.passes.vectorize.maps import split_maps
from planner.passes.vectorize.padding import trim_padding
from planner.passes.vectorize.pieces import join_pieces
from planner.passes.vectorize.unchunk import unchunk

BEFORE_LAYOUTS = (
    prune,
    hide_constant_masks,
    mask_products,
    hide_looped_masks,
    share_common_ops,
    fold_constants,
    merge_shapes,
    merge_moves,
    transform_in_place,
    static_indexing,
    simplify_scans,
    mask_products,
    unroll_stencils,
    uncount,
    unchunk,
    split_maps,
    shift_stencils,
    prune,
    recompute_segments,
    recompute_turns,
    recompute_within_turns,
    merge_gradient_sums,
    join_pieces,
    trim_padding,
    split_concatenations,
    check_overflow,
    last_write_wins,
    reduce_components_first,
    delegate_transforms,
    unroll_searches,
    real_transforms,
    prune,
    hoist_invariants,
    share_inverse_passes,
    share_forward_passes,
    fold_long_transforms,
    prune,
    serialise_transforms,
)
AFTER_LAYOUTS = (form_regions, lone_regions, route_strays)
# These hold more at once to save time.
LAVISH = (hoist_invariants, share_inverse_passes, share_forward_passes)
PASSES = {each.name: each for each in (*BEFORE_LAYOUTS, *AFTER_LAYOUTS)}


def checked_names(names: Iterable[str]) -> frozenset[str]:
    optional = [name for name, each in PASSES.items() if not each.is_required]
    if unknown := [name for name in names if name not in optional]:
        raise ValueError(
            f"AUTOPM_SKIP_PASSES names {unknown[0]!r}. The passes that can be skipped are {', '.join(optional)}."
        )
    return frozenset(names)


def run(passes: Sequence[Pass], graph: Graph, context: Context, skipped: Collection[str] = ()) -> Graph:
    passes = [
        each for each in passes if each.name not in skipped and not (context.thrift.is_lean and each in LAVISH)
    ]
    context = replace(context, tidying=tuple(each.tidying for each in passes if each.tidying))
    for each in passes:
        graph = each(graph, context)
    return graph
