"""The backward kernels of weights that factorise."""
