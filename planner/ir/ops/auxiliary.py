"""Local ops that the planner adds around a collective, to start or to finish one of the user's ops."""

from __future__ import annotations

from dataclasses import dataclass

from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op


@dataclass(frozen=True, eq=False, repr=False)
class Identity(Op):
    """A grid that is filled with the identity of the reduction `how`, such as 0 for "sum"."""

    how: str
    kind = "identity"
    is_auxiliary = is_fusible = True


@dataclass(frozen=True, eq=False, repr=False)
class Combine(Op):
    """`grid, total -> grid`: combines a grid with a total that was accumulated apart, from an `Identity`."""

    how: str
    kind = "combine"
    is_auxiliary = is_fusible = True

    def dims(self) -> Einsum:
        return pointwise([self.output.shape] * 2, self.output.shape)


@dataclass(frozen=True, eq=False, repr=False)
class CombinePrefix(Op):
    """`running totals, prefix -> running totals`: includes the earlier blocks, after an `ExclusiveScan`.

    Its attributes are those of that op.
    """

    how: str
    axis: int
    reverse: bool
    kind = "combine_prefix"
    is_auxiliary = is_fusible = True


@dataclass(frozen=True, eq=False, repr=False)
class MergeTopK(Op):
    """`values, indices -> values, indices`: picks the `k` largest along `axis` from all blocks' `BlockTopK`."""

    k: int
    axis: int
    kind = "merge_top_k"
    is_auxiliary = True
