import itertools
import json
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.scripted_server import Reply, ScriptedServer, in_turn
from torch_kband.search.llm.exchanges import effort
from torch_kband.search.llm.messages import Answer, Question, Usage
from torch_kband.search.llm.model import Model
from torch_kband.settings import Settings

REGION = "0123456789abcdef" * 4
FIRST = Question("first", None, None, 0, "Write a kernel.")
REWRITE = Question("rewrite", "ab12", "tiling", 1, "Took 1.25 ms.")


@pytest.fixture
def settings(tmp_path):
    return Settings(llm_exchanges=tmp_path / "my exchanges", llm_prices=(3, 15))


@pytest.fixture
def folder(settings):
    return settings.llm_exchanges / REGION[:16]


def run(settings, *questions):
    with Model(settings, REGION, math.inf) as model:
        return model, [future.result(timeout=120) for future in [model.ask(question) for question in questions]]


def test_names_are_safe_distinct_and_ignore_the_prompt():
    assert (FIRST.name, replace(REWRITE, prompt="other").name) == ("first-0", "rewrite-tiling-of-ab12-1")
    parts = [None, "", "of", "a", "A", "a-b", "a b", "a_b", "../a", "é", "a" * 300, "a" * 301, "1"]
    names = [Question("repair", *fields, "").name for fields in itertools.product(parts, parts, (0, 1, -1))]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,150}", name) for name in names)


def test_usage_adds():
    assert Usage(1, 2, 3) + Usage(1, 1, 1, 0.5, True) == Usage(2, 3, 4, 0.5, True)
    assert (Usage() + Usage()).dollars is None


def test_a_recording_is_replayed_and_not_asked_again(settings, folder):
    with ScriptedServer(in_turn(Reply("kernel", "length", (10, 20)))) as server:
        live = replace(settings, llm_model="scripted", llm_base_url=server.url)
        model, answers = run(live, REWRITE, FIRST)
        model.score(REWRITE, 0.25, {"ms": math.inf, "where": folder, "sizes": (1, 2)})
        assert answers == [Answer("kernel", True)] * 2
        for again in (live, settings):
            model, answers = run(again, replace(REWRITE, prompt="Took 1.26 ms."))
            assert (answers, model.usage) == ([Answer("kernel", True, True)], Usage(1, 5, 2, 0.0, True))
    assert len(server.requests) == 2
    assert model.recorded() == [(REWRITE, answers[0]), (FIRST, answers[0])]
    record = json.loads((folder / f"{REWRITE.name}.json").read_text())
    assert (record["model"], record["usage"]["reply_tokens"], record["reward"]) == ("scripted", 20, 0.25)
    assert record["facts"] == {"ms": None, "where": str(folder), "sizes": [1, 2]}


def test_prompt_files_are_answered_over_rounds(settings, folder):
    model, answers = run(settings, REWRITE)
    assert (answers, model.waiting, model.usage.tokens, model.trouble) == ([None], 1, 0, None)
    assert (folder / f"{REWRITE.name}.prompt.md").read_text() == REWRITE.prompt
    efforts, reply = [effort(settings, REGION)], folder / f"{REWRITE.name}.reply.md"

    reply.write_bytes(b"\xef\xbb\xbf\r\n")
    assert (run(settings, REWRITE)[1], model.recorded()) == ([None], [(REWRITE, None)])
    assert effort(settings, REGION) == efforts[0]

    reply.write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    model, answers = run(settings, FIRST, REWRITE)
    assert (answers, model.waiting) == ([None, Answer("a\nb\n", replayed=True)], 1)
    assert [question for question, _ in model.recorded()] == [REWRITE, FIRST]
    efforts.append(effort(settings, REGION))
    reply.write_bytes(b"a\nb\n")
    assert effort(settings, REGION) == efforts[1] != efforts[0]


def test_format_1_replays_without_its_prompt(settings, folder):
    folder.mkdir(parents=True)
    record = '{"format": 1, "order": 0, "role": "first", "parent": null, "strategy": null, "attempt": 0}'
    (folder / "first-0.json").write_text(record)
    (folder / "first-0.reply.md").write_text("kernel")
    model, answers = run(settings, FIRST)
    assert model.recorded() == [(replace(FIRST, prompt=""), Answer("kernel", replayed=True))]
    assert (answers[0].text, len(list(folder.iterdir()))) == ("kernel", 2)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("first-0.reply.md", "kernel".encode("utf-16"), "not UTF-8"),
        ("first-0.reply.md", b"x" * (5 << 20), "larger than"),
        ("first-0.json", b'{"format": 2}', "newer release"),
        ("first-0.json", b'{"format": 1', "not valid JSON"),
        ("first-0.json", b'{"format": 1}', "not the record"),
        ("first-0.json", b'{"format": 1, "order": "x"}', "bad 'order'"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_and_kept(settings, folder, name, content, words):
    run(settings, FIRST)
    (folder / name).write_bytes(content)
    model, answers = run(settings, FIRST, REWRITE)
    assert (answers, model.recorded()) == ([None, None], [(REWRITE, None)])
    assert name in model.trouble and words in model.trouble
    assert (folder / name).read_bytes() == content


def test_an_unwritable_folder_loses_no_answer(settings):
    settings.llm_exchanges.write_text("a file")
    with ScriptedServer(in_turn("kernel")) as server:
        live = replace(settings, llm_model="scripted", llm_base_url=server.url)
        for given, expected in ((settings, None), (live, Answer("kernel"))):
            model, answers = run(given, FIRST)
            model.score(FIRST, 1.0, {})
            assert (answers, model.recorded(), model.waiting) == ([expected], [], 0)
            assert "cannot write exchanges" in model.trouble


def test_effort(settings):
    assert effort(Settings(), REGION) is None
    assert effort(replace(settings, llm_model="m"), REGION) == "m"


def test_nothing_heavy_is_imported():
    modules = "torch_kband.search.llm.model, torch_kband.search.skills.library"
    script = f"import sys, {modules}; print(*{{'openai', 'torch', 'rank_bm25'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
