from planner.ir.graph import Graph
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def build_region_kernels(graph: Graph, context: Context) -> Graph:
    """Exact."""
    return graph
