"""Each function that a kernel holds, on every pair of awkward values, against XLA."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.backend.targets.llvm import arithmetic
from planner.lower.particles.region import Region
from tests.helpers import mesh_of, planned_ops

FLOATS = [0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 0.49999997, 1e-3, 0.1, 7.0, 15.999, 16.0, 255.5, 256.0, 32768.0, 6e4]
FLOATS += [2.0**23 + 1, 2.0**31, 2.0**32, 2.0**63, 1e30, np.inf]
TARGETS = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "bfloat16",
    "float32",
    "float64",
]
COMPARISONS = {name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "max", "min")}
BITWISE = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor, "not": lambda x, _: ~x}
RING = {name: getattr(lax, name) for name in ("add", "sub", "mul")} | {"neg": lambda x, _: lax.neg(x)}
REAL = (
    COMPARISONS
    | RING
    | {
        "div": lax.div,
        "rem": lax.rem,
        "sign": lambda x, _: lax.sign(x),
        "clamp": lambda x, y: lax.clamp(y, x, y + y),
        "select": lambda x, y: lax.select_n((x > y).astype(np.int32) + (x == y) * 2, x, y, -x),
    }
)


def values_of(dtype):
    if np.dtype(dtype).kind == "b":
        return np.array([False, True] * 4)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        return [
            *np.array([0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -1, -2, -7, -100]).astype(dtype).tolist(),
            limits.min,
            limits.max,
        ]
    return [*FLOATS, *np.negative(FLOATS), np.nan]


def on_pairs(functions, values, dtype):
    """The operands are read from a grid, which puts the functions in its region."""
    with np.errstate(all="ignore"):
        grid = np.resize(np.array(values, dtype), len(values) ** 2)
    first, second = np.array(list(itertools.product(range(len(values)), repeat=2)), np.int32).T

    def fn(grid, i, j):
        return {name: function(grid[i], grid[j]) for name, function in functions.items()}

    run = autopm.parallelize(fn, mesh_of(1), kernels="native")
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        planned = planned_ops(run, grid, first, second)
        got, want = jax.device_get([run(grid, first, second), jax.jit(fn)(grid, first, second)])
    made = {tensor for op in planned if isinstance(op, Region) and op.is_native for tensor in op.outputs}
    assert made >= set(run._prepare((grid, first, second), {}).program.graph.outputs)
    return {name: (got[name], want[name]) for name in functions}


def assert_identical(results):
    for name, (got, want) in results.items():
        assert got.dtype == want.dtype
        if got.dtype.kind not in "biuc":
            got, want = got.astype(float), want.astype(float)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), name)
        np.testing.assert_array_equal(got, want, name)


def conversions():
    return {target: lambda x, _, target=target: x.astype(target) for target in TARGETS}


@pytest.mark.parametrize("way", ["one thread", "gpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_floats_agree_to_the_bit(dtype, way, written_as):
    written_as(way)
    unary = {name: getattr(lax, name) for name in ("floor", "ceil", "abs", "is_finite", "square", "round")}
    unary |= {"even": jnp.round, "bits": lambda x: lax.bitcast_convert_type(x, f"int{8 * x.itemsize}")}
    functions = REAL | conversions() | {name: lambda x, _, f=f: f(x) for name, f in unary.items()}
    functions |= {"wrapped": lambda x, _: x % 16, "whole": lambda x, _: x // 1, "sqrt": lambda x, _: lax.sqrt(x)}
    if dtype in ("float32", "float64"):
        functions |= {"cell": lambda x, _: jnp.floor(x * 0.3 / 0.3), "cube": lambda x, _: x**3}
    assert_identical(on_pairs(functions, values_of(jnp.dtype(dtype)), jnp.dtype(dtype)))


@pytest.mark.parametrize("way", ["one thread", "gpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_next_to_multiples_agree_to_the_bit(dtype, way, written_as):
    """The rounded quotient of these is often one too large. None is large enough to need long division."""
    written_as(way)
    multiples = np.outer([1, 3, 10, 77, 4097, 2**20 + 1], [0.1, 0.37, 0.7]).astype(dtype).ravel()
    values = [*multiples, *np.nextafter(multiples, 0), *-np.nextafter(multiples, np.inf)]
    assert_identical(on_pairs({"rem": lax.rem}, values, np.dtype(dtype)))


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint16", "uint32", "int64"])
def test_integers_agree_to_the_bit(dtype):
    shifts = {name: getattr(lax, name) for name in ("shift_left", "shift_right_arithmetic", "shift_right_logical")}
    unary = {
        "abs": jnp.abs,
        "count": lax.population_count,
        "clz": lax.clz,
        "wrapped": lambda x: x % 7,
        "power": lambda x: x**3,
    }
    functions = (
        REAL | BITWISE | shifts | conversions() | {name: lambda x, _, f=f: f(x) for name, f in unary.items()}
    )
    if dtype[0] == "u":
        del functions["abs"]  # JAX makes no op of it
    assert_identical(on_pairs(functions, values_of(np.dtype(dtype)), dtype))


def test_booleans_agree():
    assert_identical(on_pairs(COMPARISONS | BITWISE | conversions(), values_of(np.dtype(bool)), bool))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_agree(dtype):
    functions = RING | {
        "eq": lax.eq,
        "ne": lax.ne,
        "parts": lambda x, y: lax.complex(x.imag, y.conj().imag * x.real),
    }
    values = [complex(*pair) for pair in itertools.product([0, 1, -2.5], [0, 0.5, -3])]
    assert_identical(on_pairs(functions | conversions() | {"square": lambda x, _: x**2}, values, dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 1e-13)])
def test_maths_functions_agree_up_to_rounding(dtype, tolerance):
    binary = {"atan2": lax.atan2, "pow": lax.pow}
    unary = [*(name for name in arithmetic.MATHS - binary.keys() if hasattr(lax, name)), "rsqrt", "logistic"]
    functions = binary | {name: lambda x, _, name=name: getattr(lax, name)(x) for name in unary}
    values = [0.0, 0.25, -0.75, 0.9, 1.5, -2.25, 3.5, np.inf, np.nan]
    for name, (got, want) in on_pairs(functions | {"inverse": lambda x, _: x**-2}, values, dtype).items():
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=name)
