"""The real `openai` client against a scripted server."""

import base64
import contextlib
import gzip
import json
import logging
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait

import openai  # noqa: F401  (imported now, so that short deadlines are not spent on it)
import pytest

from tests.scripted_server import (
    CutShort,
    Drip,
    Flood,
    Hang,
    Raw,
    Reply,
    Reset,
    ScriptedServer,
    Status,
    dead_url,
    in_turn,
)
from torch_kband.search.llm import endpoint, replies
from torch_kband.search.llm.address import Address
from torch_kband.search.llm.messages import Answer, Question, Usage
from torch_kband.search.llm.model import Model
from torch_kband.search.llm.transport import THREAD_NAME, Response
from torch_kband.settings import Settings

KEY = "sk-made-up/0123456789abcdef"


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(endpoint, "POLL_SECONDS", 0.002)


def question(attempt=0, prompt="Write a kernel."):
    return Question("first", None, None, attempt, prompt)


def model_at(url, seconds=120, share=1.0, spent=None, **settings):
    settings = Settings(llm_model="scripted", llm_base_url=url, **settings)
    return Model(settings, "ab" * 32, time.monotonic() + seconds, share, spent or Usage())


@contextlib.contextmanager
def talking(respond, **settings):
    with ScriptedServer(respond) as server, model_at(server.url, **settings) as model:
        yield server, model


def ask(model, *arguments):
    return model.ask(question(*arguments)).result(timeout=120)


def test_an_answer_with_its_usage_and_price():
    with talking(in_turn(Reply("a\r\nb", usage=(1000, 200))), llm_prices=(3, 15)) as (server, model):
        assert ask(model) == Answer("a\nb")
        assert (model.usage, model.trouble, model.open) == (Usage(1, 1000, 200, 0.006), None, True)
    (request,) = server.requests
    message = {"role": "user", "content": "Write a kernel."}
    assert request.body == {"model": "scripted", "messages": [message], "temperature": 1, "max_tokens": 16384}
    assert request.path == "/v1/chat/completions"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (Reply("half", "length"), Answer("half", truncated=True)),
        (Reply(None, "length"), Answer("", truncated=True)),
        (Reply([{"type": "thinking"}, {"type": "text", "text": "parts"}]), Answer("parts")),
        (Reply("lone \ud800"), Answer("lone ?")),
    ],
)
def test_unusual_answers(reply, answer):
    with talking(in_turn(reply)) as (_, model):
        assert ask(model, 0, "a prompt with a lone \udc80") == answer


@pytest.mark.parametrize("usage", [None, (0, 0), (-5, "many"), (None, 1e99)])
def test_missing_usage_is_estimated(usage):
    with talking(in_turn(Reply("x" * 3000, usage=usage))) as (_, model):
        ask(model, 0, "y" * 6000)
        assert model.usage.estimated
        assert (model.usage.prompt_tokens, model.usage.reply_tokens) == pytest.approx((2000, 1000), rel=0.1)


GARBLED = [b"<html>", b"", b"\xff\xfe", b"[]", b"null", b"[" * 100_000, b'{"choices": []}', b'{"choices": "no"}']
FAULTS = [
    *[(Raw(body), "no chat completion") for body in GARBLED],
    (Reply(None), "no chat completion"),
    (Reply(" "), "no chat completion"),
    (Status(200, "overloaded"), "overloaded"),
    *[(Status(code), f"HTTP {code}") for code in (408, 429, 500, 503, 504)],
    (Reset(), "broke off"),
    (CutShort(), "broke off"),
    (Raw(b"not gzip", headers={"Content-Encoding": "gzip"}), "broke off"),
    (Flood(), "more than 4 MiB"),
    (Raw(gzip.compress(b" " * (5 << 20)), headers={"Content-Encoding": "gzip"}), "more than 4 MiB"),
]


