"""The draws of inputs, by the names that a fault gives them."""

from enum import Enum


class Draw(Enum):
    REAL = "the real inputs"
    FRESH = "fresh inputs"
    SYNTHETIC = "synthetic inputs"
    MASKS = "other masks"
    WEAK = "weak decay"
    STRONG = "strong decay"
    EXTREME = "extreme decay"
    FLIPPED = "extreme decay, with logits of the other sign"
    RESETS = "resets"
    GROWING = "some gates above 1"
    STATE = "a large initial state"
    UNIT = "rows of unit length"
    POSITIVE = "positive inputs"
    LARGE = "inputs 4 times as large"
    HUGE = "inputs 64 times as large"
    SMALL = "inputs 1024 times as small"
    RAISED = "inputs with a high mean"
    LOWERED = "inputs with a very low mean"
    OPPOSED = "inputs whose means have opposite signs"
    OPPOSED_PAIRS = "inputs whose means have opposite signs, in pairs"
    UNEVEN = "inputs whose scale and mean differ from place to place"
    REPEATED = "inputs with many equal values"
    MASKED_OUT = "logits of which some are minus infinity"
    FROM_THE_END = "negative indices, which count from the end"
    FEW = "small integers, and the numbers that an input is tested against"
    MANY = "integers up to the longest axis"
    SIGNED = "integers and float masks of either sign"
    WIDE = "large integers"
    ONES = "cotangents of all ones"
    LAST = "cotangents in the last row alone"
    ALONE = "a cotangent for the smallest output alone"


# For formulas that diverge, or leave their domain, on normal values.
FALLBACKS = (Draw.UNIT, Draw.POSITIVE)
