"""The steps of one call of `store`, which are the same inside and outside a traced function.

A *writer* is whoever holds blocks and writes them: a process or, inside a traced function, a device. Every writer
makes a `Writing` from the same request, and all finish one step before any starts the next:

    check (all) → begin (the first) → write (all, each in its turn) → publish, discard (the first)

A `Writing` keeps no state between the steps, so each step may use a new one.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autopm import casting
from autopm.io import drafts, regions, targets
from autopm.io.formats import NewDataset
from autopm.io.places import ExistingFile, NewFile, OpenDataset, Opener, Place
from autopm.io.regions import Index, Region
from autopm.io.requests import Entry, Request, resolved
from planner.sharding.layout import Shape


class Block(NamedTuple):
    """A part of an array that one writer is responsible for.

    Attributes:
        writer: The number of that writer.
        box: Where the part is in the array.
    """

    writer: int
    box: tuple[slice, ...]

    @property
    def shape(self) -> Shape:
        return tuple(span.stop - span.start for span in self.box)


# Returns the values of one of this writer's blocks, given the position of its array. Padding may follow them.
Values = Callable[[int, Block], np.ndarray]


class _Share(NamedTuple):
    """The rows of an array that one target gets.

    Attributes:
        place: The target.
        rows: Those rows. A scalar counts as one row.
        region: Where they go in the target's dataset.
    """

    place: Place
    rows: range
    region: Region


class _Job(NamedTuple):
    """An entry of the request, with the values of its options filled in.

    Attributes:
        position: Its position in the request.
        entry: The entry.
        places: Its targets.
        region: Its region in each of them. It is `()` for all of the target.
        rows: How many of its rows are written.
        blocks: Its blocks, each with one writer.
    """

    position: int
    entry: Entry
    places: list[Place]
    region: tuple[Any, ...]
    rows: int
    blocks: Sequence[Block]


class Writing:
    """One call of `store`, with the values of its options known.

    Args:
        request: The call.
        numbers: The values of its JAX scalars.
        blocks: For each of its arrays, the blocks of all the writers.
        call_id: The name of the call, which the first writer has chosen.
        processes: How many processes take part.
    """

    def __init__(
        self,
        request: Request,
        numbers: Sequence[Any],
        blocks: Sequence[Sequence[Block]],
        call_id: str,
        processes: int,
    ) -> None:
        self._places: dict[Hashable, Place] = {}
        self._jobs: list[_Job] = []

        def place(entry: Entry, target: Any) -> Place:
            if isinstance(target, str):
                path = request.path(target, numbers)
                found: Place = ExistingFile(path) if entry.is_in_place else NewFile(path, call_id)
            elif callable(target) and not hasattr(target, "__setitem__"):
                found = Opener(target)
            else:
                targets.check_sharing(entry.name, target, processes, drafts.is_on_this_host(call_id))
                found = OpenDataset(target)
            if type(known := self._places.setdefault(found.identity, found)) is not type(found):
                raise ValueError(
                    f"{entry.name} would replace {target}, of which another array is to fill a region."
                )
            return known

        for position, (entry, own) in enumerate(zip(request.entries, blocks)):
            places = [place(entry, target) for target in entry.targets]
            region = resolved(entry.region or (), numbers)
            self._jobs.append(_Job(position, entry, places, region, _valid_rows(entry, numbers), own))
        self._files = [each for each in self._places.values() if isinstance(each, NewFile)]
        self._check_distinct()
        for job in self._jobs:
            block = tuple(map(max, zip(*(each.shape for each in job.blocks))))
            for file, _, region in () if job.entry.is_in_place else _new_shares(job):
                assert isinstance(file, NewFile)
                file.datasets[file.key(job.entry.key)] = NewDataset(
                    regions.shape_of(region), job.entry.dtype, block
                )

    def _check_distinct(self) -> None:
        """Raises if one array would overwrite another."""
        used: dict[Hashable, set[str]] = defaultdict(set)
        groups = set()
        for job in self._jobs:
            for place in job.places:
                key, region = place.key(job.entry.key), repr(job.region)
                above = [(place.identity, key[:length]) for length in range(len(key))]
                earlier = used.get((place.identity, key), ())
                clashes = earlier and (not job.region or not {region, repr(())}.isdisjoint(earlier))
                if clashes or (place.identity, key) in groups or any(each in used for each in above):
                    raise ValueError(
                        f"store got the same path or target for two arrays, of which one is {job.entry.name}. "
                        "Give each one of its own."
                    )
                used[place.identity, key].add(region)
                groups.update(above)
        folders = {file.draft.final for file in self._files if file.format.is_folder}
        for place in self._places.values() if folders else ():
            if isinstance(place, NewFile | ExistingFile) and not folders.isdisjoint(place.identity.parents):
                raise ValueError(f"{place.identity} is inside a Zarr folder that the same call of store replaces.")

    def check(self, writer: int, values: Values) -> None:
        """Checks the existing targets against this writer's blocks, apart from those that a function opens."""
        for job in self._jobs:
            if job.entry.is_in_place and not any(isinstance(place, Opener) for place in job.places):
                with _opened(job, "r") as datasets:
                    _check_values(job, _existing_shares(job, datasets), datasets, writer, values)

    def begin(self) -> None:
        """Creates the drafts of the new files."""
        for file in self._files:
            file.begin()

    def turns(self, processes: Sequence[int]) -> list[int]:
        """Returns a turn for each writer, given its process. Those that have the same turn may write at once.

        Writers take different turns if they share an HDF5 file, a chunk of a Zarr array or the like. So do the
        devices of one process, so that it holds only one device's blocks at a time. One without blocks gets -1.
        """
        needs: list[set[Hashable]] = [set() for _ in processes]
        for job in self._jobs:
            for block, shared in _shared_parts(job):
                needs[block.writer].update([("process", processes[block.writer]), *shared])
        taken: dict[Hashable, set[int]] = defaultdict(set)
        turns = []
        for own in needs:
            busy = set().union(*(taken[each] for each in own))
            turns.append(next(turn for turn in itertools.count() if turn not in busy) if own else -1)
            for each in own:
                taken[each].add(turns[-1])
        return turns

    def write(self, writer: int, values: Values) -> None:
        """Writes this writer's blocks."""
        for job in self._jobs:
            own = [block for block in job.blocks if block.writer == writer]
            if own and job.entry.is_in_place:
                _write_in_place(job, own, values)
            elif own:
                shares = _new_shares(job)
                for block in own:
                    for at, part, index in _pieces(shares, block):
                        with shares[at].place.dataset(job.entry, "r+") as dataset:
                            dataset[index] = values(job.position, block)[part]

    def publish(self) -> None:
        """Moves the drafts to their paths, once all of them are complete."""
        for file in self._files:
            file.seal()
        drafts.publish_all([file.draft for file in self._files])

    def discard(self) -> None:
        """Deletes what is left of the drafts, whether or not the call has succeeded."""
        for file in self._files:
            file.draft.discard()


