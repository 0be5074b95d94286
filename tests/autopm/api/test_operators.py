"""Users' operators give the one-device answer without a gather, and misfits are refused early."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import PartitionSpec as P

import autopm
from autopm.frontend.registry import RULES
from tests.autopm.api.test_callbacks import fails, like
from tests.helpers import assert_close, assert_same, collectives, mesh_of, noise, opaque, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*devices each hold the same")
PENCIL = P("x", "y", None)


def any_layout(spec):
    return spec, spec


def shifted(x, step, dim, periodic):
    if periodic:
        return jnp.roll(x, step, dim)
    return lax.pad(x, np.zeros((), x.dtype), [(step, -step, 0) if d == dim else (0, 0, 0) for d in range(3)])


def stencil(periodic=True, reach=1, kind="def_sharded", **options):
    """A lopsided stencil with a corner, and its transpose, which folds. They are each other's derivative."""

    def apply(x, sign):
        corner = shifted(shifted(x, sign * reach, 0, periodic), -sign, 1, periodic)
        return x + 2 * corner + 3 * shifted(x, sign, 2, periodic)

    read, spread = autopm.Operator(lambda x: apply(x, 1)), autopm.Operator(lambda x: apply(x, -1))
    options = {"derive": any_layout, "periodic": periodic, **options}
    xp = jnp if kind == "def_sharded" else np

    @getattr(read, kind)(halo=(reach, 1, 1), **options)
    def _(block, x):
        return x[reach:-reach, 1:-1, 1:-1] + 2 * x[: -2 * reach, 2:, 1:-1] + 3 * x[reach:-reach, 1:-1, :-2]

    @getattr(spread, kind)(fold=(reach, 1, 1), **options)
    def _(block, x):
        corner = xp.pad(x, [(0, 2 * reach), (2, 0), (1, 1)])
        return (
            xp.pad(x, [(reach, reach), (1, 1), (1, 1)])
            + 2 * corner
            + 3 * xp.pad(x, [(reach, reach), (1, 1), (0, 2)])
        )

    return read, spread


def kinds(run, *args):
    return [op.kind for op in planned_ops(run, *args) if op.kind.endswith(("operator", "global"))]


@pytest.mark.parametrize("kind", ["def_sharded", "def_callback"])
@pytest.mark.parametrize(
    ("mesh", "shape", "periodic", "reach"),
    [
        ((2, 3), (7, 8, 5), True, 1),
        ((4, 2), (5, 7, 6), False, 3),
        ((8,), (9, 6, 6), True, 4),
        ((1, 1), (6, 6, 6), True, 1),
    ],
)
def test_halos_are_filled_and_folded(kind, mesh, shape, periodic, reach):
    options = {"uneven": True} if kind == "def_sharded" else {}
    if len(mesh) == 2:
        options |= {"derive": None, "in_specs": PENCIL, "out_specs": [0, 1, -1]}
    read, spread = stencil(periodic, reach, kind, **options)
    x = noise(*shape)
    run = assert_same(lambda x: (read(x + 1), spread(x + 1)), x, mesh=mesh)
    assert len(kinds(run, x)) == 2


def test_derived_specs_follow_the_operand_and_the_plan_counts_the_halo():
    read, _ = stencil()
    x = noise(8, 8, 8)
    run = assert_same(lambda x: read(autopm.shard_tensor(x, P(None, "y", "x"))).sum(), x)
    (op,) = (op for op in planned_ops(run, x) if op.kind == "sharded_operator")
    assert op.output.layout.dims_mapping == [-1, 1, 0]
    halo_ops = [each for each in planned_ops(run, x) if each.kind in ("sharded_operator", "halo_fill")]
    assert sum(sent.size for each in halo_ops for sent in each.traffic) == 8 * 2 * (10 * 4 + 10 * 6)
    assert set(collectives(run, x)) == {"collective-permute", "all-reduce"}


