"""A formula and a schedule to a tile program, one module per lowering."""
