"""FFTs share a pass, and its transpose, only where their factors allow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from bench.corpus import _pm, nbody
from tests.helpers import assert_same, noise, planned_ops
from tests.planner.passes.printed import around, assert_keeps, assert_rewrites, f32

SHAPE = (8, 12, 6)


def c64(*shape):
    return jax.ShapeDtypeStruct(shape, np.complex64)


def two_derivatives(modes, a, b):
    return jnp.fft.ifft2(a * modes), jnp.fft.ifft2(b * modes)


def divergence(u, v, a, b):
    return a * jnp.fft.fft2(u) + b * jnp.fft.fft2(v)


def test_inverse_ffts_share_their_first_pass():
    assert_rewrites(
        around("share_inverse_passes", two_derivatives, c64(16, 16), c64(1, 16), c64(1, 16)),
        """
        (%0: c64[16,16], %1: c64[1,16], %2: c64[1,16])
        %3: c64[16,16] = mul %1 %0
        %4: c64[16,16] = ifft[0, 1] %3
        %5: c64[16,16] = mul %2 %0
        %6: c64[16,16] = ifft[0, 1] %5
        return %4 %6
        """,
        """
        (%0: c64[16,16], %1: c64[1,16], %2: c64[1,16])
        %3: c64[16,16] = ifft[0] %0
        %4: c64[16,16] = mul %1 %3
        %5: c64[16,16] = ifft[1] %4
        %6: c64[16,16] = mul %2 %3
        %7: c64[16,16] = ifft[1] %6
        return %5 %7
        """,
    )
    assert_keeps(around("share_inverse_passes", two_derivatives, c64(16, 16), c64(16, 1), c64(16, 1)))


def test_a_sum_of_forward_ffts_shares_its_last_pass():
    assert_rewrites(
        around("share_forward_passes", divergence, c64(16, 16), c64(16, 16), c64(1, 16), c64(1, 16)),
        """
        (%0: c64[16,16], %1: c64[16,16], %2: c64[1,16], %3: c64[1,16])
        %4: c64[16,16] = fft[0, 1] %0
        %5: c64[16,16] = mul %2 %4
        %6: c64[16,16] = fft[0, 1] %1
        %7: c64[16,16] = mul %3 %6
        %8: c64[16,16] = add %5 %7
        return %8
        """,
        """
        (%0: c64[16,16], %1: c64[16,16], %2: c64[1,16], %3: c64[1,16])
        %4: c64[16,16] = fft[1] %0
        %5: c64[16,16] = mul %2 %4
        %6: c64[16,16] = fft[1] %1
        %7: c64[16,16] = mul %3 %6
        %8: c64[16,16] = add %5 %7
        %9: c64[16,16] = fft[0] %8
        return %9
        """,
    )
    assert_keeps(around("share_forward_passes", divergence, c64(16, 16), c64(16, 16), c64(16, 1), c64(1, 16)))


def pull(x):
    return _pm.pull(jnp.fft.rfftn(x), x.shape)


def shear(x):
    return nbody.second_order_source(jnp.fft.rfftn(x), x.shape)


@pytest.mark.parametrize(("fn", "count"), [(pull, 3), (shear, 4)])
def test_transposes_on_slabs(fn, count):
    planned = planned_ops(autopm.parallelize(fn, autopm.ProcessMesh((8,))), f32(256, 256, 256))
    assert sum(op.name == "all_to_all" for op in planned) == count


@pytest.mark.parametrize("fn", [pull, shear])
def test_the_answer_and_its_gradient_stay(fn):
    assert_same(jax.value_and_grad(lambda x: jnp.sin(jnp.stack(fn(x))).sum()), noise(*SHAPE), mesh=(2, 2))


def test_conjugated_and_complex_factors():
    def fn(x, y, a, b, c):
        modes = jnp.fft.fftn(x)
        inverses = [
            jnp.fft.ifftn(each) for each in ((a * modes).conj(), c * (b * modes).conj(), (c * modes).conj() * a)
        ]
        return inverses, (b * jnp.fft.fftn(y)).conj() + a * (c * jnp.fft.fftn(x * y)).conj() + c * jnp.fft.fftn(
            y * y
        )

    shapes = [SHAPE, SHAPE, (8, 1, 1), (1, 12, 1), (1, 1, 6)]
    assert_same(fn, *(noise(*shape, seed=i) + 1j * noise(*shape, seed=9 + i) for i, shape in enumerate(shapes)))


def in_physical_units(how, small, large):
    k = jnp.fft.fftfreq(16).astype("float32")
    lines, along = [small * k[:, None], small * k[:9]], (large * jnp.cos(k))[:, None, None]

    def fn(field):
        modes = jnp.fft.rfftn(field)
        if how == "forward":
            return sum(jnp.fft.rfftn(field * (i + 1)) * along * line for i, line in enumerate(lines))
        factors = (modes * (line * along) if how == "grouped" else modes * line * along for line in lines)
        return [jnp.fft.irfftn(each) for each in factors]

    return fn


@pytest.mark.parametrize("how", ["in turn", "grouped", "forward"])
@pytest.mark.parametrize("exponent", [1, -1])
def test_no_factor_overtakes_another_in_physical_units(how, exponent):
    """The other order would overflow, or flush everything to 0."""
    small, large, size = (np.float32(10.0 ** (exponent * power)) for power in (-25, 25, 16))
    field = (1 / size if how == "forward" else size) * noise(16, 16, 16, dtype="f4")
    assert np.isfinite(jax.tree.leaves(assert_same(in_physical_units(how, small, large), field)(field))).all()


def test_the_real_part_of_a_forward_fft_stays_in_range():
    assert_same(lambda x: jnp.fft.fftn(jnp.fft.ifftn(x) * 2).real, 1e35 * noise(32, 32, 32, dtype="f4"))
