"""Compiles FFI handlers for this CPU in the background, and frees their machine code with `jax.clear_caches()`.

XLA never forgets a handler's address, and there is no way to know when an executable has run for the last time. So
XLA gets the address of a permanent *stub*: a few instructions that call the real handler through a *slot*. Freeing
a handler empties its slot, and a stub that finds its slot empty has the handler recompiled.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import llvmlite.binding as llvm

from autopm import compat
from autopm.backend.targets.llvm import ffi, threads
from autopm.backend.targets.llvm.code import Code, optimise, parsed

# Stubs are compiled in batches of this size.
STUBS = 32


class _Slot(ctypes.Structure):
    """The memory that a stub shares with Python.

    Attributes:
        address: The address of the handler's machine code, or null if it has been freed.
        calls: The number of calls that are running.
        number: The handler's position in the order of registration.
    """

    _fields_ = (("address", ctypes.c_void_p), ("calls", ctypes.c_int64), ("number", ctypes.c_int64))


@dataclass
class _Handler:
    """One FFI handler.

    Attributes:
        name: The name under which XLA knows it.
        source: Its LLVM IR, compressed. It is kept so that the handler can be recompiled.
        level: LLVM's optimisation level.
        slot: Its stub's slot, once it is registered with XLA.
        engine: The owner of its machine code, or `None` while it has none.
        failure: The message of a failed recompilation, which must stay alive while XLA reads it.
    """

    name: str
    source: bytes
    level: int
    slot: _Slot | None = None
    engine: llvm.ExecutionEngine | None = None
    failure: ctypes.Array[ctypes.c_char] | None = None


class _Handlers:
    """All handlers of this process. LLVM compiles them on a thread of its own while Python keeps tracing."""

    def __init__(self) -> None:
        self.by_name: dict[str, _Handler] = {}
        self._compiler = ThreadPoolExecutor(1, "autopm-llvm")
        self._names_lock, self._engines_lock = threading.Lock(), threading.Lock()
        self._registered: list[_Handler] = []
        self._batches: list[tuple[llvm.ExecutionEngine, ctypes.Array[_Slot]]] = []
        self._pending = threading.local()
        self._reload = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(self._recompile)

    def start(self, name: str, write: Callable[[], Code], level: int) -> str:
        """Starts compiling the handler that `write` returns, unless one of this name has machine code already."""
        with self._names_lock:
            if name not in self.by_name:
                self.by_name[name] = _Handler(name, zlib.compress(str(write()).encode(), 1), level)
                if len(self.by_name) == 1:
                    compat.clear_with_jax(self)
        vars(self._pending).setdefault("futures", []).append(self._compiler.submit(self._load, self.by_name[name]))
        return name

    def finish(self) -> None:
        """Waits until all handlers are registered. A failure is raised once, in the thread that started it."""
        if self.by_name:
            self._compiler.submit(lambda: None).result()
        futures: list[Future[None]] = vars(self._pending).pop("futures", [])
        for future in futures:
            future.result()

    def cache_clear(self) -> None:
        """Frees the machine code of every handler that is not running."""
        with self._engines_lock:
            for handler in self._registered:
                if handler.engine is not None and handler.slot is not None and self._empty_if_idle(handler.slot):
                    handler.engine.close()
                    handler.engine = None

    def _empty_if_idle(self, slot: _Slot) -> bool:
        address = self._batches[0][0].get_function_address("empty_if_idle")
        return bool(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(address)(ctypes.addressof(slot)))

    def _load(self, handler: _Handler) -> None:
        with self._engines_lock:
            if handler.slot is None:
                handler.slot = self._register(handler)
            if handler.engine is None:
                handler.engine = _compiled(zlib.decompress(handler.source).decode(), handler.level)
                handler.slot.address = handler.engine.get_function_address(ffi.HANDLER)

    def _register(self, handler: _Handler) -> _Slot:
        batch, place = divmod(len(self._registered), STUBS)
        if batch == len(self._batches):
            _link_parallel_loop()
            slots = (_Slot * STUBS)()
            self._batches.append((_compiled(str(_stubs(slots, self._reload)), 0), slots))
        engine, slots = self._batches[batch]
        slots[place].number = len(self._registered)
        self._registered.append(handler)
        stub = ctypes.CFUNCTYPE(None)(engine.get_function_address(f"stub{place}"))
        jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(stub), platform="cpu")
        return slots[place]

    def _recompile(self, number: int) -> int | None:
        """Called by a stub whose slot is empty. Returns the address of an error message, or `None` on success."""
        handler = self._registered[number]
        try:
            self._load(handler)
        except Exception as error:
            message = f'autopm could not compile a kernel: {error}. Pass kernels="xla" to run without kernels.'
            handler.failure = handler.failure or ctypes.create_string_buffer(message.encode(errors="replace"))
            return ctypes.addressof(handler.failure)
        return None


handlers = _Handlers()


@functools.cache
def features() -> dict[str, bool]:
    """Maps each instruction set extension, such as "avx2", to whether this CPU has it."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def has_fma() -> bool:
    """Whether this CPU has a fused multiply-add."""
    return bool(features().get("fma", features().get("neon")))


