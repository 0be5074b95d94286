"""The passes of the lowering stage, in order. They run on a graph whose tensors have layouts."""

from planner.lower.carries import update_carries_in_place
from planner.lower.collectives import expose_collectives
from planner.lower.launches import build_region_kernels
from planner.lower.nests.lowering import launch_loop_nests
from planner.lower.regions import form_regions, form_remaining_regions
from planner.lower.reorders import prepare_reorders
from planner.lower.sorts import sort_by_radix
from planner.lower.stencils.fusion import fuse_stencils
from planner.lower.strays import route_strays
from planner.lower.tiles.tiling import tile_rows

AFTER_LAYOUTS = (
    # This follows rows through single ops, which tiles and regions would hide.
    prepare_reorders,
    # A region would store a wide tensor that it hands to XLA. So tiles come first, and regions may form in them.
    tile_rows,
    # Regions come next, since they gain most from the arithmetic that both they and stencils could absorb.
    form_regions,
    form_remaining_regions,
    fuse_stencils,
    # What no kernel has absorbed is now split into collectives and local work.
    expose_collectives,
    # Some of those collectives sort, so this follows them.
    sort_by_radix,
    # Strays must keep the old values of what is overwritten, so this comes before their routes.
    update_carries_in_place,
    # A region's kernel depends on whether it must report its strays, so that is decided first.
    route_strays,
    build_region_kernels,
    launch_loop_nests,
)
