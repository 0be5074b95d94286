"""Compiles a kernel program to PTX, with a thread for each row and atomic paints."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from autopm import compat
from autopm.backend.targets.llvm import arithmetic, numbers
from autopm.backend.targets.llvm.body import Body
from autopm.backend.targets.llvm.code import Code, Vec, optimise, parsed
from autopm.backend.targets.llvm.numbers import Number
from planner.ir.ops import COMBINERS
from planner.ir.tensor import category
from planner.kernel.program import KernelProgram, Paint
from planner.sharding.layout import ceil_div

CALL = "__gpu$xla.gpu.ptx"
THREADS = 256
# The driver compiles PTX for any later GPU. This is the oldest that has all the atomics used here.
ARCHITECTURE, PTX_VERSION = "sm_70", "+ptx70"


@functools.cache
def libdevice() -> Path | None:
    """NVIDIA's maths functions, which PTX lacks. XLA uses the same ones."""
    roots = (compat.cuda_root(), os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    files = (Path(root, "nvvm", "libdevice", "libdevice.10.bc") for root in roots if root)
    return next((file for file in files if file.is_file()), None)


def kernel_name(program: KernelProgram) -> str:
    return f"autopm_{program.digest}"


@functools.lru_cache(256)
def assembly(program: KernelProgram) -> str:
    """The PTX source. Its parameters are the custom call's: operands, grids, and then all results."""
    code, name, operands = Code(for_cuda=True), kernel_name(program), len(program.operands)
    given = [f"%operand{i}" for i in range(operands)]
    results = [f"%result{i}" for i in range(len(program.results))]
    parameters = [
        *(f"ptr noalias readonly {pointer}" for pointer in given),
        *(f"ptr %grid{i}" for i in range(len(program.paints))),
        *(f"ptr {pointer}" for pointer in results),
    ]
    with code.function(f"ptx_kernel void @{name}({', '.join(parameters)})"):
        block, thread = (
            code.emit(f"zext i32 {code.call('i32', f'llvm.nvvm.read.ptx.sreg.{each}.x')} to i64")
            for each in ("ctaid", "tid")
        )
        one_row(
            code,
            program,
            [*given, *results],
            code.emit(f"add i64 {code.emit(f'mul i64 {block}, {THREADS}')}, {thread}"),
        )
    machine = _machine()
    module = parsed(str(code), machine)
    if code.uses_maths:
        _link_libdevice(module, name)
    optimise(module, machine, 2)
    return machine.emit_assembly(module)


def one_row(code: Code, program: KernelProgram, pointers: Sequence[str], row: str) -> None:
    """Emits the work of the thread that has this row."""

    def update(paint: Paint, grid: str, offset: Vec, components: Sequence[Number], mask: Vec) -> None:
        with code.when(code.lane(mask)):
            for i, part in enumerate(itertools.chain(*components)):
                _paint(code, paint, body.address(grid, paint.buffer.dtype, offset, i), part)

    with code.when(code.emit(f"icmp ult i64 {row}, {program.rows}")):
        scratch = [code.stack(f"[{each.size * each.dtype.itemsize} x i8]") for each in program.scratch]
        grids = pointers[len(program.operands) + len(program.stores) :]
        painters = [functools.partial(update, *each) for each in zip(program.paints, grids)]
        body = Body(code, program, [*pointers, *scratch], row, 1, painters=painters)
        body.run()


def _paint(code: Code, paint: Paint, place: str, value: Vec) -> None:
    dtype, element, align = (
        paint.buffer.dtype,
        numbers.stored_element(paint.buffer.dtype),
        numbers.alignment(paint.buffer.dtype),
    )
    if paint.how == "set":
        code.do(f"store {element} {code.lane(numbers.to_memory(code, value, dtype))}, ptr {place}")
    elif atomic := _atomic(paint):
        code.emit(f"atomicrmw {atomic} ptr {place}, {element} {code.lane(value)} monotonic")
    else:
        bits = f"i{8 * align}"
        starts = [(bits, code.emit(f"load atomic {bits}, ptr {place} monotonic, align {align}")), ("i1", "true")]
        with code.repeat(starts, lambda _, again: again) as ((seen, _), following):
            old = numbers.from_memory(code, code.cast("bitcast", code.vector(bits, seen), element), dtype)
            (new,) = arithmetic.basic(code, COMBINERS[paint.how], dtype, (old,), (value,))
            wanted = code.lane(code.cast("bitcast", numbers.to_memory(code, new, dtype), bits))
            found = code.emit(f"cmpxchg ptr {place}, {bits} {seen}, {bits} {wanted} monotonic monotonic")
            now, swapped = (code.emit(f"extractvalue {{{bits}, i1}} {found}, {i}") for i in range(2))
            following += [now, code.emit(f"xor i1 {swapped}, true")]


def _atomic(paint: Paint) -> str:
    """The atomic instruction for this paint, or an empty string if it needs a compare-and-swap loop."""
    kind = category(paint.buffer.dtype)
    if paint.buffer.dtype.itemsize < 4 or paint.how == "prod":
        return ""
    if kind in ("float", "complex"):
        return "fadd" if paint.how == "sum" else ""
    return "u" * (kind == "uint" and paint.how in ("max", "min")) + COMBINERS[paint.how]


def _link_libdevice(module: llvm.ModuleRef, kernel: str) -> None:
    file = libdevice()
    assert file, "The plan has a kernel with maths functions only if libdevice is there."
    library = llvm.parse_bitcode(file.read_bytes())
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name != kernel:
            function.linkage = "internal"


@functools.cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(ARCHITECTURE, PTX_VERSION)


def launch_config(program: KernelProgram) -> str:
    """The configuration of XLA's custom call, as an MLIR dictionary."""
    source = assembly(program).translate({ord(character): f"\\{ord(character):02X}" for character in '\\"\n\t'})
    sizes = {
        "grid_x": ceil_div(program.rows, THREADS),
        "grid_y": 1,
        "grid_z": 1,
        "block_x": THREADS,
        "block_y": 1,
        "block_z": 1,
    }
    counts = ", ".join(f"{name} = {size} : i32" for name, size in (sizes | {"shared_mem_bytes": 0}).items())
    return f'{{name = "{kernel_name(program)}", kernel_type = "ptx", kernel_data = "{source}", {counts}}}'
