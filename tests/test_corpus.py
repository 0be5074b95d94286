"""Whole programs: the one-device answer, in 1/P of the memory."""

import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import pytest

import autopm
from bench.corpus import chunked, force
from bench.hlo import peak_bytes
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary", "ignore:.*pkg_resources")
slow = pytest.mark.slow
SLOW_PEERS = ("exponax_ks", "jaxpm_diffrax_rel", "jaxpm_grad_abs", "jaxpm_lpt", "jaxpm_scan_abs")
CORPUS = ["catalogue", "chunked", "force", "inference", "lightcone", "nbody", "runaway", "stencils", "waves"]
PEERS = [
    "exponax_ks",
    "jaxpm_diffrax_rel",
    "jaxpm_grad_abs",
    "jaxpm_lpt",
    "jaxpm_pk",
    "jaxpm_scan_abs",
    "jaxpm_scan_rel",
]
# The package that a peer needs, by the first word of its name.
PACKAGES = {"exponax": "exponax", "jaxpm": "jaxpm", "jaxmd": "jax_md", "jaxsph": "jax_sph", "jraph": "jraph"}


def program(name):
    package = PACKAGES.get(name.partition("_")[0])
    if package and not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    return importlib.import_module(f"bench.{'peers' if package else 'corpus'}.{name}").build


def abstract(build, n):
    functions = []

    def arguments():
        fn, args = build(n)
        functions.append(fn)
        return args

    args = jax.eval_shape(arguments)
    return functions[0], args


@pytest.mark.parametrize(
    ("name", "n", "mesh", "halo"),
    [
        ("force", 16, (2, 2), "auto"),
        ("runaway", 18, (4, 2), 1),
        ("nbody", 16, (2, 4), "auto"),
        ("stencils", 18, (4, 2), "auto"),
        ("waves", 16, (2, 2), "auto"),
        ("force", 16, (1, 1), "auto"),
        pytest.param("runaway", 18, (5,), 2, marks=slow),
        pytest.param("runaway", 16, (2, 2, 2), (0, 1, 2), marks=slow),
        ("catalogue", 18, (4, 2), "auto"),
        ("chunked", 18, (4, 2), "auto"),
        pytest.param("inference", 18, (5,), "auto", marks=slow),
        pytest.param("lightcone", 16, (2, 2), 2, marks=slow),
        *(pytest.param(name, 16, (2, 2), "auto", marks=[slow] * (name in SLOW_PEERS)) for name in PEERS),
    ],
)
def test_same_answer(name, n, mesh, halo):
    fn, args = program(name)(n)
    assert_same(fn, *args, mesh=mesh, halo=halo, strict=True)


@pytest.mark.parametrize(
    ("name", "n", "mesh"),
    [
        *((name, 8, (1, 1)) for name in ("pairs", "ranges", "verlet", "haloes")),
        ("pairs", 8, (2, 2)),
        ("zoom", 8, (4,)),
        *(pytest.param(name, 10, (3,), marks=slow) for name in ("pairs", "ranges", "verlet", "haloes", "plasma")),
        *(pytest.param(name, 8, (4, 2), marks=slow) for name in ("ranges", "verlet", "haloes", "plasma")),
        *(
            pytest.param(name, 10, mesh, marks=slow)
            for name in ("jaxmd_dense", "jaxmd_sparse", "jaxmd_ordered", "jaxsph_vortex", "jraph_gradient")
            for mesh in ((1, 1), (2, 1))
        ),
    ],
)
def test_particles_with_neighbours_or_in_no_order_give_the_same_answer(name, n, mesh):
    fn, args = program(name)(n)
    assert_same(fn, *args, mesh=mesh)


@pytest.mark.parametrize(
    ("name", "n", "mesh"), [("multigrid", 8, (2, 1)), pytest.param("fluid", 9, (2, 2), marks=slow)]
)
def test_a_chain_of_stencils_gives_the_same_answer(name, n, mesh):
    fn, args = program(name)(n)
    with jax.disable_jit():  # under jit, XLA recomputes a chain of stencils exponentially
        want = fn(*args)
    assert_close(autopm.parallelize(fn, mesh_of(*mesh))(*args), want)


