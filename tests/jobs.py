"""Jobs of real processes that meet on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PATIENCE = 600


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(devices=1, port=None, **more):
    """Without the variables of any job that the tests themselves run in."""
    own = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("SLURM_", "OMPI_", "PMI", "PALS_", "JAX_COORDINATOR_"))
    }
    own |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices, "JAX_ENABLE_X64": 1, "PYTHONPATH": ROOT}
    if port:
        own |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    return {name: str(value) for name, value in (own | more).items()}


def slurm_tasks(count, devices=1):
    """The environment that `srun` would give each task."""
    job = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": count, "port": free_port()}
    return [environment(devices, SLURM_PROCID=i, SLURM_LOCALID=i, **job) for i in range(count)]


class Job(contextlib.AbstractContextManager):
    """Starts Python with each list of arguments and environment, and leaves no process behind."""

    def __init__(self, folder, arguments, environments, prefixes=None):
        self.logs, self.processes = [folder / f"process-{i}.log" for i in range(len(arguments))], []
        for log, words, env, prefix in zip(
            self.logs, arguments, environments, prefixes or [()] * len(arguments), strict=True
        ):
            with log.open("w") as out:
                command = [*prefix, sys.executable, *map(str, words)]
                self.processes.append(subprocess.Popen(command, env=env, cwd=folder, stdout=out, stderr=out))

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()  # JAX catches SIGTERM
            process.wait()

    def said(self):
        return [log.read_text() for log in self.logs]

    def wait(self):
        try:
            return [process.wait(PATIENCE) for process in self.processes]
        except subprocess.TimeoutExpired:
            raise AssertionError("\n".join(["The job hangs.", *self.said()])) from None


def finish(folder, arguments, environments, prefixes=None):
    """What each process printed, once all have succeeded."""
    with Job(folder, arguments, environments, prefixes) as job:
        assert not any(job.wait()), "\n".join(job.said())
        return job.said()


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces, joined by a cable. Gives their addresses, and what runs a command on each."""
    names, addresses = [f"autopm-{os.getpid()}-{i}" for i in (0, 1)], ["10.77.0.1", "10.77.0.2"]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        for name, address in zip(names, addresses):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
        # Each host's name is its address, so that gloo needs no name server.
        rename = 'hostname "$0" && exec "$@"'
        yield (
            addresses,
            [
                ["ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", rename, address]
                for name, address in zip(names, addresses)
            ],
        )
    finally:
        for name in names:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)
