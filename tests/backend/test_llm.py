"""The LLM search from end to end: the real client, the real gate, and the interpreter."""

import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import torch_kband
from tests.model_server import model_server
from tests.scripted_server import CutShort, Hang, Raw, Reply, Reset, ScriptedServer, Status, dead_url, in_turn
from tests.written import balance, balance_backward_kernel, balance_input, balance_kernel, fenced, role_of
from torch_kband import KbandWarning
from torch_kband.backend.shares import Share, Shares
from torch_kband.cache.store import Store
from torch_kband.cli.main import app
from torch_kband.measure.client import Gate
from torch_kband.measure.protocol import Trial
from torch_kband.search import bandit
from torch_kband.search.journal import Journal
from torch_kband.search.llm import dialect, endpoint
from torch_kband.settings import read_settings

pytestmark = pytest.mark.usefixtures("interpreted")
KEY = "sk-never-to-be-seen-0123456789"
RESTATED = "def restated(in0, in1, in2):\n    return (in1 @ in0.mT).softmax(-1) @ in2\n"  # k is read first


def ranked_attention(q, k, v):
    scores = q @ k.mT
    return (scores - scores.topk(1).values).softmax(-1) @ v


@pytest.fixture
def use(monkeypatch):
    def use(url, model="scripted"):
        for name, value in {"MODEL": model, "BASE_URL": url, "API_KEY": KEY, "CONCURRENCY": "1"}.items():
            monkeypatch.setenv(f"KBAND_LLM_{name}", value)

    return use


def only_region(function=balance, *inputs):
    [region] = torch_kband.explain(function, *(inputs or [balance_input()])).regions
    return region


def kband(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_repaired_kernel_is_cached_and_then_used_without_an_llm(use, monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_LLM_PRICES", "3,15")
    monkeypatch.setenv("KBAND_LLM_EXCHANGES", str(tmp_path / "tape"))
    monkeypatch.setenv("KBAND_DUMP_DIR", str(tmp_path / "dump"))
    with ScriptedServer(in_turn(fenced(balance_kernel(steps=5)), fenced(balance_kernel(KEY)))) as server:
        use(server.url)
        report = torch_kband.explain(balance, balance_input())
        assert only_region().cached
    assert [role_of(request.prompt) for request in server.requests] == ["first", "repair"]
    assert "RMS error" in server.requests[1].prompt
    [region] = report.regions
    assert (region.status, region.lowering, region.llm["requests"]) == ("replaced", "written", 2)
    assert f"{region.llm['prompt_tokens']:,} prompt" in str(report) and f"${region.llm['dollars']:.4f}" in str(report)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    for name in ("MODEL", "EXCHANGES"):
        monkeypatch.delenv(f"KBAND_LLM_{name}")
    assert (only_region().status, only_region().cached) == ("replaced", True)
    x = 3 * balance_input()
    torch.testing.assert_close(torch.compile(balance, backend="kband")(x), balance(x))


def assert_trains_as_eager(function, *inputs):
    torch._dynamo.reset()
    ours, theirs = (f(*inputs) for f in (torch.compile(function, backend="kband"), function))
    weights = torch.randn_like(theirs).mT.contiguous().mT
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (ours, theirs)))


@pytest.mark.slow
def test_a_written_forward_kernel_trains_without_a_backward_one_and_then_with_one(use, monkeypatch):
    x = balance_input().requires_grad_()
    with monkeypatch.context() as patch, ScriptedServer(in_turn(fenced(balance_kernel()), "No.")) as server:
        patch.setitem(bandit.POLICIES, "default", bandit.Policy(llm_rounds=1))
        use(server.url, "weak")
        region = only_region(balance, x)
        assert (region.status, region.lowering, region.backward.status) == ("replaced", "written", "kept")
        assert "got no kernel from the LLM" in region.backward.reason
        assert_trains_as_eager(balance, x)

    with ScriptedServer(in_turn(*(fenced(balance_backward_kernel(steps)) for steps in (2, 6)))) as server:
        use(server.url, "strong")
        assert only_region(balance, x).backward.lowering == "written"
    first, repair = (request.prompt for request in server.requests)
    assert "The kernel is the backward pass" in first and "out0 has RMS error" in repair

    monkeypatch.delenv("KBAND_LLM_MODEL")
    backward = only_region(balance, x).backward
    assert (backward.status, backward.cached, backward.llm["model"]) == ("replaced", True, "strong")
    assert_trains_as_eager(balance, (3 * balance_input()).requires_grad_())


