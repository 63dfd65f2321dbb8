"""One request for a kernel, and what came of the reply."""

import hashlib
import math
import re
import textwrap
from dataclasses import dataclass

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.template import parse_template
from torch_kband.lower.derive import derive
from torch_kband.region.restatement import trace_restatement
from torch_kband.region.trace import Untraceable
from torch_kband.search.attempt import Attempt
from torch_kband.search.brief import Brief
from torch_kband.search.families import Derived, Family, Written
from torch_kband.search.llm.messages import Question
from torch_kband.search.roofline import work_as_written
from torch_kband.search.text import printable, shown

FIRST, REWRITE, REPAIR, RESTATE, TRIAL = WRITING = ("first", "rewrite", "repair", "restate", "trial")

_FENCE = re.compile(r"(?m)^[ \t]*(?:```|~~~).*\n?|```\w*[ \t]*$\n?")  # a line of its own, or the end of one
_ENTRY = re.compile(r"(?m)^def (plan|restated)\(")
_IDEA = re.compile(r"(?im)^# *idea: *(.{1,240})")


class Refused(Exception):
    """Why a text gives no kernel. The message is meant for its author."""


@dataclass(eq=False)
class Turn:
    question: Question
    code: str = ""  # empty if the reply held none
    result: Attempt | None = None  # its best kernel
    fault: str | None = None

    def __post_init__(self) -> None:
        self.fault = self.fault and shown(self.fault)

    @property
    def name(self) -> str:
        """Short, for a repair to name its parent by."""
        return hashlib.sha256(self.question.name.encode()).hexdigest()[:8]

    @property
    def milliseconds(self) -> float:
        return self.result.milliseconds if self.result else math.inf

    @property
    def idea(self) -> str:
        return found[1].strip() if (found := _IDEA.search(self.code)) else ""


def code_in(reply: str) -> str:
    """The last code block that holds a whole file, or the reply itself if it is one."""
    parts = _FENCE.split(printable(reply))
    # A stray fence swaps the inside and the outside, so the outside is looked at too.
    for part in (*reversed(parts[1::2]), *reversed(parts[::2])):
        if "def " in part and _ENTRY.search(code := textwrap.dedent(part) if part.lstrip("\n")[0] in " \t" else part):
            return code
    return parts[-2] if len(parts) > 2 else ""


def family_of(code: str, name: str, brief: Brief) -> Family:
    """Nothing of the code runs here."""
    try:
        if [found[1] for found in _ENTRY.finditer(code)] == ["restated"]:
            return Derived(derive(trace_restatement(code, brief.region, brief.device)), name, code)
        return Written(parse_template(code, brief.region), name, work_as_written(brief.region))
    except Unsupported as error:
        raise Refused(shown(f"the compiler cannot lift the restatement: {error}")) from None
    except (KernelError, Untraceable) as error:
        raise Refused(shown(str(error))) from None
    except Exception as error:  # no text may cost the search
        raise Refused(shown(f"kband cannot read it: {type(error).__name__}: {error}")) from error
