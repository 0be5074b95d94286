"""Tiling: XLA's own row-wise work, such as a network on every particle, runs on a few rows at a time.

| Module | Job |
|---|---|
| `rows` | Finds the ops that work on wide tensors, and the dimension of their rows |
| `tiling` | Groups those ops into loops, and decides what is stored between the loops and what is recomputed |
| `loop` | The op that appears in a plan, and the copy of the ops for one tile that is its body |
"""
