"""What a program will do on each device, to read, compare and export. It needs no devices."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import networkx as nx
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from autopm import meshes
from autopm.api import layouts
from autopm.driver.cache import Prepared
from autopm.pytrees.trees import leaf_names, rebuilt
from planner.analysis import timing
from planner.report import graphviz, network, page, recorder, storage, summary
from planner.report.records import PlanRecord, Port, Seconds

Path = str | os.PathLike[str]


class _Trees(NamedTuple):
    """The pytree of each argument by position or keyword, `None` if it is static, and that of the results."""

    arguments: dict[int | str, Any]
    results: Any


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(PlanRecord):
    """What `run.plan(*args)` returns. Print it for a summary, or any of its `ops` for the detail.

    `peak_bytes` and `moved_bytes` are for one device and one call, and `cost` is what the solver minimised.
    Plans compare by value.
    """

    _trees: _Trees | None = None
    _placement: tuple[str, tuple[int, ...]] | None = None  # the devices' platform and ids, which pickle

    def __str__(self) -> str:
        return summary.summary(self)

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and _values(self) == _values(other)

    def __hash__(self) -> int:
        return hash((self.name, self.mesh, self.peak_bytes, self.moved_bytes, len(self.ops)))

    def __reduce__(self) -> tuple[Any, ...]:
        trees = self._trees
        try:
            pickle.dumps(trees)
        except (pickle.PicklingError, AttributeError, TypeError):  # a pytree of a local class
            trees = None
        return (
            Plan,
            (*_values(self), trees, self._placement),
            {field.name: getattr(self, field.name) for field in dataclasses.fields(PlanRecord) if field.kw_only},
        )

    def __copy__(self) -> Plan:
        return dataclasses.replace(self)

    def __deepcopy__(self, _: object) -> Plan:
        return dataclasses.replace(self)

    @cached_property
    def graph(self) -> nx.MultiDiGraph:
        """Nodes are ops by id, and arguments, constants and results by name. Edges are tensors."""
        return network.network(self)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """Shaped like the positional arguments, for `jax.device_put(args, plan.in_shardings)`."""
        given = self._argument_shardings()
        return tuple(given[key] for key in sorted(key for key in given if isinstance(key, int)))

    @property
    def kwarg_shardings(self) -> dict[str, Any]:
        """The same for the arguments that were passed by keyword."""
        return {key: value for key, value in self._argument_shardings().items() if isinstance(key, str)}

    @property
    def out_shardings(self) -> Any:
        """Shaped like the results."""
        flat = self._shardings(self.results)
        return rebuilt(self._trees.results, flat) if self._trees else tuple(flat)

    def to_json(self, path: Path | None = None) -> str:
        """The text of a plan file, which `load_plan` reads; it is also written to `path`, if given."""
        return saved(storage.to_json(self), path)

    def to_html(self, path: Path | None = None) -> str:
        """One web page that loads nothing else; it is also written to `path`, if given."""
        return saved(page.to_html(self), path)

    def to_dot(self, path: Path | None = None, *, by_line: bool = True) -> str:
        """For Graphviz, with a node for each source line or else each op; also written to `path`, if given."""
        return saved(graphviz.to_dot(self, by_line), path)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def _argument_shardings(self) -> dict[int | str, Any]:
        flat = self._shardings(self.arguments)
        if self._trees is None:
            return dict(enumerate(flat))
        rest = iter(flat)
        return {
            key: None if tree is None else rebuilt(tree, [next(rest) for _ in range(tree.num_leaves)])
            for key, tree in self._trees.arguments.items()
        }

    def _shardings(self, ports: Sequence[Port]) -> list[NamedSharding]:
        return [NamedSharding(self._devices, meshes.outside_spec(port.tensor.layout)) for port in ports]

    @cached_property
    def _devices(self) -> Mesh | AbstractMesh:
        """Abstract if the plan was made without devices, or this process lacks them."""
        if self._placement:
            platform, ids = self._placement
            with contextlib.suppress(RuntimeError, KeyError):
                present = {device.id: device for device in jax.devices(platform)}
                grid = np.array([present[number] for number in ids]).reshape(self.mesh.shape)
                return meshes.resolve(Mesh(grid, self.mesh.axis_names), "auto")[1]
        return meshes.resolve(self.mesh, "auto")[1]


def plan_of(prepared: Prepared) -> Plan:
    program, _, call, results = prepared
    graph, settings = program.graph, program.settings
    trees = dict(zip(call.keys, call.tree.children()))
    traced = len(program.traced.in_types) - len(
        call.types
    )  # what the function closes over, under a transformation
    names = [f"closed-over value {i}" for i in range(traced)]
    names += [name for key, tree in trees.items() for name in leaf_names(f"argument {key}", tree)]
    record = recorder.record(
        program.name,
        graph,
        settings.mesh,
        program.optimised.context.scale,
        names,
        leaf_names("result", results),
        program.findings,
        program.planned.chosen.peak.bytes,
        program.planned.chosen.peak.alive,
        program.planned.chosen.partition.cost,
        layouts.public,
    )
    record = dataclasses.replace(
        record,
        arguments=record.arguments[traced:],
        constants=record.arguments[:traced] + record.constants,
        savings=str(program.optimised.context.memory_policy),
        seconds=Seconds(*timing.seconds(graph, settings.mesh).tolist()) if settings.mesh.hardware else None,
    )
    placement = None
    if isinstance(settings.devices, Mesh):
        placement = settings.platform, tuple(device.id for device in settings.devices.devices.flat)
    structure = _Trees(trees | {key: None for key, *_ in call.static}, results)
    return Plan(**vars(record), _trees=structure, _placement=placement)


def load_plan(path: Path) -> Plan:
    """Reads what `plan.to_json(path)` wrote. A file that is damaged, newer or too large is a `ValueError`."""
    return Plan(**vars(storage.read(path, layouts.public)))


def _values(record: PlanRecord) -> list[Any]:
    return [getattr(record, field.name) for field in dataclasses.fields(PlanRecord) if not field.kw_only]


def saved(text: str, path: Path | None) -> str:
    if path is not None:
        with open(path, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
    return text
