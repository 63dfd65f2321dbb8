"""The category of kband's warnings. It does not import torch."""


class KbandWarning(UserWarning):
    """kband could not do its part, and the model runs without it."""
