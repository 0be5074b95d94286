"""Stencil kernels against one device, and what their plans promise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm import compat
from bench.accuracy import accuracy
from bench.corpus import fluid, multigrid
from planner.lower.stencils import nest
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary")


@pytest.fixture
def small_tiles(monkeypatch, checked_bounds):
    """Tiles of a few cells, so that a small grid has many, and the last of each axis is partial."""
    for name, cells in (("MAX_PLANES", 4), ("MAX_ROWS", 4), ("MAX_LINE", 16)):
        monkeypatch.setattr(nest, name, cells)


def laplacian(u):
    return sum(jnp.roll(u, shift, axis) - u for axis in range(u.ndim) for shift in (1, -1))


def diffuse(u, steps):
    for _ in range(steps):
        u = u + 0.1 * laplacian(u)
    return u


def star(mode, u):
    wide = jnp.pad(u, 1, mode)
    inner = slice(1, -1)
    shifted = [
        (*[inner] * axis, own, *[inner] * (u.ndim - axis - 1))
        for axis in range(u.ndim)
        for own in (slice(2, None), slice(-2))
    ]
    return sum(wide[at] for at in shifted) - 6 * u


def relax(u):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


def two_levels(u):
    coarse = laplacian(u).reshape(u.shape[0] // 2, 2, u.shape[1] // 2, 2, -1, 2).mean((1, 3, 5))
    return diffuse(u + diffuse(coarse, 1).repeat(2, 0).repeat(2, 1).repeat(2, 2), 1), coarse


def curl(u):
    v = jnp.stack([u, u**2, jnp.roll(u, 1, 2)], -1)
    slopes = [jnp.roll(v, -1, axis) - v for axis in range(3)]
    return jnp.stack([slopes[i - 2][..., i - 1] - slopes[i - 1][..., i - 2] for i in range(3)], -1)


def checkerboard(u):
    i, j, k = jnp.indices(u.shape, sparse=True)
    for colour in (0, 1):
        u = jnp.where((i + j + k) % 2 == colour, laplacian(u) * jnp.linspace(1, 2, u.shape[0])[:, None, None], u)
    return u


def convolve(u):
    weights = noise(2, 1, 3, 3, 3)
    return lax.conv(
        lax.conv(u[None, None], weights, (1, 1, 1), "SAME"), weights.swapaxes(0, 1), (2, 2, 2), "SAME"
    )[0, 0]


FORMS = {
    "rolls": lambda u: diffuse(u, 3),
    **{mode: lambda u, mode=mode: star(mode, star(mode, u)) for mode in ("wrap", "constant", "edge", "reflect")},
    "interior": lambda u: relax(relax(u)),
    "two levels": two_levels,
    "components": curl,
    "masks": checkerboard,
    "convolutions": convolve,
    "windows": lambda u: lax.reduce_window(u, 0.0, lax.add, (3, 3, 2), (1, 1, 2), "SAME") ** 2,
}


def kinds(run, *args):
    return [op.kind for op in run.plan(*args).ops if op.parent is None]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_and_its_gradient_are_kernels(name, small_tiles):
    def fn(u):
        result, pull_back = jax.vjp(FORMS[name], u)
        return result, pull_back(result)

    u = noise(24, 20, 22)
    assert_same(fn, u, mesh=(2, 2))
    run = autopm.parallelize(fn, mesh_of(1))
    assert "stencil" in kinds(run, u)
    on_whole_grids = {
        op.kind for op in run.plan(u).ops if op.parent is None and np.prod(op.outputs[0].shape) >= u.size / 8
    }
    assert on_whole_grids <= {"stencil", "reshape"}


@pytest.mark.parametrize(
    ("shape", "mesh"),
    [((13, 11, 19), (3, 2)), ((8, 6, 40), (8,)), ((12, 12, 12), (2, 2, 2)), ((1001,), (3,)), ((37, 50), (2, 4))],
)
def test_uneven_blocks_and_halos_wider_than_a_block(shape, mesh, small_tiles):
    u = noise(*shape)
    run = assert_same(lambda u: star("constant", diffuse(u, 2)), u, mesh=mesh)
    assert "stencil" in kinds(run, u)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "bfloat16", "complex64", "complex128"])
def test_other_types_give_the_same_bits(dtype):
    u = jnp.asarray(np.random.default_rng(0).integers(0, 3, (20, 21)), dtype) * (
        1 + 2j if "complex" in dtype else 1
    )

    def fn(u):
        for axis in (0, 1):
            u = jnp.roll(u, 1, axis) * u + jnp.roll(u, -1, axis)
        return u

    run = autopm.parallelize(fn, mesh_of(2))
    np.testing.assert_array_equal(run(u), fn(u))
    assert "stencil" in kinds(run, u)


def test_a_chain_shares_one_halo_exchange():
    u = noise(32, 32, 32)
    run = autopm.parallelize(functools.partial(diffuse, steps=4), mesh_of(4))
    assert kinds(run, u).count("stencil") == 1
    assert collectives(run, u) == ["collective-permute"] * 2


def test_work_grows_in_proportion_to_a_chains_length():
    def instructions(steps):
        run = autopm.parallelize(functools.partial(diffuse, steps=steps), mesh_of(1))
        launches = [op for op in planned_ops(run, noise(16, 16, 16)) if op.kind == "stencil"]
        return sum(len(op.kernel.program.steps) for op in launches)

    assert instructions(24) < 5 * instructions(6)


@pytest.mark.skipif(compat.VERSION < (0, 12), reason="this XLA removes barriers before it fuses")
def test_xla_alone_does_not_recompute_a_chain_exponentially():
    def flops(steps):
        run = autopm.parallelize(functools.partial(diffuse, steps=steps), mesh_of(1), kernels="xla")
        return run.lower(noise(16, 16, 16)).compile().cost_analysis()["flops"]

    assert flops(6) < 4 * flops(2)


def test_a_stencil_that_is_only_summed_is_never_stored():
    def correlations(u):
        smooth = diffuse(u, 1)
        return [(smooth * jnp.roll(smooth, lag, axis)).mean() for lag in (1, 2, 3, 4) for axis in range(3)]

    u = noise(32, 32, 32)
    run = assert_same(correlations, u, mesh=(1,))
    assert accuracy(run, u).compiled_peak <= 2.1 * u.nbytes


@pytest.mark.parametrize("mesh", [(1,), (3, 2)])
def test_totals_leave_out_margins_and_padding(mesh, small_tiles):
    def totals(u):
        rough = laplacian(laplacian(u))
        pair = jnp.stack([rough, rough**2], -1)
        return (
            pair.sum(),
            (rough - 1000).max(),
            (rough + 1000).min(),
            (rough > 0).sum(),
            (rough > 1000).any(),
            rough,
        )

    assert_same(totals, noise(13, 11, 19), mesh=mesh)


def test_callbacks_keep_their_order_around_a_kernel():
    seen = []

    def fn(u):
        first = diffuse(u, 1)
        jax.debug.callback(lambda x: seen.append("first"), first.sum(), ordered=True)
        factor = jax.experimental.io_callback(
            lambda: seen.append("second") or np.float64(2), np.float64(0), ordered=True
        )
        return diffuse(first * factor, 1)

    u = noise(16, 16)
    assert_close(autopm.parallelize(fn, mesh_of(2))(u), diffuse(2 * diffuse(jnp.asarray(u), 1), 1))
    assert seen == ["first", "second"]


@pytest.mark.parametrize("program", [fluid, multigrid])
def test_peak_bytes_is_within_a_quarter(program, monkeypatch):
    monkeypatch.setenv("AUTOPM_POISON", "0")
    with jax.enable_x64(False):
        built = []
        args = jax.eval_shape(lambda: built.append(program.build(64)) or built[0][1])
        assert accuracy(autopm.parallelize(built[0][0], mesh_of(2, 1)), *args).peak_ratio == pytest.approx(
            1, abs=0.25
        )


def test_the_gradient_of_an_edge_pad_along_one_axis_replicates_nothing():
    gradient = jax.grad(lambda u: jnp.sin(jnp.pad(u, ((0, 0), (1, 1), (0, 0)), "edge")).sum())
    assert_same(gradient, noise(16, 16, 16), mesh=(2,), strict=True)


def test_transcendental_functions_stay_in_xla():
    u = noise(16, 16)
    run = assert_same(lambda u: laplacian(jnp.tanh(laplacian(u))), u, mesh=(1,))
    assert [kind for kind in kinds(run, u) if kind != "constant"] == ["stencil", "elementwise", "stencil"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_nan_spreads_through_a_grouped_convolution_as_on_one_device(dtype):
    u, weights = noise(1, 2, 20, 20, dtype=dtype), noise(2, 1, 3, 3, dtype=dtype)
    u[0, 1, 5, 5] = np.nan
    assert_same(
        lambda u: lax.conv_general_dilated(u, weights, (1, 1), "SAME", feature_group_count=2), u, mesh=(1,)
    )


def test_stencils_of_different_ranks_that_feed_each_other():
    def fn(u):
        rough = laplacian(u)
        plane = laplacian(lax.reduce_window(rough, 0.0, lax.add, (2, 1, 1), (2, 1, 1), "VALID"))
        return laplacian(rough * plane), plane

    assert_same(fn, noise(2, 4, 4), mesh=(1,))
    assert_same(fn, noise(2, 12, 12), mesh=(2,))


def test_a_window_whose_taps_are_all_padding_reads_nothing():
    def fn(u):
        rough = laplacian(u)
        nothing = lax.conv_general_dilated(
            rough[None, None], noise(1, 1, 2, 3), (1, 1), "SAME", rhs_dilation=(2, 1)
        )
        return rough, nothing[0, 0] + 1

    u = noise(1, 24)
    assert "stencil" in kinds(assert_same(fn, u, mesh=(2,)), u)
