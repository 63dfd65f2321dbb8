"""Each module that reaches a mixer gets a subclass of its own class, so other models are not affected."""

import re
import warnings
from functools import cache
from inspect import getattr_static, isfunction
from typing import Any

from torch import nn

from torch_kband.backend.adopt.routes import route
from torch_kband.warning import KbandWarning

_BEFORE = "_kband_class_before"
_MIXER_LIKE = re.compile(r"Mixer$|Delta(Net|Attention)|L(inear|ightning)Attention|Rglru|[RG]etention|SSM|TimeMix")


def adopt_model(model: nn.Module) -> None:
    _check(model)
    for module in model.modules():
        cls: type = type(module)
        # A method that is set on the object, as by accelerate's hooks, hides that of any class.
        if not _is_adopted(module) and "forward" not in vars(module) and (adopted := _subclass(cls)):
            module.__class__ = adopted
    if problem := _unrecognised(model):
        warnings.warn(f"kband: adopt {problem}", KbandWarning, stacklevel=3)


def release_model(model: nn.Module) -> None:
    _check(model)
    adopted = list(filter(_is_adopted, model.modules()))
    if odd := next((type(x) for x in adopted if _BEFORE not in vars(type(x))), None):
        raise ValueError(f"cannot undo adopt: a module has since been given the class {odd.__name__}")
    for module in adopted:
        module.__class__ = getattr(module, _BEFORE)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"torch_kband.adopt takes a torch.nn.Module, not {type(model).__name__}")


def _is_adopted(module: nn.Module) -> bool:
    return hasattr(type(module), _BEFORE)


@cache
def _subclass(cls: type) -> type | None:
    own = (base for base in cls.__mro__ if not base.__module__.startswith("torch."))
    names = {name for base in own for name in vars(base) if name[:2] != "__" and isfunction(getattr_static(cls, name))}
    methods = {name: method for name in sorted(names) if (method := route(cls, name))}
    if not methods:
        return None

    def reduced(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()

    # It keeps the name, by which transformers and its neighbours tell layers apart.
    members = {_BEFORE: cls, "__module__": cls.__module__, "__reduce_ex__": reduced, **methods}
    return type(cls.__name__, (cls,), members)


def _blank(cls: type) -> Any:
    """Pickles name this function, so it must stay where it is."""
    return object.__new__(_subclass(cls) or cls)


def _looks_like_a_mixer(module: nn.Module) -> bool:
    is_attention = hasattr(module, "is_causal")  # which every softmax attention of transformers has
    return bool(_MIXER_LIKE.search(type(module).__name__)) and not is_attention


def _unrecognised(model: nn.Module) -> str | None:
    left: dict[str, None] = {}
    for module in model.modules():
        cls: type = type(module)
        if not _is_adopted(module) and _subclass(cls):
            left[f"{cls.__name__}, whose forward was replaced on the object"] = None
        elif _looks_like_a_mixer(module) and not any(map(_is_adopted, module.modules())):
            left[f"{cls.__name__}, whose mixer it does not recognise"] = None
    if left:
        return f"leaves out {'; and '.join(left)}. torch_kband.op marks a function by hand"
    if not any(map(_is_adopted, model.modules())):
        return f"recognises no mixer in {type(model).__name__}, and changes nothing. Attention needs no adopt"
    return None
