"""The backward kernels of recurrences whose state is a matrix."""
