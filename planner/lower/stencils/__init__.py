"""Stencils: chains of shifts and arithmetic on grids, fused into tiled kernels."""
