"""The one error that this folder raises."""


class BundleError(Exception):
    """A bundle cannot be read, written or trusted. The message gives the cause."""
