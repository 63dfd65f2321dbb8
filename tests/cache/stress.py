"""Real processes against one cache: `python -m tests.cache.stress TRIAL FOLDER`. It prints what it counted.

They are forked from this one, which never imports torch, so hundreds of them are cheap.
"""

import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.cache.samples import H100, key_of, record, won
from torch_kband.cache import upkeep
from torch_kband.cache.choice import best
from torch_kband.cache.results import Results
from torch_kband.cache.store import CacheError, Store
from torch_kband.settings import Settings

WRITERS, KILLS, NOBODY = 16, 200, 65534


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def together(works):
    wait, start = os.pipe()
    pids = [forked(lambda work=work: (os.read(wait, 1), work())) for work in works]
    os.write(start, bytes(len(pids)))
    assert [*map(status_of, pids)] == [0] * len(pids)


def sound_records(folder):
    found = upkeep.survey(folder)
    assert not found.problems, found.problems
    return {one.region: one for one in found.records}


def writers(folder):
    """From an empty folder on, each adds to one shared record, puts one of its own, and imports two."""
    store, shared = Store(folder), [won(n, inductor_options={"writer": n}) for n in range(WRITERS)]

    def write(n):
        store.put(key_of("shared"), H100, shared[n])
        store.put(key_of(n), H100, won(n))
        assert store.get(key_of(n), H100) == won(n)
        store.merge([record(100 + n), record("race", won(n, milliseconds=1.0 + n))])

    together(partial(write, n) for n in range(WRITERS))
    found = sound_records(folder)
    assert sorted(found.pop(key_of("shared")).entries, key=lambda x: x.inductor_options["writer"]) == shared
    assert found.pop(key_of("race")).entries == [won(0)]
    assert found == {key_of(n): record(n) for n in (*range(WRITERS), *range(100, 100 + WRITERS))}
    return {"writers": WRITERS}


def ranks(folder):
    """With the lock, and then as if each had tired of waiting for it."""
    folder.mkdir()
    settings = Settings(cache_dir=folder)

    def patient(n):
        results = Results(settings, key_of("patient"), H100)
        with results.lock():
            if (entry := best(results.entries(), settings)) is None:
                (folder / f"searched-{n}").touch()
                entry, _ = results.put(won(n))
        (folder / f"patient-{n}").write_text(entry.kernel.digest)

    def impatient(results, n):
        (folder / f"impatient-{n}").write_text(results.put(won(n))[0].kernel.digest)

    together(partial(patient, n) for n in range(8))
    missed = Results(settings, key_of("impatient"), H100)
    assert not missed.entries()
    together(partial(impatient, missed, n) for n in range(8))
    used = {kind: [path.read_text() for path in folder.glob(f"{kind}-*")] for kind in ("patient", "impatient")}
    return {"searches": len([*folder.glob("searched-*")]), **{kind: len(set(x)) for kind, x in used.items()}}


def kills(folder):
    """Only deaths that leave a journal count. Each writer replaces one record and adds another, in one step."""
    store, rng, expected = Store(folder), random.Random(0), {key_of(n): record(n) for n in range(20)}
    store.merge(expected.values())
    journal, hot, rounds = store.folder / "cache.db-journal", 0, 0
    while hot < KILLS:
        rounds += 1
        faster = record(rng.randrange(20), won(rounds, 1 / (1 + rounds), rng.randrange(20_000)))
        pair = {one.region: one for one in (faster, record(1000 + rounds, won(padding=30_000)))}
        if rounds % 4:  # the kernel ends it inside the write that passes this size, with the old pages half replaced
            limit = rng.choice([rng.randrange(5000, 30_000), (store.folder / "cache.db").stat().st_size + 9000])
            status_of(forked(partial(merge_up_to, store, pair.values(), limit, signal.SIG_DFL)))
        else:
            kill_in_write(forked(partial(store.merge, pair.values())), journal, rng.random() / 200)
        hot += journal.exists() and journal.stat().st_size > 0
        now = {one.region: one for key in pair for one in store.records(key)}
        assert now in (pair, {faster.region: expected[faster.region]}), "a write was torn"
        expected |= now
        journal.unlink(missing_ok=True)  # one that is left now was never finished, and must not count again
        assert rounds % 25 or sound_records(folder) == expected
    store.merge([record("last", won())])
    assert sound_records(folder) == expected | {key_of("last"): record("last", won())}
    return {"kills": hot}


def kill_in_write(pid, journal, delay):
    while not (journal.exists() or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        time.sleep(0.0005)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    status_of(pid)


def merge_up_to(store, records, size, on_excess):
    signal.signal(signal.SIGXFSZ, on_excess)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    store.merge(records)


def fails_but_reads(folder, write, expected):
    try:
        write()
    except CacheError as error:
        assert str(folder) in str(error)
    else:
        raise AssertionError("the write went through")
    assert Results(Settings(cache_dir=folder), key_of(3), H100).entries() == expected[key_of(3)].entries


def full_disk(folder):
    """Writes fail past a size: in the journal, in the database, and in the rebuilding of a damaged one."""
    store, expected = Store(folder), {key_of(n): record(n) for n in range(20)}
    store.merge(expected.values())
    path, large = store.folder / "cache.db", [record(100 + n, won(padding=50_000)) for n in range(3)]
    sizes = [path.stat().st_size + more for more in (0, 5000, 100_000)]
    for size in sizes:
        write = partial(merge_up_to, store, large, size, signal.SIG_IGN)
        assert status_of(forked(partial(fails_but_reads, folder, write, expected))) == 0
        assert sound_records(folder) == expected
    path.write_bytes(bytes(100) + path.read_bytes()[100:])
    for size in (0, 10_000, sizes[0] - 5000):
        write = partial(merge_up_to, store, large, size, signal.SIG_IGN)
        assert status_of(forked(partial(fails_but_reads, folder, write, expected))) == 0
    assert store.merge(large) == 3
    return {"records": len(sound_records(folder))}


def read_only(folder):
    """Modes do not bind root, so the reader becomes another user."""
    store, expected = Store(folder), {key_of(n): record(n) for n in range(5)}
    store.merge(expected.values())
    before = {path: path.read_bytes() for path in store.folder.iterdir()}

    def as_reader():
        if os.getuid() == 0:
            os.setuid(NOBODY)
        assert not store.is_writable()
        with store.lock(key_of(9), H100) as held:
            assert not held
        fails_but_reads(folder, partial(store.put, key_of(3), H100, replace(won(), trials=5)), expected)
        assert sound_records(folder) == expected

    for path in (*before, store.folder, folder):
        path.chmod(0o555)
    status = status_of(forked(as_reader))
    for path in (*before, store.folder, folder):
        path.chmod(0o755)
    assert status == 0 and {path: path.read_bytes() for path in store.folder.iterdir()} == before
    return {"records": len(sound_records(folder))}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
    assert "torch" not in sys.modules
