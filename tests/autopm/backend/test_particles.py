"""Paints and reads: exact for any displacement, order and halo."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autopm
from autopm.backend.strays import CountingSort
from autopm.backend.targets.cpu import when_compiled
from autopm.runtime.routing import ranks_by_sorting
from autopm.runtime.strays import listed_by_sorting
from bench.corpus import _pm
from planner.kernel import counting
from tests.helpers import assert_same, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary")
SHAPE = (16, 16, 16)


def kinds(run, *args):
    return [op.kind for op in planned_ops(run, *args)]


def cloud(pos, shape, order):
    """Cells and weights of a kernel that is `order` cells wide, in any number of dimensions."""
    offsets = np.array(list(itertools.product(range(order), repeat=len(shape))), np.int32)
    corner = jnp.floor(pos - (order - 2) / 2)[..., None, :] + offsets
    cell = corner.astype(jnp.int32) % np.array(shape, np.int32)
    return tuple(jnp.moveaxis(cell, -1, 0)), jnp.exp(-((pos[..., None, :] - corner) ** 2).sum(-1))


def test_a_read_where_four_blocks_meet():
    i, j, _ = np.indices(SHAPE)
    pos = np.broadcast_to([7.5, 7.5, 0.0], (*SHAPE, 3))
    run = autopm.parallelize(_pm.read, jax.NamedSharding(mesh_of(2, 2), P("x", "y")), halo=1)
    np.testing.assert_array_equal(run(i + 100.0 * j, pos), 757.5)
    np.testing.assert_array_equal(run(i + 100.0 * j, pos[0, 0, :1]), [757.5])


@pytest.mark.parametrize("halo", range(4))
def test_a_lattice_moved_past_two_slabs(halo):
    run = autopm.parallelize(lambda d: _pm.paint(_pm.lattice(SHAPE) + d, SHAPE), mesh_of(4), halo=halo)
    np.testing.assert_array_equal(run(np.full((*SHAPE, 3), 9.0)), 1.0)


def test_one_stray_on_one_device_under_grad():
    displacement = 0.2 * noise(*SHAPE, 3)
    displacement[1, 2, 3] = 8.3, 7.6, 0.4

    def loss(d):
        return (_pm.paint(_pm.lattice(SHAPE) + d, SHAPE) ** 2).sum()

    run = assert_same(jax.grad(loss), displacement, halo=2)
    assert 0 < run.profile(displacement).strays <= 16


@pytest.mark.parametrize(
    ("lattice", "grid", "order", "mesh"),
    [
        ((300,), (300,), 2, (4,)),
        ((30, 22), (30, 22), 3, (2, 2)),
        ((12, 12), (36, 36), 4, (4, 2)),
        ((36, 36, 36), (24, 24, 24), 2, (2, 2)),
    ],
)
def test_kernels_dimensions_and_grid_ratios(lattice, grid, order, mesh):
    def paint_and_read(displacement):
        pos = (_pm.lattice(lattice) * np.divide(grid, lattice)).reshape(displacement.shape) + displacement
        cell, weight = cloud(pos, grid, order)
        density = jnp.zeros(grid).at[cell].add(weight)
        return density, (density[cell] * weight).sum(-1)

    displacement = noise(int(np.prod(lattice)), len(grid))
    run = assert_same(paint_and_read, displacement, mesh=mesh, halo=2)
    assert kinds(run, displacement).count("halo_fold") == 1


@pytest.mark.slow
def test_channels_batches_and_a_flat_grid():
    def simulate(displacement, charge):
        cell, weight = _pm.cic(_pm.lattice(SHAPE) + displacement, SHAPE)
        channels = jnp.zeros((*SHAPE, 2)).at[cell].add(weight[..., None] * charge)
        index = (cell[0] * 16 + cell[1]) * 16 + cell[2]
        flat = jnp.zeros(16**3).at[index].max(weight)
        return channels[cell].sum(-2), flat.reshape(SHAPE), flat[index].sum(-1)

    assert_same(jax.vmap(simulate), noise(2, *SHAPE, 3), noise(2, 2), halo=1)


def test_paints_and_reads_of_one_grid_share_an_exchange():
    def twice(a, b):
        grid = jnp.zeros(SHAPE)
        for d in (a, b):
            cell, weight = _pm.cic(_pm.lattice(SHAPE) + d, SHAPE)
            grid = grid.at[cell].add(weight)
        return [_pm.read(grid, _pm.lattice(SHAPE) + d) for d in (a, b)]

    args = noise(*SHAPE, 3), noise(*SHAPE, 3, seed=1)
    found = kinds(assert_same(twice, *args, halo=2), *args)
    assert (found.count("halo_fold"), found.count("halo_fill")) == (1, 1)


@pytest.mark.parametrize("remainder", ["front", "behind", "python loop"])
def test_chunks_keep_their_locality(remainder):
    size = 1000

    def deposit(grid, pos):
        cell, weight = _pm.cic(pos, SHAPE)
        return grid.at[cell].add(weight), None

    def simulate(displacement):
        pos = _pm.lattice(SHAPE).reshape(-1, 3) + displacement
        if remainder == "python loop":
            grid = jnp.zeros(SHAPE)
            for start in range(0, len(pos), size):
                grid, _ = deposit(grid, pos[start : start + size])
            return jnp.concatenate([_pm.read(grid, pos[i : i + size]) for i in range(0, len(pos), size)])
        rest, most = (pos[:96], pos[96:]) if remainder == "front" else (pos[4000:], pos[:4000])
        grid, _ = jax.lax.scan(deposit, deposit(jnp.zeros(SHAPE), rest)[0], most.reshape(-1, size, 3))
        parts = [_pm.read(grid, rest), jax.lax.map(lambda p: _pm.read(grid, p), most.reshape(-1, size, 3)).ravel()]
        return jnp.concatenate(parts if remainder == "front" else parts[::-1])

    displacement = 0.3 * noise(16**3, 3)
    run = assert_same(simulate, displacement, halo=3)
    assert "scan" not in kinds(run, displacement)
    assert not any(op.kind == "move" and op.traffic for op in planned_ops(run, displacement))
    assert run.profile(displacement).strays == 0


def test_a_scan_that_does_not_go_by_rows_stays_one():
    def running(chunks):
        def step(total, chunk):
            return total * 0.5 + chunk.sum(), (chunk - chunk.mean(), chunk * jnp.arange(len(chunk)) + total)

        return jax.lax.scan(step, 0.0, chunks), jax.lax.map(lambda chunk: chunk * jnp.arange(len(chunk)), chunks)

    assert kinds(assert_same(running, noise(4, 200)), noise(4, 200)).count("scan") == 2


def test_a_map_over_single_particles_is_split():
    run = assert_same(lambda pos: jax.lax.map(lambda p: p / jnp.linalg.norm(p), pos), noise(400, 3), strict=True)
    assert "scan" not in kinds(run, noise(400, 3))


def test_a_clump_in_one_cell_and_positions_that_are_not_numbers():
    pos = np.full((2000, 3), 2.25)
    pos[::7] = 40 * noise(286, 3)
    pos[5, 0], pos[6, 1] = np.nan, 1e30

    def measure(pos):
        grid = _pm.paint(pos, SHAPE)
        return grid, _pm.read(grid, pos)

    assert_same(measure, pos, mesh=(4, 2))


def test_nothing_as_wide_as_the_corners_is_stored():
    def loss(d):
        return (_pm.force(_pm.lattice(SHAPE) + d, SHAPE) ** 2).sum()

    for mesh in (mesh_of(1), mesh_of(2, 2)):
        graph = autopm.parallelize(jax.grad(loss), mesh)._prepare([noise(*SHAPE, 3)], {}).program.graph
        stored = [op for op in graph.ops if op.kind not in ("identity", "halo_fill")]
        assert max(tensor.size for op in stored for tensor in op.outputs if tensor.ndim > 3) == 3 * 16**3


class TestProfile:
    def test_it_counts_what_numpy_counts(self):
        shift = np.random.default_rng(0).integers(-5, 6, SHAPE)
        x, y, z = np.indices(SHAPE)

        def paint_thrice(shift):
            def step(_, grid):
                return grid.at[(x + shift) % 16, y, z].add(1.0)

            return jax.lax.fori_loop(0, 3, step, jnp.zeros(SHAPE))

        slabs = jax.NamedSharding(mesh_of(4), P("x"))
        profile = autopm.parallelize(paint_thrice, slabs, halo=2).profile(shift)
        within = x % 4 + shift
        strayed = (within < -2) | (within >= 6)
        server = np.where(strayed, (x + shift) % 16, x) // 4
        (site,) = profile.sites
        assert (profile.strays, profile.halo, site.kind) == (3 * strayed.sum(), 5, "paint")
        assert site.load == tuple(3 * np.bincount(server.ravel()))
        assert f"test_particles.py:{site.source.line}" in str(profile)
        assert profile.seconds > 0
        assert autopm.parallelize(paint_thrice, slabs, halo=5).profile(shift).strays == 0
        assert autopm.parallelize(paint_thrice, slabs, halo=4).profile(shift).strays > 0

    def test_an_ordinary_call_pays_nothing(self):
        run = autopm.parallelize(lambda d: d + _pm.paint(d, SHAPE)[..., None], mesh_of(2), donate_argnums=0)
        displacement = jnp.asarray(noise(*SHAPE, 3))
        run.profile(displacement)
        assert not displacement.is_deleted()
        assert "callback" not in run.lower(displacement).as_text()


@pytest.mark.parametrize("is_native", [True, False])
def test_both_ways_to_rank_messages(is_native):
    owners = np.random.default_rng(0).choice([0, 1, 3, 5, 5], 200).astype(np.int32)
    ranks = CountingSort(counting.rank_by_owner(200, 5)) if is_native else ranks_by_sorting
    found, crowd = jax.jit(lambda x: when_compiled(ranks(x, 5)))(jax.device_put(owners, jax.devices("cpu")[0]))
    np.testing.assert_array_equal(found, [(owners[:i] == owner).sum() for i, owner in enumerate(owners)])
    assert crowd == np.bincount(owners)[:5].max()


@pytest.mark.parametrize(("rows", "dtype"), [(5, np.uint8), (381, np.uint8), (64, np.uint16)])
@pytest.mark.parametrize("is_native", [True, False])
def test_both_ways_to_list_strays(is_native, rows, dtype):
    program = counting.list_by_destination(rows, np.dtype(dtype), 4, np.dtype(np.int32))
    listed = CountingSort(program) if is_native else listed_by_sorting
    run = jax.jit(lambda x: when_compiled(listed(x, 4, np.dtype(np.int32))))
    for given in np.random.default_rng(0).choice([0, 0, 0, 1, 2, 4], rows), np.zeros(rows):
        order, starts = jax.device_get(run(jax.device_put(given.astype(dtype), jax.devices("cpu")[0])))
        assert starts[0] == 0
        for kind, (start, stop) in enumerate(itertools.pairwise(starts), 1):
            np.testing.assert_array_equal(order[start:stop], np.flatnonzero(given == kind))


def test_the_program_for_accelerators_gives_the_same(monkeypatch):
    monkeypatch.setattr("autopm.settings.Settings.platform", "rocm")
    assert_same(lambda d: _pm.force(_pm.lattice(SHAPE) + d, SHAPE), 3 * noise(*SHAPE, 3), halo=1)


def test_remainders_in_a_region_are_exact():
    values = np.resize([-16.0, -0.0, 0.0, 16.0, -17.25, 1e30, -1e-300, np.inf, np.nan, 15.999, 2.0**60], 4096)

    def read(grid, x, whole):
        cell = (jnp.where(whole < 0, whole + 4, whole) % 16, (whole.astype(jnp.int16) % 7), whole % -5)
        return [jax.lax.rem(x, by) * grid[cell] for by in (16.0, 1.0, 3.0)]

    args = 1 + np.arange(16.0**3).reshape(SHAPE), values, np.arange(-2048, 2048)
    for got, want in jax.device_get(list(zip(autopm.parallelize(read, mesh_of(2))(*args), jax.jit(read)(*args)))):
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize(("n", "loops"), [(32, False), (36, True)])
def test_a_default_halo_that_nearly_covers_the_grid_leaves_no_strays_to_look_for(n, loops):
    run = autopm.parallelize(lambda d: _pm.paint(_pm.lattice((n, n, n)) + d, (n, n, n)), mesh_of(4))
    assert ("stablehlo.while" in run.lower(jax.ShapeDtypeStruct((n, n, n, 3), float)).as_text()) == loops


def test_setting_bins_keeps_the_sign_of_each_zero():
    def filled(bins, index, weights):
        return bins.at[index].set(weights)

    index = np.arange(4096) % 6
    bins, weights = -np.zeros(8), np.array([-0.0, 0.0, 1.5, -0.0, 0.0, -2])[index]
    bins[[3, 7]], weights[4], weights[10] = 0, 1, -1
    got = np.asarray(autopm.parallelize(filled, mesh_of(2, 2))(bins, index, weights))
    assert got.tobytes() == np.asarray(jax.jit(filled)(bins, index, weights)).tobytes()
    assert np.signbit(got.real[[0, 1, 6, 7]]).tolist() == [True, False, True, False]


def test_a_histogram_counts_its_old_contents_once():
    def binned(bins, index):
        return bins.at[index].add(1.0), bins.at[index].max(index - 2.5)

    args = np.arange(8.0) - 3, np.arange(4096) % 6
    run = autopm.parallelize(binned, mesh_of(2, 2))
    assert "count_once" in kinds(run, *args)
    for got, want in zip(run(*args), jax.jit(binned)(*args)):
        np.testing.assert_array_equal(got, want)
