import io
import itertools
import json
import random
import struct
import sys
import warnings
import zipfile
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.cache.samples import (
    A100,
    H100,
    LOST,
    dynamic,
    first,
    kernel,
    key_of,
    members,
    record,
    resealed,
    won,
    write_keys,
    zipped,
)
from torch_kband.cache.bundles import archive
from torch_kband.cache.bundles.bundle import Bundle, combined, pack
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.choice import best
from torch_kband.cache.record import canonical
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.kernel.plan import Launch
from torch_kband.settings import Settings

RECORDS = [record(1, won(1, text="# as written\r\n")), record(1, gpu=A100), record(2, LOST), record(3, dynamic())]
SOUND = pack(RECORDS, "a note")
FILES = members(SOUND)
KERNEL, RECORD = first(FILES, "kernels/"), first(FILES, "records/")
UNSAFE = replace(kernel(), source=f"import os\n{kernel().source}")


def opened(data, *keys):
    return Bundle(data, "b.zip", keys).all()


def test_every_kind_of_entry_comes_back_and_all_code_is_in_files_of_its_own():
    assert opened(SOUND) == sorted(RECORDS, key=lambda one: one.key)
    assert opened(zipped({"kernels/": b"", **FILES}, zipfile.ZIP_DEFLATED)) == opened(SOUND)
    assert Bundle(SOUND, "").provenance["note"] == "a note"
    code = {data.decode() for name, data in FILES.items() if name.endswith(".py")}
    assert code == {kernel(1).source, kernel(2).source, "# as written\r\n"}
    assert not [name for name, data in FILES.items() if name.endswith(".json") and b"tl.store" in data]


def test_merging_keeps_the_fastest_of_each_search_in_any_order(tmp_path):
    thorough = won(4, 5.0, thorough=True)
    parts = [record(1, won(1, 2.0), thorough), record(1, won(2, 1.0)), record(1, won(3, 1.0)), record(1, LOST)]
    assert len({pack(order) for order in itertools.permutations(parts)}) == 1
    [merged] = opened(pack(parts))
    assert sorted(entry.milliseconds for entry in merged.entries) == [1.0, 5.0]
    for number, order in enumerate((parts, parts[::-1])):
        store = Store(tmp_path / str(number))
        for part in order:
            store.merge([part])
        assert pack(store.records()) == pack(parts) and store.merge(parts) == 0


def test_a_measured_kernel_beats_one_without_a_time():
    assert combined([record(1, won(1, None)), record(1, won(2, 7.0))]) == [record(1, won(2, 7.0))]


def test_a_kernel_that_a_search_refutes_stays_away(tmp_path):
    (path := tmp_path / "b.zip").write_bytes(pack([record(1)]))
    settings, store = Settings(cache_dir=tmp_path, bundles=(str(path),)), Store(tmp_path)
    results, lost = Results(settings, key_of(1), H100), replace(LOST, budget_seconds=60.0)
    assert best(results.entries(), settings) == won(1)
    results.put(lost, refutes=lambda old: old.kernel == kernel(1))
    assert store.merge([record(1)]) == 0 and best(results.entries(), settings) == lost
    results.put(LOST)
    assert best(results.entries(), settings).loss
    assert [entry.kernel for entry in opened(pack(store.records()))[0].entries] == [None, None]


def test_what_a_later_release_may_add_is_passed_by():
    data = json.loads(FILES[RECORD])
    data["entries"][0]["novelty"], data["novelty"] = [1], {}
    assert opened(zipped(resealed(FILES | {RECORD: json.dumps(data).encode(), "regions/a.json": b"{}"}))) == opened(
        SOUND
    )


def twice(name):
    with warnings.catch_warnings(), zipfile.ZipFile(packed := io.BytesIO(SOUND), "a") as again:
        warnings.simplefilter("ignore")
        again.writestr(name, FILES[name])
    return packed.getvalue()


