import jax
import pytest

import autopm
from bench.accuracy import accuracy, built
from tests.helpers import mesh_of
from tests.planned import grid


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.setenv("AUTOPM_POISON", "0")
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize("name", ["force", "nbody", "waves", "stencils"])
def test_plans_predict_the_compiled_program(name):
    fns = []
    args = jax.eval_shape(lambda: (made := built(f"corpus.{name}", 128), fns.append(made[0]))[0][1])
    found = accuracy(autopm.parallelize(fns[0], mesh_of(4, 2)), *args)
    assert found.compiled_moved > 2**19
    assert found.moved_ratio == pytest.approx(1, abs=0.05)
    assert 1 / 1.5 <= found.peak_ratio <= (1.2 if name == "nbody" else 1.5)


@pytest.mark.parametrize(("donated", "blocks"), [((), 2), ((0,), 1)])
def test_fused_ops_and_donated_arguments_take_no_room(donated, blocks):
    run = autopm.parallelize(lambda x: (x * 2 + 1) ** 3 - x, mesh_of(4, 2), donate_argnums=donated)
    found = accuracy(run, grid(64, 64, 64))
    assert found.planned_peak == found.compiled_peak == blocks * 4 * 64**3 // 8
