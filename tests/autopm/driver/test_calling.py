"""A parallel function behaves as a jitted one does."""

import concurrent.futures
import functools
import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import autopm
from autopm.driver import cache, program
from bench.corpus import _pm
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise

X = noise(8, 8, 8)


def smooth(x, width=1.0):
    return jnp.fft.irfftn(jnp.fft.rfftn(x) * jnp.exp(-width * jnp.arange(5)), x.shape)


@pytest.fixture
def compilations():
    events = []

    def listen(name, _, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_pytrees_keywords_and_scalars():
    def fn(state, *, scale, unused=None):
        return {"field": smooth(state["field"]) * scale, "count": state["count"] + 1, "none": None, "fixed": 2}

    state = {"field": X, "count": 3}
    assert_close(autopm.parallelize(fn, mesh_of(2, 2))(state, scale=0.5), jax.jit(fn)(state, scale=0.5))


def test_as_a_decorator_and_a_method():
    class Model:
        @functools.partial(autopm.parallelize, mesh=mesh_of(2), static_argnums=0)
        def run(self, x):
            return smooth(x)

    for run in (autopm.parallelize(mesh=mesh_of(2))(smooth), autopm.parallelize(mesh_of(2))(smooth), Model().run):
        assert_close(run(X), smooth(X))


def test_arrays_placed_anywhere():
    run = autopm.parallelize(smooth, mesh_of(2, 2))
    elsewhere = jax.NamedSharding(
        jax.make_mesh((8,), ("other",), devices=mesh_of(8).devices), P(None, None, "other")
    )
    for x in (X, jnp.asarray(X), jax.device_put(X, mesh_of(8).devices[7]), jax.device_put(X, elsewhere)):
        assert_close(run(x), smooth(X))


def test_static_arguments_and_one_compilation_for_each_signature(compilations):
    traces = []

    def power(x, exponent):
        traces.append(exponent)
        return x**exponent

    run = autopm.parallelize(power, mesh_of(2, 2), static_argnames="exponent")
    for exponent in (2, 3, 2, 3):
        assert_close(run(X, exponent), X**exponent)
    run.plan(X, 2)
    before = len(compilations)
    run(run(X, 2), 2)
    assert (traces, len(compilations)) == ([2, 3], before)


def test_results_go_back_in_unmoved_and_can_be_donated():
    run = autopm.parallelize(smooth, mesh_of(2, 2), donate_argnums=0)
    first = run(X)
    assert first.addressable_shards[0].data.size == X.size // 4
    with jax.transfer_guard_device_to_device("disallow"):
        second = run(first)
    assert first.is_deleted()
    assert_close(second, smooth(smooth(X)))


def test_flat_particles_cost_one_exchange_each_way():
    shape = (16, 16, 16)

    def step(pos):
        return pos + _pm.read(jnp.sin(_pm.paint(pos, shape)), pos)[:, None]

    pos = np.asarray(_pm.lattice(shape)).reshape(-1, 3) + 0.3
    run = assert_same(step, pos, halo=1)
    moves = [op.name for op in run._prepare([pos], {}).program.graph.ops if op.kind == "reshard" and op.traffic]
    assert moves in ([], ["all_to_all"] * 2)


def test_a_named_sharding_gives_the_layout_of_grids():
    layout = jax.NamedSharding(mesh_of(2, 2), P(None, "y", "x"))
    result = autopm.parallelize(smooth, layout)(X)
    assert result.sharding.is_equivalent_to(layout, 3)
    assert_close(result, smooth(X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_given_and_ambient_meshes_inside_and_outside_jit(kind):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind), devices=mesh_of(4).devices)
    want = smooth(X)
    given, ambient = autopm.parallelize(smooth, mesh), autopm.parallelize(smooth)
    assert_close(jax.jit(lambda x: given(x) + 1)(X), want + 1)
    assert len(ambient(X).sharding.device_set) == 1
    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("rows"))
        results = [ambient(x) + 0, given(x) + 0, jax.jit(lambda x: ambient(x + 0))(x)]
        gradient = jax.grad(lambda x: (given(x) ** 2).sum())(x)
    assert all(len(result.sharding.device_set) == 4 for result in results)
    assert_close(results, [want] * 3)
    assert_close(gradient, jax.grad(lambda x: (smooth(x) ** 2).sum())(X))


def test_a_compiled_function_can_be_called():
    run = autopm.parallelize(lambda state, width: {"x": smooth(state["x"], width)}, mesh_of(2, 2))
    compiled = run.lower({"x": jax.ShapeDtypeStruct(X.shape, X.dtype)}, width=2.0).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == X.nbytes // 4 + 8
    assert_close(compiled({"x": X}, width=2.0), {"x": smooth(X, 2.0)})


def test_large_constants_are_placed_by_blocks():
    kernel = noise(32, 32, 32)
    run = assert_same(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * kernel + x, x), noise(32, 32, 32))
    assert len(run.lower(kernel).as_text()) < kernel.nbytes / 10
    assert collectives(run, kernel) == []


def test_dead_and_repeated_code_is_removed():
    def wasteful(x):
        jnp.fft.fftn(x)
        return jnp.sin(x) + jnp.sin(x)

    graph = autopm.parallelize(wasteful, mesh_of(2))._prepare([X], {}).program.graph
    assert [op.name for op in graph.ops] == ["sin", "add"]


