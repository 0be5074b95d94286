"""A static argument that has changed is traced again, or refused if the change could not be seen."""

import dataclasses
import functools
import logging
import sys
import threading
import types

import jax
import numpy as np
import pytest

import autopm
from tests.helpers import mesh_of

ONES = np.ones(64)


class Cosmology:
    omega = 0.25

    def growth(self):
        return self.omega


class Slotted:
    __slots__ = ("omega",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    x: np.ndarray
    cosmology: Cosmology = dataclasses.field(metadata={"static": True})


def holding(value):
    holder = Cosmology()
    holder.inner, holder.itself = value, holder
    return holder


def cases():
    """The argument, how the function reads its number, and how that is changed."""
    plain, slotted, module, kind = (
        Cosmology(),
        Slotted(),
        types.ModuleType("config"),
        type("Own", (Cosmology,), {}),
    )
    table, options, space = np.full(9, 0.25), {"omega": [0.25]}, types.SimpleNamespace(omega=0.25)
    slotted.omega = module.omega = 0.25

    def setter(owner):
        return functools.partial(setattr, owner, "omega")

    return {
        "an attribute": (plain, lambda x: x.omega, setter(plain)),
        "a slot": (slotted, lambda x: x.omega, setter(slotted)),
        "a class attribute": (kind(), lambda x: x.omega, setter(kind)),
        "a class": (kind, lambda x: x.omega, setter(kind)),
        "a module": (module, lambda x: x.omega, setter(module)),
        "a method": (plain.growth, lambda x: x(), setter(plain)),
        "a closure": (lambda: plain.omega, lambda x: x(), setter(plain)),
        "a partial": (functools.partial(getattr, space, "omega"), lambda x: x(), setter(space)),
        "an array": (holding(table), lambda x: x.inner[4], functools.partial(table.__setitem__, 4)),
        "a list": (holding(options), lambda x: x.inner["omega"][0], functools.partial(options["omega"].insert, 0)),
        "a static field": (Model(ONES, plain), lambda x: x.cosmology.omega, setter(plain)),
    }


@pytest.mark.parametrize("mesh", [(2,), None])
@pytest.mark.parametrize("name", cases())
def test_a_change_is_seen_and_nothing_else_is_traced_again(name, mesh):
    (value, read, change), traces = cases()[name], []
    static = () if name == "a static field" else 1
    run = autopm.parallelize(
        lambda x, value: traces.append(1) or (x * read(value)).mean(),
        mesh and mesh_of(*mesh),
        static_argnums=static,
    )
    assert [run(ONES, value), run(ONES, value)] == [0.25, 0.25]
    change(0.5)
    assert [run(ONES, value), run(ONES, value)] == [0.5, 0.5]
    assert len(traces) == 2


def test_equal_values_share_a_trace_and_a_cache_that_tracing_fills_costs_none():
    @dataclasses.dataclass(frozen=True)
    class Box:
        length: float

        @functools.cached_property
        def volume(self):
            return self.length**3

    traces, box = [], Box(2.0)
    run = autopm.parallelize(lambda x, box: traces.append(1) or x.mean() * box.volume, mesh_of(2))
    assert [run(ONES, each) for each in (box, box, Box(2.0), Box(0.0))] == [8, 8, 8, 0]
    assert len(traces) == 2 and np.signbit(run(ONES, Box(-0.0)))


def test_what_libraries_and_loggers_hold_is_accepted():
    value = holding(
        [threading.Lock(), sys.stdout, logging.getLogger(), np, jax.numpy.sin, mesh_of(2), jax.random.key(0)]
    )
    assert autopm.parallelize(lambda x, value: x.mean() * value.omega, mesh_of(2))(ONES, value) == 0.25


def test_what_cannot_be_seen_into_is_refused():
    run = autopm.parallelize(lambda x, source: x * next(source.inner), mesh_of(2))
    with pytest.raises(
        TypeError, match=r"test_static_values.py:\d+: argument 1 .* holds a generator.*close over it"
    ):
        run(ONES, holding(number for number in range(9)))


def test_what_was_compiled_for_another_state_is_refused():
    cosmology = Cosmology()
    compiled = autopm.parallelize(lambda x, own: x.mean() * own.omega, mesh_of(2)).lower(ONES, cosmology).compile()
    assert compiled(ONES, cosmology) == 0.25
    cosmology.omega = 0.5
    with pytest.raises(TypeError, match="has changed since this was compiled"):
        compiled(ONES, cosmology)
