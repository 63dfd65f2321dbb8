"""A real Ray cluster of two nodes on loopback."""

import os
import socket
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.cache.samples import dynamic
from tests.offline.models import all_cached, kband, lengths, model_in, saved, served
from torch_kband.cache.captured import Captured
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.store import Store
from torch_kband.measure.session import TASK_FILE
from torch_kband.offline.cluster import RaySeat
from torch_kband.region.trace import trace_region

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """With its second node, whose temporary files go to `tmp_path / "second"`."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too, this keeps Ray on loopback
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    import ray.cluster_utils

    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    # With the dashboard and the statistics off, Ray still starts this process, and it still calls out to the network.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    node = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
    with tempfile.TemporaryDirectory() as folder:  # short, because it holds sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        nodes = ray.cluster_utils.Cluster()
        try:
            nodes.add_node(**node, no_monitor=True, _system_config=checks)
            (tmp_path / "second").mkdir()
            with monkeypatch.context() as patch:
                patch.setenv("TMPDIR", str(tmp_path / "second"))
                second = nodes.add_node(**node)
            yield nodes, second
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.mark.slow
def test_a_node_is_lost_in_mid_search_and_the_other_finishes(cluster, tmp_path):
    (nodes, second), ended = cluster, threading.Event()

    def lose_it_once_its_gate_is_open():
        while not any((tmp_path / "second").glob(f"kband-*/{TASK_FILE}")):
            assert not ended.wait(0.02), "the second node never searched"
        nodes.remove_node(second, allow_graceful=False)

    path = saved(tmp_path)
    with ThreadPoolExecutor() as thread:
        loss = thread.submit(lose_it_once_its_gate_is_open)
        try:
            output = kband("precompile", path, "--size", "length=20,21,22", "--ray", nodes.address)
        finally:
            ended.set()
        loss.result()
    assert "3 regions on 2 of interpreter" in output and f"lost 127.0.0.1 (node {second.node_id[:8]})" in output
    assert output.count(f"on 127.0.0.1 (node {nodes.head_node.node_id[:8]})") == 3
    assert all(all_cached(served(model_in(path), inputs), 1) for inputs in lengths(20, 21, 22))


@pytest.mark.slow
def test_an_address_at_which_no_cluster_answers_is_refused(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no Ray cluster answers" in kband("precompile", saved(tmp_path), "--ray", address, code=2)
    assert "is no Ray address" in kband("precompile", saved(tmp_path), "--ray", "local", code=2)


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_node_is_asked_unless_a_compile_would_use_the_cached_entry(is_readable, tmp_path):
    def search(*_):
        raise TimeoutError("the node is asked")

    region, here, entry = trace_region(torch.relu, [torch.empty(8)]), fingerprint(torch.device("cpu")), dynamic()
    entry.sized["format"] += not is_readable
    Store(tmp_path / "kband cache").put(region.key, here, entry)
    captured = Captured(region.key, region, None, "cpu", "m.py:1", 1, 1, None, here.precision, False, {})
    seat = RaySeat("node", SimpleNamespace(search=SimpleNamespace(remote=search)), here)
    if is_readable:
        assert all_cached([seat.search(captured)], 1)
    else:
        with pytest.raises(TimeoutError, match="is asked"):
            seat.search(captured)


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "torch-kband[ray]" in kband("precompile", saved(tmp_path), "--ray", "auto", code=2)
