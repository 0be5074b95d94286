"""FFTs that are delegated to jaxDecomp. They run on whole sharded arrays, outside `shard_map`."""

from __future__ import annotations

import importlib
from types import ModuleType

import jax
from jax import Array

from autopm.backend.registry import lowering
from autopm.settings import Settings
from planner.ir import ops
from planner.passes.rewriting import Delegate


def _jaxdecomp() -> ModuleType:
    try:
        return importlib.import_module("jaxdecomp")
    except ImportError as error:
        raise ImportError(
            f'fft="jaxdecomp" needs jaxDecomp, which cannot be imported: {error}. '
            'Run `pip install jaxdecomp`, or use fft="native".'
        ) from error


def delegate(settings: Settings) -> Delegate | None:
    """Return what the planner needs to know about jaxDecomp, or `None` if autopm's own FFTs are used."""
    if settings.fft == "native":
        return None
    contiguous = _jaxdecomp().config.transpose_axis_contiguous
    if settings.fft == "cudecomp" and isinstance(settings.devices, jax.sharding.Mesh):
        _check_cudecomp(settings)
    backend = "cudecomp" if settings.fft == "cudecomp" else "JAX"
    return Delegate(backend, "" if contiguous else "is configured with transpose_axis_contiguous=False")


def _check_cudecomp(settings: Settings) -> None:
    if settings.platform != "cuda" or not jax.process_count() == jax.device_count() == settings.mesh.size:
        need = "a mesh of all the job's NVIDIA GPUs, with one process for each"
    elif not importlib.import_module("jaxdecomplib._jaxdecomp").registrations():
        need = "a jaxDecomp that was built with cuDecomp"
    else:
        return
    raise ValueError(f'fft="cudecomp" needs {need}. Use fft="native" or fft="jaxdecomp" otherwise.')


@lowering(ops.DelegatedFft)
def delegated_fft(op: ops.DelegatedFft, array: Array) -> Array:
    # Each direction gets the norm under which it does not scale, so that no count of points can overflow.
    return getattr(_jaxdecomp(), str(op))(array, norm="forward" if op.inverse else "backward", backend=op.backend)
