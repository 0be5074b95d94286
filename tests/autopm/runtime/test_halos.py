import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autopm.runtime import halos
from planner.comm.halo import HaloSchedule
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from tests.helpers import mesh_of, noise


def schedule(shape, widths, periodic=True):
    return HaloSchedule.symmetric(Layout.blocks(ProcessMesh((2, 2)), shape, [(0,), (1,), ()]), widths, periodic)


@pytest.mark.parametrize("widths", [{0: 1}, {1: 2, 0: 3, 2: 1}, {0: 5, 2: 2}])
def test_a_halo_filled_in_place_wraps_around(widths):
    x, spec = noise(8, 6, 5), jax.P("x", "y")
    exchange = schedule(x.shape, widths)
    margins = halos.margins(exchange)

    def fill(block):
        return halos.fill_in_place(jnp.pad(block, margins, constant_values=np.nan), exchange)

    got = jax.jit(jax.shard_map(fill, mesh=mesh_of(2, 2), in_specs=spec, out_specs=spec, check_vma=False))(x)
    want = np.asarray(x)
    for dim, width in widths.items():
        block = exchange.layout.local_shape[dim]
        cells = [np.arange(start - width, start + block + width) for start in range(0, x.shape[dim], block)]
        want = want.take(np.concatenate(cells), dim, mode="wrap")
    np.testing.assert_array_equal(got, want)


def test_uneven_blocks_and_open_boundaries_have_no_margins():
    assert not halos.margins(schedule((7, 6, 5), {0: 1}))
    assert not halos.margins(schedule((8, 6, 5), {0: 1}, periodic=False))
    assert not halos.margins(schedule((8, 6, 5), {2: 1}, periodic=False))
