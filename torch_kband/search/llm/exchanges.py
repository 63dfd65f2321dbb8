"""One region's exchanges as files: a prompt, a reply and a record for each question."""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch_kband import files
from torch_kband.search.llm.messages import Answer, Question, Usage
from torch_kband.settings import Settings

FORMAT = 1
MAX_FILE_BYTES = 4 << 20
PROMPT, REPLY, RECORD = ".prompt.md", ".reply.md", ".json"


class ExchangeError(Exception):
    """A file of an exchange cannot be read or written. The message gives the path and the cause."""


@dataclass(frozen=True)
class Record:
    order: int
    role: str
    parent: str | None
    strategy: str | None
    attempt: int
    region: str = ""
    model: str | None = None  # None where the reply was supplied as a file
    truncated: bool = False
    usage: dict | None = None
    reward: float | int | None = None
    facts: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Exchange:
    record: Record
    question: Question
    answer: Answer | None


def region_folder(root: Path, region_key: str) -> Path:
    return root / region_key[:16]


def effort(settings: Settings, region_key: str) -> str | None:
    """Identifies the LLM behind a result, so that another model or a new reply file starts a new search."""
    if settings.llm_model is not None or settings.llm_exchanges is None:
        return settings.llm_model
    digest = hashlib.sha256()
    for path in _listing(region_folder(settings.llm_exchanges, region_key), REPLY):
        try:
            text = files.read_text(path, MAX_FILE_BYTES).strip()
        except (OSError, ValueError) as error:
            text = files.cause(error)  # a search then runs, and names the file
        if text:
            digest.update(json.dumps([path.name, text]).encode())
    return f"replies-{digest.hexdigest()[:16]}"


class Exchanges:
    """Safe across threads. `hide` takes the credentials out of whatever is written."""

    def __init__(self, folder: Path, region_key: str = "", hide: Callable[[str], str] = str) -> None:
        self.folder, self._region_key, self._hide = folder, region_key, hide
        self._last_order: int | None = None
        self._lock = threading.RLock()

    def all(self) -> tuple[list[Exchange], list[str]]:
        """The exchanges in the order asked, and what is wrong with those left out."""
        found, problems = [], []
        for path in _listing(self.folder, RECORD):
            name = path.name.removesuffix(RECORD)
            try:
                if record := self._record(name):
                    prompt = self._text(name + PROMPT)
                    question = Question(record.role, record.parent, record.strategy, record.attempt, prompt)
                    if question.name != name:
                        raise ExchangeError(f"{path} holds the record of {question.name}")
                    found.append(Exchange(record, question, self.answer(name)))
            except ExchangeError as error:
                problems.append(str(error))
        return sorted(found, key=lambda exchange: exchange.record.order), problems

    def answer(self, name: str) -> Answer | None:
        record, text = self._record(name), self._text(name + REPLY)
        return Answer(text, bool(record and record.truncated), replayed=True) if text.strip() else None

    def waiting(self) -> int:
        def is_unanswered(prompt: Path) -> bool:
            try:
                return not self._text(prompt.name.removesuffix(PROMPT) + REPLY).strip()
            except ExchangeError:
                return True

        return sum(map(is_unanswered, _listing(self.folder, PROMPT)))

    def next_order(self) -> int:
        with self._lock:
            if self._last_order is None:
                self._last_order = max((exchange.record.order for exchange in self.all()[0]), default=-1)
            self._last_order += 1
            return self._last_order

    def note(self, question: Question, order: int | None = None) -> Record:
        """The question's record, which is written if it is new."""
        with self._lock:
            record = self._record(question.name)
            if record is None:
                order = self.next_order() if order is None else order
                asked = question.role, question.parent, question.strategy, question.attempt
                record = Record(order, *asked, region=self._region_key)
                self._save(question.name, record)
            return record

    def pose(self, question: Question) -> None:
        """Write the prompt for somebody to answer."""
        self.note(question)
        self._write(question.name + PROMPT, question.prompt)

    def keep(self, question: Question, order: int, answer: Answer, model: str | None, usage: Usage) -> None:
        with self._lock:
            if self.answer(question.name) is not None:
                return
            record = replace(self.note(question, order), reward=None, facts={})
            self._save(question.name, replace(record, model=model, truncated=answer.truncated, usage=asdict(usage)))
            self._write(question.name + PROMPT, question.prompt)
            self._write(question.name + REPLY, answer.text)  # last, since it is what marks the exchange as answered

    def score(self, question: Question, reward: float, facts: Mapping[str, Any]) -> None:
        with self._lock:
            if record := self._record(question.name):
                self._save(question.name, replace(record, reward=_plain(float(reward)), facts=_plain(facts)))

    def _record(self, name: str) -> Record | None:
        path = self.folder / (name + RECORD)
        try:
            data = files.read_versioned(path, FORMAT, MAX_FILE_BYTES)
            values = {}
            for known in fields(Record):
                if known.name in data:
                    if not isinstance(data[known.name], known.type):  # type: ignore[arg-type]
                        raise ValueError(f"has a bad {known.name!r}")
                    values[known.name] = _plain(data[known.name])
            return Record(**values)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (TypeError, RecursionError, OverflowError):
            raise ExchangeError(f"{path} is not the record of an exchange") from None
        except (OSError, ValueError) as error:
            raise ExchangeError(f"{path} {files.cause(error)}") from None

    def _text(self, file_name: str) -> str:
        try:
            return files.read_text(self.folder / file_name, MAX_FILE_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except (OSError, ValueError) as error:
            raise ExchangeError(f"{self.folder / file_name} {files.cause(error)}") from None

    def _save(self, name: str, record: Record) -> None:
        self._write(name + RECORD, json.dumps({"format": FORMAT, **asdict(record)}, indent=2) + "\n")

    def _write(self, file_name: str, text: str) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_text(self.folder / file_name, self._hide(text))
        except OSError as error:
            raise ExchangeError(f"cannot write exchanges to {self.folder} ({error.strerror})") from None


def _listing(folder: Path, suffix: str) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name.endswith(suffix) and path.name[0] != ".")
    except OSError:
        return []


def _plain(value: Any) -> Any:
    """What strict JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int | float):
        return value if math.isfinite(value) else None
    return value if value is None else str(value)
