from planner.ir.graph import Graph
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def fuse_stencils(graph: Graph, context: Context) -> Graph:
    """Exact."""
    return graph
