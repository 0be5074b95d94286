import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import MESHES, assert_memory_halves, assert_scales, check, cut, spiked, ways
from tests.helpers import noise


@pytest.mark.parametrize("mesh", MESHES)
def test_scans_along_a_split_dimension(mesh):
    def cases(x, short):
        x, short = cut(x, mesh), cut(short, mesh)
        scans = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        return {
            **{f"{scan.__name__} {i % 2}": scan(x, 0, bool(i % 2)) for i, scan in enumerate(scans)},
            "backwards logsumexp": lax.cumlogsumexp(x, 0, True),
            "wrapping integers": lax.cumsum((x > 0).astype(np.int8) * 100, 0, True),
            "shorter than the mesh": lax.cumsum(short, 0, True),
            "gradient": jax.grad(lambda x: jnp.sin(x.cumsum(0)).sum())(short),
        }

    args = spiked(noise(101)), noise(2, 40)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "cumulative")


def test_a_device_holds_its_share():
    assert_scales(lambda x: x.cumsum(0).cumsum(1), (1024,) * 3)
    assert_scales(jnp.cumsum, (2**30,))
    assert_memory_halves(lambda x: x.cumsum(0) * x, (64, 64, 64))
