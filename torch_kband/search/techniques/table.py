"""Reading a pack's files, with errors that name the file and the key."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch_kband.search.techniques.technique import PackError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_FILE = 1 << 16

_REQUIRED: Any = object()
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise PackError(f"{path}: no such file")
        if path.stat().st_size > LARGEST_FILE:
            raise PackError(f"{path}: larger than {LARGEST_FILE} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PackError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PackError(f"{path}: not UTF-8 text") from None


class Table:
    """A TOML table whose values are taken by key and type."""

    def __init__(self, values: dict[str, Any], place: str, keys: Collection[str]) -> None:
        self.values, self._place = values, place
        for key in values:
            if key not in keys:
                raise self.error(f"unknown key {key!r}; the keys are {', '.join(keys)}")

    @staticmethod
    def read(path: Path, keys: Collection[str]) -> "Table":
        try:
            return Table(tomllib.loads(read_text(path)), str(path), keys)
        except tomllib.TOMLDecodeError as error:
            raise PackError(f"{path}: not TOML: {error}") from None
        except RecursionError:
            raise PackError(f"{path}: nested too deeply") from None

    def error(self, cause: str) -> PackError:
        return PackError(f"{self._place}: {cause}")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        if type(self.values[key]) is not kind:
            raise self.error(f"{key} must be {_KINDS[kind]}")
        return self.values[key]

    def items(self, key: str, kind: type, required: bool = True) -> list[Any]:
        items = self.get(key, list, _REQUIRED if required else [])
        if required and not items:
            raise self.error(f"{key} is empty")
        if any(type(item) is not kind for item in items):
            raise self.error(f"each item of {key} must be {_KINDS[kind]}")
        return items

    def tables(self, key: str, keys: Collection[str], required: bool = True) -> list["Table"]:
        items = self.items(key, dict, required)
        return [Table(item, f"{self._place}, item {number} of {key}", keys) for number, item in enumerate(items, 1)]

    def prose(self, key: str, default: Any = _REQUIRED) -> str:
        return " ".join(self.get(key, str, default).split())

    def choice(self, what: str, value: str, choices: Collection[str]) -> str:
        if value.lower() not in choices:
            raise self.error(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
        return value.lower()
