"""The one way in which the compiler declines."""


class Unsupported(Exception):
    """The graph or formula is beyond the compiler. The message goes into the report."""
