"""Nodes that hide a function: marked ones, custom ops and scans."""