def _valid_rows(entry: Entry, numbers: Sequence[Any]) -> int:
    length = entry.shape[0] if entry.shape else 1
    rows = length if entry.rows is None else resolved(entry.rows, numbers)
    if not 0 <= rows <= length:
        advice = " If the catalogue has overflowed, make it longer." * (rows > length)
        raise ValueError(f"store got rows={rows}, but {entry.name} has {length} rows.{advice}")
    return rows


def _shares(job: _Job, room: Sequence[Region]) -> list[_Share]:
    """Fills the regions in order with the job's rows. Every region gets a copy of a scalar."""
    if not job.entry.shape:
        return [_Share(place, range(1), region) for place, region in zip(job.places, room)]
    stops = list(itertools.accumulate(regions.shape_of(region)[0] for region in room))
    rows = (range(job.rows)[start:stop] for start, stop in zip([0, *stops], stops))
    return list(map(_Share, job.places, rows, room))


def _new_shares(job: _Job) -> list[_Share]:
    """Deals the rows to new files as `np.array_split` does."""
    (each, more), shape = divmod(job.rows, len(job.places)), job.entry.shape
    shapes = [(each + (i < more), *shape[1:]) if shape else () for i in range(len(job.places))]
    return _shares(job, [tuple(map(range, own)) for own in shapes])


