"""jax-md: the liquid of `jaxmd_dense` with an OrderedSparse neighbour list, which has one edge for each pair."""

from . import jaxmd_dense


def build(n):
    return jaxmd_dense.build(n, "OrderedSparse")
