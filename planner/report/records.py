"""The records that describe a plan. They are plain values, with no arrays, primitives or devices inside."""

from __future__ import annotations

from dataclasses import dataclass, field

from planner.ir.findings import Alive, Finding
from planner.ir.tensor import Source, type_name
from planner.sharding.layout import Layout, Shape
from planner.sharding.mesh import Axes, ProcessMesh
from planner.words import in_bytes, printable


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """One array of a plan.

    Attributes:
        id: Its number in the plan.
        dtype: The name of its element type.
        itemsize: The bytes of one element.
        layout: Its shape, and how it is sharded.
        annotated: Whether an annotation chose the layout.
        parameter: Whether it is an argument or a large constant.
        why: Where the layout came from, in words.
    """

    id: int
    dtype: str
    itemsize: int
    layout: Layout
    annotated: bool
    parameter: bool
    why: str

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dims_mapping(self) -> list[int | Axes]:
        return self.layout.dims_mapping

    @property
    def partial(self) -> tuple[str, ...]:
        """The mesh axes over which the devices' values have yet to be reduced."""
        return self.layout.mesh.names(self.layout.partial)

    @property
    def local_bytes(self) -> int:
        return self.layout.local_size * self.itemsize

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.shape)

    def __str__(self) -> str:
        factored = not all(map(self.layout.is_blocked, range(len(self.shape))))
        facts = [
            f"dims_mapping {self.dims_mapping}" + (f" in factors {self.layout.settled}" if factored else ""),
            "annotated" if self.annotated else "inferred",
            "parameter" if self.parameter else "not a parameter",
            f"partial {self.layout.reduction} on {list(self.partial)}" if self.partial else "not partial",
        ]
        return printable(f"%{self.id} {self.type}: {', '.join(facts)}")


@dataclass(frozen=True, slots=True)
class Body:
    """The inputs and outputs of a loop body, a branch, or the ops that were fused into a kernel."""

    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]


@dataclass(frozen=True, slots=True, repr=False)
class OpRecord:
    """One op of a plan.

    Attributes:
        id: Its position in the plan's `ops`.
        type: What a user would call it, such as "rfft" or "all_to_all".
        kind: The planner's class of op, such as "fft" or "reshard".
        original_id: The number of the traced equation that it implements, or was added for.
        serves: The name of that equation.
        source: The user's line that it came from.
        mesh: The mesh that it runs on.
        mesh_annotated: Whether it is an annotation that names the mesh.
        inputs: Its operands.
        outputs: Its results.
        bodies: The inputs and outputs of each of its bodies.
        is_launch: Whether it launches a kernel. If so, its body lists the ops that were fused into the kernel,
            whose intermediate results are never stored.
        parent: The id of the op whose body contains it, or `None` at the top level.
        branch: Which of the parent's bodies contains it.
        implementation: The strategy that the solver chose for it.
        implementation_index: The position of that strategy among those that the solver considered.
        chunk_id: The label given by `shard_op`, or 0.
        trips: How many times it runs in one call.
        moved_bytes: The bytes that its collectives deliver to one device, each time that it runs.
        collectives: How many collectives it runs each time.
        halo: The halo width along each dimension, if it uses or exchanges the halo of a grid.
        replicates: Whether several devices hold the same part of a large result.
        note: A remark for the user, or "".
        why: The reason for its layout, in words.
        stray_bytes: For a stray exchange, the traffic of one stray, there and back. Such an op runs its
            collectives only if there are strays.
        expected_stray_bytes: The traffic of all of one device's strays each time, if their share can be predicted.
    """

    id: int
    type: str
    kind: str
    original_id: int
    serves: str
    source: Source
    mesh: ProcessMesh
    mesh_annotated: bool
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    bodies: tuple[Body, ...]
    is_launch: bool
    parent: int | None
    branch: int
    implementation: str
    implementation_index: int
    chunk_id: int
    trips: int
    moved_bytes: int
    collectives: int
    halo: tuple[int, ...] | None
    replicates: bool
    note: str
    why: str
    stray_bytes: int
    expected_stray_bytes: int

    @property
    def stream(self) -> str:
        return "communication" if self.collectives else "compute"

    def __repr__(self) -> str:
        return printable(f"<op {self.id}: {self.type} at {self.source}>")

    def __str__(self) -> str:
        lines = [
            f"op {self.id}: {self.type} at {self.source.in_full}, original id {self.original_id}",
            f"  process mesh    {self.mesh}, {'annotated' if self.mesh_annotated else 'inferred'}",
            *(f"  input {i:<9} {tensor}" for i, tensor in enumerate(self.inputs)),
            *(f"  output {i:<8} {tensor}" for i, tensor in enumerate(self.outputs)),
            f"  implementation  {self.implementation}, index {self.implementation_index}",
            f"  chunk id        {self.chunk_id}",
            f"  stream          {self.stream}",
        ]
        optional = {
            "inside": self.parent is not None and f"op {self.parent}, trip count {self.trips}",
            "moves": self.collectives and f"{in_bytes(self.moved_bytes)} to each device, each time",
            "a stray": self.stray_bytes and in_bytes(self.stray_bytes),
            "halo": self.halo is not None and str(list(self.halo)),
            "note": self.note,
            "why": self.why,
        }
        lines += [f"  {label:<15} {value}" for label, value in optional.items() if value]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True, slots=True)
class Port:
    """An array that crosses the program's boundary: an argument, a large constant or a result.

    Attributes:
        name: What to call it, such as "argument 0".
        tensor: Its type, and its layout outside the program.
        replicates: Whether it is large and several devices hold the same part of it.
    """

    name: str
    tensor: TensorRecord
    replicates: bool


class Seconds(float):
    """The estimated time of a call. It is a float, the sum of its parts `compute`, `memory` and `links`."""

    compute: float
    memory: float
    links: float

    def __new__(cls, compute: float, memory: float, links: float) -> Seconds:
        total = super().__new__(cls, compute + memory + links)
        total.compute, total.memory, total.links = compute, memory, links
        return total

    def __getnewargs__(self) -> tuple[float, float, float]:  # type: ignore[override]
        return self.compute, self.memory, self.links


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """A whole plan. All byte counts are for one device and one call.

    The last four attributes do not count when plans are compared, and a plan file may lack them.

    Attributes:
        name: The function's name.
        mesh: The mesh that it was planned for.
        peak_bytes: The estimated peak of the memory in use.
        moved_bytes: The bytes that collectives deliver.
        arguments: The flat arguments.
        constants: The large arrays that the function closes over.
        results: The flat results.
        ops: Every op in running order. An op with bodies comes before the ops inside them.
        findings: The warnings about the program.
        cost: What the solver minimised.
        alive: The arrays that are live at the memory peak, by source line, the largest first.
        savings: What was done to meet a memory limit, in words.
        seconds: The estimated time, if the mesh has `hardware`.
    """

    name: str
    mesh: ProcessMesh
    peak_bytes: int
    moved_bytes: int
    arguments: tuple[Port, ...]
    constants: tuple[Port, ...]
    results: tuple[Port, ...]
    ops: tuple[OpRecord, ...]
    findings: tuple[Finding, ...]
    cost: float | None = field(compare=False)
    alive: tuple[Alive, ...] = field(compare=False)
    savings: str = field(compare=False)
    seconds: Seconds | None = field(compare=False)