@pytest.mark.parametrize(("fault", "words"), FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_ends_the_requests(fault, words):
    with talking(in_turn(fault, "fine", fault)) as (server, model):
        assert (ask(model), model.trouble, model.usage.requests) == (Answer("fine"), None, 2)
        assert (ask(model, 1), ask(model, 2), model.open) == (None, None, False)
    assert words in model.trouble and "\n" not in model.trouble and len(model.trouble) < 400
    assert len(server.requests) == model.usage.requests == (9 if words == "HTTP 429" else 5)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Status(401), "KBAND_LLM_API_KEY"),
        (Status(403), "KBAND_LLM_API_KEY"),
        (Status(404), "KBAND_LLM_MODEL"),
        (Status(429, "insufficient_quota"), "account"),
        (Status(429, headers={"Retry-After": 3600}), "3600 s"),
    ],
)
def test_a_hopeless_fault_is_not_retried(fault, words):
    with talking(in_turn(fault), llm_concurrency=1) as (server, model):
        assert [future.result() for future in [model.ask(question(n)) for n in range(3)]] == [None] * 3
        assert (len(server.requests), model.open, model.usage) == (1, False, Usage(1))
        assert words in model.trouble


def test_a_dead_endpoint():
    with dead_url() as url, model_at(url) as model:
        assert (ask(model), model.open, model.usage.tokens) == (None, False, 0)
        assert "cannot be reached" in model.trouble


def test_retry_after_is_obeyed():
    arrivals, script = [], in_turn(Status(429, headers={"Retry-After": "0.2"}), "fine")
    with talking(lambda prompt: arrivals.append(time.monotonic()) or script(prompt)) as (_, model):
        assert ask(model) == Answer("fine")
    assert arrivals[1] >= arrivals[0] + 0.2


@pytest.mark.parametrize(
    ("value", "seconds"), [("7", 7), ("Thu, 01 Jan 1970 00:01:00 GMT", 50), ("-1", 0), ("nan", 0), ("soon", 0), ("", 0)]
)
def test_forms_of_retry_after(monkeypatch, value, seconds):
    monkeypatch.setattr(time, "time", lambda: 10.0)
    assert replies.retry_after(Response(429, {"retry-after": value}, "")) == seconds


@pytest.mark.parametrize("fault", [Hang(), Drip()])
def test_the_deadline_is_total(fault):
    with talking(in_turn(fault), seconds=1) as (_, model):
        assert (ask(model), model.open) == (None, False)
        assert "no answer" in model.trouble


def test_one_stuck_request_is_retried(monkeypatch):
    with talking(in_turn("warm", Drip(), "fine")) as (_, model):
        ask(model)
        monkeypatch.setattr(endpoint, "REQUEST_SECONDS", 1)
        assert ask(model, 1) == Answer("fine")
        assert model.usage.reply_tokens > 16384


def test_leaving_resolves_open_questions_and_counts_those_sent():
    with ScriptedServer(in_turn("fine", Hang())) as server:
        with model_at(server.url, llm_concurrency=2) as model:
            ask(model)
            futures = [model.ask(question(n)) for n in range(1, 6)]
            futures[-1].cancel()
            server.wait_for_requests(3)
            assert not wait(futures[:-1], timeout=0.1).done
        assert [future.result(timeout=0) for future in futures[:-1]] == [None] * 4
        assert (ask(model), len(server.requests), model.trouble) == (None, 3, None)
        assert (model.usage.requests, model.usage.reply_tokens, model.usage.estimated) == (3, 2 + 2 * 16384, True)


def test_requests_run_at_the_same_time():
    barrier = threading.Barrier(4, timeout=60)
    with talking(lambda prompt: prompt if barrier.wait() >= 0 else "") as (_, model):
        futures = [model.ask(question(n, f"p{n}")) for n in range(8)]
        assert [future.result().text for future in futures] == [f"p{n}" for n in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["input()", "with model: future.result()"])