def test_x64_is_part_of_the_signature():
    run = autopm.parallelize(lambda: jnp.ones((8, 8)), mesh_of(2))
    with jax.enable_x64(False):
        assert run().dtype == np.float32
    assert run().dtype == np.float64


def test_a_thousand_calls_neither_compile_nor_grow_nor_deadlock(compilations):
    run = autopm.parallelize(lambda x: smooth(x, 0.0) - x.mean(), mesh_of(2, 2))
    x = run(run(X))
    gc.collect()
    before = len(compilations), len(jax.live_arrays())
    for _ in range(1000):
        x = run(x)
    x.block_until_ready()
    assert (len(compilations), len(jax.live_arrays())) <= before
    assert_close(x, X - X.mean())


def test_calls_from_several_threads():
    run = autopm.parallelize(smooth, mesh_of(2, 2))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: np.asarray(run(X * i)), range(40)))
    assert_close(results, [smooth(X) * i for i in range(40)])


def test_each_stage_runs_once_and_only_when_needed(monkeypatch):
    ran = []
    for name in ("import_jaxpr", "plan", "check", "compile_graph"):
        stage = getattr(program, name)
        monkeypatch.setattr(program, name, lambda *args, name=name, stage=stage: ran.append(name) or stage(*args))
    run = autopm.parallelize(jnp.sin, mesh_of(2))
    run.eval_shape(X)
    assert ran == []
    autopm.validate(run, None, X)
    assert ran == ["import_jaxpr", "plan"]
    run.plan(X)
    assert ran == ["import_jaxpr", "plan", "check"]
    assert_close([run(X), run(X), run.lower(X).compile()(X)], [np.sin(X)] * 3)
    assert ran == ["import_jaxpr", "plan", "check", "compile_graph"]


def test_the_program_that_was_measured_for_a_memory_limit_is_not_compiled_again(compilations):
    run = autopm.parallelize(lambda x: jnp.cos(x) * 3, mesh_of(2), memory_limit="1GiB")
    x = jax.device_put(X, run.plan(X).in_shardings[0])
    before = len(compilations)
    result = run(x)
    assert len(compilations) == before > 0
    assert_close(result, np.cos(X) * 3)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_SIGNATURES", 3)
    run = autopm.parallelize(jnp.sin, mesh_of(2))
    for size in range(2, 20, 2):
        run.plan(np.zeros(size))
    assert len(run._programs.entries) == 3


@pytest.mark.slow
def test_a_second_run_hits_the_persistent_cache(tmp_path):
    script = f"""
import jax, numpy as np, autopm
from bench.corpus import force
jax.config.update("jax_num_cpu_devices", 2)
fn, _ = force.build(4)
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.experimental.compilation_cache.compilation_cache.reset_cache()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
autopm.parallelize(fn, mesh, halo=0)(np.ones((4, 4, 4, 3), np.float32))
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    script = "import jax.experimental.compilation_cache.compilation_cache" + script
    runs = [
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True) for _ in "12"
    ]
    assert [run.stdout.split() for run in runs] == [["0", "1"], ["1", "0"]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mesh": (2, 2)}, TypeError, "mesh must be a jax.sharding.Mesh"),
        ({"halo": -1}, ValueError, "halo is 'auto'"),
        ({"halo": "wide"}, ValueError, "halo is 'auto'"),
        ({"halo": (1, 2.5)}, TypeError, "halo is 'auto'"),
        ({"fft": "fftw"}, ValueError, "fft is one of"),
        ({"static_argnames": "missing"}, ValueError, "missing"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        autopm.parallelize(smooth, **{"mesh": mesh_of(2), **options})


def test_a_halo_for_the_wrong_number_of_dimensions():
    run = autopm.parallelize(lambda pos: _pm.paint(pos, X.shape), mesh_of(2, 2), halo=(1, 1, 1, 1))
    with pytest.raises(ValueError, match=r"_pm.py:\d+: halo=\(1, 1, 1, 1\) has 4 widths.*3 dimensions"):
        run(noise(8, 8, 8, 3))


def test_bad_arguments():
    run = autopm.parallelize(smooth, mesh_of(2))
    with pytest.raises(TypeError, match=r"Argument 'width'\['a'\] of smooth is a set"):
        run(X, width={"a": {"wide"}})
    with pytest.raises(TypeError, match="needs arrays to run"):
        run(jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(ValueError, match="cannot be hashed"):
        autopm.parallelize(smooth, mesh_of(2), static_argnums=1)(X, [1.0])
    with pytest.raises(TypeError, match="a mesh without devices"):
        autopm.parallelize(smooth, autopm.ProcessMesh((2,)))(X)


def test_the_users_own_errors_come_through():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        autopm.parallelize(lambda x: x if x.sum() > 0 else -x, mesh_of(2))(X)
    with pytest.raises(ZeroDivisionError):
        autopm.parallelize(lambda x: x * (1 / 0), mesh_of(2))(X)


def test_a_product_with_a_mask_is_as_under_jit():
    x = np.where(X > 0, X, np.nan)
    assert_same(lambda x, mask: (x[1:] * mask[1:]).sum(), x, X > 0)


def test_an_empty_result_with_an_annotation():
    assert_same(lambda x: autopm.shard_tensor(x, [0, -1, 1]), np.zeros((4, 0, 6)))
