import os
from importlib.metadata import version

# In every test, padding is filled with NaN, and the graph is verified after each pass.
os.environ.setdefault("AUTOPM_POISON", "1")
os.environ.setdefault("AUTOPM_VERIFY", "1")

# Compiling takes most of the time, so LLVM is told not to try hard.
QUICK_COMPILER = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
    *(["--xla_cpu_use_fusion_emitters=false"] if version("jaxlib").startswith("0.10.") else []),
]
# A deadlock between devices should end the run long before the hours that autopm allows by default.
IMPATIENT = "--xla_cpu_collective_call_terminate_timeout_seconds=300"
os.environ.setdefault("XLA_FLAGS", " ".join([*QUICK_COMPILER, IMPATIENT]))

# Several test processes share any accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest" if jax.default_backend() != "cpu" else None)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
