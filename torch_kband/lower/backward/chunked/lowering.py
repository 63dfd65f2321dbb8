from torch_kband.formula.errors import Unsupported


class ChunkedBackward:
    def __init__(self, form, wiring, arithmetic) -> None:
        raise Unsupported("there is no such backward kernel")
