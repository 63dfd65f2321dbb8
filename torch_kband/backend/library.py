"""Registering operators that take tensors and give a list of them."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch


def hashed_name(kind: str, content: str) -> str:
    """Compile caches know an operator by name alone, so `content` must hold all that they rely on."""
    return f"{kind}_{hashlib.sha256(content.encode()).hexdigest()[:20]}"


class Namespace:
    """Hold `lock` from looking for a name until it is defined."""

    def __init__(self, name: str) -> None:
        self.library, self.lock = torch.library.Library(name, "FRAGMENT"), threading.Lock()
        self.operators: dict[str, torch._ops.OpOverload] = {}

    def define(
        self, name: str, count: int, kernels: Mapping[str, Any], fake: Callable[..., Any] | None
    ) -> torch._ops.OpOverload:
        """On `count` tensors, with a kernel for each dispatch key."""
        parameters = ", ".join(f"Tensor in{number}" for number in range(count))
        self.library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
        for key, kernel in kernels.items():
            self.library.impl(name, kernel, key)
        if fake:
            torch.library.register_fake(f"{self.library.ns}::{name}", fake, lib=self.library)
        self.operators[name] = getattr(getattr(torch.ops, self.library.ns), name).default
        return self.operators[name]
