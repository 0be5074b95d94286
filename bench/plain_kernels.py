"""`corpus.force` with a CIC paint and a read written by hand in LLVM IR, as a baseline for generated kernels.

On a CPU each is a plain loop on one thread. On an NVIDIA GPU each particle gets a thread.
"""

import ctypes
import itertools

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
from llvmlite import ir

from bench.corpus import _pm

F32, I32, I64, POINTER = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.PointerType()
THREADS = 256
engines = []  # the machine code lives as long as its engine


def corners(b, n, displacement, row):
    """The eight (cell, weight) pairs of one particle."""
    floor = b.module.declare_intrinsic("llvm.floor", [F32])
    axes = []
    for axis, stride in enumerate((n * n, n, 1)):
        home = b.urem(b.udiv(b.trunc(row, I32), I32(stride)), I32(n))
        x = b.fadd(b.uitofp(home, F32), load(b, displacement, b.add(b.mul(row, I64(3)), I64(axis))))
        low = b.call(floor, [x])
        cell, part = b.fptosi(low, I32), b.fsub(x, low)
        ends = (cell, b.fsub(F32(1), part)), (b.add(cell, I32(1)), part)
        axes.append([(b.mul(b.and_(c, I32(n - 1)), I32(stride)), w) for c, w in ends])
    for (i, u), (j, v), (k, w) in itertools.product(*axes):
        yield b.zext(b.add(b.add(i, j), k), I64), b.fmul(b.fmul(u, v), w)


def at(b, buffer, index):
    return b.gep(buffer, [index], source_etype=F32)


def load(b, buffer, index):
    return b.load(at(b, buffer, index), typ=F32)


def paint(b, n, row, gpu, displacement, _, grid):
    for cell, weight in corners(b, n, displacement, row):
        if gpu:
            b.atomic_rmw("fadd", at(b, grid, cell), weight, "monotonic")
        else:
            b.store(b.fadd(load(b, grid, cell), weight), at(b, grid, cell))


def read(b, n, row, gpu, displacement, *buffers):
    *fields, out = buffers
    sums = [F32(0)] * len(fields)
    for cell, weight in corners(b, n, displacement, row):
        sums = [b.fadd(total, b.fmul(weight, load(b, field, cell))) for total, field in zip(sums, fields)]
    for axis, total in enumerate(sums):
        b.store(total, at(b, out, b.add(b.mul(row, I64(3)), I64(axis))))


def optimised(module, machine):
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def ptx(body, n, buffers):
    """The PTX of a kernel that runs `body` with one thread for each particle."""
    module = ir.Module()
    kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER] * buffers), body.__name__)
    kernel.calling_convention = "ptx_kernel"
    b = ir.IRBuilder(kernel.append_basic_block())
    block, thread = (
        b.zext(b.call(ir.Function(module, ir.FunctionType(I32, []), f"llvm.nvvm.read.ptx.sreg.{name}.x"), []), I64)
        for name in ("ctaid", "tid")
    )
    body(b, n, b.add(b.mul(block, I64(THREADS)), thread), True, *kernel.args)
    b.ret_void()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_70", "+ptx70")
    return machine.emit_assembly(optimised(module, machine))


def handler(body, n, inputs):
    """A loop over the particles behind XLA's C interface. The offsets are those of xla/ffi/api/c_api.h."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), "handler")
    start, describe, run, loop, done = (function.append_basic_block() for _ in range(5))
    b, frame = ir.IRBuilder(start), function.args[0]

    def field(base, offset):
        return b.gep(base, [I64(offset)], source_etype=ir.IntType(8))

    def follow(base, *offsets):
        for offset in offsets:
            base = b.load(field(base, offset), typ=POINTER)
        return base

    b.cbranch(b.icmp_unsigned("==", follow(frame, 8), POINTER(None)), run, describe)
    b.position_at_end(describe)  # XLA first asks for the interface's version
    metadata = follow(frame, 8, 24)
    for offset, value in ((24, 0), (28, 1), (32, 0)):
        b.store(I32(value), field(metadata, offset))
    b.branch(done)
    b.position_at_end(run)
    buffers = [follow(frame, 72, 8 * i, 24) for i in range(inputs)] + [follow(frame, 112, 0, 24)]
    b.branch(loop)
    b.position_at_end(loop)
    row = b.phi(I64)
    body(b, n, row, False, *buffers)
    following = b.add(row, I64(1))
    row.add_incoming(I64(0), run)
    row.add_incoming(following, loop)
    b.cbranch(b.icmp_unsigned("<", following, I64(n**3)), loop, done)
    b.position_at_end(done)
    b.ret(POINTER(None))
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(*host)
    engines.append(llvm.create_mcjit_compiler(optimised(module, machine), machine))
    engines[-1].finalize_object()
    return jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(engines[-1].get_function_address("handler")))


def call(body, n, inputs, out, gpu, **options):
    name = body.__name__
    if not gpu:
        jax.ffi.register_ffi_target(f"{name}{n}", handler(body, n, inputs), platform="cpu")
        return jax.ffi.ffi_call(f"{name}{n}", out, **options)
    source = ptx(body, n, inputs + 1).replace("\n", r"\n").replace("\t", " ").replace('"', r"\"")
    launch = {"grid_x": n**3 // THREADS, "grid_y": 1, "grid_z": 1, "block_x": THREADS, "block_y": 1, "block_z": 1}
    numbers = ", ".join(f"{key} = {value} : i32" for key, value in (launch | {"shared_mem_bytes": 0}).items())
    config = f'{{name = "{name}", kernel_type = "ptx", kernel_data = "{source}", {numbers}}}'
    return jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", out, custom_call_api_version=1, legacy_backend_config=config, **options
    )


def force(n, gpu):
    """`corpus.force` for `n` a power of two."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cube = (n, n, n)
    painted = call(paint, n, 2, jax.ShapeDtypeStruct(cube, "float32"), gpu, input_output_aliases={1: 0})
    gathered = call(read, n, 4, jax.ShapeDtypeStruct((*cube, 3), "float32"), gpu)
    return lambda d: gathered(d, *_pm.pull(jnp.fft.rfftn(painted(d, jnp.zeros(cube))), cube))
