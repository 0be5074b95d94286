"""Translates a jaxpr into the planner's graph. It does not optimise, which is the job of `planner.passes`."""
