"""What can be said of a planned graph: its validity, replication and peak memory."""
