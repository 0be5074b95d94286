"""A pickled plan names the modules of its classes. These names are the first release's, and stay valid."""

import importlib
import sys

_MOVED = {
    "autopm.layouts": "autopm.api.layouts",
    "autopm.plans": "autopm.api.plans",
    "planner.findings": "planner.ir.findings",
    "planner.graph": "planner.ir.tensor",
    "planner.layout": "planner.sharding.layout",
    "planner.mesh": "planner.sharding.mesh",
}
sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})
