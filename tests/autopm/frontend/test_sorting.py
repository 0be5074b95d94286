import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from tests.cases import MESHES, UNEVEN, assert_memory_halves, assert_scales, check, cut, spiked, ways
from tests.helpers import assert_close, mesh_of, noise, planned_ops


def awkward(*shape):
    """Many ties, zeros and NaN of both signs, and infinities."""
    x = spiked(noise(*shape).round())
    x.flat[[1, 5, -2]] = -np.nan, np.nan, -np.nan
    return x


@pytest.mark.parametrize("mesh", [*MESHES, (5,)])
def test_sorts_along_a_split_dimension(mesh):
    def cases(x, y):
        x, y = cut(x, mesh), cut(y, mesh)
        return {
            "bits": lax.bitcast_convert_type(jnp.sort(x), np.int64),
            "argsort": jnp.argsort(x, descending=True),
            "two keys": lax.sort((x > 0, y.astype(np.int16), y), num_keys=2),
            "fewer than the devices": cut(jnp.sort(cut(y[:3], mesh)), mesh),
            "gradient": jax.grad(lambda y: (jnp.sort(y) * jnp.arange(y.size)).sum())(y),
        }

    args = awkward(211), noise(211, seed=1)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "sort")


def bits(x):
    """The array's bytes, so that -0 and the payload of a NaN count."""
    return np.asarray(x).tobytes()


