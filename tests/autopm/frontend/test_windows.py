import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import MESHES, UNEVEN, assert_memory_halves, assert_scales, check, cut, spiked, ways
from tests.helpers import noise

conv = lax.conv_general_dilated


def test_convolutions(mesh=UNEVEN):
    def cases(x, w):
        x, last = cut(x, mesh, 2), ("NHWC", "OIHW", "NHWC")
        found = {
            "same": conv(x, w, (1, 1), "SAME"),
            "strided": conv(x, w, (2, 3), "VALID"),
            "cropped": conv(x, w, (1, 2), ((-2, 5), (3, -1))),
            "dilated": conv(x, w, (1, 2), ((1, 2), (0, 0)), (2, 1), (3, 2)),
            "groups": conv(x, w[:, :1], (1, 1), "SAME", feature_group_count=2),
            "batch groups": conv(x, w, (1, 1), "SAME", batch_group_count=2),
            "channels last": conv(x.transpose(0, 2, 3, 1), w, (1, 1), "SAME", None, None, last).transpose(
                0, 3, 1, 2
            ),
        }
        return {name: cut(y, mesh, 2) for name, y in found.items()}

    args = noise(2, 2, 23, 19), noise(4, 2, 3, 2, seed=1)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "convolution")


@pytest.mark.slow
def test_gradients_of_a_convolution_keep_an_infinity_to_the_taps_that_meet_it(mesh=UNEVEN):
    def cases(x, w):
        def loss(x, w, strides):
            return jnp.sin(cut(conv(cut(x, mesh, 2), w, strides, "VALID"), mesh, 2)).sum()

        lone = cut(x.at[0, 0, -1, -1].set(np.inf), mesh, 2)
        return {
            "plain": jax.grad(loss, (0, 1))(x, w, (1, 1)),
            "strided": jax.grad(loss, (0, 1))(x, w, (2, 1)),
            "infinite": conv(lone, cut(1 + x[..., 2:, 2:] ** 2, mesh, 2), (1, 1), "VALID"),
        }

    args = noise(1, 1, 25, 19), noise(1, 1, 3, 3, seed=1)
    assert "replicated" not in ways(check(cases, *args, mesh=mesh), args, "convolution")


def test_split_channels_and_groups():
    def cases(x, w, own):
        x = cut(x, (3, 2), 0)
        depthwise = lambda own: conv(x, own, (1,), "SAME", feature_group_count=25)  # noqa: E731
        return {
            "summed": conv(x, w, (1,), "SAME"),
            "depthwise": depthwise(own),
            "its gradient": jax.grad(lambda own: (depthwise(own) ** 2).sum())(own),
        }

    check(cases, noise(11, 25, 3), noise(2, 25, 2), noise(25, 1, 2), mesh=(3, 2))


@pytest.mark.parametrize("mesh", MESHES)
def test_windows_and_their_derivatives(mesh):
    def cases(x, wild):
        x, wild, window = cut(x, mesh), cut(wild, mesh), ((3, 2, 1), (2, 1, 1), "SAME")

        def pool(x):
            return cut(lax.reduce_window(x, -np.inf, lax.max, *window), mesh)

        return {
            "sum": lax.reduce_window(wild, 0.0, lax.add, (5, 2, 2), (1, 1, 1), "SAME"),
            "max": pool(wild),
            "min": lax.reduce_window(x, np.inf, lax.min, (2, 2, 1), (1, 3, 1), [(1, 2)] * 3, (2, 1, 1), (3, 2, 1)),
            "no neutral start": cut(lax.reduce_window(x, 2.0, lax.mul, *window), mesh),
            "gradient with ties": jax.grad(lambda x: (pool(x) ** 2).sum())(x),
            "tangent": jax.jvp(pool, (x + jnp.arange(x.size).reshape(x.shape) / x.size,), (x**2,)),
        }

    args = noise(23, 19, 2).round(), spiked(noise(23, 19, 2))
    run = check(cases, *args, mesh=mesh)
    assert all("exchange" in ways(run, args, kind) for kind in ("pool", "unpool", "at_extremes", "reduce_window"))


def smoothing_gradient(x, w):
    def loss(x, w):
        y = conv(x[None, None], w[None, None], (1, 1, 1), "SAME")[0, 0]
        return (lax.reduce_window(y, -np.inf, lax.max, (3, 3, 3), (2, 2, 2), "SAME") ** 2).sum()

    return jax.grad(loss, (0, 1))(x, w)


def test_a_device_holds_its_share():
    assert_scales(smoothing_gradient, (1024,) * 3, (3, 3, 3))
    assert_memory_halves(smoothing_gradient, (128,) * 3, (3, 3, 3))
