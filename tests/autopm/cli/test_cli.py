import json
import sys
from pathlib import Path

import jax
import pytest

import autopm
from autopm.cli import main, values
from tests.jobs import ROOT

STORED = ROOT / "tests" / "data" / "plan-v1.json"
SIM = """\
import jax, jax.numpy as jnp, numpy as np, autopm
def spectrum(x, gain=1.0):
    return jnp.abs(jnp.fft.rfftn(x)) * gain
def build(n):
    print("building")
    table = jnp.ones((n, n, n))
    return lambda x: spectrum(x * table), (jax.random.normal(jax.random.key(0), (n, n, n)),)
def bad(x):
    x = autopm.shard_tensor(x, [0, 0, -1])
    return autopm.shard_tensor(x, ["x", "why", None])
def costly(x):
    return autopm.shard_tensor(x + 1, [-1, -1, -1]) * 2
def concrete(n):
    return spectrum, (np.asarray(jnp.ones((n, n))),)
def broken(x):
    return x @ jnp.ones(3)
SIZE = 3
def bare(n=8):
    return spectrum, jnp.ones((n, n))
def cube(x, n):
    return jnp.zeros((n, n)) + x
fixed = jax.jit(cube, static_argnames="n")
def forgetful(n):
    return fixed, (1.0,)
def gradient(n):
    steps = lambda x: jax.lax.fori_loop(0, 20, lambda _, x: jnp.sin(x) * x, x).sum()
    return jax.grad(steps), (jnp.ones((n, n)),)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "sim.py").write_text(SIM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(line, status=0):
        found = main(line.split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    with jax.enable_x64(False):
        yield command
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_builder_plans_without_making_its_arrays(run):
    printed = run("plan sim.py:build --mesh 32x32 -n 8192")  # each of them would take 2 TiB
    assert "on mesh (x=32, y=32)" in printed.out and "sim.py:3" in printed.out and not printed.err


def test_a_builder_that_needs_values_gets_them(run):
    printed = run("plan sim.py:concrete --mesh 2 -n 8")
    assert "c64[8,5]" in printed.out and "for real" in printed.err


@pytest.mark.parametrize("text", ["8x4", "8X4", "8,4", "x=8,y=4", "8×4", " (8, 4) ", "8 x 4", "x = 8, y = 4,"])
def test_meshes_parse(text):
    assert values.mesh(text) == autopm.ProcessMesh((8, 4), ("x", "y"))


@pytest.mark.parametrize(
    ("text", "shape", "dtype"),
    [
        ("f32[4,5]", (4, 5), "float32"),
        ("4x5", (4, 5), "float32"),
        ("c64[4]", (4,), "complex64"),
        ("i32[]", (), "int32"),
        ("[64]", (64,), "float32"),
        ("bool[2, 2]", (2, 2), "bool"),
        ("float64[3x3]", (3, 3), "float64"),
    ],
)
def test_argument_types_parse(text, shape, dtype):
    _, found = values.argument(text)
    assert (found.shape, found.dtype.name) == (shape, dtype)


def test_a_plain_function_takes_shapes_values_and_keywords(run):
    printed = run("plan sim:spectrum --mesh rows=4,columns=2 --arg f64[16,16,16] --arg gain=0.5 --x64 --ops")
    assert "(rows=4, columns=2)" in printed.out and "f64[16,16,16]: dims_mapping" in printed.out


@pytest.mark.parametrize(
    "target", ["pkg/deep/random.py:build", "pkg.deep.random:build", "pkg/deep/__init__.py:build"]
)
def test_files_in_packages(run, target):
    Path("pkg/deep").mkdir(parents=True)
    Path("pkg/__init__.py").touch()
    Path("pkg/model.py").write_text(SIM)
    Path("pkg/deep/__init__.py").write_text("from ..model import build")
    Path("pkg/deep/random.py").write_text("from ..model import build")
    assert "model.py:3" in run(f"plan {target} --mesh 2x2 -n 16").out


def test_a_file_may_have_the_name_of_another_module(run):
    Path("random.py").write_text(SIM)
    assert "random.py:3" in run("plan random.py:build --mesh 2x2 -n 16").out
    assert hasattr(sys.modules["random"], "shuffle")


def test_exports_and_reading_back(run):
    made = run("plan sim.py:build --mesh 4x2 -n 16 --json p.json --html --dot p.dot").out
    plan = autopm.load_plan("p.json")
    assert str(plan) in made and run("plan p.json").out.strip() == str(plan)
    assert (Path("plan.html").read_text(), Path("p.dot").read_text()) == (plan.to_html(), plan.to_dot())
    assert run("plan sim.py:build --mesh 4x2 -n 16 --json").out == plan.to_json()


def test_devices_ranks_the_shapes(run):
    printed = run("plan sim.py:build --devices 4 -n 16 --memory-limit 1KiB").out
    assert all(f"\n{shape} " in printed for shape in ("2x2", "4x1", "1x4"))
    assert "yes" not in printed and "does not fit in 1.0 KiB" in printed


def test_a_memory_limit_is_planned_for_and_checked(run):
    line = "sim.py:gradient -n 1024 --mesh 2x2 --memory-limit"
    printed = run(f"plan {line} 16MiB --hardware h100").out
    assert "recomputes steps" in printed and "It fits" in printed and "Estimated time" in printed
    assert "does not fit" in run(f"plan {line} 2MiB").out
    assert "[memory-limit]" in run(f"check {line} 2MiB", 1).out
    assert "0 errors" in run(f"check {line} 16MiB").out


def test_x64_says_when_it_doubles_the_memory(run):
    assert "so a device needs" in run("plan sim.py:build -n 64 --mesh 2 --x64").out
    assert "--x64" not in run("plan sim.py:spectrum --arg 64x64 --mesh 2 --x64").out


def test_a_script_keeps_its_own_options_and_static_arguments(run):
    Path("script.py").write_text("import argparse; argparse.ArgumentParser().parse_args(); from sim import fixed")
    assert "cube on mesh" in run("plan script.py:fixed --mesh 2 --arg -1e-3 --arg n=8").out
    Path("strict.py").write_text("import sys; sys.exit(2)")
    assert "exited with 2" in run("plan strict.py:main --mesh 2", 2).err


def test_halo_reaches_the_plan(run):
    force = ROOT / "bench" / "corpus" / "force.py"
    assert "halo 3, strays" in run(f"plan {force}:build --mesh 2x2 -n 32 --halo 3").out


def test_check_exits_with_1_on_a_bad_annotation(run):
    lines = run("check sim.py:bad --mesh 2x2 --arg 8x8x8", 1).out.splitlines()
    assert [line[:16] for line in lines] == ["error: sim.py:9:", "error: sim.py:10", "2 errors, 0 warn"]
    found = json.loads(run("check sim.py:bad --devices 4 --arg 8x8x8 --json", 1).out)
    assert [finding["source"]["line"] for finding in found] == [9, 10]
    assert "sim.py:9" in run("plan sim.py:bad --mesh 2x2 --arg 8x8x8", 1).err


def test_check_passes_warnings(run):
    assert "warning: sim.py:12" in run("check sim.py:costly --mesh 2x2 --arg 8x8x8").out
    assert "0 errors, 0 warnings" in run("check sim.py:build --mesh 2x2 -n 16 --html").out
    assert Path("plan.html").exists()


def test_an_error_in_the_function_keeps_its_traceback(run):
    assert 'sim.py", line 16' in run("check sim.py:broken --mesh 2 --arg 8x8", 2).err
    assert "give it --arg" in run("plan sim.py:broken --mesh 2 -n 8", 2).err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        *(
            (f"sim.py:build -n 8 --mesh {text}", "Write it as 8x8")
            for text in ("8x", "axb", "8.5x2", "x=8,8", "8xx8")
        ),
        ("sim.py:build -n 8 --mesh 0x8", "at least one device"),
        ("sim.py:build -n 8 --mesh x=2,x=2", "different axis names"),
        ("sim.py:build -n 8 --mesh 99999x99999", "limit of 1,048,576"),
        ("sim.py:build -n 8 --mesh " + "9" * 5000, "limit of 500 characters"),
        ("sim.py:build -n 8 --devices 99999999999", "limit of 1,048,576"),
        ("sim.py:build -n 8", "Give --mesh"),
        ("sim.py:build -n 8 --mesh 2 --devices 2", "not allowed with"),
        ("sim.py:build -n eight --mesh 2", "positive whole number"),
        ("sim.py:build --mesh 2", "Give -n"),
        ("sim.py:biuld -n 8 --mesh 2", "Did you mean build?"),
        ("sim.py:SIZE -n 8 --mesh 2", "not a function"),
        ("sim.py -n 8 --mesh 2", "names no function"),
        ("gone.py:build -n 8 --mesh 2", "no Python file gone.py"),
        ("gone.away:build -n 8 --mesh 2", "no module gone.away"),
        ("math:sqrt -n 8 --mesh 2", "must return (function, arguments)"),
        ("sim.py:spectrum --mesh 2 --arg f33[8]", "not an argument"),
        ("sim.py:spectrum --mesh 2 --arg 8x8 --arg 1 --arg 2", "too many"),
        ("sim.py:build -n 8 --mesh 2 --halo wide", "not a halo"),
        ("sim.py:build -n 8 --mesh 2 --memory-limit big", "80GiB"),
        ("sim.py:build -n 8 --mesh 2 --json sim.py", "Will not write over"),
        ("sim.py:build -n 8 --mesh 2 --html no/plan.html", "folder that exists"),
        ("sim.py:bare --mesh 2", "followed by an array"),
        ("sim.py:bare -n 8 --mesh 2", "followed by an array"),
        ("sim.py:forgetful -n 8 --mesh 2", "the static ones too"),
        ("sim.py:cube --mesh 2 --arg -1e-3 --arg 8", "sim.py:21: sim.py:cube needs the value of n"),
        ("sim.py:build -n 8 --mesh 2 --reach -1", "rms displacement"),
        ("gone.json", "no plan file"),
        (".", "Cannot read"),
        ("cut.json", "damaged"),
        ("newer.json", "Upgrade"),
        ("newer.json --mesh 2", "finished plan"),
    ],
    ids=lambda text: text[:60],
)
def test_mistakes_get_one_line(run, line, complaint):
    Path("cut.json").write_text(STORED.read_text()[:500])
    Path("newer.json").write_text(STORED.read_text().replace('"version": 1', '"version": 9'))
    printed = run(f"plan {line}", 2)
    assert complaint in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert Path("sim.py").read_text() == SIM


def test_demo_is_wired(run):
    assert "--steps" in run("demo --steps none", 2).err
    assert "demo" in run("").out
