"""A kernel is Triton source plus a launch plan: check, load, launch, interpret."""
