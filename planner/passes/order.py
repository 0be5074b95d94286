"""Every rewrite, in the order in which they run. AUTOPM_SKIP_PASSES=unchunk,real_transforms switches some off."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from planner.ir.graph import Graph
from planner.passes.debugging import Observer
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
from planner.passes.simplify.arithmetic import mask_products, reduce_components_first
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
from planner.passes.vectorize.corners import unflatten_corners
from planner.passes.vectorize.counters import loop_to_scan
from planner.passes.vectorize.maps import split_maps
from planner.passes.vectorize.padding import trim_padding
from planner.passes.vectorize.pieces import join_pieces
from planner.passes.vectorize.unchunk import unchunk

BEFORE_LAYOUTS = (
    prune,
    mask_products,
    share_common_ops,
    fold_constants,
    merge_shapes,
    merge_moves,
    transform_in_place,
    static_indexing,
    simplify_scans,
    unflatten_corners,
    unroll_stencils,
    loop_to_scan,
    unchunk,
    split_maps,
    shift_stencils,
    prune,
    recompute_segments,
    recompute_turns,
    recompute_within_turns,
    join_pieces,
    merge_gradient_sums,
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
# These hold more at once to save time.
MEMORY_HUNGRY = (hoist_invariants, share_inverse_passes, share_forward_passes)


def run(passes: Sequence[Pass], graph: Graph, context: Context, skipped: Collection[str] = ()) -> Graph:
    passes = [
        each
        for each in passes
        if each.name not in skipped and not (context.memory_policy.is_lean and each in MEMORY_HUNGRY)
    ]
    context = replace(context, canonicalizers=tuple(each.canonicalizer for each in passes if each.canonicalizer))
    observer = Observer(graph)
    for each in passes:
        graph = each(graph, context)
        observer.after(each.name, graph)
    return graph
