"""Small text files that people edit and that several processes share."""

import json
import os
import uuid
from pathlib import Path
from typing import Any


def read_text(path: Path, max_bytes: int) -> str:
    """Raises OSError, or ValueError with a cause that reads on from the file's name."""
    if path.exists() and not path.is_file():  # opening a pipe would block
        raise ValueError("is not a regular file")
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"is larger than {max_bytes:,} bytes")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None


def read_versioned(path: Path, version: int, max_bytes: int) -> dict[str, Any]:
    """A JSON object whose `format` is `version`. Raises as `read_text` does."""
    text = read_text(path, max_bytes)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > version:
        raise ValueError(f"has format {found}, from a newer release of torch_kband")
    if type(found) is not int or found != version:
        raise ValueError(f'is not a JSON object with "format": {version}')
    return data


def write_text(path: Path, text: str | bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(_encoded(text))
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: Path, text: str | bytes) -> None:
    """To a path that the user named: a link is followed, and a pipe or a device is written to, not replaced."""
    if path.exists() and not path.is_file():
        path.write_bytes(_encoded(text))
    else:
        write_text(Path(os.path.realpath(path)), text)


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def cause(error: Exception) -> str:
    """Why a file could not be read, to follow its name."""
    return f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
