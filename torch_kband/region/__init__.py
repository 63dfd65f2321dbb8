"""A region as data: its ATen graph, input specs and key."""
