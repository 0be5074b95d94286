"""Each error and warning, with its line. A test's lambda is on the line that the finding must name."""

import inspect
import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopm
from autopm import ProcessMesh, parallelize, shard_op, shard_tensor, validate
from planner.analysis.replication import nearest_sizes
from tests.helpers import assert_close, mesh_of, noise, opaque
from tests.jobs import ROOT

MESH = ProcessMesh((4, 2))
GRID = jax.ShapeDtypeStruct((16, 16, 16), np.float32)

mystery = opaque("mystery", jnp.flip).bind


def here():
    return inspect.currentframe().f_back.f_lineno


def only(fn, *args, mesh=MESH):
    (finding,) = validate(fn, mesh, *(args or [GRID]))
    assert finding.source == (__file__, fn.__code__.co_firstlineno)
    assert finding.remedy
    return finding


def add(a, b, scale=1.0):
    return (a + b) * scale


def pair(x):
    return x, x * 2


ERRORS = [
    ("spec-rank", "length 2, but .* rank 3", lambda x: shard_tensor(x, [0, 1])),
    ("spec-rank", "length 4", lambda x: shard_tensor(x, P("x", None, None, "y"))),
    ("spec-rank", "for argument b has length 1", lambda x: shard_op(add, [None, [0]])(x, x)),
    ("entry-range", "entry 2,", lambda x: shard_tensor(x, [0, 2, -1])),
    ("entry-range", "entry -2,", lambda x: shard_tensor(x, [0, -2, -1])),
    ("entry-range", "entry -1,", lambda x: shard_tensor(x, [(0, -1), -1, -1])),
    ("entry-type", "type float", lambda x: shard_tensor(x, [0, 1.0, -1])),
    ("entry-type", "type bool", lambda x: shard_tensor(x, [0, True, -1])),
    ("entry-type", "type dict", lambda x: shard_tensor(x, [0, {}, -1])),
    ("spec-type", "not a spec", lambda x: shard_tensor(x, "xy")),
    ("spec-type", "not a spec", lambda x: shard_tensor(x, 0)),
    ("unknown-axis", "did you mean 'y'", lambda x: shard_tensor(x, ["x", "Y", None])),
    ("unknown-axis", "did you mean 'x'", lambda x: shard_tensor(x, P("x_axis"))),
    ("axis-twice", r"dimensions 0 and 1.*mean \[0, 1, -1\]", lambda x: shard_tensor(x, [0, 0, -1])),
    ("axis-twice", r"mean \['y', 'x', None\]", lambda x: shard_tensor(x, ["y", "x", 1])),
    ("axis-twice", "twice for dimension 0", lambda x: shard_tensor(x, [(0, 0), -1, -1])),
    ("other-mesh", r"\(x=2, y=4\).*\(x=4, y=2\)", lambda x: shard_tensor(x, [0, 1, -1], mesh=mesh_of(2, 4))),
    ("other-mesh", "a=4", lambda x: shard_op(jnp.sin, mesh=AbstractMesh((4, 2), ("a", "b")))(x)),
    ("other-mesh", "x=8", lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh_of(8), P("x")))),
    ("other-mesh", "no mesh", lambda x: shard_tensor(x, [0, 1, -1], mesh=(4, 2))),
    ("spec-count", "1 spec for 2 arguments", lambda x: shard_op(add, [[0, 1, -1]])(x, x)),
    ("spec-count", r"3 arguments \(a, b, scale\)", lambda x: shard_op(add, [None, None])(x, scale=2, b=x)),
    ("spec-count", "1 spec for 0 arguments", lambda x: shard_op(lambda: x, [None])()),
    ("spec-count", "spec for 'c'", lambda x: shard_op(add, {"c": P()})(x, x)),
    ("spec-count", "2 specs for 1 result", lambda x: shard_op(jnp.sin, None, [[0, 1, -1], None])(x)),
    ("spec-count", "3 specs, but the result has 2", lambda x: shard_op(pair, None, [None] * 3)(x)),
    ("spec-count", r"for \['b'\].*parts \['a'\]", lambda x: shard_tensor({"a": x}, {"b": P()})),
    ("not-an-array", "argument s, a str", lambda x: shard_op(lambda a, s: a, [None, [0]])(x, "cic")),
]


