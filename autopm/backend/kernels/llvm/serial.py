"""The three scalar loops by which a CPU finds strays and ranks their messages. XLA takes long to compile them."""

from __future__ import annotations

from autopm.backend.kernels.llvm import ffi
from autopm.backend.kernels.llvm.code import Code, Vec

FLAGS_AT_ONCE = 64


def count(rows: int, index: str) -> Code:
    """`flags -> how many are set`, as an integer of the type `index`."""
    code = Code()
    with ffi.handler(code, 1, 1) as (flags, total):
        code.do(f"store {index} 0, ptr {total}")
        whole = rows - rows % FLAGS_AT_ONCE
        for start, stop, lanes in ((0, whole, FLAGS_AT_ONCE), (whole, rows, 1)):
            with code.count(start // lanes, stop // lanes) as turn:
                place = code.at(f"[{lanes} x i8]", flags, turn)
                some = Vec(code.emit(f"load <{lanes} x i8>, ptr {place}, align 1"), "i8", lanes)
                _add(code, index, total, code.emit(f"zext i8 {code.reduced('add', some)} to {index}"))
    return code


def walk(rows: int, index: str, batch: int) -> Code:
    """`flags, start -> numbers, next start`: the next `batch` rows that are flagged, filled up with -1."""
    code = Code()
    with ffi.handler(code, 2, 2) as (flags, start, numbers, following):

        def is_going(row: str, filled: str) -> str:
            tests = code.emit(f"icmp slt i64 {row}, {rows}"), code.emit(f"icmp slt i64 {filled}, {batch}")
            return code.emit(f"and i1 {', '.join(tests)}")

        first = code.lane(code.cast("zext", code.vector(index, code.emit(f"load {index}, ptr {start}")), "i64"))
        with code.repeat([("i64", first), ("i64", 0)], is_going) as ((row, filled), then):
            code.do(f"store {index} {_narrowed(code, row, index)}, ptr {code.at(index, numbers, filled)}")
            flag = code.emit(f"load i8, ptr {code.at('i8', flags, row)}")
            step = code.emit(f"zext i8 {flag} to i64")
            then += [code.emit(f"add i64 {row}, 1"), code.emit(f"add i64 {filled}, {step}")]
        code.do(f"store {index} {_narrowed(code, row, index)}, ptr {following}")
        with code.count(filled, batch) as spare:
            code.do(f"store {index} -1, ptr {code.at(index, numbers, spare)}")
    return code


def rank(messages: int, parts: int) -> Code:
    """`owners -> ranks, crowd, counts`, as `routing.ranks_by_sorting`. The counts are its working space."""
    code = Code()
    with ffi.handler(code, 1, 3) as (owners, ranks, crowd, counts):
        with code.count(0, parts + 1) as owner:
            code.do(f"store i32 0, ptr {code.at('i32', counts, owner)}")
        with code.count(0, messages) as message:
            given = code.emit(f"load i32, ptr {code.at('i32', owners, message)}")
            inside = code.call("i32", "llvm.umin.i32", f"i32 {given}", f"i32 {parts}")
            owner = code.emit(f"zext i32 {inside} to i64")
            earlier = _add(code, "i32", code.at("i32", counts, owner), "1")
            code.do(f"store i32 {earlier}, ptr {code.at('i32', ranks, message)}")
        with code.repeat([("i64", 0), ("i32", 0)], lambda i, _: code.emit(f"icmp slt i64 {i}, {parts}")) as loop:
            (owner, most), then = loop
            own = code.emit(f"load i32, ptr {code.at('i32', counts, owner)}")
            then += [
                code.emit(f"add i64 {owner}, 1"),
                code.call("i32", "llvm.smax.i32", f"i32 {most}", f"i32 {own}"),
            ]
        code.do(f"store i32 {most}, ptr {crowd}")
    return code


def _add(code: Code, kind: str, place: str, amount: str) -> str:
    """Gives what was there before."""
    old = code.emit(f"load {kind}, ptr {place}")
    code.do(f"store {kind} {code.emit(f'add {kind} {old}, {amount}')}, ptr {place}")
    return old


def _narrowed(code: Code, number: str, index: str) -> str:
    return code.lane(code.cast("trunc", code.vector("i64", number), index))
