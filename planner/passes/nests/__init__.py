"""Turns array code over pairs of particles into loops, so that no `(N, K)` or `(N, K, 3)` tensor is stored.

A *row* is one particle. A tensor is *wide* if it has many elements for each row, such as one for each neighbour. A
*root* is a result that has to be stored, although it is computed from wide tensors or by a loop. Roots are
computed by `LoopNest` ops, which evaluate whatever else they need element by element.

| Module | Job |
|---|---|
| `families` | Finds the wide tensors, and the ops and loops that can be fused with them |
| `preparing` | Rewrites the few ops that would otherwise force a wide tensor into memory |
| `expressions` | Scalar expressions in which a loop is a value, and in which variables can be substituted |
| `elements` | Writes one element of a tensor as such an expression |
| `recurrences` | Does the same for the results of a scan or a while loop |
| `roots` | Writes what a row stores and scatters, and builds the op |
| `scheduling`, `masks` | Turn expressions into statements: merge loops, split them, and skip work under masks |
| `fusion` | The pass |
| `edges` | A later pass, which makes nests whose rows are the edges of a list |
| `chunks` | An earlier pass, which removes loops over chunks of rows where a nest makes them needless |
"""
