"""Ed25519 signatures of a bundle's manifest, which covers every other file. They need the `signing` extra."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_kband import files
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.record import DAMAGE, canonical

_ALGORITHM = "ed25519"
_CONTEXT = b"torch_kband bundle\n"  # so that what a key has signed for another purpose is no bundle's signature
_MOST_KEY_BYTES = 1 << 16


def signer(private_key: Path) -> Callable[[bytes], bytes]:
    """A function from a manifest to its signature file."""
    key = _load(private_key, "private")

    def sign(manifest: bytes) -> bytes:
        facts = {"algorithm": _ALGORITHM, "public_key": key.public_key().public_bytes_raw().hex()}
        return canonical(facts | {"signature": key.sign(_CONTEXT + manifest).hex()}).encode()

    return sign


def check_signature(manifest: bytes, signature: bytes | None, public_keys: Sequence[Path]) -> None:
    """The key that the signature file names is only a label. These alone are trusted."""
    keys = [_load(path, "public") for path in public_keys]
    if signature is None:
        raise BundleError("it is not signed, and a signature is required")
    from cryptography.exceptions import InvalidSignature

    for key in keys:
        with suppress(InvalidSignature, *DAMAGE):
            if (facts := json.loads(signature))["algorithm"] == _ALGORITHM:
                return key.verify(bytes.fromhex(facts["signature"]), _CONTEXT + manifest)
    names = " or ".join(map(str, public_keys))
    raise BundleError(f"its signature is not valid for {names}: it was altered, or signed with another key")


def _load(path: Path, kind: str) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise BundleError("signatures need the cryptography library: pip install 'torch-kband[signing]'") from None
    try:
        data = files.read_text(path, _MOST_KEY_BYTES).encode()
    except (OSError, ValueError) as error:
        raise BundleError(f"the key {path} {files.cause(error)}") from None
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key: Any = (
            serialization.load_pem_public_key(data)
            if kind == "public"
            else serialization.load_pem_private_key(data, None)
        )
        if isinstance(key, ed25519.Ed25519PublicKey | ed25519.Ed25519PrivateKey):
            return key
    raise BundleError(f"{path} is no Ed25519 {kind} key in PEM form{', without a password' * (kind == 'private')}")
