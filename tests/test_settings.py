import os
from pathlib import Path

import pytest

from torch_kband.settings import Settings, read_settings


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("KBAND_") or name == "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_defaults(tmp_path):
    expected = Settings(tmp_path / ".cache/torch_kband", False, "inductor", True, False, 10.0, None, False)
    assert read_settings(None, None) == (expected, {})


@pytest.mark.parametrize(("value", "base"), [("~/my cache", "my cache"), ("relative", ".cache"), ("", ".cache")])
def test_default_cache_follows_xdg(monkeypatch, tmp_path, value, base):
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert Settings().cache_dir == tmp_path / base / "torch_kband"


def test_variables_in_any_case_with_stray_spaces(monkeypatch, tmp_path):
    variables = {
        "CACHE_DIR": " ~/My Cache\r",
        "INTERPRET": "True ",
        "FALLBACK": " EAGER\r",
        "SEARCH": "Off\r\n",
        "STRICT": "1",
        "BUDGET_SECONDS": " 2.5\r",
        "DUMP_DIR": "dump",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"KBAND_{name}", value)
    expected = Settings(tmp_path / "My Cache", True, "eager", False, True, 2.5, Path.cwd() / "dump")
    assert read_settings(None, None)[0] == expected


def test_empty_means_unset(monkeypatch):
    monkeypatch.setenv("KBAND_CACHE_DIR", "")
    monkeypatch.setenv("KBAND_SEARCH", " \r")
    assert read_settings(None, {"dump_dir": None}) == (Settings(), {})


@pytest.mark.parametrize("key", ["budget_seconds", "kband_budget_seconds", "KBAND_BUDGET_SECONDS"])
def test_options_beat_variables_and_the_rest_goes_to_inductor(monkeypatch, key):
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "never read")
    options = {key: 0, "triton.cudagraphs": True}
    settings, remaining = read_settings(None, options)
    assert (settings.budget_seconds, remaining, len(options)) == (0, {"triton.cudagraphs": True}, 2)


def test_max_autotune_only_changes_the_default_budget(monkeypatch):
    assert read_settings("reduce-overhead", None)[0] == Settings()
    assert read_settings("max-autotune-no-cudagraphs", None)[0] == Settings(budget_seconds=120, thorough=True)
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "7")
    assert read_settings("max-autotune", None)[0] == Settings(budget_seconds=7, thorough=True)


@pytest.mark.parametrize(
    ("key", "value", "allowed"),
    [
        ("search", "maybe", "on or off"),
        ("fallback", "xla", "inductor or eager"),
        ("cache_dir", 3, "path"),
        ("kband_serch", "off", "search"),
        *[("budget_seconds", value, "number of seconds") for value in (-1, "nan", "inf", "20s", True)],
    ],
)
def test_a_bad_option_is_named_with_what_is_allowed(key, value, allowed):
    with pytest.raises(ValueError, match=f"{key}.*{allowed}"):
        read_settings(None, {key: value})


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KBAND_STRICT", "2")
    with pytest.raises(ValueError, match="KBAND_STRICT must be on or off"):
        read_settings(None, None)


def test_llm_variables(monkeypatch, tmp_path):
    variables = {
        "LLM_MODEL": " Org/Model-7B\r",
        "LLM_BASE_URL": "HTTP://me:hunter2@localhost:8000/v1\r",
        "LLM_API_KEY": " sk-hunter2\r\n",
        "LLM_PRICES": "$3, 15.5",
        "LLM_CONCURRENCY": "8",
        "BUDGET_TOKENS": "100,000",
        "BUDGET_DOLLARS": "$2",
        "PACKS": f"~/My Pack{os.pathsep}{os.pathsep}~/b",
        "POLICY": "Published",
        "SKILLS": "off",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"KBAND_{name}", value)
    settings = read_settings()[0]
    assert (settings.llm_model, settings.llm_api_key, settings.llm_prices) == ("Org/Model-7B", "sk-hunter2", (3, 15.5))
    assert (settings.llm_concurrency, settings.budget_tokens, settings.budget_dollars) == (8, 100_000, 2)
    assert (settings.packs, settings.policy) == ((tmp_path / "My Pack", tmp_path / "b"), "published")
    assert not settings.skills and "hunter2" not in repr(settings)


def test_llm_options_stay_out_of_inductor(tmp_path):
    options = {"llm_api_key": "k", "packs": [tmp_path, "~"], "llm_prices": (1, 2), "cache_dir": tmp_path}
    settings, remaining = read_settings(None, options)
    assert (remaining, settings.packs, settings.uses_llm) == ({}, (tmp_path, tmp_path), False)
    assert settings.skills_folder == tmp_path / "skills"


@pytest.mark.parametrize("option", ["llm_model", "llm_exchanges"])
def test_an_llm_gets_more_time(option):
    assert [read_settings(mode, {option: "x"})[0].budget_seconds for mode in (None, "max-autotune")] == [300, 900]
    assert read_settings(None, {option: "x", "budget_seconds": 5})[0].budget_seconds == 5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("llm_api_key", key) for key in ("hunter2 x", "hunter2\nx", "hunter2é", b"hunter2")],
        *[
            ("llm_base_url", url)
            for url in ("hunter2:8000/v1", "http://me:hunter2", "ftp://hunter2", "http://[hunter2")
        ],
        ("llm_apikey", "hunter2"),
        *[("llm_prices", prices) for prices in ("3", "3,15,1", "a,b", "-1,2", (1, "nan"))],
        *[("llm_concurrency", count) for count in (0, 65, 1.5, True)],
        *[("budget_tokens", count) for count in (-1, "1,5", "inf")],
        ("budget_dollars", 5),
        ("packs", [3]),
        ("policy", "greedy"),
    ],
)
def test_a_bad_llm_option_is_named_without_its_secret(key, value):
    with pytest.raises(ValueError, match=key) as error:
        read_settings(None, {key: value})
    assert "hunter2" not in str(error.value)


def test_bundles_are_paths_and_urls(monkeypatch, tmp_path):
    url = "https://me:hunter2@example.invalid:8443/k.zip"
    monkeypatch.setenv("KBAND_BUNDLES", f" ~/My A.zip{os.pathsep}b.zip, {url},\r\npackage://model/k.zip\r")
    settings = read_settings()[0]
    assert settings.bundles == (str(tmp_path / "My A.zip"), str(Path.cwd() / "b.zip"), url, "package://model/k.zip")
    assert read_settings(None, {"bundles": [tmp_path / "a,b:c.zip"]})[0].bundles == (str(tmp_path / "a,b:c.zip"),)
    assert read_settings(None, {"bundles": tmp_path})[0].bundles == (str(tmp_path),)
    for bad in (f"a.zip{os.pathsep}{url}", 3):
        with pytest.raises(ValueError, match="commas between") as refusal:
            read_settings(None, {"bundles": bad})
        assert "hunter2" not in str(refusal.value) + repr(settings)
