"""Records that are sound but belong to no real region, and ways to spoil a bundle. Nothing here imports torch."""

import hashlib
import io
import json
import zipfile
from dataclasses import replace

from torch_kband.cache.entry import Entry, Loss
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import Record, canonical, checksum
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.sized import SizedKernel, SizedLayout, Variant

H100 = Fingerprint("NVIDIA H100 (132 SMs)", "9.0", "580.95.05", "2.11.0", "3.6.0", "", 2)
A100 = replace(H100, card="NVIDIA A100 (108 SMs)", capability="8.0")
LOST = Entry(None, loss=Loss("slower", "2 ms against 1 ms"), budget_seconds=15.0)


def key_of(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def kernel(number=0, padding=0):
    header = f"# é{'x' * padding}\nimport triton\nimport triton.language as tl\n\n@triton.jit\n"
    return Kernel(f"{header}def fill(out):\n    tl.store(out, {number})\n", (Launch("fill", ("1",), ("out0",)),))


def won(number=0, milliseconds=1.0, padding=0, **fields):
    times = {"milliseconds": milliseconds, "baseline_milliseconds": 9.0, "baseline": "inductor"}
    return Entry(kernel(number, padding), **{"lowering": "streamed", "budget_seconds": 15.0, **times, **fields})


def dynamic(second=None, condition="in0.shape[0] > 64"):
    variants = Variant(kernel(1), "in0.shape[0] >= 1", ((67,),)), Variant(second or kernel(2), condition, ((67,),))
    return won(1, sized=SizedKernel((SizedLayout(("in0.shape[0]",), ("1",), (-1,)),), variants).to_dict())


def record(number, *entries, gpu=H100):
    return Record(key_of(number), gpu, list(entries or [won(number)]))


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def resealed(files, **top):
    """With a manifest that fits its files again, as anybody could make one."""
    listed = {name: data for name, data in files.items() if name not in ("manifest.json", "signature.json")}
    body = json.loads(files["manifest.json"])["body"]
    body["files"] = {name: hashlib.sha256(data).hexdigest() for name, data in listed.items()}
    return files | {"manifest.json": canonical({"format": 1, "sha256": checksum(body), "body": body, **top}).encode()}


def first(files, folder):
    return min(name for name in files if name.startswith(folder))


def write_keys(folder, name):
    """The private key's file, and the public key's."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(name.encode()).digest())
    private, public = folder / f"{name}.pem", folder / f"{name}.pub.pem"
    private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    return private, public
