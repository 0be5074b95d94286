"""Particle regions: how they are found, and the kernels that run them and their strays.

A *region* is a paint or a read together with the arithmetic around it, run as one loop over *rows*. A row is
usually one particle. A *stray* is a row with a grid index beyond its device's block and halo.

| Module | Job |
|---|---|
| `views` | Says which dimensions of a block number the rows, and which are a row's components |
| `anchors`, `finder`, `rounding` | Choose the ops of each region |
| `region`, `strays` | The ops that appear in a plan |
| `evaluator` | Turns a region's ops into scalar steps for one row. The modules below build on it |
| `local_rows` | The main kernel, which runs all of a device's rows and finds the strays among them |
| `stray_rows` | What the two ways of serving strays have in common |
| `by_row`, `min_cut` | Sends a stray to the one device that holds all its cells |
| `by_index` | Sends each index of a stray to its own device, when no one device holds all its cells |
| `counters` | The kernel with which `profile` counts indices |
"""
