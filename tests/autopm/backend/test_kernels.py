"""Regions on both back ends, against one device."""

import ctypes
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.backend.targets.llvm import ffi, host
from autopm.backend.targets.llvm.handlers import handlers
from bench.corpus import _pm
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Paint, Store
from tests.helpers import assert_close, assert_same, mesh_of, noise
from tests.jobs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary")
SHAPE = (12, 10, 9)
WAYS = ["one thread", "three threads", "gpu"]


def regions(run, *args):
    return [op for op in run.plan(*args).ops if op.kind == "region"]


def force(displacement):
    return _pm.force(_pm.lattice(displacement.shape[:3]) + displacement, displacement.shape[:3])


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_gradient_with_strays_on_uneven_blocks(kernels):
    displacement = 2 * noise(*SHAPE, 3)
    run = assert_same(jax.grad(lambda d: (force(d) ** 2).sum()), displacement, mesh=(5,), halo=1, kernels=kernels)
    assert {op.implementation for op in regions(run, displacement)} == {
        "kernel" if kernels == "native" else "tiled"
    }
    assert ("autopm_" in run.lower(displacement).as_text()) == (kernels == "native")


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_combine_in_every_type(way, written_as):
    written_as(way)
    rng = np.random.default_rng(0)
    at, whole = rng.integers(-70, 70, 1001), rng.integers(-2, 3, 1001)

    def fn(at, whole):
        results = {}
        for dtype in ("bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "complex128"):
            hows = (
                ["add"] * (dtype != "bool")
                + ["max", "min"] * (dtype != "complex128")
                + ["multiply"] * (dtype in ("int32", "float32"))
            )
            for how in hows:
                results[f"{dtype} {how}"] = getattr(jnp.ones(61, dtype).at[at], how)(whole.astype(dtype))
        return results

    run = autopm.parallelize(fn, mesh_of(1))
    got, want = jax.device_get([run(at, whole), jax.jit(fn)(at, whole)])
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name)
    assert [op.implementation for op in regions(run, at, whole)] == ["kernel"]


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 1003])
@pytest.mark.parametrize("way", WAYS)
def test_any_number_of_rows_and_components(way, rows, written_as):
    written_as(way)

    def fn(grid, at, wide):
        found = grid[at][:, None] * wide
        return found, found[:, :3].T, (found[:, :2] * 1j), jnp.zeros_like(grid).at[at].add(found.sum(1))

    assert_same(fn, noise(11 * rows), np.arange(rows) * 7 % (11 * rows), noise(rows, 11), mesh=(1,))


def test_any_number_of_threads_gives_the_same_bits_on_every_run(written_as):
    pos, results = 20 * noise(5000, 3, dtype="float32"), []
    for way in ("one thread", "three threads"):
        written_as(way)
        run = autopm.parallelize(lambda pos: _pm.paint(pos, SHAPE), jax.make_mesh((1,), ("x",)))
        results += [np.asarray(run(pos)).tobytes() for _ in range(20)]
    assert len(set(results)) == 1


@pytest.mark.slow
def test_threads_of_many_devices_and_callers_share_the_pool(written_as):
    written_as("three threads")
    displacement, failures = noise(16, 16, 16, 3), []
    run, want = autopm.parallelize(force, mesh_of(4, 2), halo=1), jax.jit(force)(displacement)

    def call():
        failures.extend(i for i in range(10) if not np.allclose(run(displacement), want))
        failures.append("done")

    callers = [threading.Thread(target=call) for _ in range(3)]
    for each in callers:
        each.start()
    for each in callers:
        each.join()
    assert failures == ["done"] * 3


@pytest.mark.parametrize("mesh", [(1,), (2,)])
def test_a_grid_that_is_read_while_it_is_painted(mesh):
    at = np.random.default_rng(0).integers(0, 64, (2, 640))
    assert_same(lambda grid, at: (twice := 2 * grid).at[at[0]].add(twice[at[1]]), noise(64), at, mesh=mesh)


