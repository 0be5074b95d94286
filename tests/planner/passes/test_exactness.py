"""Programs on which a rewrite that is only nearly always right gives another answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from tests.fuzz.runner import verdicts
from tests.helpers import assert_close, assert_same, mesh_of, noise, opaque

GRID = noise(8, 8, 8)


def parallel(fn, **options):
    return autopm.parallelize(fn, mesh_of(2, 2), **options)


@pytest.mark.parametrize("statistic", [jnp.var, jnp.std])
def test_the_gradient_of_a_statistic_of_a_read(statistic):
    def scatter(grid, lag):
        i, j, k = jnp.indices(lag.shape)
        return statistic(grid[i, (j + lag) % 8, k])

    assert_same(jax.grad(scatter), GRID, np.rint(noise(8, 8, 8, seed=2)).astype("int32"))


@pytest.mark.parametrize(
    ("dtype", "shape", "error"), [("float32", (128, 2**15), 1e-3), ("float16", (128, 1024), 0)]
)
def test_a_sum_over_chunks_keeps_its_range_and_accuracy(dtype, shape, error):
    weight = np.array(0.3 if dtype == "float32" else 1, dtype)

    def mean(cells):
        def add(total, chunk):
            return total + jnp.zeros(2, dtype).at[chunk].add(weight) / shape[1] / shape[0], None

        return lax.scan(add, jnp.zeros(2, dtype), cells)[0]

    np.testing.assert_allclose(parallel(mean)(np.ones(shape, "int8")), [0, weight], error)


def test_a_map_over_wide_rows_keeps_the_memory_that_it_saved():
    def network(rows, first, second):
        return lax.map(lambda row: jnp.tanh(row @ first) @ second, rows)

    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2**18, 3), (3, 256), (256, 3))]
    memory = parallel(network).lower(*args).compile().memory_analysis()
    assert 4 * memory.temp_size_in_bytes < 2**18 * 256 * 4 / 10


@pytest.mark.filterwarnings("ignore:.*initial-value")
@pytest.mark.parametrize("how", [lambda a, b: a + b, jnp.maximum])
def test_an_initial_value_counts_once(how):
    assert_same(lambda x: lax.reduce(x, np.int32(9), how, (0,)), np.arange(-12, 12, dtype="int32").reshape(4, 6))


def test_each_key_of_a_map_draws_its_own_numbers():
    keys = jax.random.split(jax.random.key(1, impl="rbg"), 600)
    assert_same(lambda keys: lax.map(lambda key: jax.random.uniform(key, (2,)), keys), keys, strict=True)


def test_a_map_over_a_primitive_without_a_batching_rule():
    assert_same(lambda rows: lax.map(opaque("unbatched", jnp.flip).bind, rows), noise(600, 3), strict=True)


def halvings(seeds, pipe):
    """The loop never ends for infinity, which the branch keeps from it."""
    import tests.conftest  # noqa: F401

    def count(x):
        return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

    pipe.send("halvings")
    sizes = np.append(2.0 ** (np.arange(799) % 9), np.inf)
    got = parallel(lambda x: lax.map(lambda one: lax.cond(one < np.inf, count, lambda _: -1, one), x))(sizes)
    assert_close(got, np.append(np.arange(799) % 9, -1))
    pipe.send(("", (), False, 0.0))


def test_a_loop_in_a_branch_runs_only_for_the_rows_that_enter_it():
    assert [fault for _, _, fault, *_ in verdicts([0], 120, halvings)] == [""]


@pytest.mark.parametrize("cut", [jnp.angle, jnp.sqrt, jnp.log])
def test_a_branch_cut_sees_the_zeros_of_a_complex_transform(cut):
    assert_same(lambda x: jnp.fft.ifftn(cut(jnp.fft.fftn(x)) * (1 + 1j)).real.mean(), GRID - 3)


@pytest.mark.parametrize(
    "inside",
    [lambda f, x: lax.fori_loop(0, 2, lambda _, y: f(y), x), lambda f, x: lax.cond(x.size > 0, f, abs, x)],
)
def test_a_product_with_a_mask_keeps_nan_and_the_sign_of_zero(inside):
    def masked(x):
        keep = (x > 1).astype(x.dtype)
        product = inside(lambda y: y * keep, x)
        return product, jnp.signbit(jnp.nan_to_num(product))

    assert_same(masked, np.where(GRID < -1, np.nan, GRID))
