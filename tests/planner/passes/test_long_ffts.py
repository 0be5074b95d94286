"""The FFT of one long vector is split like any other."""

import jax.numpy as jnp
import pytest

from tests.helpers import assert_same, noise
from tests.planner.passes.printed import around, assert_keeps, assert_rewrites, f32


def test_a_vector_is_folded_into_a_matrix():
    assert_rewrites(
        around("split_long_ffts", jnp.fft.fft, f32(1024)),
        """
        (%0: f32[1024])
        %1: c64[1024] = convert_element_type %0
        %2: c64[1024] = fft[0] %1
        return %2
        """,
        """
        (%0: f32[1024])
        %1: c64[1024] = convert_element_type %0
        %2: c64[32,32] = reshape %1
        %3: c64[32,32] = fft[0] %2
        %4: i32[32,1] = constant[...]
        %5: i32[1,32] = constant[...]
        %6: i32[32,32] = mul %4 %5
        %7: f32[32,32] = convert_element_type %6
        %8: f32[] = constant[-0.006135923322290182]
        %9: f32[32,32] = mul %7 %8
        %10: f32[32,32] = cos %9
        %11: f32[32,32] = sin %9
        %12: c64[32,32] = complex %10 %11
        %13: c64[32,32] = mul %12 %3
        %14: c64[32,32] = fft[1] %13
        %15: c64[32,32] = transpose[permutation=(1, 0)] %14
        %16: c64[1024] = reshape %15
        return %16
        """,
    )


def test_many_vectors_are_left_alone():
    assert_keeps(around("split_long_ffts", jnp.fft.fft, f32(8, 1024)))


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (jnp.fft.ifft, (1200,)),
        (jnp.fft.fft, (1009,)),
        (lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2), (1024,)),
        (lambda x: jnp.fft.irfft(x * (1 + 2j), 1215), (608,)),
        (lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x) * 1j), (2, 900)),
        (lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x) ** 2), (900, 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*indivisible-boundary")
def test_the_answer(transform, shape):
    assert_same(transform, noise(*shape), strict=True)
