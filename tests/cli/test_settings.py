import os
import re

import pytest

from backends.errors import ConfigError, LoadError
from backends.system.hardware import cpu_quotas, usable_cores
from gateway.settings import Defaults, ModelSettings, ServerSettings
from gateway.settings.loading import load_settings
from tests.support.server import ROOT

CLEAN = '[server]\nport = 1\nlog_level = "debug"\n[models.m]\nsource = "a/b"\nquantize = "q4_0"\n'


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("HEARTHGATE_")]:
        monkeypatch.delenv(name)


def load(content, *models, **flags):
    with open("config.toml", "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return load_settings(None, models, **flags)


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    config = CLEAN + 'backend = "own"'
    assert (load(config).server.port, load(config).models["m"].backend) == (1, "own")
    monkeypatch.setenv("HEARTHGATE_PORT", "2")
    monkeypatch.setenv("HEARTHGATE_BACKEND", "llama")
    assert (load(config).server.port, load(config).models["m"].backend) == (2, "llama")
    assert load(config, port=3).server.port == 3


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("debug", "DEBUG").replace("q4_0", "Q4_0").replace("= 1", '= "1"'),
    ],
    ids=range(5),
)
def test_a_file_as_people_save_it_gives_the_clean_result(saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[server]\nprot = 1", "unknown key `prot`; did you mean `port`"),
        ("[Server]\nport = 1", "did you mean `server`"),
        ('[models.m]\nSource = "a/b"', r"\[models.m\] unknown key `Source`; did you mean `source`"),
        ('[models.m]\nsource = "a/b"\ntemperature = 1', "did you mean `defaults.temperature`"),
        (
            '[models.m]\nsource = "a/b"\ncontext = "big"',
            "`context`: Input should be a valid integer",
        ),
        ("[models.m]\ncontext = 99", "`source`: Field required"),
        ('[models]\nsource = "a/b"', "`source` is misplaced"),
        ('[models.llama-3.2]\nsource = "a/b"', r'\[models."llama-3.2"\]'),
        ('[models.m]\nsource = "C:\\Users\\m.gguf"', "single quotes"),
        ("[server]\nport\u00a0= 1", "non-breaking"),
        ("[server]\nhost = “localhost”", "curly"),
        ("[server]\nport = ", "not valid TOML.*end of document"),
        ('[server]\napi_key = ""', "not empty"),
        ('[server]\ncors_origins = ["app.example"]', "not an origin"),
        (CLEAN + 'aliases = ["n"]\n[models.n]\nsource = "a/c"', "given to both"),
        (CLEAN + 'chat_template = "missing.jinja"', "cannot read missing.jinja"),
        (b"# caf\xe9\n[server]", "not UTF-8"),
    ],
)
def test_a_wrong_setting_is_named(content, message):
    with pytest.raises((ConfigError, LoadError), match=message):
        load(content)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("HEARTHGATE_PORT", "eighty")
    with pytest.raises(ConfigError, match="HEARTHGATE_PORT"):
        load(CLEAN)


def test_another_programs_config_toml_is_passed_over():
    assert list(load('title = "My blog"').models) == ["chat", "embed"]


def test_named_models_replace_the_files():
    chosen = load(CLEAN, "m", "x/y:Q4_0", "x/y:Q8_0", "z/y").models
    assert {name: model.source for name, model in chosen.items()} == {
        "m": "a/b",
        "y": "x/y:Q4_0",
        "y:q8_0": "x/y:Q8_0",
        "z/y": "z/y",
    }


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "etc" / "a" / "b").mkdir(parents=True)
    (tmp_path / "etc" / "h.toml").write_text(CLEAN)
    assert load_settings(tmp_path / "etc" / "h.toml").models["m"].source == str(
        tmp_path / "etc/a/b"
    )


def test_the_shipped_file_gives_the_defaults_and_its_examples_are_valid():
    assert load_settings(ROOT / "config.toml") == load_settings()
    uncommented = re.sub(r"(?m)^# (\w+ = |\[)", r"\1", (ROOT / "config.toml").read_text())
    assert load(re.sub(r"(?m)^chat_template.*", "", uncommented)).models["chat"].aliases


def test_every_setting_is_documented():
    page, example = ((ROOT / name).read_text() for name in ("docs/configuration.md", "config.toml"))
    for name in [*ServerSettings.model_fields, *ModelSettings.model_fields]:
        assert f"`{name}`" in page
        assert re.search(rf"(?m)^(# )?{name} = ", example), name
    assert all(f"`{name}`" in page for name in Defaults.model_fields)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2.5]),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50", "cpu/a/cpu.cfs_period_us": "100"},
            [0.5],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_cpu_limits_are_read(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert list(cpu_quotas(tmp_path, tmp_path / "membership")) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has affinity")
def test_threads_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
