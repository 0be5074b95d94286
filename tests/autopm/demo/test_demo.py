import argparse
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from matplotlib.image import imread

import autopm
from autopm.demo import command, picture, simulation
from tests.helpers import assert_same, mesh_of

KEY = jax.random.key(0)


def demo(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(list(map(str, arguments))))


def test_growth_is_that_of_the_textbooks():
    matter_only, flat = simulation.Universe(omega_m=1.0), simulation.Universe(omega_m=0.3)
    assert simulation.growth(matter_only, 0.5) == pytest.approx(0.5, rel=1e-3)
    assert simulation.growth(flat, 1.0) == pytest.approx(0.779, rel=1e-3)
    slope = jax.grad(simulation.growth, 1)(flat, 0.5)
    assert simulation.growth_momentum(flat, 0.5) == pytest.approx(
        float(0.5**3 * simulation.expansion_rate(flat, 0.5) * slope), rel=1e-3
    )


@pytest.mark.slow
def test_mass_is_conserved_and_the_largest_scales_grow_linearly():
    run = autopm.parallelize(simulation.simulate, mesh_of(2, 2), static_argnames=("n", "steps"))
    out = run(KEY, simulation.Universe(box=1000.0), n=64, steps=4)
    assert len(out["density"].sharding.device_set) == 4 and not out["density"].is_fully_replicated
    assert np.asarray(out["density"]).sum() == pytest.approx(64**3, rel=1e-12)
    # The power has grown 60 times since the start; the grid's smoothing costs the first shell about 2%.
    assert out["power"][0] / out["linear_power"][0] == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_same_answer_on_uneven_blocks():
    assert_same(lambda key: simulation.simulate(key, simulation.Universe(box=40.0), 10, 2), KEY, mesh=(4, 2))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_the_picture_outlines_the_blocks_that_are_painted(shape):
    run = autopm.parallelize(
        lambda key: simulation.simulate(key, simulation.Universe(), 128, 2), autopm.ProcessMesh(shape)
    )
    plan = run.plan(KEY)
    layout = picture.painted_layout(plan)
    paint = [op for op in plan.ops if op.kind == "put" and len(op.outputs[0].shape) == 3][-1]
    assert layout.shape == (128, 128, 128) and layout.dims_mapping == paint.outputs[0].dims_mapping


def test_command_reports_and_draws(tmp_path, capsys):
    assert demo("-n", 16, "--steps", 2, "-o", tmp_path / "[web].png") == 0
    said = capsys.readouterr().out
    assert "8 CPU devices" in said and "simulation.py:" in said and "MiB on each" in said and "[web].png" in said
    assert float(re.search(r"Difference from one device +(\S+)", said)[1]) < 1e-10
    assert imread(tmp_path / "[web].png")[200:400, 200:400, :3].std(axis=(0, 1)).min() > 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "missing/web.png"], "Cannot write"),
        (["-o", "web.txt"], "ends in one of .png"),
        (["--processes", 2], "give all of"),
        (["--coordinator", "127.0.0.1", "--processes", 2, "--process-id", 0], "host and a free port"),
        (["--coordinator", "127.0.0.1:x", "--processes", 2, "--process-id", 2], "from 0 to 1, not 2"),
    ],
)
def test_bad_options_get_one_line_before_any_work(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert demo(*arguments) == 2
    said = capsys.readouterr()
    assert message in said.err and said.err.count("\n") == 1 and not said.out


def test_importing_the_command_leaves_the_devices_open():
    script = "import jax, autopm.demo.command\n"
    script += "jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count('cpu'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300) == "3\n"
