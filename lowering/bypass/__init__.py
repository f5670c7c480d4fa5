"""Runs kernels from a plain Python function, where the wrappers of Inductor would cost more than they do."""
