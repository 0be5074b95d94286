"""XLA aborts the process when a device has waited about a minute for the others. In a simulation that is normal.

The limits are flags, which XLA reads once, as it starts. So `jax_plugins/autopm_timeouts.py` sets them then, and
importing autopm changes nothing.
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
    """A limit that the user has set stays. So does an XLA_FLAGS that names a file of flags."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("--"):
        added = (f"--{flag}={SECONDS}" for flag in FLAGS if f"--{flag}=" not in given)
        os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()
