import pytest

from autopm.backend.targets.llvm import ffi, host, memory, ptx
from autopm.backend.targets.llvm.code import Code


class ThreadByThread:
    """The GPU's body, with its atomics, in a loop on the host."""

    def __init__(self, program, _):
        self.program = program

    def module(self):
        code, program = Code(), self.program
        with (
            ffi.handler(code, len(program.operands), len(program.results)) as pointers,
            code.count(0, -(-program.rows // ptx.THREADS) * ptx.THREADS) as row,
        ):
            ptx.one_row(code, program, pointers, row)
        return code


@pytest.fixture
def written_as(monkeypatch):
    """Chooses how the host's kernels are written: for "one thread", for "three threads", or as for a "gpu"."""

    def choose(way):
        name = host.name_of
        monkeypatch.setattr(host, "name_of", lambda *args: f"{name(*args)}_{way.replace(' ', '_')}")
        monkeypatch.setattr(host, "threads_for", lambda _: 3 if way == "three threads" else 1)
        for limit in ("THREAD_ROWS", "BAND_CELLS", "TILE_VECTORS"):
            monkeypatch.setattr(host, limit, 2)
        monkeypatch.setattr(memory, "CACHED_CELLS", 0)
        monkeypatch.setattr(host, "EFFORTS", (host.EFFORTS[0]._replace(rows=16), host.EFFORTS[-1]))
        if way == "gpu":
            monkeypatch.setattr(host, "Writer", ThreadByThread)

    return choose
