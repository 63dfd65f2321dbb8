"""The tiled lowering: matrix products with the work before and after them. `space.py` is the place to start."""
