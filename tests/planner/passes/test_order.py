"""The list of passes, their switches, and the passes that follow the solver."""

import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
import planner
from bench.corpus import _pm
from planner import pipeline
from planner.ir.printer import show
from planner.passes.rewriting import Pass
from tests.helpers import assert_same, noise
from tests.planner.passes.printed import assert_rewrites, f32, i32

OPTIONAL = [name for name, each in pipeline.PASSES.items() if not each.is_required]


def test_every_pass_is_in_the_list_and_says_when_it_is_exact():
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(planner.__path__, "planner.")]
    defined = {each.name for module in modules for each in vars(module).values() if isinstance(each, Pass)}
    assert defined == pipeline.PASSES.keys()
    assert [name for name, each in pipeline.PASSES.items() if not re.search("[Ee]xact|XLA does", each.doc)] == []


def busy(field, displacement):
    """Something for most passes to do."""
    pos = (_pm.lattice(field.shape) + displacement).reshape(-1, 3)[:, np.array([1, 0, 2])]
    smooth = jnp.fft.ifftn(jnp.fft.fftn(jnp.roll(field, 1, 0)) * 0.5).real
    nearest = jnp.floor(pos).astype(jnp.int32) % 8
    read = lax.map(lambda chunk: smooth[tuple(chunk.T)], nearest.reshape(4, -1, 3)).ravel()
    return jnp.concatenate([jnp.sin(read[:100]), jnp.sin(read[100:])]) * lax.map(jnp.sum, pos), pos.sum()


@pytest.mark.parametrize("skipped", [OPTIONAL[::2], OPTIONAL[1::2], OPTIONAL])
@pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
def test_the_answer_does_not_depend_on_the_passes(skipped, monkeypatch):
    args = noise(8, 8, 8), noise(8, 8, 8, 3)
    with_all = autopm.parallelize(busy, autopm.ProcessMesh((2, 2)), halo=1).plan(*args)
    monkeypatch.setenv("AUTOPM_SKIP_PASSES", ", ".join(skipped))
    assert len(assert_same(busy, *args, halo=1).plan(*args).ops) != len(with_all.ops)


@pytest.mark.parametrize("name", ["unchunks", "last_write_wins"])
def test_a_switch_that_does_not_exist_is_refused(name, monkeypatch):
    monkeypatch.setenv("AUTOPM_SKIP_PASSES", name)
    with pytest.raises(ValueError, match=f"names '{name}'. The passes that can be skipped are prune, "):
        autopm.parallelize(jnp.sin, autopm.ProcessMesh((2,))).plan(f32(8))


def test_the_work_around_a_read_joins_its_region(monkeypatch):
    def planned():
        def read(grid, cell):
            return -lax.gather(grid, cell, lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="clip")

        with jax.enable_x64(False):
            return show(
                autopm.parallelize(read, autopm.ProcessMesh((1,)))
                ._prepare((f32(64), i32(64, 1)), {})
                .program.graph
            )

    formed = planned()
    monkeypatch.setenv("AUTOPM_SKIP_PASSES", "form_regions")
    assert_rewrites(
        (planned(), formed),
        """
        (%0: f32[64], %1: i32[64,1])
        %2: i32[64] = reshape %1
        %3: i32[] = constant[0]
        %4: i32[] = constant[63]
        %5: i32[64] = clamp %3 %2 %4
        %6: f32[64] = region[kernel] %0 %5
          (%0: f32[64], %5: i32[64])
          %6: f32[64] = take[*] %0 %5
          return %6
        %7: f32[64] = neg %6
        return %7
        """,
        """
        (%0: f32[64], %1: i32[64,1])
        %2: i32[] = constant[0]
        %3: i32[] = constant[63]
        %4: f32[64] = region[kernel] %1 %2 %3 %0
          (%1: i32[64,1], %2: i32[], %3: i32[], %0: f32[64])
          %5: i32[64] = reshape %1
          %6: i32[64] = clamp %2 %5 %3
          %7: f32[64] = take[*] %0 %6
          %4: f32[64] = neg %7
          return %4
        return %4
        """,
    )
