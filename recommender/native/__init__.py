"""numba, LLVM and memory primitives."""