@pytest.mark.slow
def test_one_restatement_serves_both_passes(use):
    inputs = [x.requires_grad_() for x in torch.randn(3, 1, 20, 4).split(1)]
    with ScriptedServer(in_turn(fenced(RESTATED))) as server:
        use(server.url)
        region = only_region(ranked_attention, *inputs)
        assert_trains_as_eager(ranked_attention, *inputs)
    assert [role_of(request.prompt) for request in server.requests] == ["restate", "restate"]
    assert region.backward.status == "replaced" and region.backward.lowering.startswith("restated")


def test_a_restatement_is_lifted_by_the_compiler(use):
    with ScriptedServer(in_turn(fenced(RESTATED))) as server:
        use(server.url)
        region = only_region(ranked_attention, *torch.randn(3, 1, 70, 16).mul(0.5).split(1))
    assert [role_of(request.prompt) for request in server.requests] == ["restate"]
    assert (region.status, region.lowering) == ("replaced", "restated, streamed")


def test_with_no_model_nothing_is_sent(monkeypatch):
    with ScriptedServer(in_turn("no")) as server:
        for name in ("OPENAI_BASE_URL", "KBAND_LLM_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        region = only_region()
    assert (server.requests, region.status, region.llm) == ([], "kept", None)
    assert region.reason.startswith("cannot be lifted")


@pytest.mark.parametrize(
    "fault",
    [None, Status(500), Status(401, KEY), Status(429), Raw(b"{"), Reply(None), Reset(), CutShort()],
    ids=["dead", "500", "401", "429", "garbled", "empty", "reset", "cut short"],
)
@pytest.mark.slow
def test_a_failing_endpoint_costs_one_warning_and_is_tried_again_later(use, monkeypatch, fault):
    monkeypatch.delenv("KBAND_STRICT")
    monkeypatch.setattr(endpoint, "BACKOFF_SECONDS", 0.001)
    x = balance_input()
    with ScriptedServer(in_turn(fault)) as server, dead_url() as dead, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use(dead if fault is None else server.url)
        torch.testing.assert_close(torch.compile(balance, backend="kband")(x), balance(x))
    [message] = [str(warning.message) for warning in caught if warning.category is KbandWarning]
    assert "LLM endpoint" in message and KEY not in message
    if fault is None:
        with ScriptedServer(in_turn(fenced(balance_kernel()))) as server:
            use(server.url)
            assert only_region().status == "replaced"


@pytest.mark.parametrize(("share", "asked"), [(Share(0.01, 0.02), False), (Share(0.1, 0.5), True)])
def test_the_budget_goes_by_the_share_of_the_step(use, monkeypatch, share, asked):
    monkeypatch.setattr(Shares, "of", lambda self, region: share)
    monkeypatch.setenv("KBAND_BUDGET_TOKENS", "16000")
    with ScriptedServer(in_turn("I would rather not.")) as server:
        use(server.url)
        region = only_region()
    assert (bool(server.requests), region.share) == (asked, share.of_step)
    assert asked or "not worth an LLM's time" in region.reason
    assert all(request.limit < 8000 for request in server.requests)


@pytest.mark.slow
def test_a_new_reply_file_starts_a_new_search(monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_LLM_CONCURRENCY", "1")
    for folder in ("first folder", "second folder"):
        monkeypatch.setenv("KBAND_LLM_EXCHANGES", str(tmp_path / folder))
        assert "1 of its prompt files await a reply" in only_region().reason
        [prompt] = (tmp_path / folder).glob("*/*.prompt.md")
    assert only_region().cached
    prompt.with_name("first-0.reply.md").write_text(fenced(balance_kernel()))
    assert only_region().status == "replaced"


@pytest.mark.slow
def test_a_person_can_play_the_llm(tmp_path):
    assert "run the model once" in kband("region", "show").stderr
    key = only_region().key
    assert [row["key"] for row in json.loads(kband("region", "list", "--json").stdout)] == [key]
    task = kband("region", "show").stdout
    assert "def region(in0)" in task and f"# region: {key}" in task

    file = tmp_path / "My Kernel.PY"
    file.write_text(balance_kernel(steps=2))
    refused = kband("region", "submit", file)
    assert (refused.exit_code, only_region().status) == (1, "kept")
    assert "RMS error" in refused.stdout

    file.write_text(f"# region: {key.upper()}\n{balance_kernel()}", encoding="utf-8-sig", newline="\r\n")
    accepted = kband("region", "submit", file)
    assert (accepted.exit_code, only_region().status) == (0, "replaced")
    assert "Cached" in accepted.stdout
    assert "def balanced(" in kband("region", "show", key[:6], "--strategy", "Access-Layout").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "ffff"], "no region's key"),
        (["show", "--strategy", "magic"], "choose from tiling"),
        (["submit", "missing.py"], "missing.py cannot be read"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    only_region()
    result = kband("region", *arguments)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.slow
def test_a_real_model_server_is_understood_and_its_bad_replies_are_refused(use, monkeypatch):
    monkeypatch.setattr(dialect.Dialect, "limit", lambda self, prompt_tokens: 128)
    monkeypatch.setitem(bandit.POLICIES, "default", bandit.Policy(llm_rounds=2))
    monkeypatch.setenv("KBAND_TECHNIQUES", "off")
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "900")
    x = balance_input()
    with model_server() as server:
        use(server.url, server.model)
        region = only_region()
        torch.testing.assert_close(torch.compile(balance, backend="kband")(x), balance(x))
    assert region.reason.startswith("got no kernel from the LLM: no reply passed the gate")
    assert len(region.llm["turns"]) == 2
    assert region.llm["prompt_tokens"] > 1000 and region.llm["reply_tokens"] > 0 and not region.llm["estimated"]


