"""One kernel for a family of regions, from the kernels derived at a few large sizes."""
