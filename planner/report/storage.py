"""Writes and reads the plan file, which is JSON with a format version.

The structs below are its schema. They are separate from the records, so that a change to a record cannot change
the format by accident. `upgrade` is the only code that knows what earlier releases wrote.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from planner.ir.findings import Alive, Finding
from planner.ir.tensor import Source
from planner.report.records import Body, OpRecord, PlanRecord, Port, Seconds, TensorRecord
from planner.sharding.hardware import Hardware
from planner.sharding.layout import Layout, Split, digits_fit, in_order
from planner.sharding.mesh import ProcessMesh
from planner.words import clipped, in_bytes, printable

FORMAT, VERSION = "autopm-plan", 1
# The largest plan seen so far, of 28,000 ops, takes about a twentieth of this.
MAX_FILE_BYTES = 2**28
MAX_RANK, MAX_NESTING = 64, 100
MAX_NUMBER = 2**256

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
Ids = tuple[Count, ...]
T = TypeVar("T")


class _Mesh(msgspec.Struct, omit_defaults=True):
    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    link_costs: tuple[float, ...]
    hardware: dict[str, int | float] | None = None


class _Split(msgspec.Struct):
    dim: Count
    stride: Positive
    size: Positive
    axes: Ids


class _Layout(msgspec.Struct):
    shape: Annotated[Ids, msgspec.Meta(max_length=MAX_RANK)]
    splits: tuple[_Split, ...]
    partial: Ids
    reduction: str


class _Tensor(msgspec.Struct):
    dtype: str
    itemsize: Count
    layout: Count
    annotated: bool
    parameter: bool
    why: str


class _Body(msgspec.Struct):
    inputs: Ids
    outputs: Ids


class _Op(msgspec.Struct, omit_defaults=True):
    type: str
    kind: str
    original_id: int
    serves: str
    file: str
    line: int
    inputs: Ids
    outputs: Ids
    implementation: str
    implementation_index: int
    trips: Count
    why: str
    bodies: tuple[_Body, ...]
    is_launch: bool
    parent: Count | None
    branch: Count
    mesh_annotated: bool
    chunk_id: int
    moved_bytes: Count
    collectives: Count
    halo: Ids | None
    replicates: bool
    note: str
    library: tuple[str, int] | None = None
    stray_bytes: Count = 0
    expected_stray_bytes: Count = 0


class _Port(msgspec.Struct, omit_defaults=True):
    name: str
    tensor: Count
    replicates: bool = False


class _Finding(msgspec.Struct, omit_defaults=True):
    severity: str
    code: str
    file: str
    line: int
    message: str
    remedy: str
    library: tuple[str, int] | None = None


class _Alive(msgspec.Struct):
    file: str
    line: int
    bytes: Count
    what: str


class _File(msgspec.Struct, omit_defaults=True):
    format: str
    version: int
    name: str
    mesh: _Mesh
    peak_bytes: Count
    moved_bytes: Count
    arguments: list[_Port]
    constants: list[_Port]
    results: list[_Port]
    findings: list[_Finding]
    layouts: list[_Layout]
    tensors: list[_Tensor]
    ops: list[_Op]
    alive: list[_Alive]
    savings: str
    cost: Amount | None = None
    seconds: tuple[Amount, Amount, Amount] | None = None


# The fields that an op's record and its entry in the file have in common.
_COMMON_FIELDS = tuple(
    name
    for name in _Op.__struct_fields__
    if name not in ("file", "line", "library", "inputs", "outputs", "bodies")
)


def to_json(plan: PlanRecord) -> str:
    """Returns the plan as ASCII text.

    Each layout, tensor and op has its own line, so that `diff` can compare plans.
    """
    ports = (plan.arguments, plan.constants, plan.results)
    produced = [t for op in plan.ops for t in (*op.outputs, *(t for body in op.bodies for t in body.inputs))]
    by_id = {tensor.id: tensor for tensor in (*(port.tensor for side in ports for port in side), *produced)}
    tensors = [by_id[number] for number in range(len(by_id))]
    layouts = {layout: i for i, layout in enumerate(dict.fromkeys(tensor.layout for tensor in tensors))}
    arguments, constants, results = (
        [_Port(port.name, port.tensor.id, port.replicates) for port in side] for side in ports
    )
    document = _File(
        FORMAT,
        VERSION,
        plan.name,
        _Mesh(
            plan.mesh.shape,
            tuple(map(str, plan.mesh.axis_names)),
            plan.mesh.link_costs,
            _rates(plan.mesh.hardware),
        ),
        plan.peak_bytes,
        plan.moved_bytes,
        arguments,
        constants,
        results,
        [
            _Finding(f.severity, f.code, *f.source, f.message, f.remedy, _library_line(f.source))
            for f in plan.findings
        ],
        [_Layout(e.shape, tuple(_Split(*split) for split in e.splits), e.partial, e.reduction) for e in layouts],
        [_Tensor(t.dtype, t.itemsize, layouts[t.layout], t.annotated, t.parameter, t.why) for t in tensors],
        [_op_entry(op) for op in plan.ops],
        [_Alive(*each.source, each.bytes, each.what) for each in plan.alive],
        plan.savings,
        plan.cost,
        None if plan.seconds is None else plan.seconds.__getnewargs__(),
    )

    def entry(key: str, value: Any) -> str:
        rows = isinstance(value, list) and value
        return f' "{key}": ' + (
            "[\n  " + ",\n  ".join(map(json.dumps, rows)) + "\n ]" if rows else json.dumps(value)
        )

    return (
        "{\n" + ",\n".join(entry(*item) for item in msgspec.to_builtins(document, enc_hook=int).items()) + "\n}\n"
    )


def _rates(hardware: Hardware | None) -> dict[str, int | float] | None:
    """Returns the hardware's figures as built-in numbers, since a user may have given NumPy scalars."""
    if hardware is None:
        return None
    return {name: int(x) if name == "devices_per_host" else float(x) for name, x in hardware._asdict().items()}


