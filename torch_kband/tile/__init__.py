"""The tile program, its passes and the Triton printer."""
