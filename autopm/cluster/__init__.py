"""Joins the processes of a job, and checks that they agree."""