def patterns(size, dtype=np.int32):
    """Keys that take each path of the radix sort and of the exchange."""
    rng, info, rising = np.random.default_rng(size), np.iinfo(dtype), np.arange(size)
    found = {
        "any": rng.integers(info.min, info.max, size, dtype, endpoint=True),
        "the extremes": rng.choice(np.array([info.min, info.max], dtype), size),
        "equal": np.full(size, 7),
        "few": rng.integers(0, 5, size),
        "high bits": rng.integers(0, 1000, size) << 20,
        "sorted": rising,
        "nearly sorted": rising + rng.integers(0, size // 20 + 2, size),
        "reversed": rising[::-1] // 3,
        "rolled": np.roll(rising, size // 3),
        "two digits": rng.integers(0, 2**20, size),
    }
    return {name: keys.astype(dtype) for name, keys in found.items()}


@pytest.mark.parametrize(
    ("mesh", "size", "dtype", "kernels"),
    [
        ((1,), 2**17 + 3, np.int32, "auto"),
        ((1,), 1000, np.uint64, "auto"),
        ((3,), 2**15 + 1, np.int64, "auto"),
        ((4, 2), 2**17 - 5, np.int32, "auto"),
        ((7,), 2**16, np.uint32, "xla"),
    ],
)
def test_argsort_of_every_pattern(mesh, size, dtype, kernels):
    run = autopm.parallelize(lambda x: jnp.argsort(cut(x, mesh)), mesh_of(*mesh), kernels=kernels)
    with warnings.catch_warnings():  # an argument or result of such a size has to be whole
        warnings.simplefilter("ignore", autopm.PlanWarning)
        for name, keys in patterns(size, dtype).items():
            np.testing.assert_array_equal(run(keys), np.argsort(keys, kind="stable"), name)


@pytest.mark.parametrize("mesh", [(1,), (2,)])
def test_keys_and_payloads_of_every_type_keep_their_bits(mesh):
    x, dtypes = awkward(240), (jnp.bfloat16, np.float16, jnp.float8_e4m3fn, np.float32)
    x[[7, 9, 11]] = 1e-310, -1e-40, 1e-6
    with np.errstate(all="ignore"):
        keys = [*(x.astype(each) for each in dtypes), x + 1j * x[::-1], x > 0, (50 * noise(240)).astype(np.int8)]

    def fn(*keys):
        alone = [jnp.argsort(key) for key in keys] if mesh == (1,) else []
        return *alone, *lax.sort([cut(key, mesh) for key in (keys[5], keys[4], *keys)], num_keys=2)

    got, order = autopm.parallelize(fn, mesh_of(*mesh))(*keys), np.arange(240)
    *_, order = lax.sort((keys[5], keys[4], order), num_keys=2)
    assert [bits(each) for each in got[-len(keys) :]] == [bits(key[np.asarray(order)]) for key in keys]
    for key, found in zip(keys, got[: -len(keys) - 2]):
        np.testing.assert_array_equal(found, jnp.argsort(key), key.dtype.name)


def test_batches_of_lines():
    def cases(short, long):
        return {
            "short": jnp.argsort(short, 0),
            "more than the tasks": jnp.argsort(short.reshape(131, 40), 1),
            "split": jnp.argsort(cut(long, (2, 2), first=1), 2),
        }

    check(cases, awkward(5, 1048), awkward(3, 3, 301), mesh=(2, 2))


def test_traffic_follows_the_elements_that_move(monkeypatch):
    """Counts the bytes of the all-to-alls that run. Without relays, skewed patterns would take far more."""
    sizes, all_to_all = [], lax.all_to_all

    def counted(buffer, *args, **options):
        size = buffer.size * buffer.dtype.itemsize
        jax.debug.callback(lambda: sizes.append(size))
        return all_to_all(buffer, *args, **options)

    monkeypatch.setattr(lax, "all_to_all", counted)
    run, shares = autopm.parallelize(jnp.argsort, mesh_of(4, 2)), {}
    for name, keys in patterns(2**20).items():
        np.testing.assert_array_equal(run(keys), np.argsort(keys, kind="stable"), name)
        jax.effects_barrier()
        shares[name], sizes[:] = sum(sizes) / 8 / run.plan(keys).moved_bytes, []
    assert shares["sorted"] == shares["equal"] < 0.001 and shares["nearly sorted"] < 0.35
    assert 0.99 < shares["any"] < 1.05 and max(shares.values()) < 2.5


def test_the_plan_of_a_sort_states_what_it_moves_and_holds():
    run = autopm.parallelize(lambda keys: jnp.argsort(keys, dtype=np.int32), autopm.ProcessMesh((8, 8)))
    plan = run.plan(jax.ShapeDtypeStruct((2**30,), np.int32))
    assert 2 * 2**26 <= plan.moved_bytes <= 2.1 * 2**26 and plan.peak_bytes <= 12 * 2**26


@pytest.mark.parametrize("method", ["scan", "scan_unrolled", "sort", "compare_all"])
def test_every_method_of_searchsorted_sends_its_queries_once(method):
    for side, dtype in (("left", np.float32), ("right", np.int64)):
        search = functools.partial(jnp.searchsorted, side=side, method=method)
        types = jax.ShapeDtypeStruct((2**24,), dtype), jax.ShapeDtypeStruct((256, 256, 256), dtype)
        plan = autopm.parallelize(search, autopm.ProcessMesh((4, 2)), strict=True).plan(*types)
        assert [op.implementation for op in plan.ops if op.kind in ("search", "scan")] == ["exchange"]


def test_searches_in_a_split_table(mesh=UNEVEN):
    def cases(table, queries):
        table, queries = cut(table, mesh), cut(queries, mesh)
        return {
            "left": jnp.searchsorted(table, queries),
            "right": jnp.searchsorted(table, queries, side="right"),
            "few": jnp.searchsorted(table, queries[0, :5], side="right"),
            "counting": jnp.searchsorted(table, queries, method="compare_all"),
        }

    table, queries = 4 * noise(1003), awkward(31, 37) * 3
    args = np.sort(spiked(table.round())), queries
    run = check(cases, *args, mesh=mesh)
    assert {"exchange", "masked"} <= ways(run, args, "search")
    # A table that is not sorted has no right answer, but it has the one that a single device gives.
    for unsorted in (table, np.sort(table) + noise(1003, seed=1), -args[0], np.zeros(1003)):
        assert_close(run(unsorted, queries), jax.jit(cases)(unsorted, queries))


def test_keys_in_their_order_are_read_from_the_sort():
    def cases(keys, other):
        order = jnp.argsort(keys)
        return {
            "keys": keys[order],
            "other": other[order],
            "shifted": keys[order - 1],
        }

    args = awkward(512), noise(512, seed=1)
    assert [op.kind for op in planned_ops(check(cases, *args, mesh=(1,)), *args)].count("take") == 2


def test_a_set_is_one_exchange_and_the_last_write_wins(mesh=UNEVEN):
    def cases(at, x, z):
        at, x = cut(at, mesh), cut(x, mesh)
        table, wide = cut(jnp.zeros((143, 70), bool), mesh), cut(jnp.ones((2, 9001)), mesh, first=1)
        return {
            "rows": z.at[at].set(x[:, None] * z),
            "two indices": table.at[at // 70, at % 70].set(x > 0, mode="drop"),
            "batches": jax.vmap(lambda line, at: line.at[at].set(x))(wide, jnp.stack([at, at[::-1]])),
        }

    size, rng = 10001, np.random.default_rng(0)
    args = rng.permutation(size), spiked(noise(size)), noise(size, 2) + 1j
    run = check(cases, *args, mesh=mesh)
    assert [op.implementation for op in planned_ops(run, *args) if op.kind == "put"] == ["exchange"] * 3
    for name, at in patterns(size).items():
        at = at.astype(int) % (3 * size) - size if name == "any" else at.astype(int) % size
        assert_close(run(at, *args[1:]), jax.jit(cases)(at, *args[1:]))


def test_a_set_into_each_particles_own_row_sends_nothing():
    def fn(slots, x):
        return jnp.zeros((len(x), 6)).at[jnp.arange(len(x))[:, None], slots].set(x, mode="drop")

    args = np.random.default_rng(0).integers(0, 8, (512, 8)), noise(512, 8)
    run = autopm.parallelize(fn, mesh_of(4, 2))
    assert_close(run(*args), jax.jit(fn)(*args))
    assert run.plan(*args).moved_bytes == 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.unique(x, size=x.size, return_inverse=True, return_counts=True),
        lambda x: jnp.nonzero(x > 0, size=x.size),
        lambda x: jnp.repeat(x, (x > 0) * 2, total_repeat_length=x.size),
        jnp.median,
    ],
)
def test_what_is_built_on_sorts_stays_split(fn):
    assert_scales(fn, (2**30,))


def test_top_k(mesh=UNEVEN):
    def cases(x, distinct, lines):
        x = cut(x, mesh)
        return {
            "few": lax.top_k(x, 5),
            "many": lax.top_k(x, 400),
            "only the least": lax.top_k(jnp.where(x > 9, x, -np.nan).astype(np.float32), 3),
            "integers": lax.top_k((distinct * 2).astype(np.int8), 6),
            "lines": lax.top_k(cut(lines, mesh), 4, axis=0),
            "approximate": (lax.approx_max_k(distinct, 4), lax.approx_min_k(distinct, 4)),
            "approximate lines": lax.approx_min_k(lines, 2, reduction_dimension=0),
        }

    args = awkward(401), noise(401), noise(9, 44, dtype=np.float32)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "top_k")


@pytest.mark.parametrize("fn", [jnp.argsort, lambda x: lax.top_k(x, 10), lambda x: lax.top_k(x, x.size // 2)])
def test_a_device_holds_its_share(fn):
    assert_scales(fn, (2**30,))
    assert_memory_halves(lambda x: fn(jnp.sin(x)), (2**18,))


def test_a_line_longer_than_an_index_plans():
    assert_scales(jnp.sort, (2**33,))
