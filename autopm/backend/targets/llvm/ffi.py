"""Everything that depends on XLA's C interface (`xla/ffi/api/c_api.h`): typed handlers and the thread pool."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from autopm.backend.targets.llvm.code import Code

# The byte offsets of struct fields in versions 0.3 to 0.6. Within a major version XLA only appends fields.
MAJOR, OLDEST_MINOR, NEWEST_MINOR = 0, 3, 6
OFFSETS = {
    "XLA_FFI_CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args.args": 72, "rets.rets": 112},
    "XLA_FFI_Buffer": {"data": 24},
    "XLA_FFI_Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "XLA_FFI_Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
    "XLA_FFI_Api": {"XLA_FFI_Error_Create": 48, "XLA_FFI_Error_Destroy": 64, "XLA_FFI_ThreadPool_Schedule": 136},
    "XLA_FFI_ThreadPool_Schedule_Args": {
        "struct_size": 0,
        "extension_start": 8,
        "ctx": 16,
        "task": 24,
        "data": 32,
    },
    "XLA_FFI_Error_Create_Args": {"struct_size": 0, "extension_start": 8, "message": 16, "errc": 24},
    "XLA_FFI_Error_Destroy_Args": {"struct_size": 0, "extension_start": 8, "error": 16},
}
METADATA_EXTENSION, INTERNAL_ERROR = 1, 13
HANDLER = "handler"


@functools.cache
def version() -> tuple[int, int]:
    """The major and minor version of the C interface in the installed jaxlib."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(found["MAJOR"]), int(found["MINOR"])


def obstacle() -> str:
    """Why no handler can be written for this jaxlib, or the empty string if one can."""
    try:
        major, minor = version()
    except (OSError, KeyError) as error:
        return f"the version of XLA's C interface cannot be read from jaxlib's headers ({error})"
    known = major == MAJOR and minor >= OLDEST_MINOR
    return (
        ""
        if known
        else f"XLA's C interface has version {major}.{minor}, not {MAJOR}.{OLDEST_MINOR} or a later {MAJOR}.x"
    )


def _field(code: Code, base: str, struct: str, name: str) -> str:
    return code.at("i8", base, OFFSETS[f"XLA_FFI_{struct}"][name])


def _pointer(code: Code, base: str, struct: str, name: str) -> str:
    return code.emit(f"load ptr, ptr {_field(code, base, struct, name)}")


@contextlib.contextmanager
def unless_asked_for_version(code: Code) -> Iterator[None]:
    """Answers XLA's first call, which only asks for the handler's API version. Other calls run the block."""
    extension, asked = _pointer(code, "%frame", "CallFrame", "extension_start"), code.stack("i1")
    code.do(f"store i1 false, ptr {asked}")
    with code.when(code.emit(f"icmp ne ptr {extension}, null")):
        kind = code.emit(f"load i32, ptr {_field(code, extension, 'Metadata_Extension', 'extension_base.type')}")
        with code.when(code.emit(f"icmp eq i32 {kind}, {METADATA_EXTENSION}")):
            metadata = _pointer(code, extension, "Metadata_Extension", "metadata")
            for name, value in zip(OFFSETS["XLA_FFI_Metadata"], (MAJOR, min(version()[1], NEWEST_MINOR), 0)):
                code.do(f"store i32 {value}, ptr {_field(code, metadata, 'Metadata', name)}")
            code.do(f"store i1 true, ptr {asked}")
    with code.when(code.emit(f"xor i1 {code.emit(f'load i1, ptr {asked}')}, true")):
        yield


@contextlib.contextmanager
def handler(code: Code, operands: int, results: int) -> Iterator[list[str]]:
    """Defines the handler, and yields pointers to the data of its first `operands` arguments and its results."""
    with code.function(f"void @{HANDLER}(ptr %frame)"):
        lists = (
            (_pointer(code, "%frame", "CallFrame", name), count)
            for name, count in (("args.args", operands), ("rets.rets", results))
        )
        buffers = [
            code.emit(f"load ptr, ptr {code.at('ptr', each, i)}") for each, count in lists for i in range(count)
        ]
        yield [_pointer(code, buffer, "Buffer", "data") for buffer in buffers]


def _api_call(code: Code, result: str, name: str, *values: str) -> str:
    """The text of a call to a function of XLA's API. The calling function must have the handler's `%frame`."""
    api, size = _pointer(code, "%frame", "CallFrame", "api"), 16 + 8 * len(values)
    arguments = code.stack(f"[{size} x i8]")
    for field, value in zip(OFFSETS[f"XLA_FFI_{name}_Args"], (f"i64 {size}", "ptr null", *values), strict=True):
        code.do(f"store {value}, ptr {_field(code, arguments, f'{name}_Args', field)}")
    return f"call {result} {_pointer(code, api, 'Api', f'XLA_FFI_{name}')}(ptr {arguments})"


def new_error(code: Code, message: str) -> str:
    """Creates the error that a handler returns in order to fail with this C string as its message."""
    return code.emit(_api_call(code, "ptr", "Error_Create", f"ptr {message}", f"i32 {INTERNAL_ERROR}"))


def schedule(code: Code, task: str, data: str) -> str:
    """Asks XLA's thread pool to run `task(data)`, and returns a flag that says whether it accepted."""
    context = _pointer(code, "%frame", "CallFrame", "ctx")
    error = code.emit(_api_call(code, "ptr", "ThreadPool_Schedule", *(f"ptr {x}" for x in (context, task, data))))
    with code.when(code.emit(f"icmp ne ptr {error}, null")):
        code.do(_api_call(code, "void", "Error_Destroy", f"ptr {error}"))
    return code.emit(f"icmp eq ptr {error}, null")
