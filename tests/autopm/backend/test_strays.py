"""Strays travel as rows, along a route that paints and reads share, in rounds that follow their number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autopm
from bench.corpus import _pm
from planner.comm import rounds
from planner.comm.reach import mean_distance, reach_of, share_past
from planner.lower.particles.strays import StrayExchange
from planner.sharding.mesh import ProcessMesh
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

SHAPE = (32, 16, 10)


def force(displacement):
    return _pm.force(_pm.lattice(displacement.shape[:3]) + displacement, displacement.shape[:3])


def there_and_back(displacement):
    pos = _pm.lattice(SHAPE) + displacement
    grid = _pm.paint(pos, SHAPE)
    return grid, _pm.read(grid, pos)


def plan_of(fn, n=1024, mesh=(8, 8), **options):
    with jax.enable_x64(False):
        struct = jax.ShapeDtypeStruct((n, n, n, 3), np.float32)
        return autopm.parallelize(fn, autopm.ProcessMesh(mesh), **options).plan(struct)


def of_kind(plan, kind):
    return [op for op in plan.ops if op.kind == kind]


def states():
    one, clump = np.zeros((*SHAPE, 3)), 5.5 - np.asarray(_pm.lattice(SHAPE))
    one[1, 2, 3] = 17.3, 7.6, 0.4
    flow = np.full((*SHAPE, 3), 4.25)
    return [0.1 * noise(*SHAPE, 3), one, flow, -flow, 3 * noise(*SHAPE, 3), 50 * noise(*SHAPE, 3), clump]


@pytest.mark.parametrize(
    ("mesh", "spec", "kernels"),
    [
        ((8,), P("x"), "auto"),
        ((2, 4), P(("y", "x")), "xla"),
        ((4, 2), P("y", "x"), "auto"),
    ],
)
def test_from_no_stray_to_all(mesh, spec, kernels, monkeypatch):
    if kernels == "auto":
        monkeypatch.setattr(rounds, "FEWEST_SLOTS", 8)  # so that small rounds have several sizes too
    run = autopm.parallelize(there_and_back, jax.NamedSharding(mesh_of(*mesh), spec), halo=1, kernels=kernels)
    single = jax.jit(there_and_back)
    for displacement in states():
        assert_close(run(displacement), single(displacement))


def test_near_rounds_reach_across_faces_and_edges(monkeypatch):
    monkeypatch.setattr(rounds, "NEAR_SHARE", 1)
    monkeypatch.setattr(rounds, "PARTNERS", 4)  # far rounds go one axis at a time, as among many devices

    def in_pencils(displacement):
        pos = autopm.shard_tensor(_pm.lattice(SHAPE) + displacement, [0, 1, -1, -1])
        return _pm.read(autopm.shard_tensor(_pm.paint(pos, SHAPE), [0, 1, -1]), pos)

    run, single = autopm.parallelize(in_pencils, mesh_of(4, 2), halo=1), jax.jit(there_and_back)
    exchanges = [op for op in planned_ops(run, states()[0]) if isinstance(op, StrayExchange)]
    assert [len(op.rounds.neighbours) for op in exchanges] == [5, 5]
    for displacement in states()[2:]:
        assert_close(run(displacement), single(displacement)[1])


def test_cells_far_apart_and_reads_that_lead_to_reads():
    def tangled(grid, shift):
        x, y, z = jnp.indices(SHAPE)
        near, far = (x + shift) % 32, (x * shift) % 32
        onward = (grid[near, y, z] * 40).astype(int) % 32
        return grid.at[jnp.stack([near, far]), y, z].add(1.0) + grid[onward, y, z] + grid[far, y, z]

    assert_same(tangled, noise(*SHAPE), np.random.default_rng(0).integers(-9, 9, SHAPE), mesh=(4,), halo=1)


def test_a_position_goes_out_and_a_force_comes_back_by_one_route(tmp_path):
    def step(displacement):
        return displacement + 0.1 * jnp.sin(displacement) * force(displacement)

    plan = plan_of(step)
    assert [op.stray_bytes for op in of_kind(plan, "stray_exchange")] == [12, 24]
    assert len(of_kind(plan, "stray_route")) == 1
    assert "24 B a stray" in str(plan)
    plan.to_json(tmp_path / "plan.json")
    assert autopm.load_plan(tmp_path / "plan.json").ops == plan.ops


def test_a_gradient_has_one_route_too():
    plan = plan_of(jax.grad(lambda d: (force(d) ** 2).sum()))
    assert len(of_kind(plan, "stray_route")) == 1 < len(of_kind(plan, "stray_exchange"))


def test_a_paint_that_drops_indices_shares_the_route_of_a_read():
    def open_box(displacement):
        cell = tuple(jnp.moveaxis((_pm.lattice(SHAPE) + displacement).astype(np.int32), -1, 0))
        return jnp.zeros(SHAPE).at[cell].add(1.0, mode="drop").at[cell].get(mode="fill", fill_value=0)

    run = assert_same(open_box, 9 * noise(*SHAPE, 3), halo=1)
    assert len(of_kind(run.plan(noise(*SHAPE, 3)), "stray_route")) == 1


@pytest.mark.parametrize("mesh", [(4, 2), (8,)])
def test_the_plan_has_the_collectives_of_the_compiled_program(mesh):
    run, displacement = autopm.parallelize(force, mesh_of(*mesh), halo=1), noise(32, 32, 32, 3)
    assert sum(op.collectives for op in run.plan(displacement).ops) == len(collectives(run, displacement))


def test_one_stray_sends_little_and_a_clump_takes_no_room():
    sizes = rounds.StrayRounds(ProcessMesh((8, 8)), ((0,), (1,)), 2**21)
    assert min(rounds.send_sizes(sizes.capacity, sizes.devices)) * sizes.devices == 4096
    assert sizes.slots == 2**21
    assert sorted(sizes.neighbours.values()) == [4] * 4 + [12] * 4


class TestReach:
    @pytest.mark.parametrize("reach", [2, 20, 90])
    def test_the_model_agrees_with_a_sample(self, reach):
        rng = np.random.default_rng(0)
        ahead = np.floor(rng.uniform(0, 32, 10**5) + reach * rng.normal(size=10**5)) % 128
        distance = np.maximum(np.minimum(ahead - 31, 128 - ahead), 0)
        assert share_past(3, reach, 32, 128) == pytest.approx((distance > 3).mean(), abs=0.005)
        assert mean_distance(reach, 32, 128) == pytest.approx(distance.mean(), rel=0.05)
        assert reach_of(mean_distance(reach, 32, 128), 32, 128) == pytest.approx(min(reach, 64), rel=0.01)

    def test_a_profile_reports_the_value_to_pass(self):
        slabs = jax.NamedSharding(mesh_of(4), P("x"))
        profile = autopm.parallelize(there_and_back, slabs, halo=1).profile(5 * noise(*SHAPE, 3))
        assert profile.reach == pytest.approx(5, rel=0.1)
        assert f"reach={profile.reach:g}" in str(profile)

    def test_it_sets_the_halo_unless_that_is_given(self):
        def halo(**options):
            return of_kind(plan_of(force, **options), "halo_fold")[0].halo[0]

        assert halo(reach=1) < halo() < halo(reach=20)
        assert halo(reach=20, halo=3) == 3

    def test_it_sets_the_layout_and_the_capacity(self):
        near, far = (plan_of(force, 512, (4, 4), reach=reach) for reach in (0.5, 40))
        assert near.cost < far.cost
        rounds = [of_kind(each, "stray_exchange")[0].why for each in (near, far)]
        assert "65,536 a round" in rounds[0] and "524,288 a round" in rounds[1]

    @pytest.mark.parametrize("reach", [-1, np.nan, np.inf, "far", True, (1, 2)])
    def test_a_bad_one_is_refused(self, reach):
        with pytest.raises((TypeError, ValueError), match="reach is the rms displacement"):
            autopm.parallelize(force, mesh_of(2), reach=reach)


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_few_rows_stray_where_none_was_expected(kernels):
    index = (np.arange(64) + 20) % 64
    assert_same(lambda grid, i: grid[i], noise(64), index, mesh=(2,), reach=0.0, kernels=kernels)
