"""As `force`, late in a run with small cells: particles have flowed an eighth of the box, into clumps."""

import jax.numpy as jnp

from . import _pm, force


def build(n):
    shape = (n, n, n)
    k2 = sum(k**2 for k in _pm.wavevectors(shape))
    long_waves = jnp.fft.rfftn(_pm.white_noise(shape)) * jnp.exp(-k2 * (n / 40) ** 2)
    flow = jnp.stack(_pm.pull(long_waves, shape), axis=-1)
    return force.build(n)[0], (flow * (n / 8) / flow.std(),)
