"""Results that the mesh does not divide stay split with `uneven="pad"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from autopm.driver import placement
from tests.helpers import assert_close, mesh_of, noise

pytestmark = pytest.mark.filterwarnings("error::autopm.PlanWarning")


def step(state):
    return {"x": 2 * state["x"] - state["x"].max(), "count": state["count"] + 1}


@pytest.mark.parametrize(
    ("shape", "block"), [((1003,), (126,)), ((1003, 3), (126, 3)), ((17, 17, 17), (5, 9, 17))]
)
def test_it_stays_split_from_call_to_call(shape, block):
    run = autopm.parallelize(step, mesh_of(4, 2), uneven="pad", donate_argnums=0)
    state = expected = {"x": noise(*shape), "count": np.int32(0)}
    for _ in range(3):
        state, expected = jax.block_until_ready(run(state)), step(expected)
    x = state["x"]
    assert isinstance(x, autopm.Padded) and isinstance(state["count"], jax.Array)
    assert (x.shape, len(x), {each.data.shape for each in x.addressable_shards}) == (shape, shape[0], {block})
    assert_close(jax.tree.map(np.asarray, state), expected)
    assert x.padded.sum() == pytest.approx(expected["x"].sum())
    plan = run.plan(state)
    assert plan.out_shardings["x"] == x.sharding and "nothing replicated" in str(plan)
    assert "nothing replicated" in str(autopm.plan_from_json(plan.to_json()))
    assert autopm.validate(run, autopm.ProcessMesh((8, 2)), state) == []
    assert_close(np.asarray(run.lower(state).compile()(state)["x"]), step(expected)["x"])


def test_the_warning_names_the_remedy_and_an_even_result_is_plain():
    with pytest.warns(autopm.PlanWarning, match='uneven="pad"'):
        assert isinstance(autopm.parallelize(jnp.sin, mesh_of(4, 2))(noise(1003)), jax.Array)
    assert isinstance(autopm.parallelize(jnp.sin, mesh_of(4, 2), uneven="pad")(noise(1000)), jax.Array)
    with pytest.raises(ValueError, match="uneven is one of"):
        autopm.parallelize(jnp.sin, uneven=True)


@pytest.mark.parametrize("shape", [(1003, 3), (17, 17, 17)])
@pytest.mark.parametrize("mesh", [(4, 2), (2, 4), (5,), None])
def test_any_parallel_function_takes_it_without_gathering(shape, mesh, monkeypatch):
    x, moved, resizer = (
        autopm.parallelize(jnp.exp, mesh_of(4, 2), uneven="pad")(noise(*shape)),
        [],
        placement._resizer,
    )
    monkeypatch.setattr(
        placement, "_resizer", lambda *a: lambda array: moved.append((a, array)) or resizer(*a)(array)
    )
    assert_close(autopm.parallelize(jnp.min, mesh and mesh_of(*mesh))(x), np.exp(noise(*shape)).min())
    for arguments, array in moved if mesh else ():
        assert "all-gather" not in resizer(*arguments).lower(array).compile().as_text()
        assert array.addressable_shards[0].data.size < x.size / 2


def test_under_a_transformation_arrays_are_plain():
    run, data = autopm.parallelize(lambda a, x: a * x, mesh_of(4, 2), uneven="pad"), noise(1003)
    x = run(1.0, data)
    with pytest.warns(autopm.PlanWarning, match="outside jit and grad"):
        assert_close(jax.jit(run)(2.0, data), 2 * data)
        assert_close(jax.grad(lambda a: run(a, x).mean())(2.0), data.mean())
    with jax.disable_jit():
        assert_close(run(3.0, x), 3 * data)