def _library_line(source: Source) -> tuple[str, int] | None:
    return source.library and (source.library.file, source.library.line)


def _source(entry: _Op | _Finding) -> Source:
    return Source(entry.file, entry.line).calling(entry.library and Source(*entry.library))


def _ids(tensors: Iterable[TensorRecord]) -> tuple[int, ...]:
    return tuple(tensor.id for tensor in tensors)


def _op_entry(op: OpRecord) -> _Op:
    return _Op(
        file=op.source.file,
        line=op.source.line,
        library=_library_line(op.source),
        inputs=_ids(op.inputs),
        outputs=_ids(op.outputs),
        bodies=tuple(_Body(_ids(body.inputs), _ids(body.outputs)) for body in op.bodies),
        **{name: getattr(op, name) for name in _COMMON_FIELDS},
    )


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a parsed plan file of any release with every key that today's schema requires.

    The document has not been validated yet, so anything that is malformed is passed on for the schema to refuse.
    """
    document = {"alive": [], "savings": "", **document}
    if isinstance(ops := document.get("ops"), list):
        # In a file that does not say which ops launch kernels, only particle regions do.
        document["ops"] = [
            {"is_launch": op.get("kind") == "region", **op} if isinstance(op, dict) else op for op in ops
        ]
    return document


def read(path: str | os.PathLike[str], as_layout: Callable[[Layout], Layout]) -> PlanRecord:
    """Reads a plan file. Anything that is wrong with its contents raises a `ValueError` of one line."""
    name = printable(os.fspath(path))
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = file.read(MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else b""
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise ValueError(f"{name} is past the limit of {in_bytes(MAX_FILE_BYTES)} for a plan file.")
    return from_json(data, name, as_layout)


def from_json(
    data: str | bytes, name: str, as_layout: Callable[[Layout], Layout], axis_names: Sequence[Any] | None = None
) -> PlanRecord:
    """Parses the text of a plan file.

    Args:
        data: The text.
        name: What to call the text in errors.
        as_layout: Converts each layout to the class that the caller wants in the records.
        axis_names: Replaces the names of the mesh axes, which the file can hold only as strings.
    """
    again = "Write it again with plan.to_json(path) or `autopm plan --json`."
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = (
            "it is nested too deeply" if isinstance(error, RecursionError) else error if data else "it is empty"
        )
        raise ValueError(f"{name} is damaged or not JSON: {cause}. {again}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{name} is not a plan file: it lacks "format": "{FORMAT}". {again}')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{name} has format version {clipped(str(version), 20)}, and this autopm reads up to {VERSION}. "
            "Upgrade autopm to open it."
        )
    try:
        return _records(msgspec.convert(upgrade(document), _File), as_layout, axis_names)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(
            f"{name} is damaged: {clipped(printable(str(error)).rstrip('.'), 200)}. {again}"
        ) from None


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _at(items: list[T], number: int, what: str) -> T:
    if number >= len(items):
        raise ValueError(f"it refers to {what} {number}, but has only {len(items)}")
    return items[number]


def _layout(mesh: ProcessMesh, stored: _Layout, number: int) -> Layout:
    splits = tuple(Split(each.dim, each.stride, each.size, each.axes) for each in stored.splits)
    axes = [*(axis for split in splits for axis in split.axes), *stored.partial]
    _require(
        len(set(axes)) == len(axes)
        and all(axis < mesh.ndim for axis in axes)
        and all(split.axes and split.dim < len(stored.shape) and stored.shape[split.dim] for split in splits)
        and math.prod(size or 1 for size in stored.shape) < MAX_NUMBER
        and splits == in_order(splits)
        and digits_fit(stored.shape, splits),
        f"layout {number} does not fit its shape or the mesh",
    )
    return Layout(mesh, stored.shape, splits, stored.partial, stored.reduction)


def _records(file: _File, as_layout: Callable[[Layout], Layout], axis_names: Sequence[Any] | None) -> PlanRecord:
    """Builds the records, after checking what the schema cannot: that the entries refer to each other validly."""
    _require(file.version >= 1, f"there is no format version {file.version}")
    counts = [file.peak_bytes, file.moved_bytes, *(tensor.itemsize for tensor in file.tensors)]
    counts += [
        count for op in file.ops for count in (op.moved_bytes, op.trips, op.stray_bytes, op.expected_stray_bytes)
    ]
    counts += [each.bytes for each in file.alive]
    _require(max(counts) < MAX_NUMBER, "a count is past the limit of 2**256")
    mesh = ProcessMesh(
        file.mesh.shape, axis_names or file.mesh.axis_names, file.mesh.link_costs, hardware=file.mesh.hardware
    )
    layouts = [as_layout(_layout(mesh, stored, number)) for number, stored in enumerate(file.layouts)]
    tensors = [
        TensorRecord(
            number, t.dtype, t.itemsize, _at(layouts, t.layout, "layout"), t.annotated, t.parameter, t.why
        )
        for number, t in enumerate(file.tensors)
    ]

    def found(ids: Iterable[int]) -> tuple[TensorRecord, ...]:
        return tuple(_at(tensors, number, "tensor") for number in ids)

    ops: list[OpRecord] = []
    depths: dict[int | None, int] = {None: 0}
    for number, op in enumerate(file.ops):
        inside = op.parent is None or (op.parent < number and op.branch < len(ops[op.parent].bodies))
        _require(inside, f"op {number} is not in a body of an earlier op")
        depths[number] = depths[op.parent] + 1
        _require(depths[number] <= MAX_NESTING, f"its loops are nested past the limit of {MAX_NESTING}")
        ops.append(
            OpRecord(
                id=number,
                source=_source(op),
                mesh=mesh,
                inputs=found(op.inputs),
                outputs=found(op.outputs),
                bodies=tuple(Body(found(body.inputs), found(body.outputs)) for body in op.bodies),
                **{name: getattr(op, name) for name in _COMMON_FIELDS},
            )
        )
    produced = [port.tensor for port in (*file.arguments, *file.constants)]
    for op in file.ops:
        produced += [*op.outputs, *(t for body in op.bodies if not op.is_launch for t in body.inputs)]
    _require(sorted(produced) == list(range(len(tensors))), "not every tensor is made exactly once")
    arguments, constants, results = (
        tuple(Port(port.name, _at(tensors, port.tensor, "tensor"), port.replicates) for port in side)
        for side in (file.arguments, file.constants, file.results)
    )
    findings = (Finding(f.severity, f.code, _source(f), f.message, f.remedy) for f in file.findings)
    return PlanRecord(
        file.name,
        mesh,
        file.peak_bytes,
        file.moved_bytes,
        arguments,
        constants,
        results,
        tuple(ops),
        tuple(findings),
        cost=file.cost,
        alive=tuple(Alive(Source(each.file, each.line), each.bytes, each.what) for each in file.alive),
        savings=file.savings,
        seconds=Seconds(*file.seconds) if file.seconds else None,
    )
