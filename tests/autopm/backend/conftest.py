import pytest

from autopm.backend.targets.llvm import body, ffi, host, memory, nests, ptx, shared_grids
from autopm.backend.targets.llvm.code import Code
from planner.kernel.program import Fetch, Write


class ThreadByThread:
    """The GPU's body, with its atomics, in a loop on the host."""

    level = 2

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
        monkeypatch.setattr(shared_grids, "LOG_BYTES", 512)
        monkeypatch.setattr(memory, "CACHED_CELLS", 0)
        monkeypatch.setattr(host, "EFFORTS", (host.EFFORTS[0]._replace(rows=16), host.EFFORTS[-1]))
        if way == "gpu":
            monkeypatch.setattr(host, "Writer", ThreadByThread)
            monkeypatch.setattr(nests, "Writer", ThreadByThread)

    return choose


@pytest.fixture
def checked_bounds(monkeypatch):
    """Makes a `Read` or `Write` that is out of range stop the process, where it could otherwise pass unnoticed."""
    run, name = body.Body._run, host.name_of

    def checked(self, statements):
        for each in statements:
            if isinstance(each, Fetch | Write):
                access, code = self.program.steps[each.value] if isinstance(each, Fetch) else each, self.code
                (offsets,) = self._computed(access.offset)
                outside = code.op("icmp uge", offsets, self.program.buffer(access.memory).size)
                if self._mask is not None:
                    outside = code.op("and", code.spread(outside, self._mask.lanes), self._mask)
                with code.when(code.reduced("or", outside)):
                    code.call("void", "abort")
            run(self, [each])

    monkeypatch.setattr(body.Body, "_run", checked)
    monkeypatch.setattr(host, "name_of", lambda *args: f"{name(*args)}_checked")
