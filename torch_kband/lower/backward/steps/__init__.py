"""The backward kernels of the stepped and scanned lowerings."""
