"""Callbacks see whole values, fire once and in order, and fail without hanging."""

import contextlib
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import autopm
from autopm.runtime import host
from tests import jobs
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*(host-callback|devices each hold the same)")


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def assert_same_calls(make, *args, mesh=(2, 2), transform=lambda fn: fn):
    """`make(record)` is a function that calls `record` on the host. Returns what it was called with."""
    logs = []
    for wrap in (jax.jit, lambda fn: autopm.parallelize(fn, mesh_of(*mesh))):
        log = []
        results = transform(wrap(make(lambda *values, log=log: log.append(list(map(np.array, values))))))(*args)
        jax.block_until_ready(results)
        jax.effects_barrier()
        logs.append((results, log))
    assert_close(logs[1], logs[0])
    assert not host._held
    return logs[1][1]


@contextlib.contextmanager
def fails(match):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match):
        yield
    assert not host._held
    # JAX remembers the failure until the devices next run something with an effect.
    autopm.parallelize(lambda: jax.debug.callback(lambda: None), mesh_of(8))()


@pytest.mark.parametrize("mesh", [(2, 3), (8,), (1, 1), (2, 2, 2)])
def test_pure_callback_sees_and_returns_whole_arrays(mesh):
    def on_host(x, scale):
        return np.cumsum(np.asarray(x)).reshape(x.shape) * scale, np.int32(x.shape[0]), np.asarray(x) > 0

    def fn(x):
        types = like(x), jax.ShapeDtypeStruct((), np.int32), like(x > 0)
        total, count, positive = jax.pure_callback(on_host, types, jnp.sin(x), x.max())
        return jnp.where(positive, total, count).sum(0)

    assert_same(fn, noise(7, 10, 9), mesh=mesh)
    assert not host._held


def test_an_unread_result_is_not_kept_on_the_host():
    def fn(x):
        return jax.pure_callback(lambda x: (x + 1, np.asarray(x).T), (like(x), like(x)), x)[1]

    assert_same(fn, noise(8, 8, 8))
    assert not host._held


def test_large_arrays_and_jax_inside_the_callback(capsys):
    def fn(x):
        jax.debug.print("{}", x)
        return jax.pure_callback(jnp.flip, like(x), x * 2)

    assert_same(fn, noise(96, 96, 96), mesh=(4, 2))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("[[[") == 2


def test_a_callback_computes_away_from_the_waiting_devices_and_may_keep_its_arrays():
    kept, clients = [], []

    def on_host(x, peak):
        kept.extend([x, peak, jnp.zeros(3)])
        clients.extend(each.device.client for each in kept)
        return x / peak

    x = noise(8, 8, 8)
    run = autopm.parallelize(lambda x: jax.pure_callback(on_host, like(x), x * 2, x.max()), mesh_of(4, 2))
    result = run(x).block_until_ready()
    assert jax.devices()[0].client not in clients
    run(-x).block_until_ready()
    assert_close(kept[0] + result * kept[1], 4 * x)


def test_flattened_complex_empty_and_boolean_operands():
    def make(record):
        def fn(x, key):
            keys = jax.random.key_data(jax.random.split(key, 200))
            jax.debug.callback(record, jnp.fft.rfftn(x), (x * 2).reshape(-1), keys, x[:0], x > 0)
            return x.sum()

        return fn

    assert len(assert_same_calls(make, noise(7, 5, 6), jax.random.key(1), mesh=(2, 3))) == 1


def test_ordered_effects_fire_once_and_in_order_through_loops_and_branches():
    def make(record):
        say = functools.partial(io_callback, record, None, ordered=True)

        def going(state):
            jax.debug.callback(record, -state[0], ordered=True)
            return state[0] < 2

        def turn(state):
            say(state[1])
            return state[0] + 1, state[1] * 2

        def step(x, i):
            lax.cond(i % 2 == 0, lambda: say(i, x.sum()), lambda: None)
            return x + i, x[0]

        def fn(x):
            say(1)
            x, ys = lax.scan(step, x, jnp.arange(4), reverse=True)
            say(2)
            lax.fori_loop(0, 2, lambda i, _: say(10 + i), None)
            return lax.while_loop(going, turn, (0, x)), ys

        return fn

    # Each kind of effect has its own order on one device; here all keep the program's.
    log = []
    x = noise(6, 7, 8)
    got = autopm.parallelize(make(lambda *values: log.append(np.array(values[0]))), mesh_of(2, 2))(x)
    assert_close(got, jax.jit(make(lambda *_: None))(x))
    assert [int(each) if each.size == 1 else "grid" for each in log] == [
        *(1, 2, 0, 2, 10, 11),
        *(0, "grid", -1, "grid", -2),
    ]
    assert_close(log[-2], (x + 6) * 2)


