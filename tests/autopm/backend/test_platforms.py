"""Which back end a platform gets, and what is mended for GPUs in ways that a CPU can show."""

import shutil
import subprocess
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm import compat
from autopm.backend import cores
from autopm.backend.targets import cuda
from autopm.backend.targets.cpu import CpuTarget
from autopm.backend.targets.llvm import ffi
from autopm.runtime import fft
from bench.corpus import _pm
from tests.helpers import assert_close, assert_same, mesh_of, noise

POS = 4 * noise(640, 3)


def paint(pos):
    return _pm.paint(pos, (8, 8, 8))


def implementations(run):
    return {op.implementation for op in run.plan(POS).ops if op.kind == "region"}


def cpus(count):
    return jax.make_mesh((count,), ("x",), devices=jax.devices("cpu")[:count])


@pytest.fixture
def pretend(monkeypatch):
    """The CPU devices pass for those of another platform."""
    monkeypatch.setattr(cuda, "_failures", {})
    return lambda platform: monkeypatch.setattr(compat, "platform_of", lambda _: platform)


@pytest.mark.parametrize(
    ("platform", "version", "name"),
    [("cpu", "cpu", "cpu"), ("gpu", "PJRT C API\ncuda 12090", "cuda"), ("gpu", "PJRT C API\nrocm 70000", "rocm")],
)
def test_the_makers_of_gpus_are_told_apart(platform, version, name):
    class Device:
        client = types.SimpleNamespace(platform_version=version)

    Device.platform = platform
    assert compat.platform_of(Device()) == name


@pytest.mark.parametrize(("platform", "factor"), [("cpu", 1), ("cuda", 2), ("rocm", 3), ("tpu", 4)])
def test_each_platform_takes_its_own_branch(platform, factor, pretend):
    def fn(x):
        return lax.platform_dependent(
            x, cpu=lambda x: x, cuda=lambda x: 2 * x, rocm=lambda x: 3 * x, default=lambda x: 4 * x
        )

    pretend(platform)
    assert_close(autopm.parallelize(fn, cpus(2), kernels="xla")(POS), factor * POS)


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_other_platforms_use_xla_quietly_unless_kernels_are_demanded(platform, pretend):
    pretend(platform)
    with warnings.catch_warnings(action="error"):
        assert implementations(autopm.parallelize(paint, cpus(2))) == {"tiled"}
    with pytest.raises(RuntimeError, match=f"cannot run on this {platform} device.*kernels=.auto."):
        autopm.parallelize(paint, cpus(2), kernels="native")(POS)


def test_a_gpu_on_which_the_trial_kernel_fails_falls_back_with_a_warning(pretend, monkeypatch):
    """A CPU really cannot launch PTX."""
    pretend("cuda")
    trials, check = [], cuda.check
    monkeypatch.setattr(cuda, "check", lambda _, device: trials.append(device) or check(cuda.CudaTarget(), device))
    for transform in (lambda run: run, jax.jit):
        run = autopm.parallelize(paint, cpus(2))
        with pytest.warns(RuntimeWarning, match="a trial kernel failed with .*slower path"):
            assert_close(transform(run)(POS), paint(POS))
    assert len(trials) == 1 and implementations(run) == {"tiled"}


def test_the_trial_kernel_passes_where_kernels_work_and_notices_a_wrong_result(monkeypatch):
    device = mesh_of(1).devices.flat[0]
    cuda.check(CpuTarget(), device)
    run = CpuTarget.run
    monkeypatch.setattr(CpuTarget, "run", lambda *args: [result.at[-1].add(1) for result in run(*args)])
    with pytest.raises(ArithmeticError):
        cuda.check(CpuTarget(), device)