@pytest.mark.parametrize(("code", "words", "fn"), ERRORS)
def test_each_error_has_its_code_and_line(code, words, fn):
    finding = only(fn)
    assert (finding.severity, finding.code) == ("error", code)
    with pytest.raises(
        autopm.AnnotationError, match=rf"^test_findings.py:{finding.source.line}: .*{words}"
    ) as caught:
        parallelize(fn, MESH).lower(GRID)
    assert caught.value.findings == [finding]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])),
        lambda f: jax.grad(lambda x: lax.fori_loop(0, 2, lambda _, c: jax.checkpoint(f)(c), x).sum()),
    ],
)
def test_an_error_is_found_once_under_transformations(transform):
    for fn in (lambda x: jnp.sin(shard_tensor(x, [0, 1])), lambda x: shard_op(jnp.sin, [None, None])(x)):
        (finding,) = validate(transform(fn), MESH, GRID)
        assert finding.source.line == here() - 2


def test_errors_in_in_specs_name_the_line_of_parallelize():
    line, run = here(), parallelize(add, MESH, in_specs=[None, None], out_specs=[0, 5, -1])
    found = validate(run, None, GRID, GRID, scale=2.0)
    assert [(f.code, f.source.line) for f in found] == [("spec-count", line), ("entry-range", line)]
    assert "in_specs" in found[0].message and "out_specs" in found[1].message


def test_validate_returns_everything_at_once_and_planning_raises_the_errors():
    def fn(x):
        x = mystery(x)
        x = shard_tensor(x, [7, "z"])
        return shard_tensor(x, [1, 1, -1])

    with warnings.catch_warnings(action="error"):
        found = validate(fn, MESH, GRID)
    lines = [(f.code, f.source.line - fn.__code__.co_firstlineno) for f in found]
    assert lines == [
        ("spec-rank", 2),
        ("entry-range", 2),
        ("unknown-axis", 2),
        ("axis-twice", 3),
        ("replicated-op", 1),
    ]
    run = parallelize(fn, mesh_of(4, 2))
    for _ in range(2):
        with pytest.raises(ValueError) as caught:
            run(np.zeros(GRID.shape, GRID.dtype))
    assert pickle.loads(pickle.dumps(caught.value)).findings == found[:4]


def test_a_parallel_function_keeps_its_options_on_another_mesh():
    run = parallelize(lambda x, mesh: mystery(x) if mesh else x, mesh_of(1), strict=True, static_argnames="mesh")
    assert validate(run, None, GRID, mesh=True) == validate(run, MESH, GRID, mesh=False) == []
    assert [f.severity for f in validate(run, AbstractMesh((32, 2), ("a", "b")), GRID, mesh=True)][:1] == ["error"]


def test_a_sound_program_has_no_findings():
    def step(x, _):
        return shard_tensor(jnp.fft.irfftn(jnp.fft.rfftn(x) / 2), [0, 1, -1]), x.mean((0, 1))

    assert validate(lambda x: lax.scan(step, x, length=5), ProcessMesh((8, 8)), GRID) == []


