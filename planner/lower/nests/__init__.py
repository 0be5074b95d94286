"""Lowers loop nests: each becomes a kernel for one device's rows, with ghosts if a table or a grid is split.

| Module | Job |
|---|---|
| `lowering` | The pass |
| `launch`, `ghosts` | The ops that appear in a plan, and the sizes of the buffers for ghosts |
| `local_rows` | Rewrites a nest's kernel for a device's share of the rows |
| `paged` | Translates offsets into split arrays through a directory of pages. The next two build on it |
| `attempts` | The main kernel, which runs whole rows and asks for the pages that they miss |
| `stepping` | The kernel for rows that need more pages than a buffer holds |
| `schedules` | Carries the list of needed pages from one iteration of a loop to the next |
"""
