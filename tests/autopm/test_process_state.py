"""What autopm does to the process that it runs in: JAX's own state, XLA's time limits, and machine code."""

import platform
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import autopm
from autopm import timeouts
from autopm.backend.targets.llvm import handlers as loading
from autopm.backend.targets.llvm.handlers import handlers
from tests import jobs
from tests.helpers import assert_close, assert_same, mesh_of, noise


def run_script(folder, script, **variables):
    return jobs.finish(folder, [["-c", script]], [jobs.environment(2, **variables)])[0]


IMPORTING = """
import os, jax, jax.numpy as jnp
from jax.interpreters import ad
def state():
    return dict(os.environ), dict(jax.config.values), ad.primitive_transposes[jax.lax.fft_p]
before = state()
import autopm
assert state() == before
os.environ["XLA_FLAGS"] = "--xla_cpu_collective_timeout_seconds=77"
mesh = jax.make_mesh((2,), ("x",))
autopm.parallelize(jax.grad(lambda x: abs(jnp.fft.rfft(x)).sum()), mesh).plan(jnp.ones((8, 8)))
assert state()[2] is before[2]
print(os.environ["XLA_FLAGS"])
"""


def test_importing_changes_nothing_and_the_time_limits_are_extended_when_jax_starts(tmp_path):
    flags = dict(each.split("=") for each in run_script(tmp_path, IMPORTING).split() if each.startswith("--"))
    wanted = {f"--{flag}": str(timeouts.SECONDS) for flag in timeouts.FLAGS}
    assert flags == wanted | {"--xla_cpu_collective_timeout_seconds": "77"}


def test_a_process_without_autopm_keeps_its_flags(tmp_path):
    script = "import os, jax; jax.devices(); print(repr(os.environ['XLA_FLAGS']))"
    assert run_script(tmp_path, script, XLA_FLAGS="") == "''\n"


SLOW_CALLS = """
import time, autopm, jax, numpy as np
from jax.experimental import io_callback
autopm.runtime.host.PATIENCE = 0.2
blocks = autopm.Operator(lambda x: x)
blocks.def_callback(in_specs=[0], out_specs=[0])(lambda block, x: time.sleep(5 * (block.offset[0] > 0)) or x)
def fn(x):
    x = blocks(x)
    return x + io_callback(lambda total: time.sleep(5) or total, jax.ShapeDtypeStruct((), x.dtype), x.sum())
assert autopm.parallelize(fn, autopm.cluster_mesh())(np.ones(4096)).max() == 4097
"""


def test_a_callback_may_take_longer_than_xla_waits(tmp_path):
    limits = " ".join(
        f"--xla_cpu_collective_call_{name}_timeout_seconds=2" for name in ("warn_stuck", "terminate")
    )
    assert "Termination timeout" not in run_script(tmp_path, SLOW_CALLS, XLA_FLAGS=limits)


BUSY_DEVICE = """
import time, autopm, jax, numpy as np
from jax.experimental import io_callback
busy = autopm.Operator(lambda x: x)
@busy.def_sharded(in_specs=[0], out_specs=[0])
def _(block, x):
    return io_callback(lambda at, x: time.sleep(70 * (at > 0)) or x, jax.typeof(x), block.offset[0], x)
mesh = jax.sharding.Mesh(jax.devices(), "x")
assert autopm.parallelize(lambda x: busy(x).sum(), mesh)(np.ones(4096)) == 4096
"""


@pytest.mark.slow
def test_a_device_may_be_busy_for_over_a_minute(tmp_path):
    assert "Termination timeout" not in run_script(tmp_path, BUSY_DEVICE, XLA_FLAGS="")


LAST_SNAPSHOT = """
import time, autopm, jax, numpy as np
from jax.experimental import io_callback
def save(i):
    time.sleep(0.3)
    print("saved", i)
def fn(x):
    return jax.lax.scan(lambda x, i: (x + 1, io_callback(save, None, i)), x, np.arange(3))
autopm.parallelize(fn, autopm.cluster_mesh())(np.ones(4096))
"""


def test_a_script_that_ends_at_once_loses_no_callback(tmp_path):
    assert run_script(tmp_path, LAST_SNAPSHOT).splitlines() == [f"saved {i}" for i in range(3)]


def histogram(x):
    return jnp.zeros(64).at[jnp.floor(9 * x).astype(int) % 64].add(x)


def broken(*_):
    raise RuntimeError("no code today")


def test_a_failed_compilation_spoils_no_other(monkeypatch):
    assert_same(histogram, noise(1020))
    run = autopm.parallelize(histogram, mesh_of(2, 2))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no code today"):
        patch.setattr(loading, "_compiled", broken)
        run(noise(1012))
    assert_same(histogram, noise(1016))
    assert_close(run(noise(1012)), histogram(noise(1012)))


def test_clearing_caches_frees_machine_code_and_what_is_still_used_comes_back(monkeypatch):
    x = noise(1008)
    compiled, alone = (
        autopm.parallelize(histogram, mesh_of(*shape)).lower(x).compile() for shape in ((2, 2), (1,))
    )
    assert any(each.engine for each in handlers.by_name.values())
    jax.clear_caches()
    assert not any(each.engine for each in handlers.by_name.values())
    with monkeypatch.context() as patch, pytest.raises(Exception, match=r'no code today.*kernels="xla"'):
        patch.setattr(loading, "_compiled", broken)
        alone(x).block_until_ready()
    assert_close(compiled(x), histogram(x))


def test_clearing_caches_while_kernels_run():
    def steps(x):
        return jax.lax.fori_loop(0, 2000, lambda i, total: total + histogram(x + i % 2), jnp.zeros(64))

    x, deadline = noise(4096), time.monotonic() + 60
    result = autopm.parallelize(steps, mesh_of(2))(x)
    while not result.is_ready() and time.monotonic() < deadline:
        handlers.cache_clear()
        time.sleep(0.02)
    assert_close(result, 1000 * (histogram(x) + histogram(x + 1)))


HUGE_PAGES = """
import re, time, autopm, jax, jax.numpy as jnp
from autopm.backend.targets.llvm import huge_pages
def advised():
    found = re.findall(r"^Size: +(\\d+) kB.*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S)
    return sum(int(size) for size, flags in found if "hg" in flags.split()) // 1024
huge_pages.reports_free_pages, huge_pages.OFTEN_SECONDS = lambda: {is_reporting}, {seconds}
for mib in (40, 44):
    x = jnp.ones(mib * 2**18, "float32").block_until_ready()
    time.sleep(0.1)
    before = advised()
    result = autopm.parallelize(lambda x: x + 1, jax.make_mesh((1,), ("x",)))(x).block_until_ready()
    print(advised() - before)
    result.delete()
    print(advised() - before)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and transparent huge pages",
)
@pytest.mark.parametrize(
    ("is_reporting", "seconds", "advised"),
    [(False, 0, "40 0 44 0"), (True, 0, "0 0 0 0"), (True, 30, "0 0 44 0")],
    ids=["always", "after a pause", "soon after another program"],
)
def test_a_result_gets_huge_pages_and_the_advice_ends_with_it(tmp_path, is_reporting, seconds, advised):
    script = HUGE_PAGES.format(is_reporting=is_reporting, seconds=seconds)
    assert run_script(tmp_path, script).split() == advised.split()
