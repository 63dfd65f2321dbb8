"""Replacing loops over time: find, roll, carve, resolve, emit. `stage.py` is the place to start."""
