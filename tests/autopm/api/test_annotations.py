"""A valid annotation gives the one-device answer, in the layout asked for."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopm
from autopm import shard_op, shard_tensor
from planner.ir.ops import Annotation
from tests.helpers import assert_close, assert_same, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore::autopm.PlanWarning", "error::autopm.ReplicationWarning")
GRID = noise(8, 8, 8)


def annotated(run, *args):
    """The dims-mapping that the plan gives each annotated tensor."""
    ops = [op for op in planned_ops(run, *args) if isinstance(op, Annotation)]
    assert all(op.output.annotated for op in ops)
    return [op.output.layout.dims_mapping for op in ops]


def smooth(x):
    return jnp.fft.irfftn(jnp.fft.rfftn(x) * 0.5, x.shape)


@pytest.mark.parametrize(
    ("spec", "mapping"),
    [
        ([-1, 1, 0], [-1, 1, 0]),
        ((1, -1, 0), [1, -1, 0]),
        (np.array([1, 0, -1]), [1, 0, -1]),
        ([None, "x", "y"], [-1, 0, 1]),
        ([("y", "x"), None, None], [(1, 0), -1, -1]),
        ([-1, -1, (0, 1)], [-1, -1, (0, 1)]),
        (P("y", "x"), [1, 0, -1]),
        (P(), [-1, -1, -1]),
        (["x", -1, None], [0, -1, -1]),
        (NamedSharding(mesh_of(4, 2), P(None, "y", "x")), [-1, 1, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(8, 8, 8), (7, 9, 10)], ids=str)
def test_each_form_of_spec_is_binding(spec, mapping, shape):
    x = noise(*shape)
    run = assert_same(lambda x: shard_tensor(smooth(x), spec).sum(), x, mesh=(4, 2))
    assert annotated(run, x) == [mapping]


def test_none_and_unconstrained_leave_the_choice_to_the_planner():
    assert annotated(assert_same(lambda x: shard_tensor(x, None) * 2, GRID), GRID) == []
    run = assert_same(lambda x: shard_tensor(x * 2, P(P.UNCONSTRAINED, None, "x")) + 1, GRID)
    assert annotated(run, GRID) == [[1, -1, 0]]


def test_annotations_do_nothing_outside_parallelize():
    def marked(x, power):
        x = shard_op(lambda a, p: a**p if a.sum() > -np.inf else a, [[9], None, None], "no", 2)(x, p=power)
        return shard_tensor(x, ["nowhere"], mesh=mesh_of(8)).sum()

    assert shard_tensor(GRID, [0, 1, -1]) is GRID
    x = jnp.asarray(GRID)
    assert_close(marked(x, 2), (x**2).sum())
    assert_close(jax.grad(marked)(x, 2), 2 * x)
    plain, wrapped = (jax.jit(f).lower(x).as_text() for f in (lambda x: x * 2, lambda x: shard_tensor(x, [7]) * 2))
    assert wrapped == plain
    assert_close(jax.vmap(lambda row: shard_tensor(row, [0, 1]))(x), x)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(jax.checkpoint(f)), jax.jit, jax.checkpoint])
def test_annotations_survive_transformations(transform):
    run = assert_same(transform(lambda x: jnp.sin(shard_tensor(x * x, [-1, 1, 0])).sum()), GRID)
    assert {tuple(each) for each in annotated(run, GRID)} == {(-1, 1, 0)}


def test_tangents_and_cotangents_are_annotated_too():
    def fn(x):
        return jnp.sin(shard_tensor(x * x, [-1, 1, 0]))

    for derivative in (lambda x: jax.jvp(fn, (x,), (x + 1,))[1], jax.grad(lambda x: fn(x).sum())):
        assert annotated(assert_same(derivative, GRID), GRID) == [[-1, 1, 0]] * 2


@pytest.mark.parametrize(("axis", "mapping"), [(0, [1, -1, 0]), (1, [-1, 1, 0]), (2, [-1, 0, 1])])
def test_the_planner_may_split_the_dimension_of_vmap(axis, mapping):
    fn = jax.vmap(lambda plane: shard_tensor(plane * 2, [-1, 0]) + 1, axis, axis)
    assert annotated(assert_same(fn, GRID), GRID) == [mapping]


def test_nested_vmaps():
    x = noise(4, 8, 6, 8)
    fn = jax.vmap(jax.vmap(lambda plane: shard_tensor(plane, [1, 0]) + 1, 1, 1))
    assert annotated(assert_same(fn, x), x) == [[-1, 1, -1, 0]]


@pytest.mark.parametrize(
    "loop",
    [
        (lambda step, x: lax.scan(lambda c, _: (step(c), c), x, length=3)),
        lambda step, x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, x)),
        lambda step, x: lax.cond(x.sum() > -np.inf, step, jnp.negative, x),
        lambda step, x: jax.grad(lambda x: lax.fori_loop(0, 3, lambda _, c: step(c), x).sum())(x),
    ],
)
def test_annotations_in_control_flow(loop):
    run = assert_same(lambda x: loop(lambda c: shard_tensor(jnp.sin(smooth(c)), [-1, 1, 0]), x), GRID)
    assert {tuple(each) for each in annotated(run, GRID)} == {(-1, 1, 0)}


def test_small_tensors_constants_and_keys_can_be_annotated():
    def fn(x, key):
        line = lax.fori_loop(0, 2, lambda _, c: shard_tensor(c + 1, [0]), x[0, 0])
        keys = shard_tensor(jax.random.split(key, 4), [1])
        return x * line * shard_tensor(np.arange(8.0), [1]), keys, shard_tensor(x.sum(), [])

    key = jax.random.key(1)
    assert sorted(annotated(assert_same(fn, GRID, key), GRID, key)) == [[], [0], [1], [1]]


def test_annotated_particles_are_painted_and_read():
    def fn(grid, cells):
        at = tuple(shard_tensor(cells, [(1, 0), -1]).T)
        values = shard_tensor(grid[at], [(0, 1)])
        return shard_tensor(jnp.zeros_like(grid).at[at].add(values), [-1, 0, 1])

    cells = np.random.default_rng(0).integers(0, 8, (512, 3))
    assert annotated(assert_same(fn, GRID, cells), GRID, cells) == [[(1, 0), -1], [(0, 1)], [-1, 0, 1]]


@pytest.mark.parametrize("bare", [False, True])
def test_a_sharding_constraint_is_an_annotation(bare):
    spec = P(None, "y", "x") if bare else NamedSharding(mesh_of(2, 2), P(None, "y", "x"))
    run = autopm.parallelize(lambda x: lax.with_sharding_constraint(smooth(x), spec), mesh_of(2, 2))
    assert_close(result := run(GRID), smooth(GRID))
    assert result.sharding.spec == P(None, "y", "x")
    assert_close(jax.grad(lambda x: run(x).sum())(GRID), np.full_like(GRID, 0.5))


def test_reshard_is_an_annotation():
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=mesh_of(4).devices)
    run = autopm.parallelize(
        lambda x: jax.sharding.reshard(x * 2, NamedSharding(mesh, P("y", None, "x"))) + 1, mesh
    )
    assert_close(run(GRID), GRID * 2 + 1)
    assert annotated(run, GRID) == [[1, -1, 0]]


def test_shard_op_takes_keywords_in_the_order_of_the_parameters():
    def mix(a, b, how, *, c):
        return {"add": a + b}[how], {"c": c * 2}

    op = shard_op(mix, [[0, 1, -1], [1, 0, -1], None, [-1, 0, 1]], [[1, -1, 0], {"c": P("x", None, "y")}])
    run = assert_same(lambda x: op(x, c=x * 3, how="add", b=x * 2), GRID)
    assert annotated(run, GRID) == [[0, 1, -1], [-1, 0, 1], [1, 0, -1], [1, -1, 0], [0, -1, 1]]


@pytest.mark.parametrize("specs", [[1, 0, -1], [[1, 0, -1]], ((1, 0, -1),), P("y", "x"), [P("y", "x")]], ids=str)
def test_a_lone_argument_or_result_may_have_its_spec_in_a_list(specs):
    run = autopm.parallelize(shard_op(jnp.sin, specs, specs), mesh_of(2, 2))
    assert annotated(run, GRID) == [[1, 0, -1]] * 2


def test_chunk_ids_reach_the_ops_inside_and_their_derivatives():
    inner = shard_op(jax.jit(jnp.exp), chunk_id=5)
    outer = shard_op(lambda x: inner(jnp.sin(x)), chunk_id=3)
    run = assert_same(jax.value_and_grad(lambda x: jnp.tanh(outer(x)).sum()), GRID)
    chunks = {op.name: op.chunk for op in planned_ops(run, GRID)}
    assert [chunks[name] for name in ("sin", "cos", "exp", "tanh")] == [3, 3, 5, 0]


def test_the_plan_knows_whether_the_mesh_was_annotated():
    def fn(x):
        return shard_tensor(shard_tensor(x, [0, 1, -1]) * 2, [0, 1, -1], mesh=autopm.ProcessMesh((2, 2)))

    ops = planned_ops(assert_same(fn, GRID), GRID)
    assert [op.names_mesh for op in ops if op.name == "shard_tensor"] == [False, True]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    density: jax.Array
    time: jax.Array


@pytest.mark.parametrize(
    "in_specs",
    [
        ((P("y", None, "x"), [-1, 1, 0])),
        (State([1, -1, 0], None), {"a": [-1, 1, 0], "b": ([-1, 1, 0], [-1, 1, 0])}),
        {"fields": P(None, "y", "x"), "state": {"density": ["y", None, "x"], "time": None}},
    ],
)
def test_in_specs_and_out_specs_are_pytree_prefixes(in_specs):
    def fn(state, power, fields):
        return State(state.density**power + fields["a"], state.time + 1), fields["b"]

    state, fields = State(GRID, 1.0), {"a": GRID + 1, "b": (GRID + 2, GRID + 3)}
    out_specs = [-1, 0, 1], (P("y", "x"), P(("x", "y")))
    run = autopm.parallelize(fn, mesh_of(2, 2), in_specs=in_specs, out_specs=out_specs, static_argnums=1)
    assert_close(result := run(state, 2, fields=fields), jax.jit(fn, static_argnums=1)(state, 2, fields))
    assert [x.sharding.spec for x in jax.tree.leaves(result)] == [
        P(None, "x", "y"),
        P(),
        P("y", "x"),
        P(("x", "y")),
    ]
    taken = run._prepare((state, 2), {"fields": fields}).program.compiled.in_shardings
    assert [each.spec for each in taken] == [P("y", None, "x"), P(), *[P(None, "y", "x")] * 3]


def test_in_specs_hold_under_transformations_of_the_parallel_function():
    run = autopm.parallelize(smooth, mesh_of(2, 2), in_specs=[1, 0, -1], out_specs=[-1, 1, 0])
    assert_close(jax.grad(lambda x: (run(x) ** 2).sum())(GRID), GRID / 2)
    assert_close(jax.vmap(run)(np.stack([GRID, -GRID])), np.stack([GRID, -GRID]) / 2)


def test_shard_op_refuses_what_is_no_function_or_chunk():
    with pytest.raises(TypeError, match="use shard_tensor"):
        shard_op(GRID, [0, 1, -1])
    for chunk in (-1, 1.5, "2", True):
        with pytest.raises(ValueError, match="chunk_id is an integer"):
            shard_op(jnp.sin, chunk_id=chunk)
