"""Whether a record from elsewhere has the right shape, and its kernels the allowed syntax. Nothing of it runs."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from torch_kband.cache.entry import Entry
from torch_kband.cache.record import DAMAGE, Record
from torch_kband.kernel.allowlist import check_source
from torch_kband.kernel.check import check_kernel
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized import SizedKernel
from torch_kband.kernel.sizes import parse_size

MOST_ENTRIES = 256

_NONE = type(None)
_NUMBER, _TEXT, _OBJECT = (int, float), (str, _NONE), (dict, _NONE)
_Kinds = Mapping[str, tuple[type, ...]]  # of the fields whose names the key lists

_FINGERPRINT: _Kinds = {"card capability driver torch triton precision": (str,), "gate": (int,)}
_ENTRY: _Kinds = {
    "schedule consulted sized subject searched_on search": _OBJECT,
    "lowering baseline text llm": _TEXT,
    "error milliseconds baseline_milliseconds gpu_milliseconds budget_dollars": (*_NUMBER, _NONE),
    "budget_seconds": _NUMBER,
    "trials budget_tokens": (int,),
    "thorough withdrawn": (bool,),
    "release": (str,),
}
_CONSULTED: _Kinds = {
    "requests prompt_tokens reply_tokens waiting": (int,),
    "dollars": (*_NUMBER, _NONE),
    "estimated": (bool,),
    "model": _TEXT,
}
_LAUNCH: _Kinds = {
    "function": (str,),
    "grid arguments": (tuple,),
    "warps stages": (int,),
    "max_registers": (int, _NONE),
}


def flaw_in(record: Record, syntax: bool = True) -> str | None:
    try:
        if not re.fullmatch("[0-9a-f]{64}", record.region):
            return "its region's key is no SHA-256 digest"
        if len(record.entries) > MOST_ENTRIES:
            return f"it has more than the limit of {MOST_ENTRIES} entries"
        _check_fields(vars(record.fingerprint), _FINGERPRINT)
        for entry in record.entries:
            _check_entry(entry)
            for kernel in _kernels(entry) if syntax else ():
                _check_kernel(kernel)
    except KernelError as error:
        return f"a kernel fails the syntax check: {error}"
    except (*DAMAGE, MemoryError) as error:
        return f"an entry is malformed: {error!s:.200}"
    return None


def _check_entry(entry: Entry) -> None:
    _check_fields(vars(entry), _ENTRY)
    if not all(isinstance(words, str) for words in (entry.subject or {}).values()):
        raise ValueError("its subject holds more than text")
    if entry.consulted is not None:
        _check_fields(entry.consulted, _CONSULTED)
    if entry.loss and not (entry.loss.kind in ("gate", "slower", "llm") and isinstance(entry.loss.text, str)):
        raise ValueError(f"{entry.loss.kind!r} is no kind of loss")
    (entry.text or "").encode()


def _check_kernel(kernel: Kernel) -> None:
    for launch in kernel.launches:
        _check_fields(vars(launch), _LAUNCH)
    _check_syntax(kernel.source)
    check_kernel(kernel)


def _kernels(entry: Entry) -> Iterator[Kernel]:
    yield from [entry.kernel] if entry.kernel else []
    if entry.sized is not None:
        sized = SizedKernel.from_dict(entry.sized)
        if sized.variants[0].kernel != entry.kernel:
            raise ValueError("its kernel is not the first of its variants")
        for text in (text for layout in sized.layouts for text in (*layout.shape, *layout.strides)):
            parse_size(text)
        numbers = [number for layout in sized.layouts for number in layout.stride_limits]
        numbers += [number for variant in sized.variants for sizes in variant.examples for number in sizes]
        if any(type(number) is not int for number in numbers) or not all(x.examples for x in sized.variants):
            raise ValueError("its sizes are missing, or are no whole numbers")
        for variant in sized.variants:
            parse_size(variant.condition)
        yield from (variant.kernel for variant in sized.variants[1:])


@lru_cache(maxsize=1024)
def _check_syntax(source: str) -> None:
    """Many shapes share one source. `check_source` keeps a whole tree for each, and so remembers only a few."""
    check_source(source)


def _check_fields(values: Mapping[str, Any], kinds: _Kinds) -> None:
    for names, allowed in kinds.items():
        for name in names.split():
            value = values.get(name, ...)
            if type(value) not in allowed or (type(value) in _NUMBER and not 0 <= float(value) < math.inf):
                raise ValueError(f"its {name} is {'missing' if value is ... else repr(value)}")
