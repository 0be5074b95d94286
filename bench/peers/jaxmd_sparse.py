"""jax-md: the liquid of `jaxmd_dense` with a Sparse neighbour list, which has an edge each way for each pair."""

from . import jaxmd_dense


def build(n):
    return jaxmd_dense.build(n, "Sparse")
