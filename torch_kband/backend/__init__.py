"""The entry point: finding regions, splicing kernels in, and the report."""
