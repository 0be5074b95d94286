"""jax-sph: a Taylor-Green vortex in a periodic box. Every step rebuilds the list of edges."""

import sys
from unittest import mock

import jax
import jax.numpy as jnp

# jax-sph 0.1.0 imports a name that JAX has dropped, and pyvista, which it needs only to write VTK files.
vars(jax).setdefault("tree_map", jax.tree.map)
sys.modules.setdefault("pyvista", mock.MagicMock())

from jax_sph import partition  # noqa: E402
from jax_sph.eos import TaitEoS  # noqa: E402
from jax_sph.integrator import si_euler  # noqa: E402
from jax_sph.jax_md import space  # noqa: E402
from jax_sph.solver import WCSPH  # noqa: E402
from jax_sph.utils import Tag  # noqa: E402

STEPS, SOUND_SPEED, VISCOSITY = 3, 10.0, 0.02


def build(n):
    count, box = n**3, jnp.full(3, 2 * jnp.pi)
    dx = 2 * jnp.pi / n
    dt = 0.25 * dx / (SOUND_SPEED + 1)
    displacement, shift = space.periodic(side=box)
    eos = TaitEoS(SOUND_SPEED**2, 1.0, 0.0, 1.0)
    solver = WCSPH(displacement, eos, jnp.zeros_like, dx, 3, dt, SOUND_SPEED)
    advance = si_euler(1.0, solver.forward_wrapper(), shift, lambda state: state, None)

    def fn(state, neighbours):
        state, neighbours = jax.lax.fori_loop(0, STEPS, lambda _, both: advance(dt, *both), (state, neighbours))
        return state["r"], state["u"], state["rho"], neighbours

    lattice = jnp.indices((n,) * 3).reshape(3, -1).T + 0.5
    r = dx * (lattice + 0.05 * jax.random.normal(jax.random.key(0), lattice.shape))
    x, y, z = r.T
    u = jnp.stack([jnp.sin(x) * jnp.cos(y), -jnp.cos(x) * jnp.sin(y), 0 * x], -1) * jnp.cos(z)[:, None]
    scalars = {"rho": 1, "mass": dx**3, "eta": VISCOSITY, "T": 1}
    scalars |= dict.fromkeys(("drhodt", "p", "dTdt", "kappa", "Cp"), 0)
    state = {name: jnp.full(count, value, r.dtype) for name, value in scalars.items()}
    state |= {name: jnp.zeros_like(r) for name in ("dudt", "dvdt", "nw")}
    state |= {"r": r, "u": u, "v": u, "tag": jnp.full(count, int(Tag.FLUID))}
    # The default smoothing kernel reaches three particle spacings.
    search = partition.neighbor_list(displacement, box, r_cutoff=3 * dx, mask_self=False)
    return fn, (state, search.allocate(r, num_particles=count))
