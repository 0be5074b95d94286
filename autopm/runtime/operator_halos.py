"""The halos of users' operators are described in `planner.comm.halo`."""

from planner.comm.halo import OperatorHalo, OperatorHalos

__all__ = ["OperatorHalo", "OperatorHalos"]
