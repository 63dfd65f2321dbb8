"""Benchmarks of kband against eager PyTorch, Inductor and hand-written kernels."""
