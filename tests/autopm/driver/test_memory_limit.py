"""A memory limit is met by doing work again, and the gradient stays the same."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import autopm
from autopm.driver import overflow, program
from bench import hlo
from planner.passes.remat import revolve
from planner.passes.rewriting import MemoryPolicy
from tests.helpers import assert_close, assert_same, mesh_of, noise
from tests.planner.passes.printed import f32

X = noise(16, 16)
STEPS = 11


def step(state, rate):
    x, v = state
    v = v + rate * jnp.sin(jnp.fft.irfft2(jnp.fft.rfft2(jnp.tanh(x)) * 0.9)) * jnp.cos(x).mean()
    return (x + 0.3 * v, v), None


def rates():
    return jnp.linspace(0.1, 0.5, STEPS)


def scanned(x, step=step, **options):
    return (lax.scan(step, (x, 0 * x), rates(), **options)[0][0] ** 2).sum()


def counted(x):
    return lax.fori_loop(0, STEPS, lambda i, state: step(state, 0.05 * i)[0], (x, x))[1].std()


def unrolled(x):
    return (functools.reduce(lambda state, i: step(state, 0.05 * i)[0], range(STEPS), (x, x))[0] ** 2).sum()


def checkpointed(x):
    return scanned(x, jax.checkpoint(step), reverse=True)


def plan_of(fn, limit=None, shape=(1024, 1024), mesh=(2, 2)):
    with jax.enable_x64(False):
        return autopm.parallelize(fn, autopm.ProcessMesh(mesh), memory_limit=limit).plan(f32(*shape))


@pytest.fixture
def giving_up(monkeypatch):
    def fix(**memory_policy):
        policy, planner = MemoryPolicy(True, **memory_policy), program._planner
        monkeypatch.setattr(program, "_planner", lambda imported: lambda _: planner(imported)(policy))

    return fix


@pytest.mark.parametrize(
    ("loss", "memory_policy"),
    [
        (scanned, {"keeps_grids": True}),
        (counted, {}),
        (scanned, {"slots": 3}),
        (checkpointed, {"slots": 2}),
        (counted, {"slots": 1, "is_lean": True}),
        (unrolled, {"slots": 3}),
    ],
)
def test_the_gradient_is_the_same_whatever_is_given_up(giving_up, loss, memory_policy):
    giving_up(**memory_policy)
    assert_same(jax.value_and_grad(loss), X, mesh=(2,))


@pytest.mark.parametrize("loss", [scanned, counted, checkpointed, pytest.param(unrolled, marks=pytest.mark.slow)])
def test_a_tighter_limit_costs_more(loss):
    free = plan_of(jax.grad(loss))
    loose, tight = (plan_of(jax.grad(loss), limit) for limit in (free.peak_bytes, 18 * 2**20))
    assert loose == free and not loose.savings
    assert tight.peak_bytes <= 18 * 2**20 < free.peak_bytes
    assert tight.cost > free.cost and tight.savings in str(tight).replace("\n", " ")


def test_it_holds_as_compiled_with_the_gradient_taken_outside(monkeypatch):
    held, original = [], program.held_bytes
    monkeypatch.setattr(program, "held_bytes", lambda *args: held.append(original(*args)) or held[-1])
    x, limit = noise(64, 64), 20 * 64 * 32 * 8
    assert_close(
        jax.grad(autopm.parallelize(scanned, mesh_of(2), memory_limit=limit))(x), jax.jit(jax.grad(scanned))(x)
    )
    assert limit / 2 < held[-1] <= limit < hlo.peak_bytes(jax.jit(jax.grad(scanned)).lower(x).compile()) / 2


def test_callbacks_fire_once_and_own_rules_are_kept(giving_up):
    seen = []

    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, x), lambda x, g: (jnp.clip(g, -1, 1) * jnp.cos(x),))

    def told(state, rate):
        lax.cond(rate > 0, lambda: jax.debug.callback(lambda _: seen.append("print"), rate), lambda: None)
        scale = jax.pure_callback(
            lambda x: seen.append("pure") or x.sum() * 0 + 2, rate, lax.stop_gradient(state[0])
        )
        return step((clipped(state[0]), state[1]), rate * scale)

    giving_up(slots=2)
    got = autopm.parallelize(jax.grad(lambda x: scanned(x, told)), mesh_of(2))(X)
    jax.effects_barrier()
    assert (seen.count("print"), seen.count("pure")) == (STEPS, STEPS)
    assert_close(got, jax.jit(jax.grad(lambda x: scanned(x, told)))(X))


@pytest.mark.parametrize(("steps", "slots"), [(1, 1), (7, 1), (20, 3), (32, 7), (9, 9), (300, 4)])
def test_a_schedule_is_possible_and_the_shortest(steps, slots):
    @functools.cache
    def least(states, free):
        stops = range(1, states) if free else ()
        return min(
            [states * (states - 1) // 2, *(m + least(states - m, free - 1) + least(m, free) for m in stops)]
        )

    stored, runs, depths = revolve.schedule(steps, slots)
    held = dict(enumerate(stored))
    for turn in reversed(range(steps)):
        assert held[depths[turn]] == runs[turn][0] <= runs[turn][-1] <= turn
        held.update(enumerate(runs[turn], depths[turn]))
    assert len(held) <= slots
    assert steps + sum(turn - run[0] for turn, run in enumerate(runs)) == least(steps + 1, slots - 1)


def test_a_librarys_own_checkpoints_are_named_and_not_more_devices():
    diffrax = pytest.importorskip("diffrax")

    def plan(checkpoints):
        def loss(y):
            term, adjoint = (
                diffrax.ODETerm(lambda t, y, _: jnp.sin(y)),
                diffrax.RecursiveCheckpointAdjoint(checkpoints),
            )
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y, adjoint=adjoint).ys.sum()

        run = autopm.parallelize(jax.grad(loss), autopm.ProcessMesh((4, 4)), memory_limit="1GiB")
        return run.plan(jax.ShapeDtypeStruct((512, 512, 512), "float32"))

    with pytest.raises(autopm.MemoryLimitError, match=r"test_memory_limit.py:\d+: .* 90 checkpoints") as caught:
        plan(None)
    text = str(caught.value)
    assert "max_steps" in text and "smallest mesh" not in text
    assert plan(int(re.search(r"(\d+) would fit", text)[1])).peak_bytes <= 2**30


def test_what_cannot_fit_says_what_would():
    with pytest.raises(autopm.MemoryLimitError) as caught:
        plan_of(jax.grad(scanned), "4MiB")
    text = str(caught.value)
    assert re.search(r"needs is [\d.]+ MiB, past the limit of 4.0 MiB: .* from test_memory_limit.py:\d+", text)
    mesh = tuple(map(int, re.search(r"would do.* is \(x=(\d+), y=(\d+)\)", text).groups()))
    assert plan_of(jax.grad(scanned), "4MiB", mesh=mesh).peak_bytes <= 2**22


@pytest.mark.parametrize("limit", ["big", 0, -1, True, float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="80GiB"):
        autopm.parallelize(jnp.sin, mesh_of(2), memory_limit=limit)


def test_the_plan_says_what_is_alive_at_the_peak(tmp_path):
    plan = plan_of(jax.grad(scanned))
    assert sum(each.bytes for each in plan.alive) == plan.peak_bytes
    assert str(plan.alive[0].source) == f"test_memory_limit.py:{step.__code__.co_firstlineno + 2}"
    plan.to_json(tmp_path / "plan.json")
    assert autopm.load_plan(tmp_path / "plan.json").alive == plan.alive


def test_offloading_is_kept():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["x"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def loss(x):
        turn = jax.checkpoint(lambda x, _: (jnp.sin(checkpoint_name(x, "x") * 2), None), policy=policy)
        return lax.scan(turn, x, length=20)[0].sum()

    def parked(x):
        return jax.device_put(jax.device_put(jnp.sin(x), jax.memory.Space.Host), jax.memory.Space.Device).T + x

    for fn in (jax.grad(loss), parked):
        assert "pinned_host" in autopm.parallelize(fn, autopm.ProcessMesh((2, 2))).lower(f32(64, 64)).as_text()
        assert_same(fn, X)
    assert plan_of(jax.grad(loss)).peak_bytes < 10 * 2**20


@pytest.mark.parametrize("n", [6, 7])
def test_the_gradient_of_a_huge_real_transform(n, monkeypatch):
    def loss(x):
        return (abs(jnp.fft.rfftn(x) + 1j) ** 3).sum()

    assert plan_of(jax.grad(loss), shape=(2048,) * 3, mesh=(8, 8)).peak_bytes < 2**32
    want = jax.grad(loss)(noise(4, n))
    monkeypatch.setattr(overflow, "TOO_MANY", 0)
    jax.clear_caches()
    assert_close(autopm.parallelize(jax.grad(loss), mesh_of(2))(noise(4, n)), want)


class TestTime:
    @staticmethod
    def seconds(mesh, hardware):
        return (
            autopm.parallelize(jnp.fft.fft2, autopm.ProcessMesh(mesh, hardware=hardware))
            .plan(f32(2**14, 2**14))
            .seconds
        )

    def test_links_between_hosts_are_slower(self):
        inside, between = (self.seconds((8,), {"like": "h100", "devices_per_host": count}) for count in (8, 4))
        assert inside == inside.compute + inside.memory + inside.links
        assert (inside.compute, inside.memory) == (between.compute, between.memory)
        assert between.links == pytest.approx(9 * inside.links, rel=0.05)
        assert self.seconds((8,), None) is None
        assert autopm.ProcessMesh((4, 2, 4), hardware="h100").link_costs == (9, 1, 1)

    def test_it_is_printed_as_an_estimate_and_saved(self, tmp_path):
        plan = autopm.parallelize(jnp.fft.fft2, autopm.ProcessMesh((2, 2), hardware="a100")).plan(f32(64, 64))
        assert "Estimated time" in str(plan)
        plan.to_json(tmp_path / "plan.json")
        assert autopm.load_plan(tmp_path / "plan.json").seconds.links == plan.seconds.links > 0

    def test_meshes_are_ranked_by_it(self):
        ranked = autopm.rank_meshes(lambda x: jnp.roll(x, (1, 1), (0, 1)), 16, f32(2**14, 2**14), hardware="h100")
        times = [each.plan.seconds for each in ranked]
        assert times == sorted(times) and ranked[-1].cost == times[-1] / times[0] > 1

    @pytest.mark.parametrize(
        "bad", ["abacus", 3, {"flops": 1}, {"like": "h100", "speed": 1}, {"like": "h100", "flops": 0}]
    )
    def test_bad_hardware_is_refused(self, bad):
        with pytest.raises(ValueError, match="hardware"):
            autopm.ProcessMesh((2,), hardware=bad)
