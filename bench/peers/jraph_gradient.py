"""jraph: the gradient of three rounds of message passing between neighbours, with respect to the weights."""

import jax
import jax.numpy as jnp
import jraph

from bench.corpus import _cells, _pm

ROUNDS, FEATURES = 3, 8


def build(n):
    def layer(weights):
        return jraph.concatenated_args(lambda features: jnp.tanh(features @ weights))

    def loss(weights, graph):
        for of_edges, of_nodes in weights:
            graph = jraph.GraphNetwork(layer(of_edges), layer(of_nodes))(graph)
        return (graph.nodes**2).mean()

    def normal(seed, *shape):
        return jax.random.normal(jax.random.key(seed), shape)

    # Each particle of a lattice receives from the 27 around it.
    sites = _pm.lattice((n, n, n)).reshape(-1, 1, 3).astype(jnp.int32)
    senders = _cells.flat((sites + _cells.AROUND) % n, n).ravel()
    graph = jraph.GraphsTuple(
        nodes=normal(0, n**3, FEATURES),
        edges=normal(1, len(senders), FEATURES),
        senders=senders,
        receivers=jnp.repeat(jnp.arange(n**3, dtype=jnp.int32), len(_cells.AROUND)),
        globals=None,
        n_node=jnp.array([n**3]),
        n_edge=jnp.array([len(senders)]),
    )
    weights = normal(2, ROUNDS, 2, 3 * FEATURES, FEATURES) / (3 * FEATURES)
    return jax.grad(loss), ([tuple(pair) for pair in weights], graph)