def test_an_unknown_version_of_the_c_interface_falls_back(monkeypatch):
    monkeypatch.setattr(ffi, "version", lambda: (1, 0))
    with pytest.warns(RuntimeWarning, match="C interface has version 1.0"):
        assert implementations(autopm.parallelize(paint, cpus(1))) == {"tiled"}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_offsets_are_those_of_jaxlibs_header(tmp_path):
    claims = [
        f"offsetof({struct}, {field}) == {at}" for struct, own in ffi.OFFSETS.items() for field, at in own.items()
    ]
    claims.append(f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}")
    claims.append(f"XLA_FFI_Error_Code_INTERNAL == {ffi.INTERNAL_ERROR}")
    source = tmp_path / "offsets.c"
    source.write_text(
        '#include "xla/ffi/api/c_api.h"\n' + "".join(f'_Static_assert({each}, "");\n' for each in claims)
    )
    done = subprocess.run(
        ["cc", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", source], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("shape", "dims"), [((6, 5, 8), (2,)), ((6, 5, 7), (0, 1, 2)), ((8, 4, 3), (1, 0))])
def test_hermitian_planes_keep_the_transform_and_survive_it(shape, dims):
    lengths = [shape[dim] for dim in dims]
    half = np.fft.rfftn(np.zeros(shape), axes=dims).shape
    modes = noise(*half) + 1j * noise(*half, seed=1)
    mended = np.asarray(fft.with_hermitian_planes(jnp.asarray(modes), dims, lengths[-1]))
    field = np.fft.irfftn(modes, lengths, dims)
    assert_close(np.fft.rfftn(field, axes=dims), mended)


def test_on_a_gpu_every_inverse_real_pass_gets_hermitian_planes(pretend, monkeypatch):
    errors, local_fft = [], fft.local_fft

    def watched(block, kind, dims, shape):
        result = local_fft(block, kind, dims, shape)
        if kind == "irfft":
            jax.debug.callback(
                lambda error: errors.append(float(error)), abs(jnp.fft.rfftn(result, axes=dims) - block).max()
            )
        return result

    pretend("rocm")
    monkeypatch.setattr(fft, "local_fft", watched)
    modes = noise(8, 8, 5) + 1j * noise(8, 8, 5, seed=1)
    assert_close(autopm.parallelize(jnp.fft.irfftn, cpus(4))(modes), np.fft.irfftn(modes))
    jax.effects_barrier()
    assert len(errors) == 4 and max(errors) < 1e-12


def test_complex128_is_scattered_by_parts():
    def fn(pos):
        return jnp.zeros(64, complex).at[pos[:, 0].astype(int)].add(pos[:, 1] * 1j), jnp.ones(640, complex).at[
            pos[:3, 0].astype(int)
        ].add(1j)

    # As emitted, not as compiled: some CPU compilers turn every scatter into a loop.
    text = assert_same(fn, POS, kernels="xla").lower(POS).as_text("hlo")
    scatters = [line for line in text.splitlines() if " scatter(" in line]
    assert scatters and not any("c128" in line for line in scatters)


def test_cudecomp_is_used_only_when_asked_for():
    def notes(fft):
        plan = autopm.parallelize(jnp.fft.fftn, autopm.ProcessMesh((2, 2)), fft=fft).plan(noise(8, 8, 8))
        return {op.note for op in plan.ops if op.note}

    assert (notes("jaxdecomp"), notes("cudecomp")) == (
        {"jaxDecomp's JAX back end"},
        {"jaxDecomp's cudecomp back end"},
    )
    with pytest.raises(ValueError, match="needs a mesh of all the job's NVIDIA GPUs"):
        autopm.parallelize(jnp.fft.fftn, cpus(2), fft="cudecomp")(noise(8, 8, 8))


@pytest.mark.parametrize(
    ("has_the_fault", "steps", "are_loops_serial"), [(True, 1, True), (True, 500, False), (False, 1, False)]
)
def test_an_old_xla_keeps_its_threads_for_ffts_if_they_outweigh_its_loops(
    monkeypatch, has_the_fault, steps, are_loops_serial
):
    monkeypatch.setattr(compat, "THREADED_LOOPS_SERIALISE_FFTS", has_the_fault)
    monkeypatch.setattr("autopm.backend.targets.llvm.host.cores", lambda: 4)

    def smoothed(x):
        return lax.fori_loop(0, steps, lambda _, x: x - x.mean(), jnp.fft.irfftn(jnp.fft.rfftn(x) * 0.5j))

    program = autopm.parallelize(smoothed, cpus(1))._prepare([noise(16, 16, 16)], {}).program
    options = cores.compiler_options(program.compiled.settings, program.graph)
    assert ("xla_disable_hlo_passes" in options) == are_loops_serial


def test_compiler_options_reach_xla(tmp_path):
    run = autopm.parallelize(jnp.sin, cpus(2), compiler_options={"xla_dump_to": str(tmp_path)})
    assert_close(run(POS), np.sin(POS))
    assert any(tmp_path.iterdir())
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_flag"):
        autopm.parallelize(jnp.sin, cpus(2), compiler_options={"xla_no_such_flag": True})(POS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kernels": "llvm"}, ValueError, "kernels is one of"),
        ({"compiler_options": "--xla_dump_to"}, TypeError, "maps the names"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        autopm.parallelize(jnp.sin, cpus(2), **options)
