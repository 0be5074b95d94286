"""The corpus compiles for H100s and its PTX assembles. This needs no GPU, only the `h100` extra."""

import re
import subprocess

import jax
import jax.numpy as jnp
import pytest

import autopm
from autopm.backend.targets.llvm import ptx
from bench import h100, hlo
from bench.contenders import shapes_only
from tests.autopm.backend.test_ghosts import edge_energy
from tests.helpers import planned_ops
from tests.test_corpus import CORPUS

# `runaway` is the program of `force`, and the others take long.
LONG = ("runaway", "chunked", "lightcone", "inference", "catalogue")
pytestmark = [pytest.mark.h100, pytest.mark.skipif(not h100.is_installed(), reason="needs JAX's CUDA plugin")]


@pytest.fixture(autouse=True)
def as_users_run(monkeypatch):
    monkeypatch.delenv("AUTOPM_POISON", raising=False)
    with jax.enable_x64(False):
        yield


def assembled(lowered):
    sources = h100.kernels(lowered)
    for source in sources:
        h100.assemble(source)
    return sources


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in CORPUS]
)
def test_the_corpus_compiles_for_two_hosts(name):
    fn, args = shapes_only(name, 128)
    run = autopm.parallelize(fn, h100.mesh_of((2, 2)), kernels="native")
    lowered, regions = run.lower(*args), [op for op in run.plan(*args).ops if op.kind == "region"]
    assert all(op.implementation == "kernel" for op in regions)
    assert bool(assembled(lowered)) == bool(regions)
    assert ptx.CALL in lowered.compile().as_text() or not regions


def test_a_force_on_one_gpu_has_no_loop_and_little_memory():
    fn, args = shapes_only("force", 512)
    compiled = autopm.parallelize(fn, h100.mesh_of((1, 1))).lower(*args).compile()
    assert h100.loops(compiled) == 0
    assert hlo.peak_bytes(compiled) <= 44 * 512**3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex128", "int8", "uint64"])
def test_every_way_to_paint_assembles(dtype):
    def paints(x):
        cells, weights = jnp.floor(jnp.exp(x) + jnp.arctan2(x, x[::-1])).astype(int), jnp.sin(x).astype(dtype)
        ways = ["add"] if "complex" in dtype else ["add", "max", "min", "multiply", "set"]
        return [getattr(jnp.ones(4096, dtype).at[cells], way)(weights) for way in ways]

    with jax.enable_x64(True):
        run = autopm.parallelize(paints, h100.mesh_of((1, 2)), kernels="native")
        text = "".join(assembled(run.lower(jax.ShapeDtypeStruct((8192,), "float64"))))
    assert "atom" in text or "red." in text


def test_a_sort_a_search_and_a_set_compile_and_hold_their_share():
    def fn(keys):
        order = jnp.argsort(keys)
        return keys.at[order].set(jnp.searchsorted(keys[order], keys))

    run = autopm.parallelize(fn, h100.mesh_of((2, 2)))
    assert hlo.peak_bytes(run.lower(jax.ShapeDtypeStruct((2**26,), "int32")).compile()) <= 12 * 2**26


def test_a_list_of_edges_compiles_with_ghosts_and_strays():
    args = jax.ShapeDtypeStruct((2**20, 3), "float32"), *[jax.ShapeDtypeStruct((2**21,), "int32")] * 2
    run = autopm.parallelize(jax.grad(edge_energy), h100.mesh_of((2, 2)), kernels="native")
    lowered = run.lower(*args)
    assert {"ghost_nest", "stray_exchange"} <= {op.kind for op in run.plan(*args).ops}
    assert assembled(lowered) and ptx.CALL in lowered.compile().as_text()


def test_bad_ptx_is_noticed():
    with pytest.raises(subprocess.CalledProcessError):
        h100.assemble(".version 7.0\n.target sm_70\n.entry broken() { no_such_instruction; }")


def test_four_hosts_get_a_mesh_whose_busier_axis_is_inside_each():
    described = list(h100.mesh_of((4, 8)).devices.flat)
    mesh = autopm.cluster_mesh(devices=described)
    assert [{device.process_index for device in row} for row in mesh.devices] == [{0}, {1}, {2}, {3}]
    fn, args = shapes_only("force", 1024)
    ops = planned_ops(autopm.parallelize(fn, mesh), *args)
    between, inside = (sum(size for op in ops for size, _, axes in op.traffic if axis in axes) for axis in (0, 1))
    assert between < inside


def test_a_kernel_divides_and_takes_roots_as_xla_does():
    def paint(x, spacing):
        return jnp.zeros(4096).at[(jnp.sqrt(x) / spacing + jax.lax.rsqrt(x)).astype(int)].add(1.0)

    types = jax.ShapeDtypeStruct((8192,), "float32"), jax.ShapeDtypeStruct((), "float32")
    text = "".join(assembled(autopm.parallelize(paint, h100.mesh_of((1, 1)), kernels="native").lower(*types)))
    assert set(re.findall(r"\b(?:div|sqrt|rsqrt)\.\S*f32", text)) == {
        "div.full.f32",
        "sqrt.approx.f32",
        "rsqrt.approx.f32",
    }
