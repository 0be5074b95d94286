"""Row programs as machine code for the host, and as PTX."""
