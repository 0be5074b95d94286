import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.numpy import fft

import autopm
from autopm.backend import half_length, slabs
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary")


def passes(run, *args):
    return [op for op in planned_ops(run, *args) if op.kind == "fft"]


@pytest.mark.parametrize("mesh", [(4, 2), (3,), pytest.param((2, 2, 2), marks=pytest.mark.slow)])
def test_every_kind_over_any_axes(mesh):
    def transforms(x, z):
        return (
            [fft.fftn(z, axes=axes) for axes in ((0,), (2, 0), (0, 1, 2))],
            [fft.irfftn(z, axes=axes) for axes in ((1,), (2, 0), (0, 1, 2))],
            [fft.rfftn(x, axes=axes) for axes in ((1, 2, 3), (3, 1), (0, 1, 2, 3))],
            fft.irfftn(z, (10, 9, 13)),
            fft.ifftn(z, (12, 5, 7), norm="ortho"),
        )

    assert_same(
        transforms, noise(2, 12, 9, 7), noise(10, 9, 7) + 1j * noise(10, 9, 7, seed=1), mesh=mesh, strict=True
    )


def test_an_fft_along_whole_rows_has_no_collective():
    run = assert_same(fft.fft, noise(8, 16), mesh=(4,))
    assert collectives(run, noise(8, 16)) == []


def test_padding_never_counts():
    def total(x):
        modes = fft.rfftn(x)
        return modes, (abs(modes) + 1).sum()

    modes, found = autopm.parallelize(total, jax.NamedSharding(mesh_of(2, 4), P("x", "y")))(np.ones((16, 16, 16)))
    assert (modes.shape, found) == ((16, 16, 9), 6400)


def test_the_gradient_of_the_power_is_real():
    def power(x):
        return (abs(fft.fftn(x)) ** 2).sum()

    x = noise(8, 8, 8)
    assert_close(autopm.parallelize(jax.grad(power), mesh_of(2, 2))(x), 1024 * x)
    assert_close(jax.grad(autopm.parallelize(power, mesh_of(2, 2)))(x), 1024 * x)


def test_k_space_stays_transposed():
    x = noise(16, 16, 16)
    run = autopm.parallelize(
        lambda x: fft.irfftn(fft.rfftn(x) ** 2), jax.NamedSharding(mesh_of(2, 2), P("x", "y"))
    )
    assert collectives(run, x) == ["all-to-all"] * 4


@pytest.mark.parametrize("mesh", [(1,), (2,), (8, 8)])
def test_no_local_fft_of_two_to_the_31_elements(mesh):
    modes = jax.ShapeDtypeStruct((2048, 2048, 1025), np.complex64)
    program = autopm.parallelize(fft.irfftn, autopm.ProcessMesh(mesh))._prepare([modes], {}).program

    def equations(jaxpr):
        for each in jaxpr.eqns:
            yield each
            for inner in jax.extend.core.jaxprs_in_params(each.params):
                yield from equations(inner)

    calls = [
        each
        for each in equations(jax.make_jaxpr(program.compiled.emit)(modes).jaxpr)
        if each.primitive.name == "fft"
    ]
    assert max(var.aval.size for each in calls for var in (*each.invars, *each.outvars)) < 2**31
    # Each pass is an inverse of its own, which scales by its own lengths: 2⁻³³ in all, never held in an integer.
    lengths = [op.output.shape[dim] for op, _ in program.graph.walk() if op.kind == "fft" for dim in op.axes]
    assert lengths == [2048] * 3


def test_a_local_fft_in_pieces_gives_the_same(monkeypatch):
    monkeypatch.setattr("autopm.runtime.fft.MAX_LOCAL", 300)
    assert_same(lambda x: (fft.irfftn(fft.rfftn(x) * 1j, x.shape), fft.ifftn(x)), noise(8, 10, 9), mesh=(1,))


