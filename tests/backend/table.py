"""A table of functions, each with what becomes of its regions: "replaced", or words from the reason it is kept."""

REPLACED = "replaced"


class Cases(dict):
    def case(self, *outcomes):
        def register(function):
            self[function.__name__] = (function, outcomes)
            return function

        return register