def test_offset_extent_scalars_and_keywords():
    @autopm.Operator
    def ramp(x, slope, *, dim):
        return {"ramp": x + slope * lax.broadcasted_iota(x.dtype, x.shape, dim), "size": jnp.int32(x.size)}

    @ramp.def_sharded(in_specs=[PENCIL, None], out_specs=[PENCIL, None], uneven=True)
    def _(block, x, slope, *, dim):
        assert (block.shape, block.local_shape, block.results[1].shape) == ((7, 5, 6), (4, 2, 6), ())
        index = (lax.broadcasted_iota(np.int32, x.shape, dim) + block.offset[dim]).astype(x.dtype)
        return x + slope * index, lax.psum(jnp.int32(block.extent[0] * block.extent[1] * 6), block.axis_names)

    assert_same(lambda x: ramp(x, 0.5, dim=1), noise(7, 5, 6, dtype="f4"), mesh=(2, 4))


@pytest.mark.parametrize("derived", [False, True])
def test_prolog_and_epilog(derived):
    spread = autopm.Operator(lambda x: (x - x.mean(), ((x - x.mean()) ** 2).sum()))
    specs = {"derive": lambda s: ([s, None], [s, s])} if derived else {"in_specs": [PENCIL, None]}
    specs |= {} if derived else {"out_specs": [PENCIL, PENCIL]}

    @spread.def_sharded(**specs, prolog=lambda x: (x, x.mean()), epilog=lambda x, sums: (x, sums.sum()))
    def _(block, x, mean):
        return x - mean, ((x - mean) ** 2).sum(keepdims=True)

    x = noise(8, 12, 6)
    assert kinds(assert_same(spread, x, mesh=(2, 4)), x) == ["sharded_operator"]


def test_own_derivative_is_distributed_too():
    read, spread = stencil(kind="def_callback")
    read.defvjp(lambda x: (read(x), None), lambda _, g: (spread(g),))

    def loss(x):
        return jnp.sin(read(x)).sum()

    x, plain = noise(8, 8, 8), stencil()[0].__wrapped__
    want = jax.grad(lambda x: jnp.sin(plain(x)).sum())(x)
    assert kinds(assert_same(jax.grad(loss), x), x) == ["host_operator"] * 2
    assert_close(jax.grad(autopm.parallelize(loss, mesh_of(2, 2)))(x), want)
    assert_close(jax.grad(loss)(x), want)


@pytest.mark.parametrize("own", [False, True])
def test_derivatives_fall_back_to_the_one_device_form(own):
    read, _ = stencil()
    if own:
        read.defjvp(lambda primals, tangents: (read(*primals), read(*tangents)))
    x = noise(8, 8, 8)
    want = jax.grad(lambda x: jnp.sin(read.__wrapped__(x)).sum())(x)
    assert_close(autopm.parallelize(jax.grad(lambda x: jnp.sin(read(x)).sum()), mesh_of(2, 2))(x), want)
    run = assert_same(lambda x: jax.jvp(read, [x], [x * x]), x)
    assert len(kinds(run, x)) == 1 + own


def test_a_print_in_the_one_device_form_does_not_stop_a_derivative():
    loud = autopm.Operator(lambda x: jax.debug.print("sin") or jnp.sin(x))
    loud.def_sharded(derive=any_layout)(lambda _, x: jnp.sin(x))
    x = noise(8, 8)
    assert_close(jax.grad(autopm.parallelize(lambda x: (loud(x) ** 2).sum(), mesh_of(2, 2)))(x), np.sin(2 * x))


def test_vmap():
    read, _ = stencil()
    x = noise(2, 8, 3, 8, 8)
    twice = jax.vmap(jax.vmap(read, 1))
    assert_close(twice(x), jax.vmap(jax.vmap(read.__wrapped__, 1))(x))
    assert kinds(assert_same(twice, x), x) == ["sharded_operator"]
    assert_close(jax.vmap(autopm.parallelize(read, mesh_of(2, 2)))(x[:, :, 0]), twice(x)[:, 0])
    # Members this small are not worth splitting, and the batch is split instead.
    tiny = noise(512, 2, 2, 2)
    assert kinds(assert_same(jax.vmap(read), tiny), tiny) == []


