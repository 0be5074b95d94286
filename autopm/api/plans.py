"""`Plan`, which describes what a program will do on each device, and the functions that load one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import networkx as nx
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from autopm import meshes
from autopm.api import layouts
from autopm.driver.cache import Prepared
from autopm.pytrees.trees import from_skeleton, leaf_names, rebuilt, skeleton
from planner.analysis import timing
from planner.report import graphviz, network, page, recorder, storage, summary
from planner.report.records import PlanRecord, Port, Seconds

Path = str | os.PathLike[str]


class _Trees(NamedTuple):
    """The pytree structures of a call.

    Attributes:
        arguments: The structure of each argument, by position or keyword. A static argument has that of `None`.
        results: The structure of the results.
    """

    arguments: dict[int | str, Any]
    results: Any


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(PlanRecord):
    """What a parallel function will do on each device, as `run.plan(*args)` returns it.

    Print it for a summary, or print one of its `ops` for the details. `peak_bytes` and `moved_bytes` are for one
    device and one call, and `cost` is what the solver minimised. Plans compare by value, and need no devices.
    """

    # A plan file holds neither of these, so a plan that was read from one has flat shardings on an abstract mesh.
    _trees: _Trees | None = None
    _placement: tuple[str, tuple[int, ...]] | None = None  # The platform and the ids of the devices.

    def __str__(self) -> str:
        return summary.summary(self)

    __repr__ = __str__

    def __hash__(self) -> int:
        return hash((self.name, self.mesh, self.peak_bytes, self.moved_bytes, len(self.ops)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the plan as its JSON, together with what the JSON does not hold.

        Apart from the user's own pytree classes, the pickle names only `autopm.plan_from_json`. So it still opens
        when the modules of autopm or JAX have moved.
        """
        state: dict[str, Any] = {"axis_names": self.mesh.axis_names, "placement": self._placement}
        if self._trees:
            state["arguments"] = {key: skeleton(tree) for key, tree in self._trees.arguments.items()}
            state["results"] = skeleton(self._trees.results)
        return plan_from_json, (self.to_json(),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = vars(self)  # The class is frozen, but the object is still being built.
        if state["axis_names"] != self.mesh.axis_names:  # JAX allows names that are not strings.
            fields.update(vars(storage.from_json(self.to_json(), "The plan", layouts.public, state["axis_names"])))
        fields["_placement"] = state["placement"]
        if "arguments" in state:
            arguments = {key: from_skeleton(each) for key, each in state["arguments"].items()}
            fields["_trees"] = _Trees(arguments, from_skeleton(state["results"]))

    def __copy__(self) -> Plan:
        return dataclasses.replace(self)

    def __deepcopy__(self, _: object) -> Plan:
        return dataclasses.replace(self)

    @cached_property
    def graph(self) -> nx.MultiDiGraph:
        """The dataflow graph.

        Nodes are op ids and the names of arguments, constants and results. Edges are tensors.
        """
        return network.network(self)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """The shardings of the positional arguments, for `jax.device_put(args, plan.in_shardings)`."""
        given = self._argument_shardings()
        return tuple(given[key] for key in sorted(key for key in given if isinstance(key, int)))

    @property
    def kwarg_shardings(self) -> dict[str, Any]:
        """The shardings of the arguments that were passed by keyword."""
        return {key: value for key, value in self._argument_shardings().items() if isinstance(key, str)}

    @property
    def out_shardings(self) -> Any:
        """The shardings of the results, in their pytree structure. A `Padded` has that of its padded array."""
        flat = self._shardings(self.results, meshes.partition_spec)
        return rebuilt(self._trees.results, flat) if self._trees else tuple(flat)

    def to_json(self, path: Path | None = None) -> str:
        """Returns the text of a plan file, and writes it to `path` if given. `load_plan` reads it back."""
        return saved(storage.to_json(self), path)

    def to_html(self, path: Path | None = None) -> str:
        """Returns a self-contained web page, and writes it to `path` if given."""
        return saved(page.to_html(self), path)

    def to_dot(self, path: Path | None = None, *, by_line: bool = True) -> str:
        """Returns a Graphviz graph, and writes it to `path` if given.

        A node is a source line, or an op if not `by_line`.
        """
        return saved(graphviz.to_dot(self, by_line), path)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def _argument_shardings(self) -> dict[int | str, Any]:
        flat = self._shardings(self.arguments, meshes.outside_spec)
        if self._trees is None:
            return dict(enumerate(flat))
        rest = iter(flat)
        return {
            key: rebuilt(tree, [next(rest) for _ in range(tree.num_leaves)])
            for key, tree in self._trees.arguments.items()
        }

    def _shardings(self, ports: Sequence[Port], spec_of: Callable[[Any], jax.P]) -> list[NamedSharding]:
        return [NamedSharding(self._devices, spec_of(port.tensor.layout)) for port in ports]

    @cached_property
    def _devices(self) -> Mesh | AbstractMesh:
        """The mesh of the shardings. It is abstract if the plan had no devices, or this process lacks them."""
        if self._placement:
            platform, ids = self._placement
            with contextlib.suppress(RuntimeError, KeyError):
                present = {device.id: device for device in jax.devices(platform)}
                grid = np.array([present[number] for number in ids]).reshape(self.mesh.shape)
                return meshes.resolve(Mesh(grid, self.mesh.axis_names), "auto")[1]
        return meshes.resolve(self.mesh, "auto")[1]


def plan_of(prepared: Prepared) -> Plan:
    """Plans a prepared call, raises its errors, issues its warnings, and describes the result."""
    program, _, call, results = prepared
    graph, settings = program.graph, program.settings
    trees = dict(zip(call.keys, call.tree.children()))
    closed_over = len(program.traced.in_types) - len(
        call.types
        # Under a transformation, the tracers that the function closes over are the program's first arguments.
    )
    names = [f"closed-over value {i}" for i in range(closed_over)]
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
        str(program.optimised.context.memory_policy),
        Seconds(*timing.seconds(graph, settings.mesh).tolist()) if settings.mesh.hardware else None,
        layouts.public,
    )
    record = dataclasses.replace(
        record,
        arguments=record.arguments[closed_over:],
        constants=record.arguments[:closed_over] + record.constants,
    )
    placement = None
    if isinstance(settings.devices, Mesh):
        placement = settings.platform, tuple(device.id for device in settings.devices.devices.flat)
    structure = _Trees(trees | {key: jax.tree.structure(None) for key, *_ in call.static}, results)
    return Plan(**vars(record), _trees=structure, _placement=placement)


def load_plan(path: Path) -> Plan:
    """Reads the file that `plan.to_json(path)` wrote.

    Raises a `ValueError` if it is damaged, too new or too large.
    """
    return Plan(**vars(storage.read(path, layouts.public)))


def plan_from_json(text: str | bytes) -> Plan:
    """Parses the text that `plan.to_json()` returned. Raises a `ValueError` if it is damaged or too new."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"plan_from_json takes JSON text, not {text!r:.80}. To read a file, use load_plan.")
    return Plan(**vars(storage.from_json(text, "The text", layouts.public)))


# Pickles refer to the loader by this attribute, so it must be the public name, which never moves.
plan_from_json.__module__ = "autopm"


def saved(text: str, path: Path | None) -> str:
    """Returns `text`, after writing it to `path` if that is given."""
    if path is not None:
        with open(path, "w", encoding="utf-8", newline="\n") as file:
            file.write(text)
    return text
