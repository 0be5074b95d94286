"""A file for each family of primitives, with its rules and its lowerings."""
