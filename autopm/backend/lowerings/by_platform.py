"""The ops that XLA needs spelled differently for CPUs and for accelerators."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from autopm.backend.registry import Scope, lowering
from autopm.runtime import fft, reshard
from planner.ir import ops


@lowering(ops.Fft, with_scope=True)
def fft_pass(scope: Scope, op: ops.Fft, block: Array) -> Array:
    block = jnp.asarray(block)
    if op.transform == "irfft" and scope.settings.platform != "cpu":
        # cuFFT's inverse real FFT is undefined unless the zero and Nyquist planes are Hermitian.
        block = fft.with_hermitian_planes(block, op.axes, op.output.shape[op.axes[-1]])
    return fft.local_fft(block, op.transform, op.axes, op.output.shape)


@lowering(ops.Reshard, with_scope=True)
def reshard_step(scope: Scope, op: ops.Reshard, block: Array) -> Array:
    return reshard.run_reshard_step(block, op.step, is_cpu=scope.settings.platform == "cpu")