def _compiled(source: str, level: int) -> llvm.ExecutionEngine:
    flags = ",".join(f"{'+' if present else '-'}{name}" for name, present in features().items())
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), flags, opt=level, jit=True)
    # LLVM's global context would keep the module's constants for ever.
    module = parsed(source, machine, llvm.create_context())
    if level > 1:
        optimise(module, machine, 1)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


@functools.cache
def _link_parallel_loop() -> llvm.ExecutionEngine:
    """Compiles the parallel loop. It is never freed, since a worker may start after its handler ends."""
    engine = _compiled(str(threads.parallel_loop()), 0)
    llvm.add_symbol(threads.PARALLEL_LOOP, engine.get_function_address(threads.PARALLEL_LOOP))
    return engine


def _stubs(slots: ctypes.Array[_Slot], reload: Callable[[int], int | None]) -> Code:
    """Defines `stub0`, `stub1`, … for these slots, and `empty_if_idle(slot)`, which returns 1 on success."""
    code = Code()

    def field(name: str) -> str:
        return code.at("i8", "%slot", getattr(_Slot, name).offset)

    def address() -> str:
        return code.emit(f"load atomic ptr, ptr {field('address')} seq_cst, align 8")

    def is_null(place: str) -> str:
        return code.emit(f"icmp eq ptr {code.emit(f'load ptr, ptr {place}')}, null")

    with code.function("internal ptr @dispatch(ptr %frame, ptr %slot) noinline", "ptr %error"):
        error, handler = code.stack("ptr"), code.stack("ptr")
        code.do(f"store ptr null, ptr {error}")
        with ffi.unless_asked_for_version(code):
            # The call is counted before the address is read, since a handler with running calls is never freed.
            code.emit(f"atomicrmw add ptr {field('calls')}, i64 1 seq_cst")

            def is_missing() -> str:
                code.do(f"store ptr {(found := address())}, ptr {handler}")
                return code.emit(f"and i1 {code.emit(f'icmp eq ptr {found}, null')}, {is_null(error)}")

            with code.repeat([], is_missing):
                number = code.emit(f"load i64, ptr {field('number')}")
                function = ctypes.cast(reload, ctypes.c_void_p).value  # type: ignore[arg-type]
                message = code.emit(f"call ptr inttoptr (i64 {function} to ptr)(i64 {number})")
                with code.when(code.emit(f"icmp ne ptr {message}, null")):
                    code.do(f"store ptr {ffi.new_error(code, message)}, ptr {error}")
            with code.when(is_null(error)):
                code.do(f"call void {code.emit(f'load ptr, ptr {handler}')}(ptr %frame)")
            code.emit(f"atomicrmw sub ptr {field('calls')}, i64 1 seq_cst")
        code.do(f"%error = load ptr, ptr {error}")
    with code.function("i32 @empty_if_idle(ptr %slot)", "i32 %emptied"):
        old = code.emit(f"atomicrmw xchg ptr {field('address')}, ptr null seq_cst")
        calls = code.emit(f"load atomic i64, ptr {field('calls')} seq_cst, align 8")
        with code.when(code.emit(f"icmp ne i64 {calls}, 0")):
            code.do(f"store atomic ptr {old}, ptr {field('address')} seq_cst, align 8")
        code.do(f"%emptied = zext i1 {code.emit(f'icmp eq i64 {calls}, 0')} to i32")
    for place in range(len(slots)):
        with code.function(f"ptr @stub{place}(ptr %frame)", "ptr %error"):
            slot = f"inttoptr (i64 {ctypes.addressof(slots[place])} to ptr)"
            code.do(f"%error = call ptr @dispatch(ptr %frame, ptr {slot})")
    return code
