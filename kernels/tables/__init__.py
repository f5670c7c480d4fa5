"""Hand-written kernels for embedding tables, in C++ and Triton, and their launchers."""