class TestSlabs:
    @pytest.fixture(autouse=True)
    def thin_slabs(self, monkeypatch):
        monkeypatch.setattr("autopm.backend.targets.llvm.host.cores", lambda: 1)
        for name, value in {"SLAB_MODES": 150, "MIN_SLABS": 2, "MIN_RUN": 2}.items():
            monkeypatch.setattr(slabs, name, value)

    @staticmethod
    def loops(run, *args):
        return run.lower(*args).as_text().count("stablehlo.while")

    @pytest.mark.parametrize(
        ("mesh", "shape", "kernels"),
        [((2,), (12, 16, 8), "auto"), ((2, 2), (16, 12, 12), "auto"), ((3,), (17, 11, 9), "xla")],
    )
    def test_a_force_with_factors_transposes_and_halos(self, mesh, shape, kernels):
        k = [np.fft.fftfreq(n).astype("f4").reshape([-1] + [1] * (2 - dim)) for dim, n in enumerate(shape)]
        k[2] = k[2][: shape[2] // 2 + 1]

        def force(density, shift):
            k2 = sum(jnp.asarray(each) ** 2 for each in k)
            potential = fft.rfftn(density - 1) * jnp.where(k2 > 0, 1 / k2, 0)
            cell = (jnp.indices(shape) + shift.astype(int)) % np.reshape(shape, (3, 1, 1, 1))
            return [fft.irfftn(1j * each * potential, shape)[tuple(cell)] for each in k], potential.real.sum(0)

        assert_same(force, noise(*shape), 2 * noise(3, *shape, seed=1), mesh=mesh, kernels=kernels)

    @pytest.mark.parametrize("axes", [(1, 2), (2, 1), (0, 2), (0,), (2,), (1, 0, 2)])
    def test_every_kind_over_any_axes(self, axes):
        def fn(x):
            modes = fft.rfftn(x * x[:1, :1], axes=axes)
            return fft.irfftn(modes * 1j, axes=axes), fft.ifftn(abs(fft.fftn(x + 1j, axes=axes)), axes=axes)

        x = noise(14, 10, 12)
        assert self.loops(assert_same(fn, x, mesh=(2,)), x)

    def test_all_to_alls_send_the_loops_own_buffers(self):
        def fn(x):
            return fft.irfftn(fft.rfftn(x) * jnp.arange(9.0), x.shape)

        x = noise(16, 16, 16)
        text = assert_same(fn, x, mesh=(2,)).lower(x).compile().as_text()
        sent = re.findall(r" all-to-all\(%([a-z-]+)[.\d]*, %([a-z-]+)", text)
        assert sent == [("get-tuple-element",) * 2] * 2


class TestHalfLength:
    @pytest.fixture(autouse=True)
    def at_any_size(self, monkeypatch):
        monkeypatch.setattr("autopm.backend.targets.llvm.host.cores", lambda: 64)
        monkeypatch.setattr(half_length, "MIN_POINTS", 1)
        monkeypatch.setattr(half_length, "LENGTHS", range(2, 64, 2))

    @staticmethod
    def kinds(run, *args):
        return set(re.findall(r"stablehlo.fft .*type = +(\w+)", run.lower(*args).as_text()))

    @staticmethod
    def modes(*shape):
        """These are the modes of no real array: their planes of wavenumber zero and Nyquist are not Hermitian."""
        return noise(*shape) + 1j * noise(*shape, seed=1)

    @pytest.mark.parametrize(
        ("shape", "rank", "mesh"),
        [((6, 8, 5), 3, (1,)), ((5, 7, 4), 3, (1,)), ((1, 3, 2), 3, (1,)), ((8, 5, 8), 2, (4,))],
    )
    def test_any_modes_give_the_same_points(self, shape, rank, mesh):
        z = self.modes(*shape)
        run = assert_same(lambda z: fft.irfftn(z, axes=range(3 - rank, 3)), z, mesh=mesh)
        assert self.kinds(run, z) == {"IFFT"}

    def test_the_last_pass_of_a_distributed_transform(self):
        x, table = noise(8, 5, 8), self.modes(8, 5, 5)
        mesh = jax.NamedSharding(mesh_of(2), P("x"))
        run = autopm.parallelize(lambda x: fft.irfftn(fft.rfftn(x) * table), mesh)
        assert_close(run(x), np.fft.irfftn(np.fft.rfftn(x) * table))
        assert "IRFFT" not in self.kinds(run, x)

    def test_single_precision(self):
        z = self.modes(6, 5, 8).astype("complex64")
        assert self.kinds(assert_same(fft.irfftn, z, mesh=(1,)), z) == {"IFFT"}

    def test_an_odd_length_is_left_to_xla(self):
        z = self.modes(4, 6, 5)
        assert self.kinds(assert_same(lambda z: fft.irfftn(z, (4, 6, 9)), z, mesh=(1,)), z) == {"IRFFT"}

    @pytest.mark.parametrize("at", [(0, 0), (0, 4), (1, 2), (3, 0)])
    @pytest.mark.parametrize("bad", [complex(np.nan, 0), complex(1, np.nan), complex(1, np.inf)])
    def test_a_mode_that_is_not_finite_spoils_only_its_own_transform(self, at, bad):
        z = self.modes(3, 6, 5)
        z[(1, *at)] = bad
        found, expected = autopm.parallelize(fft.irfft2, mesh_of(1))(z), jax.jit(fft.irfft2)(z)
        assert_close(found[::2], expected[::2])
        assert np.isfinite(found[1]).all() == np.isfinite(expected[1]).all()

    @pytest.mark.parametrize("kernels", ["auto", "xla"])
    @pytest.mark.parametrize(
        "use",
        [
            lambda grid, cell: grid[cell],
            lambda grid, cell: (grid[cell], grid),
            lambda grid, cell: (grid[cell], grid.sum(0)),
            lambda grid, cell: grid.at[cell].add(1),
            lambda grid, cell: grid.at[cell].add(grid[cell]),
            lambda grid, cell: 0 * grid[cell] + grid,
            lambda grid, cell: sum(jnp.roll(grid, shift, dim) for shift in (1, -1) for dim in range(3)) - 6 * grid,
            lambda grid, cell: jax.lax.fori_loop(0, 2, lambda _, x: x + grid[cell], 0 * cell[0].astype(float)),
        ],
        ids=["read", "returned", "summed", "painted", "read and painted", "rows", "stencil", "captured"],
    )
    def test_each_kind_of_reader_sees_the_real_array(self, use, kernels):
        shape = (6, 8, 16)

        def fn(z, shift):
            cell = (jnp.indices(shape) + shift.astype(int)) % np.reshape(shape, (3, 1, 1, 1))
            return use(fft.irfftn(z), tuple(cell))

        assert_same(fn, self.modes(6, 8, 9), 2 * noise(3, *shape, seed=2), mesh=(1,), kernels=kernels)

    def test_a_force_reads_the_complex_results_and_has_the_same_gradient(self):
        shape = (8, 8, 16)
        k = np.meshgrid(np.fft.fftfreq(8), np.fft.fftfreq(8), np.fft.rfftfreq(16), indexing="ij", sparse=True)

        def force(density, shift):
            potential = fft.rfftn(density) / (1 + sum(each**2 for each in k))
            cell = (jnp.indices(shape) + shift.astype(int)) % np.reshape(shape, (3, 1, 1, 1))
            return jnp.stack([fft.irfftn(1j * each * potential)[tuple(cell)] for each in k], -1)

        args = noise(*shape), 2 * noise(3, *shape, seed=1)
        text = assert_same(force, *args, mesh=(1,)).lower(*args).compile().as_text()
        assert [line.count("%fft") for line in text.splitlines() if " custom-call(" in line] == [3]
        assert_same(jax.grad(lambda *args: (force(*args) ** 2).sum()), *args, mesh=(1,))


class TestComplexFftsOfRealData:
    @pytest.mark.parametrize("shape", [(8, 10, 12), (9, 8, 7)])
    def test_they_become_real_ones_whatever_the_kernel(self, shape):
        table = noise(*shape, seed=2) + 1j * noise(*shape, seed=3)

        def filtered(x, y, line):
            kernel = (1j * jnp.fft.fftfreq(shape[0]))[:, None, None] + line[:, None] * jnp.arange(shape[2])
            modes = kernel * fft.fftn(x) + abs(fft.ifftn(y)) * table
            return fft.ifftn(modes).real, fft.ifftn(modes * 2).imag, fft.fftn(modes).real, fft.fftn(modes).imag

        args = noise(*shape), noise(*shape, seed=1), noise(shape[1])
        run = assert_same(filtered, *args)
        assert {op.name for op in passes(run, *args)} == {"rfft", "irfft"}

    def test_complex_data_is_left_alone(self):
        z = noise(8, 8, 8) + 1j * noise(8, 8, 8, seed=1)
        run = assert_same(lambda z: fft.ifftn(fft.fftn(z) ** 2).real, z)
        assert {op.name for op in passes(run, z)} == {"fft", "ifft"}

    def test_the_gradient(self):
        def loss(x):
            return (fft.ifftn(fft.fftn(x) * jnp.exp(1j * jnp.arange(6))).real ** 3).sum()

        assert_same(jax.grad(loss), noise(8, 10, 6))
