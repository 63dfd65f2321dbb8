"""What a pack and its techniques are. All of it is data: none of a pack's text is executed to read it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

SIDES = ("before", "after")
LISTINGS = ("ptx", "sass", "amdgcn")
RESOURCES = ("registers", "spills", "shared_bytes", "programs", "launches", "buffer_bytes")
CHANGES = ("appears", "disappears", "rises", "falls")


class PackError(ValueError):
    """A pack that cannot be read. The message names the file and the cause."""


@dataclass(frozen=True)
class Evidence:
    """A number that the technique changes: the matches of a pattern in a listing, or a resource."""

    subject: str  # one of LISTINGS or RESOURCES
    expect: str  # one of CHANGES
    pattern: str = ""
    in_loops: bool = False

    def holds(self, before: int, after: int) -> bool:
        if self.expect in ("appears", "rises"):
            return after > before and (self.expect == "rises" or before == 0)
        return after < before and (self.expect == "falls" or after == 0)

    def __str__(self) -> str:
        counted = f"{self.pattern} in {self.subject}" if self.pattern else self.subject
        return f"{counted}{' loops' if self.in_loops else ''} {self.expect}"


@dataclass(frozen=True)
class Operand:
    """A contiguous tensor. An input is random: normal, or whole numbers from `between[0]` to under `between[1]`."""

    dtype: str
    shape: tuple[int, ...]
    between: tuple[int, int] | None = None


@dataclass(frozen=True)
class Operands:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


@dataclass(frozen=True)
class Technique:
    name: str
    folder: Path
    note: str
    strategies: tuple[str, ...]  # the one that it serves best comes first
    before: str
    after: str
    reference: str
    large: Operands  # for a GPU
    small: Operands  # for the interpreter
    evidence: tuple[Evidence, ...]
    interpret: tuple[str, ...] = SIDES  # the kernels that Triton's interpreter can run


@dataclass(frozen=True)
class Pack:
    name: str
    folder: Path
    gpus: tuple[str, ...]  # shell patterns over names such as sm_90 and gfx942
    target: str  # what the evidence is compiled for
    summary: str
    techniques: tuple[Technique, ...]
    first: tuple[str, ...] = ()  # the techniques to show for a first kernel

    def is_for(self, architecture: str) -> bool:
        return any(fnmatchcase(architecture, pattern) for pattern in self.gpus)