def understated():
    """A file that inflates to far more than the zip's directory says."""
    data = zipped(FILES | {KERNEL: bytes(1 << 22)}, zipfile.ZIP_DEFLATED)
    return data.replace(struct.pack("<I", 1 << 22), struct.pack("<I", 100))


def edited(old, new):
    name = f"records/{RECORDS[0].key}.json"
    assert old in FILES[name]
    return zipped(resealed(FILES | {name: FILES[name].replace(old, new)}))


def holding(entry):
    return pack([record(1, entry)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "truncated"),
        (lambda: SOUND[:-1], "truncated"),
        (lambda: b"<html>Sign in</html>", "no zip file"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda: zipped({"model.py": b""}), "no bundle"),
        (lambda: zipped({"manifest.json": b'{"name": "an extension"}'}), "not that of a bundle"),
        (lambda: zipped({"manifest.json": b"[" * 100_000}), "not that of a bundle"),
        (lambda: zipped({"manifest.json": b'{"format": 2}', "Any/Other/Name": b""}), "format 2, from a newer release"),
        (lambda: SOUND.replace(b"tl.store", b"tl.STORE"), "damaged: kernels/"),
        (lambda: zipped(FILES | {KERNEL: FILES[KERNEL] + b"\n"}), "altered: kernels/.* checksum"),
        (lambda: zipped(FILES | {RECORD: FILES[RECORD] + b" "}), "altered: records/.* checksum"),
        (lambda: zipped(FILES | {"manifest.json": FILES["manifest.json"].replace(b"a note", b"b")}), "altered: manif"),
        (lambda: zipped({name: data for name, data in FILES.items() if name != KERNEL}), "altered: .* is missing"),
        (lambda: zipped(FILES | {"kernels/more.py": b""}), "altered: .* does not list"),
        (lambda: twice(KERNEL), "twice"),
        *[
            (lambda name=name: zipped(resealed(FILES | {name: b""})), "leads outside")
            for name in ("../up.py", "/tmp/x.py", "kernels/../../x.py", "..\\x.py", "c:/x.py", "../", "a\x1b[2J.py")
        ],
        (lambda: edited(b'"file":"kernels/', b'"file":"../kernels/'), "lacks the file '../"),
        (lambda: zipped(FILES, zipfile.ZIP_BZIP2), "other than deflate"),
        (lambda: zipped(FILES | {KERNEL: bytes(17 << 20)}, zipfile.ZIP_DEFLATED), "limit of 16 MiB"),
        (understated, "damaged: kernels/"),
        (lambda: SOUND + b"PK\x01\x02" * 100_001, "limit of 100,000 files"),
        (lambda: holding(replace(won(), kernel=UNSAFE)), "syntax check: line 1: `import os`"),
        (lambda: holding(dynamic(second=UNSAFE)), "syntax check"),
        (lambda: holding(dynamic(condition="open('x')")), "syntax check"),
        (lambda: holding(replace(dynamic(), kernel=kernel(9))), "first of its variants"),
        (lambda: holding(won(padding=200_000)), "the limit is 200000"),
        (
            lambda: holding(
                replace(won(), kernel=replace(kernel(), launches=(Launch("fill", ("id(1)",), ("out0",)),)))
            ),
            "no size|not a size",
        ),
        (lambda: edited(b'"milliseconds":1.0', b'"milliseconds":"fast"'), "its milliseconds is 'fast'"),
        (lambda: edited(b'"milliseconds":1.0', b'"milliseconds":-1'), "its milliseconds is -1"),
        (lambda: edited(b'"consulted":null', b'"consulted":{}'), "its requests is missing"),
        (lambda: edited(b'"schedule":null', b'"schedule":' + b'{"a":' * 600 + b"1" + b"}" * 600), "more than 32 deep"),
        (lambda: edited(b'"function":"fill"', b'"function":"a\\n\\u001b[2J"'), r"launches a  \[2J"),
        (lambda: zipped(FILES | {zipfile.ZipInfo(""): b""}), "path ''"),
        (lambda: edited(b"H100", b"B200"), "record of another key"),
        (lambda: pack([record(1, *(won(budget_seconds=n) for n in range(257)))]), "limit of 256 entries"),
    ],
)
def test_a_bad_bundle_is_refused_with_its_cause(make, cause):
    data = make()
    with pytest.raises(BundleError, match=f"the bundle b.zip is refused: .*({cause})") as refusal:
        opened(data)
    assert str(refusal.value).isprintable()


