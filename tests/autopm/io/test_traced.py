"""`store` inside parallel functions, `jit`, loops and derivatives."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import autopm
from tests.helpers import assert_close, mesh_of, noise

h5py, zarr = map(pytest.importorskip, ("h5py", "zarr"))
from tests.autopm.io.reading_back import load, load_one  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::autopm.PlanWarning")
GRID = noise(8, 8, 8)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parallel(fn):
    return autopm.parallelize(fn, mesh_of(2, 2))


def jit_on_four_devices(fn):
    return lambda x: jax.jit(fn)(jax.device_put(x, jax.NamedSharding(mesh_of(2, 2), P("x", "y"))))


class Recording:
    """A dataset that keeps a list of what is assigned to it."""

    def __init__(self, shape):
        self.data, self.shape, self.dtype, self.sizes = np.zeros(shape), shape, np.dtype(float), []

    def __setitem__(self, index, block):
        self.data[index] += block
        self.sizes.append(block.size)


@pytest.mark.parametrize("wrap", [parallel, jax.jit, jit_on_four_devices, lambda fn: jax.jit(parallel(fn))])
def test_snapshots_from_inside_a_scan(wrap):
    def evolve(x):
        def step(x, i):
            x = jnp.roll(x, 1, 0) + 1
            tree = {"gas": {"density": x, "rows": x.reshape(-1, 1)}, "step": i, "id": np.int64(2**40)}
            paths = ["snap-{step:03d}.h5", "{a}.zarr", "{step}.npy"]
            autopm.store([tree, tree, x], paths, fields={"step": i, "a": jnp.float32(i + 1) / 10})
            return x, None

        return lax.scan(step, x, jnp.arange(2))[0]

    result = wrap(evolve)(GRID)
    jax.effects_barrier()
    assert sorted(os.listdir()) == ["0.1.zarr", "0.2.zarr", "0.npy", "1.npy", "snap-000.h5", "snap-001.h5"]
    for i in range(2):
        x = np.roll(GRID, i + 1, 0) + i + 1
        tree = {"gas": {"density": x, "rows": x.reshape(-1, 1)}, "step": np.array(i), "id": np.array(2**40)}
        assert_close([load(f"snap-00{i}.h5"), load(f"0.{i + 1}.zarr"), load(f"{i}.npy")], [tree, tree, x])
    assert_close(result, x)


@pytest.mark.parametrize(("wrap", "block"), [(parallel, 128), (jit_on_four_devices, 128), (jax.jit, 512)])
def test_regions_in_a_while_loop_and_a_branch_are_written_block_by_block(wrap, block):
    stack = Recording((4, *GRID.shape))

    def evolve(x):
        def step(state):
            i, x = state
            lax.cond(i % 2 == 1, lambda: autopm.store(x, stack, regions=(i,)), lambda: None)
            return i + 1, 2 * x

        lax.while_loop(lambda state: state[0] < 4, step, (0, x))

    wrap(evolve)(GRID)
    if wrap is not parallel:  # A parallel function waits for its files.
        jax.effects_barrier()
    assert_close(stack.data, np.array([0, 2, 0, 8])[:, None, None, None] * GRID)
    assert stack.sizes == [block] * (1024 // block)


def test_a_catalogue_of_traced_length_is_dealt_to_files_and_never_replicated():
    def select(points):
        count = (points[:, 0] > 0).sum()
        autopm.store({"pos": points, "count": count}, [f"cat.{i}.h5" for i in range(3)], rows=count)
        autopm.store(points, "cat.zarr", rows=count)

    points = noise(1003, 3)
    parallel(select)(points)
    count = (points[:, 0] > 0).sum()
    expected = [{"pos": part, "count": np.array(count)} for part in np.array_split(points[:count], 3)]
    assert_close([load(f"cat.{i}.h5") for i in range(3)], expected)
    assert_close(load("cat.zarr"), points[:count])
    plan = autopm.parallelize(select, autopm.ProcessMesh((8, 8))).plan(jax.ShapeDtypeStruct((10**9 + 7, 3), "f4"))
    assert "nothing replicated" in str(plan) and plan.peak_bytes < 2 * 12e9 / 64
    assert "store" in [op.kind for op in autopm.plan_from_json(plan.to_json()).ops] and plan.to_html()


def with_own_rule(fn):
    own = jax.custom_vjp(fn)
    own.defvjp(lambda x, i: (fn(x, i), x), lambda x, g: (g * jnp.cos(x), None))
    return own


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (jax.grad, jax.checkpoint),
        (lambda f: jax.jit(jax.grad(f)), jax.checkpoint),
        (lambda f: parallel(jax.grad(f)), jax.checkpoint),
        (lambda f: jax.grad(parallel(f)), lambda f: f),
        (lambda f: jax.grad(parallel(f)), parallel),
        (lambda f: jax.jit(jax.grad(parallel(f))), with_own_rule),
    ],
)
def test_under_grad_it_writes_once(outer, inner):
    stack = Recording((3, *GRID.shape))

    @inner
    def step(x, i):
        autopm.store(x, stack, regions=i)
        return jnp.sin(x)

    def loss(x):
        return lax.scan(lambda x, i: (step(x, i), None), step(x, 0), jnp.arange(1, 3))[0].sum()

    gradient = jax.block_until_ready(outer(loss)(GRID))
    jax.effects_barrier()
    states = np.array([GRID, np.sin(GRID), np.sin(np.sin(GRID))])
    assert_close([stack.data, gradient], [states, np.cos(states).prod(0)])


@pytest.mark.parametrize("wrap", [parallel, jit_on_four_devices, jax.jit])
def test_the_last_store_to_a_path_wins(wrap):
    def twice(x):
        autopm.store(jnp.cumsum(jnp.sin(x), 2), "latest.npy")
        autopm.store(x, "latest.npy")

    wrap(twice)(GRID)
    jax.effects_barrier()
    assert_close(load("latest.npy"), GRID)


def test_a_failure_stops_the_loop_and_keeps_the_earlier_files():
    def evolve(x, spare):
        def step(i, x):
            autopm.store([x, x], ["{i}/a.h5", "{i}/b.npy"], fields={"i": i}, rows=[None, spare])
            return x + 1

        return lax.fori_loop(0, 3, step, x)

    for folder in "02":
        os.mkdir(folder)
    run = parallel(evolve)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"test_traced.py:\d+: store .* 1/a.h5: No such file"):
        run(GRID, 8)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"rows=9, but .* has 8 rows"):
        run(-GRID, 9)
    jax.effects_barrier()
    assert [sorted(os.listdir(folder)) for folder in "02"] == [["a.h5", "b.npy"], []]
    assert_close(load_one("0/a.h5"), GRID)


def test_under_vmap_each_member_needs_its_own_place():
    members = np.array([GRID, -GRID])
    jax.vmap(parallel(lambda x, i: autopm.store(x, "{i}.npy", fields={"i": i})))(members, np.arange(2))
    assert_close([load("0.npy"), load("1.npy")], list(members))
    with pytest.raises(ValueError, match="every member of the batch to the same place"):
        jax.vmap(lambda x: autopm.store(x, "x.npy"))(members)


def test_inside_shard_map_it_is_refused():
    run = jax.shard_map(lambda x: autopm.store(x, "x.npy"), mesh=mesh_of(2), in_specs=P("x"), out_specs=None)
    with pytest.raises(ValueError, match="inside shard_map"):
        run(jax.device_put(GRID, jax.NamedSharding(mesh_of(2), P("x"))))
