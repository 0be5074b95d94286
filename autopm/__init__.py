"""Run single-device JAX particle-mesh simulations on many devices, unchanged."""

from autopm.api.annotations import shard_op, shard_tensor
from autopm.api.layouts import Layout
from autopm.api.operators import Operator
from autopm.api.parallel import parallelize
from autopm.api.plans import Plan, load_plan, plan_from_json
from autopm.api.profiling import Profile
from autopm.api.ranking import rank_meshes
from autopm.api.validation import validate
from autopm.cluster.jobs import cluster_mesh
from autopm.driver.review import (
    AnnotationError,
    IntegerOverflowError,
    MemoryLimitError,
    PlanWarning,
    ReplicationError,
    ReplicationWarning,
)
from autopm.io.padded import Padded
from autopm.io.storing import store
from autopm.runtime.operators import Block
from planner.ir.findings import Finding
from planner.sharding.mesh import ProcessMesh

__all__ = [
    "AnnotationError",
    "Block",
    "Finding",
    "IntegerOverflowError",
    "Layout",
    "MemoryLimitError",
    "Operator",
    "Padded",
    "Plan",
    "PlanWarning",
    "ProcessMesh",
    "Profile",
    "ReplicationError",
    "ReplicationWarning",
    "cluster_mesh",
    "load_plan",
    "parallelize",
    "plan_from_json",
    "rank_meshes",
    "shard_op",
    "shard_tensor",
    "store",
    "validate",
]
