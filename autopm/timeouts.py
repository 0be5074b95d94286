"""Extends the time for which XLA lets a device wait for the others.

By default XLA aborts the process after about a minute, but longer waits are normal in a simulation. The limits are
flags that XLA reads once, as it starts. `jax_plugins/autopm_timeouts.py` sets them at that moment, so that
importing autopm does not itself change the environment.
"""

import os

FLAGS = (
    "xla_cpu_collective_call_terminate_timeout_seconds",
    "xla_cpu_collective_timeout_seconds",
    "xla_gpu_first_collective_call_terminate_timeout_seconds",
    "xla_gpu_executable_terminate_timeout",
)
SECONDS = 6 * 3600


def extend_timeouts() -> None:
    """Adds the limits to XLA_FLAGS, except those that the user has set.

    An XLA_FLAGS that names a file is left alone.
    """
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("--"):
        added = (f"--{flag}={SECONDS}" for flag in FLAGS if f"--{flag}=" not in given)
        os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()