def test_a_derived_kernel_is_not_searched_again_because_an_llm_is_set_up(use):
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    with ScriptedServer(in_turn("no")) as server:
        use(server.url)
        regions = [only_region(attention, *torch.randn(3, 1, 20, 16).split(1)) for _ in range(2)]
    assert [(region.status, region.cached) for region in regions] == [("replaced", False), ("replaced", True)]


def test_more_dollars_or_another_model_search_again_once(use, monkeypatch):
    monkeypatch.setenv("KBAND_LLM_PRICES", "3,15")
    monkeypatch.setitem(bandit.POLICIES, "default", bandit.Policy(llm_rounds=1))
    cached = []
    with ScriptedServer(in_turn("I would rather not.")) as server:
        for model, dollars in [("a", "0"), ("a", "5"), ("a", "1"), ("b", "5"), ("a", "5"), ("b", "5")]:
            use(server.url, model)
            monkeypatch.setenv("KBAND_BUDGET_DOLLARS", dollars)
            cached.append(only_region().cached)
    assert (cached, len(server.requests)) == ([False, False, True, False, True, True], 2)


@pytest.mark.slow
def test_a_submitted_kernel_that_a_later_search_finds_wrong_is_not_used_again(use, monkeypatch, tmp_path):
    only_region()
    (tmp_path / "kernel.py").write_text(balance_kernel())
    assert kband("region", "submit", tmp_path / "kernel.py").exit_code == 0
    monkeypatch.setattr(Gate, "check", lambda self, kernel: Trial("on the real inputs: out0 is wrong"))
    monkeypatch.setitem(bandit.POLICIES, "default", bandit.Policy(llm_rounds=1))
    with ScriptedServer(in_turn("I would rather not.")) as server:
        use(server.url)
        assert [only_region().status for _ in range(2)] == ["kept", "kept"]
    monkeypatch.delenv("KBAND_LLM_MODEL")
    assert only_region().status == "kept"


@pytest.mark.parametrize(
    "damage", [{"region": {}}, {"device": "x"}, {"line": 7}, {"share": "most"}, {"inductor_options": []}], ids=str
)
def test_a_damaged_note_is_left_out_and_written_again(damage):
    key = only_region().key
    [path] = read_settings()[0].cache_dir.glob("*/regions/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert kband("region", "show").exit_code == 2
    only_region()
    assert key in kband("region", "list").stdout


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_process_that_is_ended_pays_for_no_reply_twice(use, ending):
    script = (
        "import signal, torch_kband; from tests.written import *; signal.signal(2, signal.default_int_handler); "
        "torch_kband.explain(balance, balance_input())"
    )
    with ScriptedServer(in_turn(fenced(balance_kernel(steps=5)), Hang(), fenced(balance_kernel()))) as server:
        use(server.url)
        with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as process:
            try:
                server.wait_for_requests(2)
                process.send_signal(ending)
                assert process.wait(60) != 0
            finally:
                process.kill()
        region = only_region()
    assert [role_of(request.prompt) for request in server.requests] == ["first", "repair", "repair"]
    assert region.status == "replaced"
    assert not list(read_settings()[0].cache_dir.glob("*/searches/*"))


def test_a_search_without_an_llm_keeps_the_replies_that_were_paid_for(monkeypatch):
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    path = read_settings()[0].cache_dir / "journal"
    Journal(path).write("reply", text="paid for")
    monkeypatch.setattr(Store, "journal_path", lambda *key: path)
    assert only_region(attention, *torch.randn(3, 1, 20, 16).split(1)).status == "replaced"
    assert "paid for" in path.read_text()