def test_a_callback_is_told_its_slice_once_for_each_block():
    saved, seen = np.zeros((7, 6, 5)), []
    save = autopm.Operator(lambda x: io_callback(lambda x: np.copyto(saved, x), None, x))

    @save.def_callback(in_specs=P("y"))
    def _(block, x):
        saved[block.slices] = x
        seen.append((block.slices[0].start, block.slices[0].stop, block.sharding.spec))

    x = noise(7, 6, 5)
    autopm.parallelize(lambda x: save(2 * x), mesh_of(2, 4))(x)
    jax.effects_barrier()
    assert_close(saved, 2 * x)
    assert sorted(seen, key=lambda each: each[0]) == [(i, min(i + 2, 7), P("y")) for i in (0, 2, 4, 6)]


def test_a_callback_that_fails_on_one_block_hangs_nothing():
    root = autopm.Operator(jnp.sqrt)

    @root.def_callback(derive=any_layout)
    def _(block, x):
        if (x < 0).any():
            raise ArithmeticError("negative density")
        return np.sqrt(x)

    x = np.ones((8, 8, 8))
    x[-1, -1, -1] = -1
    with fails(r"test_operators.py:\d+: sqrt failed with ArithmeticError: negative density"):
        jax.block_until_ready(autopm.parallelize(lambda x: jnp.fft.fftn(root(x)), mesh_of(2, 4))(x))