def test_order_survives_a_paint_that_needs_a_later_callback():
    def make(record):
        def weight():
            record(2)
            return np.float64(3)

        def fn(grid, cells):
            read = grid[tuple(cells.T)]
            io_callback(record, None, 1, ordered=True)
            scale = io_callback(weight, jax.ShapeDtypeStruct((), float), ordered=True)
            return read, grid.at[tuple(cells.T)].add(read * scale)

        return fn

    cells = np.random.default_rng(0).integers(0, 8, (512, 3))
    assert len(assert_same_calls(make, noise(8, 8, 8), cells)) == 2


def test_print_fires_once(capsys):
    def fn(x):
        jax.debug.print("{} of {shape}: {}", "sum", x.sum(), shape=x.shape[0], ordered=True)
        jax.debug.print("done")
        return x

    autopm.parallelize(fn, mesh_of(2, 4))(np.ones((8, 8, 8))).block_until_ready()
    assert capsys.readouterr().out == "sum of 8: 512.0\ndone\n"


@pytest.mark.parametrize("outside", [True, False])
def test_vmap(outside):
    def make(record):
        def fn(x):
            jax.debug.callback(record, x.sum(), ordered=not outside)
            return jax.pure_callback(np.sort, like(x), x, vmap_method="sequential")

        return fn if outside else jax.vmap(fn)

    x = np.stack([noise(8, 8, 6)] * 3) if outside else noise(3, 8, 8, 6)
    assert len(assert_same_calls(make, x, transform=jax.vmap if outside else lambda fn: fn)) == 3


@pytest.mark.parametrize("transform", [jax.grad, lambda fn: jax.jit(jax.value_and_grad(fn))])
def test_a_derivative_repeats_no_effect_and_keeps_those_of_backward_rules(transform):
    def make(record):
        @jax.custom_vjp
        def watched(x):
            jax.debug.callback(record, 1.0)
            return x

        def backward(_, g):
            jax.debug.callback(lambda value: record(value), 1.0 + 0 * g.sum())
            return (g,)

        watched.defvjp(lambda x: (watched(x), None), backward)

        def fn(x):
            io_callback(record, None, 1.0)
            jax.debug.callback(record, 1.0)
            return jnp.sin(watched(x)).sum()

        return fn

    assert len(assert_same_calls(make, noise(8, 8, 8), transform=transform)) == 4


def test_a_derivative_that_needs_an_io_result_is_refused():
    def fn(x):
        return (x * io_callback(np.random.rand, jax.ShapeDtypeStruct((), float))).sum()

    with pytest.raises(NotImplementedError, match=r"test_callbacks.py:\d+: .*parallelize\(jax.grad"):
        jax.grad(autopm.parallelize(fn, mesh_of(2, 2)))(noise(8, 8))


def test_what_jax_refuses_stays_an_error():
    x = noise(4, 8, 8)
    with pytest.raises(ValueError, match="do not support JVP"):
        jax.grad(autopm.parallelize(lambda x: jax.pure_callback(np.sum, like(x.sum()), x), mesh_of(2, 2)))(x)
    ordered = autopm.parallelize(lambda x: io_callback(np.sum, like(x.sum()), x, ordered=True), mesh_of(2, 2))
    with pytest.raises(ValueError, match="ordered IO callback"):
        jax.vmap(ordered)(x)


def test_an_exception_reaches_the_caller_and_ends_all_loops():
    calls = []

    def factor(i):
        calls.append(int(i))
        if i == 2:
            raise KeyError("no such <step>")
        return np.float64(2)

    def fn(x):
        def step(state, _):
            i, x, _ = state
            scale = jax.pure_callback(factor, like(x.sum()), i)
            return (i + 1, jnp.roll(x, 1, 0) * scale, scale), None

        (_, x, scale), _ = lax.scan(step, (0, x, 1.0), length=2**30)
        jax.debug.callback(calls.append, -1)
        small = lax.while_loop(lambda s: s < 10, lambda s: s * 2, scale)
        return lax.while_loop(lambda x: x.max() < 10, lambda x: x * 2, x), small

    with fails(r"test_callbacks.py:\d+: pure_callback failed with KeyError: 'no such <step>'"):
        jax.block_until_ready(autopm.parallelize(fn, mesh_of(2, 4))(np.ones((8, 8, 8))))
    assert calls == [0, 1, 2]


