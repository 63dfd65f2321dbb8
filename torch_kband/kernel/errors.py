"""The one error that this folder raises."""


class KernelError(Exception):
    """A kernel is malformed, does not compile, does not fit the card, or faults in the interpreter."""
