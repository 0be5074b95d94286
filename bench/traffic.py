"""Counts the bytes that a job of real processes sends. They run on this machine, and Linux counts for them.

The counter is that of the loopback device, so other local traffic adds to the figure.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

COUNTERS = Path("/proc/net/dev")
MESH = [4, 1]
PATIENCE = 1200  # seconds


def bytes_per_particle(names: list[str], n: int) -> dict[str, float]:
    """What all processes together send in one call of each program, for each particle."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "sent.json")
        command = [sys.executable, "-m", "bench.traffic", json.dumps([names, n, port, str(output)])]
        workers = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(MESH[0])]
        try:
            for worker in workers:
                if status := worker.wait(PATIENCE):
                    raise subprocess.CalledProcessError(status, worker.args)
        finally:
            for worker in workers:
                worker.kill()  # JAX catches SIGTERM
        return dict(json.loads(output.read_text()))


def _work(names: list[str], n: int, port: int, output: str, rank: int) -> None:
    import jax
    from jax.experimental.multihost_utils import sync_global_devices

    jax.distributed.initialize(f"127.0.0.1:{port}", MESH[0], rank, cluster_detection_method="deactivate")

    import autopm
    from bench.contenders import mesh_of, program

    def counted() -> int:
        sync_global_devices("counted")
        return int(COUNTERS.read_text().partition("lo:")[2].split()[0])

    sent = {}
    for name in names:
        fn, args = program(name, n)
        run, args = autopm.parallelize(fn, mesh_of(MESH)), jax.device_get(args)
        jax.block_until_ready(run(*args))
        before = counted()
        jax.block_until_ready(run(*args))
        sent[name] = (counted() - before) / (args[0].size // 3)
    if rank == 0:
        Path(output).write_text(json.dumps(sent))


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]), rank=int(sys.argv[2]))
