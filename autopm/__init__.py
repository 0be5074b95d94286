"""Run single-device JAX particle-mesh simulations on many devices, unchanged."""

from autopm.annotations import *  # noqa: F403
from autopm.operators import *  # noqa: F403
from autopm.parallel import parallelize
from autopm.plans import *  # noqa: F403
from autopm.review import *  # noqa: F403
from autopm.validation import *  # noqa: F403
from planner.mesh import ProcessMesh

__all__ = ["ProcessMesh", "parallelize"]
