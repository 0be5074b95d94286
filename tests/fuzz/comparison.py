"""Runs a function on one device and on a mesh, and compares the results."""

import functools
import os
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import autopm
from autopm.backend import half_length
from autopm.driver.executable import held_bytes
from planner import budget
from planner.passes.rewriting import MemoryPolicy
from tests.helpers import mesh_of
from tests.hlo import unordered_collectives

# XLA may need this many times `peak_bytes`, plus a fixed amount for buffers that do not grow with the arrays.
MOST_UNDERESTIMATE, FIXED_BYTES = 3, 2**15


class Settings(NamedTuple):
    """How a function is parallelised.

    Attributes:
        mesh: The shape of the mesh.
        halo: The option of `parallelize`.
        kernels: The option of `parallelize`, or "both" to try "xla" and "native".
        reach: The option of `parallelize`.
        gradient: "inside" or "outside" `parallelize` to compare gradients, or None to compare values.
        skipped: The names of the passes that are switched off.
        memory_policy: The way of saving memory that the planner is made to use, if any.
        tiny_buffers: Whether the buffers for data from other devices are so small that they overflow.
    """

    mesh: tuple
    halo: object = "auto"
    kernels: str = "native"
    reach: float | None = None
    gradient: str | None = None
    skipped: tuple = ()
    memory_policy: MemoryPolicy | None = None
    tiny_buffers: bool = False

    @property
    def back_ends(self):
        return ("xla", "native") if self.kernels == "both" else (self.kernels,)


class Tolerance(NamedTuple):
    """How far a result may differ from that of one device. By default it may not differ at all.

    Attributes:
        magnitude: If the result may have been rounded, a bound on the numbers that went into it.
        open_zeros: Whether the sign of a zero is left open, as it is after a sum.
    """

    magnitude: float | None = None
    open_zeros: bool = False


EXACT, SUMMED, GRADIENT = Tolerance(), Tolerance(open_zeros=True), Tolerance(256)


def compare(fn, args, settings, tolerances, single_precision=False, reference=None):
    """Asserts that parallel `fn` gives the one-device results of `reference` or `fn`, in the planned memory.

    `fn` returns a list of arrays, or a scalar if `settings` asks for a gradient. `tolerances` has an entry for
    each result, or is one `Tolerance` for all. Returns the program that autopm compiled.
    """
    transform = lambda fn: fn  # noqa: E731
    if settings.gradient:
        transform = functools.partial(jax.grad, argnums=[i for i, x in enumerate(args) if x.dtype.kind == "f"])
    single = transform(reference or fn)
    try:
        want = jax.jit(single)(*args)
    except ZeroDivisionError:  # JAX itself cannot differentiate an FFT of no points
        return None
    tolerances = [tolerances] * len(want) if isinstance(tolerances, Tolerance) else tolerances
    for kernels in settings.back_ends:
        try:
            got, program = _run(fn, transform, args, settings._replace(kernels=kernels))
            try:
                _assert_within(got, want, tolerances, single_precision)
            except AssertionError:
                # XLA's optimiser is sometimes wrong, as on nested dynamic slices that clamp. Eager JAX decides.
                # Unless `jit` is disabled, it would still compile the body of a loop as a whole.
                with jax.disable_jit():
                    eager = single(*map(jnp.asarray, args))
                _assert_within(got, eager, tolerances, single_precision)
        except Exception as error:
            error.add_note(f"This was with kernels={kernels!r}.")
            raise
    return program


def _run(fn, transform, args, settings):
    """Returns the results of parallel `fn` and its compiled program, having checked the plan's memory."""
    options = {"halo": settings.halo, "kernels": settings.kernels, "reach": settings.reach}
    options |= {"memory_limit": 2**40} if settings.memory_policy else {}
    is_outside = settings.gradient == "outside"
    with (
        warnings.catch_warnings(),
        mock.patch.dict(os.environ, AUTOPM_SKIP_PASSES=",".join(settings.skipped)),
        mock.patch.dict(os.environ, AUTOPM_TINY_BUFFERS=str(int(settings.tiny_buffers))),
        # No choice of limits would reach every memory policy, so the policy is dictated.
        mock.patch.object(budget, "as_compiled", lambda _, plan, *__: plan(settings.memory_policy)),
        # Otherwise no FFT of the fuzzer's would be large enough to run at half its length.
        mock.patch.multiple(half_length, MIN_POINTS=32, LENGTHS=range(2, 2**16, 2)),
    ):
        warnings.simplefilter("ignore")
        run = autopm.parallelize(fn if is_outside else transform(fn), mesh_of(*settings.mesh), **options)
        got = (transform(run) if is_outside else run)(*args)
        program = run._prepare(args, {}).program
        compiled = _compiled(program, args)
    estimate, held = program.planned.peak_bytes, held_bytes(compiled)
    if jax.default_backend() == "cpu":
        assert not (pairs := unordered_collectives(compiled.as_text())), f"These may overtake each other: {pairs}"
    assert held <= MOST_UNDERESTIMATE * estimate + FIXED_BYTES, f"peak_bytes is {estimate}, but XLA needs {held}"
    return got, program


def _compiled(program, args):
    """Lowering the program as the call did lets JAX's caches spare a second compilation."""
    with program.compiled.context():
        return program.compiled.jitted.lower(*program.placed(args), *program.constants).compile()


def _assert_within(got, want, tolerances, single_precision):
    for i, (ours, theirs, tolerance) in enumerate(zip(got, want, tolerances, strict=True)):
        ours, theirs, name = np.asarray(ours), np.asarray(theirs), f"result {i}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if ours.dtype == jnp.bfloat16:  # NumPy's comparisons do not know its NaN
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        if tolerance.magnitude is not None:
            magnitude = max(tolerance.magnitude, np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            most = magnitude * (1e-5 if single_precision else 1e-12)
            np.testing.assert_allclose(ours, theirs, 0, most, err_msg=name)
            continue
        np.testing.assert_array_equal(ours, theirs, name)
        if ours.dtype.kind == "f" and not tolerance.open_zeros:
            np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (ours, theirs)), f"zeros of {name}")