@pytest.mark.parametrize(
    "name",
    [
        *CORPUS,
        *(
            pytest.param(name, marks=[slow] * (name in SLOW_PEERS))
            for name in PEERS
            if name not in ("exponax_ks", "jaxpm_pk")
        ),
    ],
)
def test_no_device_holds_a_grid(name):
    fn, args = abstract(program(name), 128)
    run = autopm.parallelize(fn, autopm.ProcessMesh((16, 16)), halo=4, strict=True)
    largest = max(tensor.layout.local_size for op in planned_ops(run, *args) for tensor in op.outputs)
    assert largest < 128**3 / 2


@pytest.mark.parametrize("name", ["force", "nbody"])
@pytest.mark.slow
def test_on_a_thousand_devices_transposes_stay_within_rows_and_columns(name):
    fn, args = abstract(program(name), 1024)
    text = autopm.parallelize(fn, autopm.ProcessMesh((32, 32)), halo=8).lower(*args).as_text()
    assert set(re.findall(r"all_to_all.*?split_count = (\d+)", text)) == {"32"}


def loss_of(fn):
    return lambda *args: sum(jnp.sin(leaf).mean() for leaf in jax.tree.leaves(fn(*args)))


@slow
@pytest.mark.parametrize(("name", "argnums"), [("nbody", 1), ("jaxpm_scan_rel", (0, 1))])
def test_a_gradient_taken_outside_equals_one_device(name, argnums):
    fn, args = program(name)(16)
    run = autopm.parallelize(fn, mesh_of(2, 2), strict=True)
    assert_close(jax.grad(loss_of(run), argnums)(*args), jax.jit(jax.grad(loss_of(fn), argnums))(*args))


@slow
@pytest.mark.parametrize(("name", "argnums"), [("nbody", 1), ("jaxpm_scan_rel", (0, 1))])
def test_a_gradient_taken_outside_needs_the_memory_of_one_taken_inside(name, argnums):
    with jax.enable_x64(False):
        fn, args = abstract(program(name), 128)
        outside = jax.jit(jax.grad(loss_of(autopm.parallelize(fn, mesh_of(2, 2))), argnums))
        inside = autopm.parallelize(jax.grad(loss_of(fn), argnums), mesh_of(2, 2))
        sizes = [peak_bytes(each.lower(*args).compile()) for each in (outside, inside)]
    print(f"{name}: {sizes[0] / sizes[1]:.2f} times {sizes[1] / 2**20:.0f} MiB")
    assert sizes[0] < 1.3 * sizes[1]


def test_force_has_no_gather_and_reduces_only_counts():
    fn, args = force.build(32)
    run = autopm.parallelize(fn, mesh_of(2, 2), halo=2)
    assert "all-gather" not in collectives(run, *args)
    text = run.lower(*args).compile().as_text()
    assert all(" s32[] " in line for line in text.splitlines() if " all-reduce(" in line)


@pytest.mark.parametrize("build", [force.build, pytest.param(chunked.build, marks=slow)])
@pytest.mark.slow
def test_no_strays_at_the_default_halo(build):
    fn, args = build(48)
    profile = autopm.parallelize(fn, mesh_of(4)).profile(*args)
    assert profile.strays == 0
    assert all(0 < max(site.reach) <= max(site.width) for site in profile.sites)


@pytest.mark.slow
def test_jaxpm_in_eight_chunks_has_the_exchanges_of_one():
    def exchanges(n):
        fn, args = abstract(program("jaxpm_scan_rel"), n)
        ops = planned_ops(autopm.parallelize(fn, autopm.ProcessMesh((4, 4)), halo=8), *args)
        assert not any(op.kind == "move" and op.traffic for op in ops)
        return [(op.kind, op.halo.widths) for op in ops if op.kind.startswith("halo")]

    with jax.enable_x64(False):
        assert exchanges(512) == exchanges(256) != []


@pytest.mark.parametrize("mesh", [(2, 2), (3,)])
def test_jaxpm_fft_on_an_oblong_grid(mesh):
    distributed = pytest.importorskip("jaxpm.distributed")

    def there_and_back(x):
        modes = distributed.fft3d(x)
        return modes, distributed.ifft3d(modes * jnp.arange(math.prod(x.shape)).reshape(modes.shape))

    assert_same(there_and_back, noise(12, 6, 10), mesh=mesh)
