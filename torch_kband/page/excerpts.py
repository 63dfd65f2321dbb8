"""The user's source around a region's line."""

import ast
import linecache
import re
from contextlib import suppress
from dataclasses import dataclass

MOST_LINES = 40
_AROUND = 4  # lines on each side, outside any function


@dataclass(frozen=True)
class Excerpt:
    text: str  # the whole file, since a part may begin inside a string
    shown: range  # of line numbers
    marked: int


def excerpt_of(line: str) -> Excerpt | None:
    """For "file:number: code". None unless the file holds that code there: an exported model's may be gone."""
    for found in re.finditer(r":(\d{1,9}): ", line):  # a file's name may look like that too
        number, code, lines = int(found[1]), line[found.end() :].strip(), _lines(line[: found.start()])
        if code and 1 <= number <= len(lines) and code in lines[number - 1]:
            text = "".join(lines)
            first, last = _function_around(text, number)
            first = max(first, min(number - MOST_LINES // 2, last - MOST_LINES + 1), 1)
            return Excerpt(text, range(first, min(last, first + MOST_LINES - 1, len(lines)) + 1), number)
    return None


def _lines(path: str) -> list[str]:
    with suppress(ValueError):
        return linecache.getlines(path)
    return []


def _function_around(text: str, number: int) -> tuple[int, int]:
    """The first and last line of the innermost one."""
    spans = []
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and node.lineno <= number <= (last := node.end_lineno or 0):
                spans.append((min((x.lineno for x in node.decorator_list), default=node.lineno), last))
    return max(spans, default=(number - _AROUND, number + _AROUND))
