"""How parallel functions, users' operators and annotations take part in JAX's traces and transformations."""