def test_the_process_ends_with_a_request_in_flight(ending):
    script = f"""
import signal, sys, time
from torch_kband.search.llm.model import Model, Question, Settings
signal.signal(signal.SIGINT, signal.default_int_handler)
model = Model(Settings(llm_model="m", llm_base_url=sys.argv[1]), "ab", time.monotonic() + 3600)
future = model.ask(Question("first", None, None, 0, "p"))
{ending}
"""
    with ScriptedServer(in_turn(Hang())) as server:
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-c", script, server.url], **pipes)
        try:
            server.wait_for_requests(1)
            if ending != "input()":
                process.send_signal(signal.SIGINT)
            errors = process.communicate("\n", timeout=120)[1]
        finally:
            process.kill()
    assert errors == "" if ending == "input()" else errors.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    ("refused", "kept"),
    [
        (["max_tokens"], {"max_completion_tokens", "temperature"}),
        (["max_tokens", "temperature"], {"max_completion_tokens"}),
        (["max_tokens", "max_completion_tokens"], {"temperature"}),
    ],
)
def test_refused_parameters_are_learnt_once(refused, kept):
    def respond(prompt):
        bad = [name for name in refused if name in server.current.body]
        return Status(400, f"Unsupported parameter: '{bad[0]}'. Try 'max_completion_tokens'.") if bad else "fine"

    with talking(respond) as (server, model):
        assert [future.result() for future in [model.ask(question(n)) for n in range(4)]] == [Answer("fine")] * 4
        before = len(server.requests)
        assert (ask(model, 4), len(server.requests), model.trouble) == (Answer("fine"), before + 1, None)
    assert set(server.requests[-1].body) == {"model", "messages", *kept}


@pytest.mark.parametrize(
    "complaint",
    [
        "This model's maximum context length is 6000 tokens. However, you requested {total} tokens.",
        "max_tokens is too large: {limit}. This model supports at most 5000 completion tokens.",
        "`inputs` tokens + `max_new_tokens` must be <= 6000. Given: {used} and {limit}",
        "the request exceeds the available context size",
    ],
)
def test_a_small_context_lowers_the_limit_and_a_prompt_too_long_fails_alone(complaint):
    def respond(prompt):
        used, limit = len(prompt) // 4, server.current.limit
        return (
            Status(400, complaint.format(used=used, limit=limit, total=used + limit)) if used + limit > 6000 else "ok"
        )

    with talking(respond) as (server, model):
        assert ask(model, 0, "x" * 4000) == Answer("ok")
        limit = server.requests[-1].limit
        assert (ask(model, 1, "x" * 40_000), model.open) == (None, True)
        before = len(server.requests)
        assert ask(model, 2, "x" * 4000) == Answer("ok")
    assert [request.limit for request in server.requests[before:]] == [limit] and limit >= 3000


def test_refusal_after_refusal_ends_the_requests():
    with talking(in_turn(Status(400, "no"))) as (server, model):
        assert [ask(model, n) for n in range(5)] == [None] * 5
        assert (len(server.requests), model.open) == (3, False)


@pytest.mark.parametrize("seed", range(8))
def test_budgets_hold_across_retries_and_concurrent_requests(seed):
    draw, billed = random.Random(seed), []
    tokens, dollars = draw.randrange(5_000, 150_000), draw.uniform(0.1, 2)

    def respond(prompt):
        usage = len(prompt) // 4, draw.choice([server.current.limit, server.current.limit // 3])
        billed.append(usage)
        return draw.choice([Reply("ok", usage=usage)] * 4 + [Reply("ok", "length", None), Reset(), Status(504)])

    with talking(respond, budget_tokens=tokens, budget_dollars=dollars, llm_prices=(3, 15)) as (server, model):
        wait([model.ask(question(n, "x" * draw.randrange(100, 9000))) for n in range(40)])
        assert not model.open
    assert 0 < sum(map(sum, billed)) <= model.usage.tokens <= tokens
    assert sum(3 * prompt + 15 * reply for prompt, reply in billed) / 1e6 <= model.usage.dollars + 1e-9
    assert model.usage.dollars <= dollars + 1e-9


def test_the_limit_shrinks_to_the_share_that_is_left():
    spent = Usage(2, 1000, 2000)
    with talking(in_turn(Reply("ok", usage=(50, 1900))), budget_tokens=10_000, share=0.5, spent=spent) as (s, model):
        assert (ask(model, 0, "x" * 6), ask(model, 1), model.open) == (Answer("ok"), None, False)
        assert ([request.limit for request in s.requests], model.usage) == ([1950], Usage(3, 1050, 3900))
        assert model.trouble is None


@pytest.mark.parametrize("budget", [{"budget_tokens": 0}, {"budget_dollars": 0, "llm_prices": (0, 1)}, {"seconds": 0}])
def test_no_budget_no_request(budget):
    with talking(in_turn("ok"), **budget) as (server, model):
        assert (model.open, ask(model), server.requests, model.trouble) == (False, None, [], None)