def test_a_wrong_result_is_named():
    run = autopm.parallelize(lambda x: jax.pure_callback(lambda x: x[0], like(x), x), mesh_of(2, 2))
    with fails(r"returned float64\[8\], but has to return float64\[8, 8\]"):
        jax.block_until_ready(jax.jit(run)(noise(8, 8)))


def test_a_large_pure_callback_is_reported_unless_it_is_in_a_branch():
    def always(x):
        return jax.pure_callback(np.sort, like(x), x)

    def rarely(x):
        return lax.cond(x.sum() > 1e9, always, lambda x: x, x)

    for fn, codes in ((always, ["host-callback"]), (rarely, [])):
        program = autopm.parallelize(fn, mesh_of(2, 2))._prepare([noise(8, 8, 8)], {}).program
        assert [finding.code for finding in program.findings] == codes


def test_no_device_has_room_for_a_whole_operand():
    run = autopm.parallelize(lambda x: io_callback(np.sort, like(x), x * 2) + 1, mesh_of(4, 2))
    x = jax.ShapeDtypeStruct((128, 128, 128), np.float32)
    assert run.lower(x).compile().memory_analysis().temp_size_in_bytes < x.size * 4 * 0.7


@pytest.mark.slow
def test_diffrax_raises_without_room_for_a_whole_solution():
    diffrax = pytest.importorskip("diffrax")

    def fn(y, end):
        term = diffrax.ODETerm(lambda t, y, _: jnp.roll(y, 1, 0) - y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, end, 0.1, y, max_steps=8).ys

    y = noise(32, 32, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error", autopm.ReplicationWarning)
        run = assert_same(fn, y, 0.5, mesh=(4, 2), strict=True)
    assert all(t.layout.splits for op in planned_ops(run, y, 0.5) for t in op.outputs if t.size >= y.size)
    assert "all-gather" not in collectives(run, y, 0.5)
    with fails("maximum number of solver steps"):
        jax.block_until_ready(run(y, 5.0))


TWO_PROCESSES = """
import sys
import jax, numpy as np, autopm
from jax.experimental import io_callback

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
mesh, x = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")), np.arange(512.0).reshape(8, 8, 8)
root = autopm.Operator(jax.numpy.sqrt)


@root.def_callback(derive=lambda spec: (spec, spec))
def _(block, x):
    if x.min() < 0:
        raise ArithmeticError(f"negative on process {jax.process_index()}")
    return np.sqrt(x)


def flip(whole):
    print("whole", whole.shape)
    return np.flip(whole)


run = autopm.parallelize(lambda x: root(io_callback(flip, jax.ShapeDtypeStruct(x.shape, x.dtype), x)), mesh)
print("right", all(np.allclose(s.data, np.sqrt(np.flip(x))[s.index]) for s in run(x).addressable_shards))
try:
    run(x - 1).block_until_ready()
except Exception as error:
    print("caught", "ArithmeticError: negative on process 1" in str(error))
run(x).block_until_ready()
"""


@pytest.mark.slow
def test_two_processes_call_once_and_both_hear_of_a_failure(tmp_path):
    port = jobs.free_port()
    arguments = [["-c", TWO_PROCESSES, f"127.0.0.1:{port}", i] for i in range(2)]
    said = jobs.finish(tmp_path, arguments, [jobs.environment(2, port)] * 2)
    assert [text.count("whole (8, 8, 8)") for text in said] == [3, 0]
    assert all("right True" in text and "caught True" in text for text in said), said


@pytest.mark.parametrize("in_a_scan", [False, True])
def test_a_backward_rule_may_use_the_callback_of_its_function(in_a_scan):
    def make(record):
        @jax.custom_vjp
        def watched(x):
            jax.debug.callback(record, x.sum())
            return x

        watched.defvjp(lambda x: (watched(x), None), lambda _, g: (jax.debug.callback(record, g.sum()) or g,))
        if in_a_scan:
            return lambda x: lax.scan(lambda x, _: (jnp.sin(watched(x)), None), x, length=2)[0].sum()
        return lambda x: jnp.sin(watched(x)).sum()

    assert len(assert_same_calls(make, noise(8, 8, 8), transform=jax.grad)) == 2 * (1 + in_a_scan)


def test_ordered_callbacks_stay_ahead_of_the_next_call():
    seen = []

    def fn(x):
        return (
            io_callback(lambda x: time.sleep(float(x)) or seen.append(float(x)), None, x.mean(), ordered=True) or x
        )

    autopm.parallelize(fn, mesh_of(2))(np.full(64, 0.25))
    assert seen == [0.25]
