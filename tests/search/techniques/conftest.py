import pytest

MANIFEST = """\
format = 1
gpus = ["sm_12?"]
target = "sm_80"
summary = "A card of [bold]ours[/bold]."
"""
DESCRIPTION = """\
note = "Take larger blocks."
strategies = ["tiling"]
sizes = { N = [2048, 65536] }
inputs = [{ dtype = "float32", shape = ["N"] }]
outputs = [{ dtype = "float32", shape = ["N"] }]
reference = '''
def restated(in0):
    return in0 * 3
'''
evidence = [{ resource = "programs", expect = "falls" }]
"""
KERNEL = """\
import triton
import triton.language as tl


@triton.jit
def triple(x, out, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) * 3)


def plan(in0, out0):
    triple[in0.shape[0] // SIZE,](in0, out0, B=SIZE)
"""


@pytest.fixture
def write_pack(tmp_path):
    """Writes a pack. Each technique is a list of (file, old text, new text) edits of a sound one."""

    def write(name="our pack", edits=(), **techniques):
        folder = tmp_path / "my packs" / name
        files = {"pack.toml": MANIFEST}
        for technique, changes in (techniques or {"blocks": ()}).items():
            files[f"{technique}/technique.toml"] = DESCRIPTION
            files[f"{technique}/before.py"] = KERNEL.replace("SIZE", "128")
            files[f"{technique}/after.py"] = KERNEL.replace("SIZE", "1024")
            edits = [*edits, *((f"{technique}/{file}", old, new) for file, old, new in changes)]
        for file, old, new in edits:
            assert old in files[file]
            files[file] = files[file].replace(old, new, 1)
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text)
        return folder

    return write
