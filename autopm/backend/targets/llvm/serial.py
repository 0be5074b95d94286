"""The scalar loops by which a CPU lists strays and ranks messages. XLA's sort would be far slower."""

from __future__ import annotations

from collections.abc import Callable

from autopm.backend.targets.llvm import ffi
from autopm.backend.targets.llvm.code import Code, Vec

# Rows that stay are skipped so many at a time.
AT_ONCE = 32


def order(rows: int, element: str, kinds: int, index: str) -> Code:
    """`destinations -> order, starts, ends`, as `strays.listed_by_sorting`. The ends are its working space."""
    code = Code()
    with ffi.handler(code, 1, 3) as (destinations, listed, starts, ends):
        with code.count(0, kinds + 1) as kind:
            code.do(f"store {index} 0, ptr {code.at(index, ends, kind)}")
        _each_stray(
            code,
            destinations,
            rows,
            element,
            kinds,
            lambda _, kind: _add(code, index, code.at(index, ends, kind), "1"),
        )
        with code.repeat([("i64", 0), (index, 0)], lambda i, _: code.emit(f"icmp sle i64 {i}, {kinds}")) as loop:
            (kind, total), then = loop
            count = code.emit(f"load {index}, ptr {code.at(index, ends, kind)}")
            for table in (starts, ends):
                code.do(f"store {index} {total}, ptr {code.at(index, table, kind)}")
            then += [code.emit(f"add i64 {kind}, 1"), code.emit(f"add {index} {total}, {count}")]

        def place(row: str, kind: str) -> None:
            at = _cast(code, "zext", index, _add(code, index, code.at(index, ends, kind), "1"), "i64")
            code.do(f"store {index} {_cast(code, 'trunc', 'i64', row, index)}, ptr {code.at(index, listed, at)}")

        _each_stray(code, destinations, rows, element, kinds, place)
    return code


def _each_stray(
    code: Code, destinations: str, rows: int, element: str, kinds: int, visit: Callable[[str, str], object]
) -> None:
    """Calls `visit` with its row and its destination less one. Walking a word's bits saves branches."""
    whole = rows - rows % AT_ONCE
    for start, stop, lanes in ((0, whole, AT_ONCE), (whole, rows, 1)):
        with code.count(start // lanes, stop // lanes) as turn:
            first = code.emit(f"mul i64 {turn}, {lanes}")
            loaded = code.emit(f"load <{lanes} x {element}>, ptr {code.at(element, destinations, first)}, align 1")
            flags = code.op("icmp ne", Vec(loaded, element, lanes), 0)
            word = code.emit(f"zext i{lanes} {code.emit(f'bitcast {flags} to i{lanes}')} to i64")
            with code.repeat([("i64", word)], lambda bits: code.emit(f"icmp ne i64 {bits}, 0")) as ((bits,), then):
                row = code.emit(f"add i64 {first}, {code.call('i64', 'llvm.cttz.i64', f'i64 {bits}', 'i1 true')}")
                given = code.emit(f"load {element}, ptr {code.at(element, destinations, row)}")
                kind = code.emit(f"sub i64 {_cast(code, 'zext', element, given, 'i64')}, 1")
                visit(row, code.call("i64", "llvm.umin.i64", f"i64 {kind}", f"i64 {kinds - 1}"))
                then.append(code.emit(f"and i64 {bits}, {code.emit(f'sub i64 {bits}, 1')}"))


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


def _cast(code: Code, instruction: str, kind: str, number: str, result: str) -> str:
    return code.lane(code.cast(instruction, code.vector(kind, number), result))
