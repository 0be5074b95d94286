"""From a jaxpr to a graph. It only translates; `planner.passes` optimises."""
