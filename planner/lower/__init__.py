"""Lowering: after it every collective is an op, and every kernel is a launch of a program."""
