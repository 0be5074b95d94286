"""The particles of `evolved`, in random order."""

import jax

from . import _pm, evolved


def build(n):
    fn, (flow,) = evolved.build(n)
    home = _pm.lattice((n, n, n))
    places = jax.random.permutation(jax.random.key(1), (home + flow).reshape(-1, 3))
    return fn, (places.reshape(home.shape) - home,)
