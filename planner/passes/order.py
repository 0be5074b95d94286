"""The passes that run before layouts are chosen, in order, with the reason for that order.

`AUTOPM_SKIP_PASSES=unchunk,join_pieces` switches passes off. `debugging.py` describes how to verify and dump the
graph after each pass, and `planner/lower/order.py` lists the passes that follow the solver.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from planner.ir.graph import Graph
from planner.passes.debugging import Observer
from planner.passes.fft.delegation import delegate_ffts
from planner.passes.fft.long_ffts import split_long_ffts
from planner.passes.fft.real_ffts import cancel_norms, use_real_ffts
from planner.passes.fft.serialization import serialize_ffts
from planner.passes.fft.shared_passes import share_forward_passes, share_inverse_passes
from planner.passes.fft.transposes import cancel_transposes
from planner.passes.indexing.last_write import last_write_wins
from planner.passes.indexing.overflow import check_overflow
from planner.passes.indexing.searches import find_searches, reuse_sorted_keys
from planner.passes.indexing.static_indexing import static_indexing
from planner.passes.indexing.stencils import shift_stencils
from planner.passes.nests.chunks import unchunk_pairs
from planner.passes.nests.edges import fuse_edge_lists
from planner.passes.nests.fusion import fuse_loop_nests
from planner.passes.nests.preparing import gather_repeated_rows, shrink_scatters
from planner.passes.remat.checkpoints import recompute_iterations, recompute_pairs
from planner.passes.remat.segments import recompute_segments, recompute_within_iterations
from planner.passes.reorder.reordering import reorder_particles
from planner.passes.rewriting import Context, Pass
from planner.passes.simplify.arithmetic import mask_products, reduce_components_first
from planner.passes.simplify.constants import fold_constants
from planner.passes.simplify.hoisting import hoist_invariants
from planner.passes.simplify.loops import simplify_scans, unroll_searches, unroll_stencils
from planner.passes.simplify.merging import (
    fft_in_place,
    merge_gradient_sums,
    merge_moves,
    merge_shapes,
    share_common_ops,
    split_concatenations,
)
from planner.passes.simplify.prune import prune
from planner.passes.vectorize.corners import unflatten_corners
from planner.passes.vectorize.counters import loop_to_scan
from planner.passes.vectorize.maps import split_maps
from planner.passes.vectorize.padding import trim_padding
from planner.passes.vectorize.pieces import join_pieces
from planner.passes.vectorize.unchunk import unchunk

BEFORE_LAYOUTS = (
    # 1. Remove dead code first: it is often half of a traced program, and every later pass would pay for it.
    prune,
    # This imitates XLA, so it must see the program's bodies as XLA does, before any loop is removed.
    mask_products,
    # 2. Canonicalize. From here on these five also apply to every op that a later pass adds or changes. Two
    # computations are then the same exactly if they are the same tensor, which `join_pieces` relies on.
    share_common_ops,
    fold_constants,
    merge_shapes,
    merge_moves,
    fft_in_place,
    # This needs folded indices. It turns picks among components into moves, which are row-wise.
    static_indexing,
    # 3. Turn loops over corners, chunks and particles into operations on all rows. Invariant carries and flat
    # corners would both hide that a body is row-wise, so they go first.
    simplify_scans,
    unflatten_corners,
    # A loop over corners is usually the innermost, and the loops around it can go only once it has gone.
    unroll_stencils,
    # The next three would keep a loop over chunks of pairs, in a form that no nest can fuse.
    unchunk_pairs,
    # This calls the next two itself, and keeps its rewrite only if one of them succeeds.
    loop_to_scan,
    # A scan over chunks would suit `split_maps` too, which would keep the chunks as a dimension of their own.
    unchunk,
    split_maps,
    # Only now are the indices of a stencil that was written as a loop whole arrays.
    shift_stencils,
    # 4. Rematerialise, under a memory limit. The loops that remain are time steps. These passes count live bytes,
    # so dead code must be gone. The outer level comes first, and the inside of one iteration last.
    prune,
    recompute_segments,
    recompute_iterations,
    recompute_within_iterations,
    # Pairs of particles are recomputed even without a limit, if the passes above have left any to be stacked.
    recompute_pairs,
    # 5. Join slices of the particles. `unchunk` leaves such slices behind when there is a remainder, and the
    # pieces of a backward pass can be joined only once they are recomputed and not read from separate stacks.
    join_pieces,
    # This would mix the pieces of different arrays in one move, so it takes what `join_pieces` has left.
    merge_gradient_sums,
    trim_padding,
    # The passes above had to see concatenations whole, and `trim_padding` adds slices of them.
    split_concatenations,
    # 6. Rewrite single ops, now that they have their final sizes: a sum over all rows may overflow where one over
    # a chunk did not. The check precedes `last_write_wins`, whose own integer arithmetic needs none.
    check_overflow,
    # This needs the gather as it was imported, before a nest takes it.
    reuse_sorted_keys,
    # A binary search would otherwise become a nest, which fetches the table's entries once for each halving.
    find_searches,
    # Nests take the writes within a row as they are, and the check above has to see their arithmetic.
    shrink_scatters,
    gather_repeated_rows,
    prune,
    fuse_loop_nests,
    # Gathers that are inside a loop over neighbours are gone by now.
    fuse_edge_lists,
    last_write_wins,
    reduce_components_first,
    # jaxDecomp takes whole three-dimensional FFTs, before step 7 cuts them up.
    delegate_ffts,
    # Unrolling earlier would only have given the passes above more ops to look at.
    unroll_searches,
    # The next pass counts the users of each tensor.
    prune,
    # 7. Optimise FFTs. The first leaves their axes in order, so that real FFTs can halve the last dimension.
    cancel_transposes,
    # This changes the shapes of everything in Fourier space.
    use_real_ffts,
    cancel_norms,
    # The complex FFTs are dead now, and must not be hoisted or shared.
    prune,
    # Hoisting comes before sharing, which would tie an invariant FFT to one that changes in each iteration.
    hoist_invariants,
    share_inverse_passes,
    share_forward_passes,
    split_long_ffts,
    prune,
    # This fixes the order of the FFTs that remain, so it must be the last to change them.
    serialize_ffts,
    # 8. Sort particles by cell. No other pass then has to know in what order the rows are.
    reorder_particles,
)
# These save time by keeping more arrays alive at once, so a lean memory policy skips them.
MEMORY_HUNGRY = (hoist_invariants, share_inverse_passes, share_forward_passes, reorder_particles)


def run(passes: Sequence[Pass], graph: Graph, context: Context, skipped: Collection[str] = ()) -> Graph:
    """Runs the passes in order, except those that are `skipped` by name or that the memory policy rules out."""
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