@pytest.mark.parametrize("way", ["one thread", "gpu"])
def test_no_offset_reaches_outside_its_buffer(way, written_as):
    """The handler is called as XLA would call it, on buffers that lie between canaries."""
    written_as(way)
    offsets = np.resize(np.array([0, 12, 13, 14, -1, -2, 2**31 - 1, -(2**31), 2**30], np.int32), 27)
    rows, builder, grid = len(offsets), KernelBuilder(), Buffer(np.dtype("f4"), (13,))
    at = builder.column("offsets", Buffer(offsets.dtype, (1, rows, 1)))
    found = builder.load("table", grid, at)
    stores, paints = (
        {"found": Store(Buffer(grid.dtype, (1, rows, 3)), (found,) * 3)},
        {"grid": Paint(grid, "sum", (at,), (found,))},
    )
    kernel = builder.kernel(rows, stores, paints)
    arena = np.full(1000, 777, np.float32)
    views = {
        "offsets": offsets,
        "table": arena[100:113],
        "found": arena[300 : 300 + 3 * rows],
        "grid": arena[600:613],
    }
    views["table"][:], views["grid"][:] = np.arange(13), 0
    expected = arena.copy()
    expected[300 : 300 + 3 * rows] = np.repeat(np.minimum(offsets.view(np.uint32), 12), 3)
    expected[612] = 12 * (offsets == 12).sum()

    def struct(name, values):
        words = np.zeros(16, np.uint64)
        for field, value in values.items():
            words[ffi.OFFSETS[name][field] // 8] = value.ctypes.data
        return words

    buffers = [
        [struct("XLA_FFI_Buffer", {"data": views[name]}) for name in names]
        for names in (kernel.operands, ("found", "grid"))
    ]
    lists = [np.array([each.ctypes.data for each in side], np.uint64) for side in buffers]
    frame = struct("XLA_FFI_CallFrame", dict(zip(("args.args", "rets.rets"), lists)))
    handler = handlers.by_name[host.target(kernel.program, 1)]
    handlers.finish()
    address = handler.slot.address
    ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(frame.ctypes.data)
    np.testing.assert_array_equal(arena, expected)


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
def test_positions_that_are_no_numbers_in_every_mode(mode):
    x = np.resize([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, -3.5, 5.5, 63.9, 64.0], 640)

    def fn(grid, x):
        cell = x.astype(jnp.int32) % 64 if mode == "promise_in_bounds" else x.astype(jnp.int32)
        return grid.at[cell].get(mode=mode), grid.at[cell].add(1.0, mode=mode)

    assert_same(fn, noise(64), x, mesh=(4,), halo=1)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_grid_of_more_than_two_to_the_31_cells(kernels):
    shape, count = (1300, 1300, 1300), 1_800_000
    cells = np.random.default_rng(0).integers(0, 1300, (count, 3), np.int32)
    cells[:2] = 1299

    def fn(cells):
        at = tuple(cells.T)
        return jnp.zeros(shape, np.int8).at[at].add(1)[at]

    _, back, counts = np.unique(
        np.ravel_multi_index(tuple(cells.T.astype(np.int64)), shape), return_inverse=True, return_counts=True
    )
    with jax.enable_x64(False):
        run = autopm.parallelize(fn, mesh_of(1), kernels=kernels)
        assert len(regions(run, cells)) == 2
        np.testing.assert_array_equal(run(cells), counts[back])


@pytest.mark.slow
def test_more_than_two_to_the_31_rows():
    def fn(table, at):
        return jnp.zeros(256, np.uint32).at[table[at.astype(np.int32) * 400]].add(1)

    at = np.zeros((1300, 1300, 1300), np.uint8)
    at[-1, -1, -5:] = 255
    with jax.enable_x64(False):
        counts = autopm.parallelize(fn, mesh_of(1))(np.arange(120_000, dtype=np.int32) // 400, at)
    assert (int(counts[0]), int(counts[255])) == (1300**3 - 5, 5)


def test_a_histogram_is_a_kernel():
    def histogram(x):
        return jnp.bincount((4 * abs(x)).astype(int).ravel(), (x * x).ravel(), length=12)

    run = assert_same(histogram, noise(*SHAPE), mesh=(3, 2))
    assert [op.implementation for op in regions(run, noise(*SHAPE))] == ["kernel"]


@pytest.mark.parametrize(
    "combine", [jnp.vecdot, lambda v, w: jnp.einsum("...c,...c", v, w), lambda v, w: (v * w).cumsum(-1)[..., -1]]
)
def test_a_read_stores_no_corners_however_it_sums_them(combine):
    def read(field, displacement):
        cell, weight = _pm.cic(_pm.lattice(field.shape) + displacement, field.shape)
        return combine(field[cell], weight)

    args = noise(16, 16, 16), noise(16, 16, 16, 3)
    (region,) = regions(assert_same(read, *args, halo=2), *args)
    assert [tensor.shape for tensor in region.outputs] == [(16, 16, 16), (16**3,)]  # and destinations


class TestWhatAKernelCannotHold:
    ARGS = noise(16, 16, 16), noise(16, 16, 16, 3)

    def test_a_narrow_op_stays_outside_and_the_plan_says_why(self):
        run = assert_same(
            lambda field, d: lax.bessel_i0e(_pm.read(field, _pm.lattice(field.shape) + d)), *self.ARGS
        )
        assert [op.implementation for op in regions(run, *self.ARGS)] == ["kernel"]
        assert "runs in XLA: a kernel has no bessel_i0e of float64" in str(run.plan(*self.ARGS))

    def test_an_op_on_the_corners_takes_its_region_to_xla(self):
        def read(field, d):
            cell, weight = _pm.cic(_pm.lattice(field.shape) + d, field.shape)
            return (field[cell] * lax.erf_inv(weight / 2)).sum(-1)

        (region,) = regions(assert_same(read, *self.ARGS, halo=1), *self.ARGS)
        line = read.__code__.co_firstlineno + 2
        assert (region.implementation, region.note) == (
            "tiled",
            f"runs in XLA: a kernel has no erf_inv of float64, at test_kernels.py:{line}",
        )


def test_equal_regions_are_compiled_once():
    def twice(field, a, b):
        return _pm.read(field, a * 0.3) * 0.7, _pm.read(field, b * 0.9) * 0.1

    before, args = len(handlers.by_name), (noise(*SHAPE), noise(1001, 3), noise(1001, 3, seed=1))
    run = autopm.parallelize(twice, jax.make_mesh((1,), ("x",)))
    assert_close(run(*args), twice(*args))
    assert (len(regions(run, *args)), len(handlers.by_name) - before) == (2, 1)


CACHED = """
import sys, jax, numpy as np, autopm
from bench.corpus import force
jax.config.update("jax_num_cpu_devices", 4)
fn, (displacement,) = force.build(16)
want, events = jax.jit(fn)(displacement), []
mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
run = autopm.parallelize(fn, mesh, halo=1, fft=sys.argv[1])
displacement = jax.device_put(displacement, run.plan(displacement).in_shardings[0])
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
assert np.allclose(np.asarray(run(displacement)), np.asarray(want), atol=1e-4)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.parametrize("fft", ["native", pytest.param("jaxdecomp", marks=pytest.mark.slow)])
def test_a_fresh_process_hits_the_compilation_cache(fft, tmp_path):
    env = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", CACHED, fft]
    counts = [
        subprocess.run(command, env=env, cwd=ROOT, check=True, capture_output=True, text=True).stdout
        for _ in range(2)
    ]
    assert counts == ["0 1\n", "1 0\n"]


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_search_of_a_table_is_one_region(kernels):
    def spectrum(x):
        return jnp.interp(x, np.geomspace(0.01, 2, 30), np.arange(30.0) ** 2)

    x = noise(13, 10, 9)
    x.flat[:3] = np.nan, np.inf, -np.inf
    assert len(regions(assert_same(spectrum, x, kernels=kernels), x)) == 1


def test_what_picks_a_cell_is_computed_in_one_way():
    """XLA makes the returned weights. A later kernel that divided again might land in the cell beside."""

    def fn(x, spacing):
        position = x * 0.3 / spacing + 0.1
        cell = jnp.floor(position).astype(jnp.int32) % 4096
        grid = jnp.zeros(4096).at[(7 * x).astype(jnp.int32) % 4096].add(1.0)
        return position % 1, jnp.cumsum(grid)[cell]

    args = noise(8192), np.float64(0.01)
    plan = assert_same(fn, *args).plan(*args)
    assert [op.parent for op in plan.ops if op.type == "div"] == [None]
