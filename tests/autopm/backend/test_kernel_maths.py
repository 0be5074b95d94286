"""The CPU's inline transcendental functions, against the C library."""

import math

import jax
import numpy as np
import pytest

from autopm.backend.targets.cpu import CpuTarget, when_compiled
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Store

REFERENCES = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")}
REFERENCES |= {name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")}
EXPONENTS = (-2.5, -1.5, -1, -0.5, 0, 0.5, 2, 3, 7.5, -7)
SPECIAL = [0, 1, 0.5, np.inf, np.nan, 88.7, 88.8, 709.7, 709.8, 2**20, 2**20 + 1, *(np.pi / 2 * np.arange(1, 99))]


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)
def test_results_are_within_a_few_units_in_the_last_place(dtype, written_as):
    written_as("one thread")
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    magnitudes = [*SPECIAL, limits.max, limits.tiny, *2.0 ** rng.uniform(limits.minexp, limits.maxexp, 2000)]
    magnitudes += [*rng.uniform(0, 2, 4000), *rng.uniform(0, 30, 4000), *2.0 ** rng.uniform(-30, 20, 4000)]
    x = np.array([*magnitudes, *np.negative(magnitudes)], dtype)
    builder, column = KernelBuilder(), Buffer(dtype, (1, len(x), 1))
    own = builder.column("x", column)
    values = {name: builder.apply(name, own) for name in REFERENCES}
    values |= {y: builder.by("pow", own, y) for y in EXPONENTS}
    program = builder.kernel(len(x), {name: Store(column, (v,)) for name, v in values.items()}, {}).program
    got = dict(
        zip(values, jax.jit(lambda x: when_compiled(CpuTarget().run(program, [x])))(x.reshape(column.shape)))
    )
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        wanted = {name: reference(wide) for name, reference in REFERENCES.items()}
        wanted |= {y: np.power(wide, np.full_like(wide, y)) for y in EXPONENTS}
        for name, result in got.items():
            result, want = np.ravel(result), wanted[name].astype(dtype)
            print(
                name,
                np.nanmax(np.where(abs(want) > limits.tiny * 2, abs(result / wanted[name] - 1), 0)) / limits.eps,
            )  # DBG
            np.testing.assert_allclose(result, want, 4 * limits.eps, limits.tiny, err_msg=str(name))
            np.testing.assert_array_equal(np.signbit(result[want == 0]), np.signbit(want[want == 0]), str(name))
