import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from tests.cache.samples import H100, key_of, record, won, write_keys, zipped
from torch_kband.cache.bundles import archive, locations
from torch_kband.cache.bundles.bundle import pack
from torch_kband.cache.choice import best
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.settings import read_settings

BUNDLE = pack([record(1)])


@pytest.fixture
def look_up(monkeypatch):
    monkeypatch.setattr(locations, "_kept", {})

    def look_up(*places):
        monkeypatch.setenv("KBAND_BUNDLES", ",".join(map(str, places)))
        settings, notes = read_settings()[0], []
        return best(Results(settings, key_of(1), H100, notes.append).entries(), settings), [*map(str, notes)]

    return look_up


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on the loopback interface, and never answers for /slow.zip."""
    closing = threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            served.requests += 1
            if self.path == "/slow.zip":
                closing.wait()
            return super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as served:
        served.requests, served.address = 0, f"127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        closing.set()
        served.shutdown()


def test_a_bundle_is_read_in_place(look_up, tmp_path):
    (path := tmp_path / "my kernels [1].zip").write_bytes(BUNDLE)
    (wheel := tmp_path / "a.whl").write_bytes(zipped({"inner/k.zip": BUNDLE}))
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/k.zip", BUNDLE)
    for place in (path, f"file://{path}", f"memory://{tmp_path.name}/k.zip", f"zip://inner/k.zip::{wheel}"):
        assert look_up(place) == (won(1), [])
    assert sorted(tmp_path.iterdir()) == [wheel, path] and path.read_bytes() == BUNDLE


@pytest.mark.parametrize("unpacked", [True, False])
def test_a_package_can_hold_a_bundle(look_up, tmp_path, monkeypatch, unpacked):
    files = {"shipped_model/__init__.py": b"", "shipped_model/data/k.zip": BUNDLE}
    (wheel := tmp_path / "shipped_model-1.0-py3-none-any.whl").write_bytes(zipped(files))
    if unpacked:
        shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site" if unpacked else wheel)
    try:
        assert look_up("package://shipped_model/data/k.zip") == (won(1), [])
        assert "cannot be read" in look_up("package://shipped_model/none.zip")[1][0]
    finally:
        sys.modules.pop("shipped_model", None)


def test_the_fastest_of_the_cache_and_all_bundles_is_used_and_a_bad_one_spoils_no_other(look_up, tmp_path):
    paths = [tmp_path / f"{number}.zip" for number in range(3)]
    for path, data in zip(paths, (BUNDLE[:-9], BUNDLE, pack([record(1, won(2, 0.5))]))):
        path.write_bytes(data)
    Store(read_settings()[0].cache_dir).merge([record(1, won(3, 0.7))])
    assert look_up(*paths) == (won(2, 0.5), [f"the bundle {paths[0]} is refused: it is truncated or damaged"])
    assert look_up(paths[1]) == (won(3, 0.7), [])
    paths[0].write_bytes(pack([record(1, won(4, 0.1))]))
    assert look_up(*paths) == (won(4, 0.1), [])


def test_keys_in_the_settings_require_a_signature(look_up, tmp_path, monkeypatch):
    private, public = write_keys(tmp_path, "team")
    (path := tmp_path / "k.zip").write_bytes(BUNDLE)
    assert look_up(path) == (won(1), [])
    monkeypatch.setenv("KBAND_BUNDLE_KEYS", str(public))
    entry, [note] = look_up(path)
    assert entry is None and "not signed" in note
    path.write_bytes(pack([record(1)], private_key=private))
    assert look_up(path) == (won(1), [])


def test_what_cannot_be_read_is_named_with_its_cause(look_up, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge.zip").open("wb") as sparse:
        sparse.truncate(archive.MOST_BYTES + 1)
    for place, cause in {
        tmp_path / "none.zip": "No such file",
        tmp_path: "a folder",
        tmp_path / "pipe": "no regular file",
        tmp_path / "huge.zip": "limit of 512 MiB",
        f"file://{tmp_path}/huge.zip": "limit of 512 MiB",
        "memory://none.zip": "no such file",
        "nonsense://k.zip": "nonsense",
        "package://no_such_package/k.zip": "No module named",
    }.items():
        entry, [note] = look_up(place)
        assert entry is None and str(place) in note and cause in note.partition(" is refused")[2]


@pytest.mark.slow
def test_a_url_is_fetched_once_within_limits_and_its_credentials_are_never_shown(
    look_up, tmp_path, server, monkeypatch
):
    (tmp_path / "k.zip").write_bytes(BUNDLE)

    def fetched_once(place):
        first, requests = look_up(place), server.requests
        assert look_up(place) == first and server.requests == requests
        return first

    assert fetched_once(f"http://{server.address}/k.zip?token=hunter2") == (won(1), [])
    _, [note] = fetched_once(f"http://me:hunter2@{server.address}/none.zip?token=hunter2")
    assert "404" in note and "none.zip" in note and "hunter2" not in note + repr(read_settings()[0])
    monkeypatch.setattr(archive, "MOST_BYTES", 100)
    assert "larger than the limit" in look_up(f"http://{server.address}/k.zip")[1][0]
    monkeypatch.setattr(locations, "FETCH_SECONDS", 0.1)
    assert "did not arrive in 0.1 s" in look_up(f"http://{server.address}/slow.zip")[1][0]