def test_no_model_no_request(monkeypatch, tmp_path):
    with ScriptedServer(in_turn("ok")) as server:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        for folder in (None, tmp_path):
            with Model(Settings(llm_base_url=server.url, llm_exchanges=folder), "ab", time.monotonic() + 60) as model:
                assert ask(model) is None
    assert server.requests == []


def test_the_ambient_key_is_for_openai_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    own = Address.of(Settings(llm_model="m"))
    assert (own.url, own.authorization) == ("https://api.openai.com/v1/chat/completions", f"Bearer {KEY}")
    assert Address.of(Settings(llm_model="m", llm_api_key="other")).authorization == "Bearer other"
    assert Address.of(Settings()).authorization is None
    assert KEY not in repr(own)


@pytest.mark.parametrize("key", [None, KEY])
def test_ambient_variables_neither_leak_nor_redirect(monkeypatch, key):
    with ScriptedServer(in_turn("wrong")) as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
            monkeypatch.setenv(f"OPENAI_{name}", "ambient")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: ambient\nAuthorization: Bearer ambient\nHost: ambient")
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        with talking(in_turn("ok"), llm_api_key=key) as (server, model):
            assert ask(model) == Answer("ok")
    assert other.requests == [] and "ambient" not in repr(server.requests)
    assert server.requests[0].headers.get("authorization") == (key and f"Bearer {key}")


def test_a_redirect_is_not_followed():
    with ScriptedServer(in_turn("wrong")) as other:
        moved = Status(307, headers={"Location": f"{other.url}/chat/completions"})
        with talking(in_turn(moved), llm_api_key=KEY) as (_, model):
            assert (ask(model), other.requests) == (None, [])
    assert "redirect" in model.trouble


@pytest.mark.parametrize("place", ["key", "password", "query", "path"])
def test_echoed_credentials_reach_no_message_log_or_file(caplog, tmp_path, place):
    secret = "0123456789abcdefSECRET"
    basic = base64.b64encode(f"me:{secret}".encode()).decode()

    def respond(prompt):
        echo = f"{server.current.path} {server.current.headers.get('authorization')}"
        return echo if len(server.requests) == 1 else Status(401, "x" * 150 + echo, {"X-Request-Id": echo})

    caplog.set_level(logging.DEBUG)
    with ScriptedServer(respond) as server:
        url = {
            "key": f"{server.url}/chat/completions/",
            "password": server.url.replace("//", f"//me:{secret}@"),
            "query": f"{server.url}?key={secret}",
            "path": f"{server.url}/{secret}",
        }[place]
        with model_at(url, llm_api_key=secret if place == "key" else None, llm_exchanges=tmp_path) as model:
            answer = ask(model, 0, f"a prompt with {secret}")
            model.score(question(), 1.0, {"error": secret})
            assert ask(model, 1) is None
    assert (basic if place == "password" else secret) in repr(server.requests[0].headers) + server.requests[0].path
    written = [path.read_text() for path in tmp_path.rglob("*.*")]
    seen = json.dumps([answer.text, model.trouble, caplog.text, written])
    assert len(written) == 3 and secret[:8] not in seen and basic[:8] not in seen


def test_a_placeholder_key_does_not_damage_replies():
    with talking(in_turn("x = tl.exp(x)", Status(401, "bad key x or sk-ab****yz")), llm_api_key="x") as (_, model):
        assert (ask(model), ask(model, 1)) == (Answer("x = tl.exp(x)"), None)
        assert "(bad key [hidden] or [hidden])" in model.trouble


def test_the_default_endpoint_is_not_asked_without_a_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ScriptedServer(in_turn("ok")) as server:
        for module in ("address", "model"):
            monkeypatch.setattr(f"torch_kband.search.llm.{module}.OPENAI_URL", server.url)
        with model_at(None) as model:
            assert (ask(model), server.requests, model.open) == (None, [], False)
            assert "KBAND_LLM_API_KEY" in model.trouble
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        with model_at(None) as model:
            assert (ask(model), server.requests[0].headers["authorization"]) == (Answer("ok"), f"Bearer {KEY}")


def test_leaving_ends_the_threads_of_requests_in_flight():
    with talking(in_turn(Drip())) as (server, model):
        model.ask(question())
        server.wait_for_requests(1)
        threads = [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]
        model.__exit__(None)
        for thread in threads:
            thread.join(timeout=60)
        assert threads and not any(thread.is_alive() for thread in threads)
