"""`fft="jaxdecomp"` gives the one-device answer, and jaxDecomp really does the work."""

import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import autopm
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

jaxdecomp = pytest.importorskip("jaxdecomp")


def delegated(run, *args):
    return [op.name for op in planned_ops(run, *args) if op.is_global]


def all_kinds(x, k):
    half = k[..., : x.shape[-1] // 2 + 1]
    return jnp.fft.fftn(k), jnp.fft.ifftn(k), jnp.fft.rfftn(x), jnp.fft.irfftn(half, x.shape)


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [
        ((2, 2), (4, 6, 10)),
        ((4, 1), (8, 5, 12)),
        ((1, 4), (5, 8, 12)),
        ((2, 3), (4, 6, 9)),
        ((4, 2), (8, 8, 8)),
    ],
)
def test_each_kind_of_transform(mesh, shape):
    args = noise(*shape), noise(*shape, seed=1) + 1j * noise(*shape, seed=2)
    run = assert_same(all_kinds, *args, mesh=mesh, fft="jaxdecomp")
    assert delegated(run, *args) == ["pfft3d", "pifft3d"] * 2


def test_jaxdecomp_runs_its_distributed_transform(monkeypatch):
    module, blocks = importlib.import_module("jaxdecomp._src.jax.fft"), []
    original = module._fft_pencils
    monkeypatch.setattr(module, "_fft_pencils", lambda x, *rest: blocks.append(x.shape) or original(x, *rest))
    x = noise(6, 12, 8, dtype="f4")
    run = assert_same(jnp.fft.fftn, x, mesh=(2, 4), fft="jaxdecomp")
    assert blocks == [(3, 3, 8)]
    assert "all-gather" not in collectives(run, x)


def test_batches_and_other_orders_of_axes():
    def fn(x):
        return jnp.fft.irfftn(jnp.fft.rfftn(x, axes=(2, 3, 0)) ** 2, axes=(2, 3, 0))

    x = noise(8, 3, 6, 4)
    assert len(delegated(assert_same(fn, x, fft="jaxdecomp"), x)) == 6


def loss(x):
    def step(x, _):
        return jnp.tanh(jnp.fft.irfftn(jnp.fft.rfftn(x) * jnp.arange(5))), None

    return (lax.scan(step, x, length=3)[0] ** 3).sum()


def test_loops_and_gradients():
    x = noise(8, 8, 8)
    run = assert_same(jax.grad(loss), x, fft="jaxdecomp")
    assert len(delegated(run, x)) == 4
    assert "all-gather" not in collectives(run, x)
    outside = jax.grad(autopm.parallelize(loss, mesh_of(2, 2), fft="jaxdecomp"))
    assert_close(outside(x), run(x))
    assert_close(jax.jit(outside)(x), run(x))


@pytest.mark.parametrize(
    ("mesh", "shape", "axes", "reason"),
    [
        ((2, 2), (8, 7, 8), (0, 1, 2), "needs even blocks"),
        ((2, 2), (8, 8, 8), (0, 2), "is 3D, not 2D"),
        ((4,), (8, 8, 8), (0, 1, 2), "needs a 2D mesh"),
        ((2, 2, 2), (8, 8, 8), (0, 1, 2), "needs a 2D mesh"),
        ((2, 2), (10, 4, 4, 4), (1, 2, 3), "batches up to 9"),
    ],
)
def test_what_it_cannot_do_takes_the_built_in_path_and_says_so(mesh, shape, axes, reason):
    x = noise(*shape)
    run = assert_same(lambda x: jnp.fft.rfftn(x, axes=axes), x, mesh=mesh, fft="jaxdecomp")
    assert delegated(run, x) == []
    assert all(reason in op.note for op in planned_ops(run, x) if op.kind == "fft")
    assert "built-in: jax" in str(run.plan(x))


@pytest.mark.parametrize(
    "name",
    [
        "corpus.force",
        pytest.param("corpus.nbody", marks=pytest.mark.slow),
        pytest.param("peers.jaxpm_scan_rel", marks=pytest.mark.slow),
    ],
)
def test_simulations(name):
    if name.startswith("peers"):
        pytest.importorskip("jaxpm")
    fn, args = importlib.import_module(f"bench.{name}").build(16)
    run = autopm.parallelize(fn, mesh_of(2, 2), fft="jaxdecomp", strict=True)
    assert_close(run(*args), jax.jit(fn)(*args))
    assert set(delegated(run, *args)) == {"pfft3d", "pifft3d"}
    assert not any(op.kind == "fft" for op in planned_ops(run, *args))


def test_without_jaxdecomp_all_else_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxdecomp", None)
    assert_same(jnp.fft.fftn, noise(4, 4, 4))
    with pytest.raises(ImportError, match="pip install jaxdecomp"):
        autopm.parallelize(jnp.fft.fftn, mesh_of(2, 2), fft="jaxdecomp")(noise(4, 4, 4))
