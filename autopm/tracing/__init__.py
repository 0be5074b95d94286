"""From a jaxpr to a graph of the few kinds of op that the planner and the emitter know."""
