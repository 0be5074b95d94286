"""What works around a jitted function works around a parallel one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import autopm
from tests.helpers import assert_close, mesh_of, noise

GRID = noise(8, 8, 8)


def parallel(fn, **options):
    return autopm.parallelize(fn, mesh_of(2, 2), **options)


def histogram(x):
    return jnp.zeros(512).at[jnp.floor(x.ravel() * 99).astype(int) % 512].add(x.ravel())


def test_a_compiled_function_takes_keywords_by_name():
    def line(x, slope, height):
        return slope * x + height

    compiled = parallel(line).lower(GRID, slope=3.0, height=1.0).compile()
    assert_close(compiled(GRID, height=5.0, slope=2.0), 2 * GRID + 5)
    with pytest.raises(TypeError):
        compiled(GRID, slope=2.0, offset=5.0)
    assert_close(parallel(line).lower(GRID, 3.0, 1.0).compile()(GRID, slope=2.0, height=5.0), 2 * GRID + 5)


def guarded(x):
    checkify.check(x.min() > -9, "too deep: {}", x.min())
    return x.sum()


@pytest.mark.parametrize(
    ("fn", "checks", "word"),
    [
        (jnp.sqrt, checkify.float_checks, "nan"),
        (lambda x: x[x.max().astype(int)], checkify.index_checks, "out-of-bounds"),
        (guarded, checkify.user_checks, "too deep"),
        (jax.grad(lambda x: jnp.sqrt(x).sum()), checkify.float_checks, "nan"),
    ],
)
def test_checkify_finds_what_it_finds_under_jit(fn, checks, word):
    ours, theirs = checkify.checkify(parallel(fn), checks), checkify.checkify(jax.jit(fn), checks)
    assert word in ours(20 * GRID)[0].get()
    error, result = ours(1 + GRID**2 / 9)
    assert error.get() is None
    assert_close(result, theirs(1 + GRID**2 / 9)[1])


def test_collectives_over_the_named_axis_of_a_vmap():
    def anomaly(x):
        return (x - lax.pmean(x, "members")) * lax.axis_index("members")

    ensemble = noise(3, 8, 8, 8)
    want = (ensemble - ensemble.mean(0)) * np.arange(3)[:, None, None, None]
    assert_close(jax.vmap(parallel(anomaly), axis_name="members")(ensemble), want)


@pytest.mark.parametrize("clear", [lambda _: jax.clear_caches(), lambda run: run.clear_cache()])
def test_a_cleared_cache_traces_again(clear):
    gain = {"now": 2}
    run = parallel(lambda x: gain["now"] * x)
    run(GRID)
    gain["now"] = 3
    assert_close(run(GRID), 2 * GRID)
    clear(run)
    assert_close(run(GRID), 3 * GRID)


def test_without_jit_python_sees_values():
    with jax.disable_jit():
        assert_close(parallel(lambda x: x if x.max() > 0 else -x)(jnp.asarray(GRID)), GRID)


@pytest.mark.parametrize(("switch", "word"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_debugging_names_the_op_and_ignores_padding(switch, word):
    run, positive = parallel(lambda x: jnp.log(x[:7, :7]).sum(2)), 1 + GRID**2
    with switch(True):
        assert_close(run(positive), np.log(positive[:7, :7]).sum(2))
        with pytest.raises(FloatingPointError, match=f"{word}.* log"):
            run(np.maximum(GRID, 0) if word == "inf" else GRID)


def test_shapes_and_stages():
    run = parallel(lambda x, n: {"sum": x.sum(n)}, static_argnums=1)
    assert run.eval_shape(jax.ShapeDtypeStruct(GRID.shape, float), 1)["sum"].shape == (8, 8)
    assert_close(run.trace(GRID, 1).lower().compile()(GRID), {"sum": GRID.sum(1)})


def test_an_export_holds_no_generated_kernel():
    run = parallel(histogram)
    exported = jax.export.export(run)(GRID)
    assert "autopm_" not in "".join(line for line in exported.mlir_module().splitlines() if "custom_call" in line)
    placed = jax.device_put(GRID, exported.in_shardings_jax(mesh_of(2, 2))[0])
    assert_close(exported.call(placed), histogram(GRID))


def test_what_cannot_be_exported_says_why():
    with pytest.raises(ValueError, match="cannot be exported"):
        jax.export.export(parallel(histogram, kernels="native"))(GRID)
    with pytest.raises(ValueError, match="not for tpu"):
        jax.export.export(parallel(histogram), platforms=["tpu"])(GRID)
    with pytest.raises(ValueError, match="symbolic"):
        jax.export.export(parallel(jnp.sin))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), float))


def test_leaves_that_are_no_arrays_are_static():
    run = parallel(lambda model, x: (model["activation"](model["gain"] * x), model["name"]))
    for activation in (jnp.tanh, jnp.abs):
        result, name = run({"activation": activation, "gain": 2.0, "name": "toy"}, GRID)
        assert name == "toy"
        assert_close(result, activation(2 * GRID))


def test_a_tracer_error_names_the_function_and_its_argument():
    def wrap(x, is_periodic):
        return x % 1 if is_periodic else x

    with pytest.raises(TypeError, match=r"(?s)function wrap at .*test_like_jit\.py.*argument is_periodic"):
        parallel(wrap)(GRID, True)
