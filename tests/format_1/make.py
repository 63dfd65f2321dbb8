"""How the files beside this one were made: `python -m tests.format_1.make FOLDER`, on a CPU, with release 0.1.0.

Never make them again. They stand for what users of that release have on disk. A new format gets a folder of its own.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.cache.samples import A100, LOST, write_keys
from tests.format_1.models import attention, loop_of_any_length, run
from tests.scripted_server import ScriptedServer
from tests.written import balance, balance_input, balance_kernel, fenced
from torch_kband.cache.store import Store
from torch_kband.search.skills.library import Library
from torch_kband.search.skills.skill import Skill

SKILLS = [
    Skill("keep-on-chip", "Iterate in registers", "small matrices", ("aten.sum",), "Load once.\n\tStore once.", 3.5),
    Skill("split-rows", "More programs ≥ more work", "", (), "One program a row.", 1.25, A100.card, "ab" * 32),
]


def kband(*arguments):
    subprocess.run([sys.executable, "-m", "torch_kband.cli", *map(str, arguments)], check=True)


def make(out, scratch):
    cache = scratch / "cache"
    os.environ.update(KBAND_CACHE_DIR=str(cache), KBAND_INTERPRET="1", KBAND_FALLBACK="eager", KBAND_STRICT="1")
    attention(trains=True)
    loop_of_any_length()
    with ScriptedServer(lambda prompt: fenced(balance_kernel())) as server:
        run(balance, [balance_input()], llm_model="scripted", llm_base_url=server.url, llm_concurrency=1)

    # The interpreter times nothing, so a second card, with made-up times and a loss, stands in for a GPU's record.
    [one] = (x for x in Store(cache).records() if x.entries[0].text)
    times = {"milliseconds": 0.25, "gpu_milliseconds": 0.2, "baseline_milliseconds": 1.5, "baseline": "inductor"}
    entries = [replace(one.entries[0], **times), replace(LOST, inductor_options={"triton.cudagraphs": True})]
    Store(cache).merge([replace(one, fingerprint=A100, entries=entries)])
    for skill in SKILLS:
        Library(cache / "skills").add(skill)

    private, public = write_keys(scratch, "format 1")
    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(public, out / "key.pub.pem")
    kband("cache", "export", out / "bundle.zip", "--sign", private, "--note", "format 1")
    kband("skills", "export", out / "skills.json")
    for note in cache.glob("format-1/regions/*.json"):
        note.write_text(note.read_text().replace(str(Path.cwd()), "."))
    shutil.copytree(cache, out / "cache", ignore=shutil.ignore_patterns("*.lock", "locks"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(sys.argv[1]), Path(folder))
