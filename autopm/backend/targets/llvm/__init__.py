"""Compiles kernel programs with LLVM, to machine code for the host and to PTX."""
