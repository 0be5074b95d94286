"""Run single-device JAX particle-mesh simulations on many devices, unchanged."""

from autopm.annotations import shard_op, shard_tensor
from autopm.emit.kernels import Block
from autopm.layouts import Layout
from autopm.operators import Operator
from autopm.parallel import parallelize
from autopm.plans import Plan, load_plan
from autopm.profiling import Profile
from autopm.ranking import rank_meshes
from autopm.review import AnnotationError, PlanWarning, ReplicationError, ReplicationWarning
from autopm.validation import validate
from planner.findings import Finding
from planner.mesh import ProcessMesh

__all__ = [
    "AnnotationError",
    "Block",
    "Finding",
    "Layout",
    "Operator",
    "Plan",
    "PlanWarning",
    "ProcessMesh",
    "Profile",
    "ReplicationError",
    "ReplicationWarning",
    "load_plan",
    "parallelize",
    "rank_meshes",
    "shard_op",
    "shard_tensor",
    "validate",
]