def rolled():
    roll = autopm.Operator(lambda x: jnp.roll(x, x.shape[0] // 2, 0))

    @roll.def_global(in_specs=PENCIL, out_specs=PENCIL)
    def _(mesh, x):
        swap = jax.shard_map(
            lambda x: lax.ppermute(x, "x", [(0, 1), (1, 0)]), mesh=mesh, in_specs=PENCIL, out_specs=PENCIL
        )
        return swap(x)

    return roll


def test_global_in_loops_and_branches_with_any_layout_crossing():
    roll, log = rolled(), []

    def fn(x, odd, key):
        spectrum = jnp.fft.rfftn(odd)

        def step(state, i):
            x, flat, key = state
            x = lax.cond(i % 2 == 0, roll, jnp.sin, x)
            jax.debug.callback(lambda i: log.append(int(i)), i, ordered=True)
            key, draw = jax.random.split(key)
            return (x + jax.random.uniform(draw, x.shape), flat + x.ravel(), key), spectrum * x.sum()

        (x, flat, _), spectra = lax.scan(step, (x, jnp.zeros(x.size), key), jnp.arange(3))
        x = lax.while_loop(lambda x: roll(x).max() < 20, lambda x: roll(x) * 2, x)
        return x, flat, jnp.fft.irfftn(spectra.sum(0))

    assert_same(fn, noise(8, 8, 8), noise(7, 5, 9), jax.random.key(0), mesh=(2, 4))
    assert log == [0, 1, 2] * 2


def test_global_gathers_nothing():
    roll, x = rolled(), noise(8, 8, 8)
    run = assert_same(lambda x: lax.scan(lambda x, _: (jnp.sin(roll(x)), x), x, length=3), x)
    assert collectives(run, x) == ["collective-permute"]


def test_a_rule_for_a_primitive(request):
    power = opaque("test_power", lambda x, n: x**n)
    x = noise(8, 8, 8)
    with pytest.warns(autopm.ReplicationWarning):
        assert_same(lambda x: power.bind(x, n=3), x)
    request.addfinalizer(lambda: RULES.pop(power.name))
    autopm.Operator(power).def_sharded(derive=any_layout)(lambda block, x, n: power.bind(x, n=n))
    assert collectives(assert_same(lambda x: power.bind(x, n=3), x), x) == []


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_custom_partitioning_just_works(is_opaque, nested):
    cube = opaque("test_cube", lambda x: x**3).bind if is_opaque else lambda x: x**3
    fn = custom_partitioning(lambda x: cube(x))
    fn.def_partition(
        lambda mesh, args, result: (mesh, cube, result.sharding, (args[0].sharding,)), sharding_rule="... -> ..."
    )
    x = noise(8, 8, 8)
    run = autopm.parallelize(lambda x: fn(x + 1) * 2, mesh_of(2, 2))
    assert_close((jax.jit(run) if nested else run)(x), (x + 1) ** 3 * 2)
    assert (kinds(run, x), collectives(run, x)) == (["global"] * is_opaque, [])


def same(_, x):
    return x


PINNED = {"in_specs": PENCIL, "out_specs": PENCIL}


@pytest.mark.parametrize(
    ("kind", "options", "fn", "code", "text"),
    [
        ("def_sharded", PINNED, lambda x: x, "operator-arity", "takes a Block first"),
        ("def_global", {}, lambda x: x, "operator-arity", "takes the mesh first"),
        ("def_sharded", PINNED | {"prolog": lambda: 0}, same, "operator-arity", "The prolog"),
        ("def_sharded", PINNED | {"in_specs": [PENCIL, PENCIL]}, same, "spec-count", "1 operands, but 2 specs"),
        ("def_callback", {"derive": lambda spec: spec}, same, "spec-count", "Return (in_specs, out_specs)"),
        ("def_callback", PINNED | {"out_specs": ["x", "Y", None]}, same, "unknown-axis", "result 0 of operator"),
        ("def_sharded", PINNED | {"halo": 1}, same, "operator-result", "has to return float64[4, 3, 5]"),
        ("def_sharded", PINNED, lambda _, x: (x, x), "operator-result", "float64[4, 3, 5], float64[4, 3, 5]"),
        ("def_sharded", PINNED | {"epilog": jnp.sum}, same, "operator-result", "The epilog"),
        ("def_global", {}, lambda _, x: x.astype("f4"), "operator-result", "returns float32[8, 6, 5]"),
        ("def_sharded", PINNED | {"halo": (1, 1)}, same, "operator-halo", "one for each dimension"),
        ("def_sharded", PINNED | {"fold": {1: 2}}, same, "operator-halo", "result 1"),
        ("def_sharded", PINNED | {"in_specs": [0, -1, 1]}, same, "operator-uneven", "uneven=True"),
        ("def_global", {"out_specs": [0, -1, 1]}, same, "operator-uneven", "does not divide result 0"),
        ("def_sharded", {"derive": lambda s: (s, s) if s[2] else None}, same, "operator-uneven", "(8, 6, 5)"),
        ("def_sharded", {"derive": lambda _: None}, same, "operator-layout", "refuses every layout"),
    ],
)
def test_misfits_are_refused_while_planning(kind, options, fn, code, text):
    op = autopm.Operator(jnp.sin)
    getattr(op, kind)(**options)(fn)

    def program(x):
        return op(x)

    with pytest.raises(autopm.AnnotationError) as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        autopm.parallelize(program, autopm.ProcessMesh((2, 2))).lower(like(noise(8, 6, 5)))
    (finding,) = caught.value.findings
    assert (finding.code, finding.source.line) == (code, program.__code__.co_firstlineno + 1)
    assert text in str(finding)


def test_bad_declarations_and_calls():
    read, _ = stencil()
    with pytest.raises(TypeError, match="a function or a JAX primitive"):
        autopm.Operator(3)
    with pytest.raises(ValueError, match="has a rule for sin already"):
        autopm.Operator(lax.sin_p)
    with pytest.raises(ValueError, match="either in_specs and out_specs, or derive"):
        read.def_sharded()
    for halo in (-1, 1.5, "1", 10**9, {"x": 1}):
        with pytest.raises(ValueError, match="halo is a number of cells"):
            read.def_sharded(derive=any_layout, halo=halo)
    with pytest.raises(TypeError, match=r"Argument 0 of operator .* is a tuple"):
        jax.jit(lambda x: read((x, x)))(1.0)
    scale = autopm.Operator(lambda x, by: x * by)
    scale.def_global()(lambda _, x, by: x * by)
    with pytest.raises(TypeError, match="Pass it as a positional argument"):
        jax.jit(lambda x: scale(x, by=x))(1.0)
