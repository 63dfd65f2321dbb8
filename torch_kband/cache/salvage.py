"""The rows that are left in a damaged SQLite file. SQLite itself refuses a whole file for one bad page.

This follows SQLite's published file format, and looks at each page alone. A row may still be wrong: checksums decide.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress

_USUAL_PAGE_BYTES = 4096
_TABLE_LEAF = 13
_FLOAT = 7
_FIXED_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)  # of each type of column that is neither text nor a blob

Column = bytes | float


def table_rows(data: bytes) -> Iterator[list[Column]]:
    """Of all tables. Floats are decoded, and other columns are their stored bytes."""
    size = int.from_bytes(data[16:18], "big")
    size = (
        size if data.startswith(b"SQLite format 3\0") and size >= 512 and size.bit_count() == 1 else _USUAL_PAGE_BYTES
    )
    for start in range(size, len(data), size):
        page = data[start : start + size]
        if page[0] == _TABLE_LEAF:
            count = min(int.from_bytes(page[3:5], "big"), size // 6)
            for number in range(count):
                with suppress(IndexError, struct.error):
                    (cell,) = struct.unpack_from(">H", page, 8 + 2 * number)
                    yield _columns(_payload(data, page, cell, size))


def _payload(data: bytes, page: bytes, cell: int, size: int) -> bytes:
    length, at = _varint(page, cell)
    _, at = _varint(page, at)  # the row's number
    most, least = size - 35, (size - 12) * 32 // 255 - 23
    if length <= most:
        return page[at : at + length]
    here = least + (length - least) % (size - 4)
    here = here if here <= most else least
    parts, (following,), seen = [page[at : at + here]], struct.unpack_from(">I", page, at + here), set[int]()
    while following and following not in seen and here + len(seen) * (size - 4) < length:
        seen.add(following)
        start = (following - 1) * size
        parts.append(data[start + 4 : start + size])
        (following,) = struct.unpack_from(">I", data, start)
    return b"".join(parts)[:length]


def _columns(payload: bytes) -> list[Column]:
    header_end, at = _varint(payload, 0)
    columns: list[Column] = []
    start = header_end
    while at < header_end:
        kind, at = _varint(payload, at)
        length = (kind - 12) // 2 if kind >= 12 else _FIXED_BYTES[kind]
        stored, start = payload[start : start + length], start + length
        columns.append(struct.unpack(">d", stored)[0] if kind == _FLOAT else stored)
    return columns


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    return value << 8 | data[at + 8], at + 9
