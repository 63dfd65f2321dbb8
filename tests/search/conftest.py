from types import SimpleNamespace

import pytest
import torch

from tests.search.lab import Lab


@pytest.fixture
def lab(monkeypatch, tmp_path):
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, gcnArchName="")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    return Lab(tmp_path)
