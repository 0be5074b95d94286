"""A plan's memory, replication and traffic are those of what runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import autopm
from autopm.driver.executable import held_bytes
from bench.corpus import _pm
from tests.helpers import assert_same, mesh_of, noise
from tests.planner.passes.printed import f32, i32

pytestmark = pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
CUBE = (64, 64, 64)


@pytest.fixture(autouse=True)
def as_users_run(monkeypatch):
    monkeypatch.delenv("AUTOPM_POISON", raising=False)
    with jax.enable_x64(False):
        yield


def held(run, *args):
    return held_bytes(run.lower(*args).compile())


def test_a_snapshot_in_many_files_takes_its_share():
    run = autopm.parallelize(lambda files: _pm.paint(jnp.concatenate(files), (256,) * 3), mesh_of(4, 2))
    one, two, many = ([f32(256**3 // count + 17 * k, 3) for k in range(count)] for count in (1, 2, 128))
    for files in (two, many):
        assert held(run, files) < min(1.5 * held(run, one), 1.25 * run.plan(files).peak_bytes)
    assert run.plan(many).moved_bytes < 1.25 * 12 * 256**3 / 8 and "nothing replicated" in str(run.plan(many))


@pytest.mark.parametrize("mesh", [(4, 2), (3,), (5,)])
def test_joining_and_parting_pieces_of_any_length(mesh):
    def fn(pieces):
        joined = jnp.concatenate([pieces[0][::-1], *pieces[1:], pieces[2][::3]])
        return joined, joined[900:1500], lax.pad(joined[:400], -1.0, [(5, 2, 2), (0, 0, 0)])

    assert_same(
        fn, [noise(size, 3, seed=size, dtype="f4") for size in (700, 1, 333, 0, 90, 1201, 64, 500)], mesh=mesh
    )


def squared_distances(x):
    return ((x[:, None] - x) ** 2).sum(-1)


@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(lambda x: lax.rsqrt(0.1 + squared_distances(x)).sum()),
        lambda x: (squared_distances(x) < 0.1).sum(1),
        lambda x: squared_distances(x).argmax(1),
        lambda x: (x[0, 0] * jax.random.normal(jax.random.key(0), (len(x), len(x)))).sum(),
    ],
)
def test_the_peak_is_not_far_too_low(fn):
    run = autopm.parallelize(fn, mesh_of(4, 2))
    assert held(run, f32(8000, 3)) < 2.1 * run.plan(f32(8000, 3)).peak_bytes


def test_a_limit_refuses_stored_pairs_and_accepts_those_that_are_fused():
    def potential(x):
        return lax.rsqrt(0.1 + squared_distances(x)).sum()

    def forces(x):
        return ((x[:, None] - x) * (0.1 + squared_distances(x))[..., None] ** -1.5).sum(1)

    def planned(fn):
        return autopm.parallelize(fn, autopm.ProcessMesh((4, 2)), memory_limit="512MiB").plan(f32(40_000, 3))

    with pytest.raises(autopm.MemoryLimitError):
        planned(lambda x: jnp.median(squared_distances(x)))
    assert planned(jax.grad(potential)).peak_bytes < 2**22
    needed = held(autopm.parallelize(forces, mesh_of(4, 2)), f32(8000, 3))
    assert autopm.parallelize(forces, mesh_of(4, 2), memory_limit=needed).plan(f32(8000, 3)).peak_bytes <= needed


def test_the_hosts_copy_for_a_callback_is_not_charged_to_the_device():
    def evolve(x):
        return lax.scan(lambda x, _: (x + 1, io_callback(lambda x: None, None, x)), x, length=10)[0]

    run = autopm.parallelize(evolve, mesh_of(4, 2))
    assert 0.75 < run.plan(f32(2**20, 3)).peak_bytes / held(run, f32(2**20, 3)) < 1.25


def test_particles_that_are_whole_beside_their_pairs_are_reported():
    plan = autopm.parallelize(lambda x: squared_distances(x).min(1), mesh_of(4, 2)).plan(f32(40_000, 3))
    assert "arrays of up to 469 KiB REPLICATED" in str(plan)
    assert {(each.code, each.source.file) for each in plan.findings} == {
        ("replicated-tensor", "test_honest_plans.py")
    }


def paint(displacement):
    return _pm.paint(_pm.lattice(CUBE) + displacement, CUBE)


def test_a_halo_that_covers_the_grid_is_reported():
    plans = (autopm.parallelize(paint, mesh_of(4, 2), halo=halo).plan(f32(*CUBE, 3)) for halo in (40, "auto"))
    assert [str(plan).count("arrays of up to 1.0 MiB REPLICATED") for plan in plans] == [1, 0]


def test_only_the_replicated_result_of_a_loop_is_marked():
    def evolve(grid, odd):
        return lax.fori_loop(
            0, 3, lambda _, state: (jnp.sin(state[0]), jnp.cos(state[1])), (grid, autopm.shard_tensor(odd, [-1]))
        )

    plan = autopm.parallelize(lambda *x: evolve(*x), mesh_of(4, 2)).plan(f32(*CUBE), f32(8192))
    assert "arrays of up to 32.0 KiB REPLICATED" in str(plan)
    assert not [line for line in str(plan).splitlines() if "REPLICATED" in line and "f32[64,64,64]" in line]


def test_a_permutation_is_priced_as_it_runs(tmp_path):
    count = 16**3
    run, order = (
        autopm.parallelize(lambda x, order: x[order], mesh_of(4, 2)),
        np.random.default_rng(0).permutation(count),
    )
    plan, (site,) = run.plan(f32(count, 3), i32(count)), run.profile(noise(count, 3), order).sites
    (exchange,) = (op for op in plan.ops if op.kind == "stray_exchange")
    measured = site.strays / site.indices * count / 8 * exchange.stray_bytes
    assert exchange.expected_stray_bytes == pytest.approx(measured, rel=0.03) and "for strays" in str(plan)
    plan.to_json(tmp_path / "plan.json")
    assert autopm.load_plan(tmp_path / "plan.json") == plan


def test_a_profile_advises_a_halo_for_grids_alone():
    def fn(displacement, table, order):
        return paint(displacement), table[order]

    order = np.random.default_rng(0).permutation(200_000)
    profile = autopm.parallelize(fn, mesh_of(4, 2)).profile(noise(*CUBE, 3), noise(200_000), order)
    assert 3 <= profile.halo <= 6 and 0.8 < profile.reach < 1.3
    assert f"halo={profile.halo} leaves none on grids" in str(profile)


def test_a_limit_above_what_jax_has_taken_is_refused(monkeypatch):
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": 60 * 10**9})
    with pytest.raises(autopm.MemoryLimitError, match=r"honest_plans.py:\d+: .*XLA_PYTHON_CLIENT_MEM_FRACTION"):
        autopm.parallelize(jnp.sin, mesh_of(2), memory_limit="70GiB")
    assert autopm.parallelize(jnp.sum, mesh_of(2), memory_limit="55GiB")(np.ones(64)) == 64
