"""Backward kernels, derived from the same formulas as the forward ones."""
