import os
import random
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytest

SCALE = float(os.environ.get("FUZZ_SCALE", "1"))
MOST_SECONDS = 3.0  # of this process's own CPU time for one case, so that a busy machine does not count


class TooSlow(BaseException):
    """No `except Exception` of a reader may hide it."""


def _stop(*_):
    raise TooSlow


@pytest.fixture
def campaign(monkeypatch, tmp_path):
    """Runs a case for each seed, and counts what they return. Nothing may be raised, or written beside the cache."""
    (here := tmp_path / "a/b/c").mkdir(parents=True)
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(here))
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    monkeypatch.setenv("KBAND_CACHE_DIR", str(cache := here / "cache"))

    def run(case, count):
        outcomes, faults = Counter(), {}
        for seed in range(int(count * SCALE)):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
                outcomes[case(random.Random(seed))] += 1
            except (Exception, TooSlow) as error:
                own = [x for x in traceback.extract_tb(error.__traceback__) if "/torch_kband/" in x.filename]
                place = own and f"{Path(own[-1].filename).name}:{own[-1].lineno}"
                faults.setdefault((type(error).__name__, place or None), f"seed {seed}: {error!a:.200}")
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        assert not faults, "\n".join(f"{kind} at {place}, {text}" for (kind, place), text in faults.items())
        assert [x for x in tmp_path.rglob("*") if not (x.is_relative_to(cache) or here.is_relative_to(x))] == []
        return outcomes

    before = signal.signal(signal.SIGVTALRM, _stop)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's parser has opinions on odd code
        yield run
    signal.signal(signal.SIGVTALRM, before)
