"""Regions and ops whose batch or length changes from call to call."""
