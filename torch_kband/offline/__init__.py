"""Searching ahead of time: for model files and captured regions, on local GPUs, on a cluster, or for an absent card."""