def test_no_way_of_counting_gets_past_the_size_limit(monkeypatch):
    shared = [record(number, won(padding=30_000)) for number in range(5)]
    stored, packed = pack(shared), zipped(members(pack([record(1, won(padding=150_000))])), zipfile.ZIP_DEFLATED)
    monkeypatch.setattr(archive, "MOST_BYTES", 100_000)
    for data, cause in ((SOUND + bytes(100_000), ": it is larger"), (packed, "unpacked"), (stored, "as often as")):
        with pytest.raises(BundleError, match=cause):
            opened(data)
    with pytest.raises(BundleError, match="as often as"):
        pack(shared)


def test_no_cut_or_changed_byte_gives_other_entries():
    rng, whole = random.Random(0), opened(SOUND)
    for _ in range(300):
        at = rng.randrange(len(SOUND) - rng.choice([0, len(SOUND) - 1000]))
        at = rng.choice([at, len(SOUND) - 1 - at])
        with pytest.raises(BundleError):
            opened(SOUND[:at])
        with suppress(BundleError):
            assert opened(SOUND[:at] + rng.randbytes(1) + SOUND[at + 1 :]) == whole


def test_no_value_in_a_record_raises_another_error():
    name, rng, refused = f"records/{RECORDS[3].key}.json", random.Random(0), 0
    for _ in range(300):
        holder = data = json.loads(FILES[name])
        while True:
            place = rng.choice(sorted(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[place] and isinstance(holder[place], dict | list) and rng.random() < 0.85):
                break
            holder = holder[place]
        holder[place] = rng.choice([None, True, -1, 10**400, 1.5, float("nan"), "", "\ud800", [], [[]], {}, {"a": {}}])
        try:
            records = opened(zipped(resealed(FILES | {name: canonical(data).encode()})))
        except BundleError:
            refused += 1
        else:
            assert opened(pack(records)) is not None
    assert refused > 200


def test_a_required_signature_covers_every_file(tmp_path):
    (private, public), (other_private, other) = write_keys(tmp_path, "team"), write_keys(tmp_path, "other")
    signed = pack(RECORDS, private_key=private)
    assert signed == pack(RECORDS[::-1], private_key=private)
    assert opened(signed, other, public) == opened(signed) == opened(SOUND)
    files = members(signed)
    for data, cause in [
        (SOUND, "not signed"),
        (pack(RECORDS, private_key=other_private), "another key"),
        (zipped(resealed(files | {KERNEL: files[KERNEL] + b"\n"})), "altered"),
        (zipped(files | {KERNEL: files[KERNEL] + b"\n"}), "altered"),
        (zipped(files | {"signature.json": b"[]"}), "not valid"),
    ]:
        with pytest.raises(BundleError, match=cause):
            opened(data, public)


def test_a_bad_key_is_named(tmp_path, monkeypatch):
    private, public = write_keys(tmp_path, "team")
    with pytest.raises(BundleError, match=r"team\.pub\.pem is no Ed25519 private key"):
        pack(RECORDS, private_key=public)
    for key, cause in ((private, "no Ed25519 public key"), (tmp_path / "none.pem", "none.pem cannot be read")):
        with pytest.raises(BundleError, match=cause):
            opened(SOUND, key)
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(BundleError, match=r"torch-kband\[signing\]"):
        opened(SOUND, public)
