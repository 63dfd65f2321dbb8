"""The backward kernels of any score matrix."""
