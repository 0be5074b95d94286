"""Connects the processes of a multi-process job, and checks that they run the same program."""