def test_an_op_without_a_rule_warns_once_with_its_line_and_bytes():
    x = noise(16, 16, 16)
    line, fn = here(), lambda x: mystery(mystery(jnp.sin(x)) * 2) + x
    run = parallelize(fn, mesh_of(4, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_close(run(x), jax.jit(fn)(x))
        run(x)
    assert [(w.category, w.filename, w.lineno) for w in caught] == [(autopm.ReplicationWarning, __file__, line)]
    assert re.search(
        r"mystery has no rule.*f64\[16,16,16\]: each holds 64.0 KiB and gathers", str(caught[0].message)
    )


def test_strict_raises_instead():
    line, run = here(), parallelize(lambda x: mystery(x), MESH, strict=True)
    with pytest.raises(autopm.ReplicationError, match=f"test_findings.py:{line}: mystery"):
        run.lower(GRID)


def test_what_is_replicated_for_an_op_is_not_reported_again():
    assert only(lambda x: mystery(jnp.sin(jnp.arange(x.size, dtype=x.dtype))).sum() + x).code == "replicated-op"
    assert "loop of 7 iterations" in only(lambda x: lax.fori_loop(0, 7, lambda _, c: mystery(c), x)).message


def test_a_gathered_plane_is_reported_but_not_a_line_or_one_device():
    assert only(lambda x: mystery(shard_tensor(x[0], [0, 1])) + x).code == "replicated-op"
    assert validate(lambda x: mystery(x.sum((0, 1))), MESH, GRID) == []
    assert validate(mystery, ProcessMesh((1, 1)), GRID) == []


def test_an_op_whose_rule_cannot_split_it_is_reported():
    finding = only(lambda x: lax.reduce(x * 2, np.float32(0), lambda a, b: a + b + a * b, (0, 1, 2)))
    assert (finding.code, finding.message.split()[:4]) == ("replicated-op", ["reduce", "cannot", "be", "split,"])
    assert only(lambda x: jnp.linalg.cholesky(x.reshape(64, 64))).code == "replicated-op"


def test_a_large_tensor_that_awaits_a_sum_is_reported():
    particles = jax.ShapeDtypeStruct((4096, 8), np.float32)
    assert only(lambda x: shard_tensor(x, [0, 1]).sum(1), particles).code == "replicated-tensor"


def test_a_layout_for_grids_that_leaves_out_an_axis_is_reported():
    run = parallelize(lambda x: x * 2, NamedSharding(mesh_of(4, 2), P("x")))
    (finding,) = validate(run, None, GRID)
    assert (finding.code, finding.source.line) == ("replicated-tensor", here() - 2)
    assert "2 devices each hold the same 4.0 KiB rather than 2.0 KiB" in finding.message


@pytest.mark.parametrize(("spec", "words"), [([-1] * 3, "8 devices .* 16.0 KiB"), ([0, -1, -1], "4.0 KiB .*'y'")])
def test_an_annotation_that_replicates_a_large_tensor(spec, words):
    for finding in (only(lambda x: shard_tensor(x * 2, spec) + 1), only(lambda x: shard_tensor(x, spec))):
        assert (finding.severity, finding.code) == ("warning", "annotation-replicates")
        assert re.search(words, str(finding))
    assert validate(lambda x: shard_tensor(x[0, 0], [-1]), MESH, GRID) == []


def test_the_annotation_that_forces_a_reshard_in_a_loop_is_the_one_named():
    def step(_, x):
        x = shard_tensor(jnp.sin(x), [0, 1, -1])
        x = shard_tensor(x * 2, [0, -1, 1])
        return shard_tensor(x + 1, [0, 1, -1])

    (finding,) = validate(lambda x: lax.fori_loop(0, 10, step, x), MESH, GRID)
    assert (finding.code, finding.source.line) == ("reshard-in-loop", step.__code__.co_firstlineno + 2)
    assert "4.0 KiB more in each iteration, 40.0 KiB a call" in finding.message
    assert validate(lambda x: step(0, x), MESH, GRID) == []


def test_an_annotation_that_undoes_the_transposes_of_an_fft_in_a_loop():
    def step(_, x):
        return jnp.fft.ifftn(shard_tensor(jnp.fft.fftn(shard_tensor(x, [0, 1, -1])), [0, 1, -1]) / 2).real

    (finding,) = validate(lambda x: lax.fori_loop(0, 10, step, x), MESH, GRID)
    assert (finding.code, finding.source.line) == ("reshard-in-loop", step.__code__.co_firstlineno + 1)


def test_blocks_that_are_mostly_padding():
    particles = jax.ShapeDtypeStruct((4096, 3), np.float32)
    finding = only(lambda x: shard_tensor(x, [-1, 0]) * 2, particles, mesh=ProcessMesh((8,)))
    assert (finding.severity, finding.code) == ("warning", "mostly-padding")
    assert "size 3, into 8 blocks of 1: 62%" in finding.message
    assert validate(lambda x: shard_tensor(jnp.fft.rfftn(x), [-1, 1, 0]).sum(), MESH, GRID) == []


@pytest.mark.parametrize(("mesh", "words"), [((5,), "45.6 KiB .* 15 and 20"), ((4, 2), "22.8 KiB .* 16 and 20")])
def test_a_boundary_that_the_mesh_does_not_divide_only_warns(mesh, words):
    x = noise(18, 18, 18)
    line, run = here(), parallelize(lambda x: x * 2, mesh_of(*mesh), strict=True)
    with pytest.warns(autopm.PlanWarning, match=rf"f64\[18,18,18\].*{words}.*indivisible-boundary") as caught:
        assert_close(run(x), x * 2)
    assert [(w.category, w.lineno) for w in caught] == [(autopm.PlanWarning, line)]


def test_a_boundary_that_some_dimension_divides_stays_sharded():
    assert validate(jnp.sin, MESH, jax.ShapeDtypeStruct((17, 18, 20), np.float32)) == []


def test_nearest_sizes():
    assert nearest_sizes(MESH, (1001, 3)) == [1000, 1008]
    assert nearest_sizes(ProcessMesh((32, 32)), (1000, 1000, 1000)) == [992, 1024]
    assert nearest_sizes(ProcessMesh((8,)), (3, 3)) == [8]


HUGE = jax.ShapeDtypeStruct((2048,) * 3, np.float32)


@pytest.mark.parametrize(
    "fn",
    [lambda x: x / x.size, lambda x: x.ravel()[jnp.arange(3)]],
)
def test_an_overflow_in_the_trace_gets_advice(fn):
    with jax.enable_x64(False), pytest.raises(OverflowError, match=r"(?s)8589934592.*jax_enable_x64"):
        parallelize(fn, MESH).lower(HUGE)
    assert validate(fn, MESH, HUGE) == []


def test_other_overflows_are_left_alone():
    with jax.enable_x64(False), pytest.raises(OverflowError) as caught:
        parallelize(lambda x: x * 10.0**400, MESH).lower(GRID)
    assert "autopm" not in str(caught.value)


def test_the_manual_lists_every_code():
    page = (ROOT / "docs" / "annotations.md").read_text()
    warned = "replicated-op replicated-tensor annotation-replicates reshard-in-loop mostly-padding host-callback"
    warned += " host-constant memory-limit initial-value flattened-outside"
    codes = {*(code for code, *_ in ERRORS), *warned.split(), "indivisible-boundary", "integer-overflow"}
    assert set(re.findall(r"^\| `([a-z-]+)` \| (?:error|warning) ", page, re.M)) == codes


LINES = jax.ShapeDtypeStruct((16, 16, 64), np.float32)


def test_an_initial_value_that_may_count_twice_is_an_error():
    finding = only(lambda x: lax.reduce(x, np.float32(3), lambda a, b: a + b, (2,)), LINES)
    assert (finding.severity, finding.code) == ("error", "initial-value") and "not neutral" in finding.message
    for start, how in ((0.0, jnp.hypot), (-jnp.inf, jnp.logaddexp), (3.0, jnp.fmax), (jnp.nan, jnp.fmin)):
        assert not validate(lambda x: lax.reduce(x, jnp.array(start, x.dtype), how, (2,)), MESH, LINES)  # noqa: B023


def test_a_computed_initial_value_is_checked_as_it_runs():
    run, x = parallelize(lambda x, start: lax.reduce(x, start, jnp.hypot, (2,)), mesh_of(2, 2)), noise(8, 8, 64)
    assert_close(run(x, np.float64(0)), np.linalg.norm(x, axis=2))
    with pytest.raises(autopm.AnnotationError, match=rf"test_findings.py:{here() - 2}: .*\[initial-value\]"):
        run(x, np.float64(3))
