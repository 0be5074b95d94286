"""The transposes and norms that a library puts around its FFTs disappear, and nothing else does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import fft

from tests.helpers import assert_same, noise, planned_ops
from tests.planner.passes.printed import around, assert_keeps, assert_rewrites, f32

SHAPE = (8, 12, 6)


def forward(x):
    return fft.fftn(x).transpose(1, 2, 0)


def inverse(modes):
    return fft.ifftn(modes).transpose(2, 0, 1).real


def smoothed(x):
    k2 = fft.fftfreq(12)[:, None, None] ** 2 + fft.fftfreq(6)[:, None] ** 2 + fft.fftfreq(8) ** 2
    return inverse(forward(x) * jnp.where(k2 > 0, jnp.exp(-k2), 0))


def transposes(run, *args):
    return [op for op in planned_ops(run, *args) if op.kind == "transpose" and op.output.size >= 8 * 12 * 3]


def test_a_pair_of_transposes_cancels():
    def filtered(x, factor):
        return fft.ifft2(fft.fft2(x).T * factor).T

    modes, factor = (jax.ShapeDtypeStruct(shape, np.complex64) for shape in ((16, 8), (1, 16)))
    assert_rewrites(
        around("cancel_transposes", filtered, modes, factor),
        """
        (%0: c64[16,8], %1: c64[1,16])
        %2: c64[16,8] = fft[0, 1] %0
        %3: c64[8,16] = transpose[permutation=(1, 0)] %2
        %4: c64[8,16] = mul %3 %1
        %5: c64[8,16] = ifft[0, 1] %4
        %6: c64[16,8] = transpose[permutation=(1, 0)] %5
        return %6
        """,
        """
        (%0: c64[16,8], %1: c64[1,16])
        %2: c64[16,8] = fft[0, 1] %0
        %3: c64[16,1] = transpose[permutation=(1, 0)] %1
        %4: c64[16,8] = mul %2 %3
        %5: c64[16,8] = ifft[0, 1] %4
        return %5
        """,
    )


def test_one_transpose_is_not_traded_for_another():
    assert_keeps(around("cancel_transposes", lambda x: fft.ifftn(jnp.exp(forward(x))), f32(*SHAPE)))


@pytest.mark.parametrize(
    "fn",
    [
        smoothed,
        lambda x: smoothed(smoothed(x) * smoothed(2 * x)),
        jax.grad(lambda x: (smoothed(x) ** 3).sum()),
        lambda x: jax.lax.fori_loop(0, 3, lambda _, x: smoothed(x), x),
    ],
    ids=["once", "a product in real space", "gradient", "loop"],
)
def test_no_grid_is_transposed(fn):
    x = noise(*SHAPE)
    assert transposes(assert_same(fn, x), x) == []


def test_a_spectrum_that_is_also_returned_keeps_its_order():
    def fn(x):
        modes = forward(x) * jnp.arange(8)
        return modes, inverse(modes), inverse(modes * jnp.arange(6)[:, None])

    x = noise(*SHAPE)
    assert len(transposes(assert_same(fn, x), x)) == 1


def test_a_norm_that_is_undone_disappears():
    _, after = around("cancel_norms", lambda x: fft.irfft2(fft.rfft2(x)) * 96 / 96, f32(8, 12))
    assert after == around("cancel_norms", lambda x: fft.irfft2(fft.rfft2(x)), f32(8, 12))[1]


@pytest.mark.parametrize(
    "fn", [lambda x: fft.irfft2(fft.rfft2(x)) * 96 / 96.01, lambda x: jnp.floor(x * 0.3 / 0.3), lambda x: x / 0.0]
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_other_factors_stay(fn):
    assert_keeps(around("cancel_norms", fn, f32(8, 12)))