def _existing_shares(job: _Job, datasets: Sequence[Any]) -> list[_Share]:
    """Deals the rows to datasets that exist, after checking their types and shapes."""
    entry, room = job.entry, []
    wanted = (job.rows, *entry.shape[1:]) if entry.shape else ()
    for dataset in datasets:
        room.append(regions.within(tuple(getattr(dataset, "shape", wanted)), job.region, entry.name))
    shapes = list(map(regions.shape_of, room))
    fits = all(len(shape) == len(wanted) and shape[1:] == wanted[1:] for shape in shapes)
    if fits and wanted:
        total = sum(shape[0] for shape in shapes)
        fits = total == job.rows or (total > job.rows and entry.rows is not None)
    if not fits:
        what = "region" if job.region else "target"
        found = f"{what} has {shapes[0]}" if len(shapes) == 1 else f"{what}s have {shapes}"
        raise ValueError(f"{entry.name} has the shape {wanted}, but its {found}.")
    for dataset in datasets:
        targets.check_target(entry.name, entry.dtype, dataset)
    return _shares(job, room)


def _pieces(shares: Sequence[_Share], block: Block) -> Iterator[tuple[int, Any, Index]]:
    """Yields the position of each share that a block reaches, with indices into the block and the dataset."""
    if not block.box:
        yield from ((at, ..., regions.index_of(share.region, ())) for at, share in enumerate(shares))
        return
    own, *others = block.box
    first = bisect.bisect_right(shares, own.start, key=lambda share: share.rows.stop)
    for at in range(first, bisect.bisect_left(shares, own.stop, key=lambda share: share.rows.start)):
        _, rows, region = shares[at]
        start, stop = max(own.start, rows.start), min(own.stop, rows.stop)
        if start < stop and all(block.shape):
            part = (slice(start - own.start, stop - own.start), *map(slice, block.shape[1:]))
            yield at, part, regions.index_of(region, (slice(start - rows.start, stop - rows.start), *others))


@contextlib.contextmanager
def _opened(job: _Job, mode: str) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(place.dataset(job.entry, mode)) for place in job.places]


def _check_values(job: _Job, shares: list[_Share], datasets: Sequence[Any], writer: int, values: Values) -> None:
    """Raises if the type of a dataset would change one of this writer's values by more than rounding."""
    for block in (each for each in job.blocks if each.writer == writer):
        for at, part, _ in _pieces(shares, block):
            if (dtype := targets.dtype_of(datasets[at])) is None or dtype == job.entry.dtype:
                continue
            if (value := casting.first_changed(values(job.position, block)[part], dtype)) is not None:
                raise ValueError(
                    f"{job.entry.name} holds {value}, which would change in its target of {dtype.name}. "
                    f"Make the target {job.entry.dtype}."
                )


def _write_in_place(job: _Job, blocks: Sequence[Block], values: Values) -> None:
    with _opened(job, "r+") as datasets:
        shares = _existing_shares(job, datasets)
        if any(isinstance(place, Opener) for place in job.places):
            _check_values(job, shares, datasets, blocks[0].writer, values)
        for block in blocks:
            for at, part, index in _pieces(shares, block):
                datasets[at][index] = values(job.position, block)[part]
        for dataset in datasets:
            targets.flush(dataset)


def _shared_parts(job: _Job) -> Iterator[tuple[Block, list[Hashable]]]:
    """Yields blocks, with a name for each thing that no other writer may touch while the block is written."""
    if not job.entry.is_in_place:
        shares = _new_shares(job)
        for block in job.blocks:
            for at, _, index in _pieces(shares, block):
                file = shares[at].place
                assert isinstance(file, NewFile)
                yield block, file.shared_parts(job.entry.key, index)
    elif not all(place.may_be_parallel for place in job.places):
        yield from ((block, [targets.ANY_DATASET]) for block in job.blocks)
    else:
        with _opened(job, "r") as datasets:
            shares = _existing_shares(job, datasets)
            for block in job.blocks:
                for at, _, index in _pieces(shares, block):
                    yield block, targets.shared_parts(datasets[at], index)
