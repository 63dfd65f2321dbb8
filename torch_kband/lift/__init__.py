"""ATen operations to formulas."""
