"""What a plan says of its tensors and ops: values that hold no arrays, primitives or devices."""

from __future__ import annotations

from dataclasses import dataclass, field

from planner.ir.findings import Alive, Finding
from planner.ir.tensor import Source, type_name
from planner.sharding.layout import Layout, Shape
from planner.sharding.mesh import Axes, ProcessMesh
from planner.words import in_bytes, printable


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """A `parameter` is an argument or a constant. `why` says where the layout came from."""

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
        """The mesh axes over which the value still awaits its reduction."""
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
    """What a loop's body, a branch or a particle region takes and gives."""

    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]


@dataclass(frozen=True, slots=True, repr=False)
class OpRecord:
    """`original_id` numbers the traced equation that the op does or serves, and `serves` is its name.

    The op runs `trips` times a call, in body number `branch` of the op whose id is `parent`, and each
    time its `collectives` bring `moved_bytes` to a device. It `replicates` if a large result is not 1/P.
    A stray exchange runs its collectives only for strays, each of which costs `stray_bytes`, there and back.
    Where their share can be foreseen, `expected_stray_bytes` is what a device's strays cost in all, each time.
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
    stray_bytes: int = 0
    expected_stray_bytes: int = 0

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
    """An argument, a large constant or a result, and how it lies outside the program.

    It `replicates` if it is large and several devices hold the same part.
    """

    name: str
    tensor: TensorRecord
    replicates: bool = False


class Seconds(float):
    """An estimate of a call's time, which is the sum of its `compute`, `memory` and `links`."""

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
    """`ops` are in running order, each before those of its bodies. Bytes are for one device and one call.

    `cost` is what the solver minimised, `alive` what makes up the peak, and `savings` what was done to meet a
    memory limit. `seconds` needs a mesh with hardware. A plan that was saved without these has none.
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
    cost: float | None = field(default=None, kw_only=True)
    alive: tuple[Alive, ...] = field(default=(), kw_only=True)
    savings: str = field(default="", kw_only=True)
    seconds: Seconds | None = field(default=None, kw_only=True)
