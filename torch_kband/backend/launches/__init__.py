"""Custom ops that launch the user's own Triton kernels."""
