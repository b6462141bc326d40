import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support import scripted, tiny
from tests.support.server import HEARTHGATE, ROOT, on_one_backend, run, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import chat


def failure(result):
    """The one line that a failed command leaves, apart from its timestamped log."""
    assert result.returncode == 1
    [line] = [line for line in result.stderr.splitlines() if not line[:2].isdigit()]
    assert line.startswith("error: ")
    return line


def test_version_and_help_load_nothing_heavy(tmp_path):
    assert (
        run("--version", home=tmp_path, command=HEARTHGATE).stdout
        == f"hearthgate {version('hearthgate')}\n"
    )
    result = run("--help", home=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert all(command in result.stdout for command in ("serve", "pull", "convert", "doctor"))
    assert not any(name in result.stderr for name in ("numpy", "fastapi", "llama_cpp", "pydantic"))


@on_one_backend
def test_the_banners_example_runs_as_pasted(server):
    example = server.log[server.log.index("from openai import") :].split("\n\n")[0]
    program = example.replace("messages=messages", "messages=messages, max_tokens=4")
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "incomplete"),
        (lambda data: data[:100], "cannot load"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "Git LFS"),
        (lambda data: data.replace(b"qwen3", b"novel"), "unknown model architecture"),
    ],
)
@pytest.mark.heavy
def test_a_damaged_gguf_gives_one_line(tmp_path, damage, cause):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    line = failure(run("serve", "m.gguf", "--port", 0, home=tmp_path))
    assert cause in line
    assert "m.gguf" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--port", 0, "nowhere.gguf"], "does not exist"),
        (["serve", "--port", 0, "."], "neither a .gguf"),
        (["serve", "--port", 0, "a/b", "--backend", "magic"], "no backend 'magic'"),
        (["serve", "--config", "nowhere.toml"], "cannot read nowhere.toml"),
        (["serve", "--port", 70000], "--port"),
        (["serve", "--api-key", ""], "--api-key"),
        (["pull", "/no/such/folder"], "does not exist"),
    ],
)
def test_a_wrong_argument_gives_one_line(tmp_path, arguments, cause):
    assert cause in failure(run(*arguments, home=tmp_path))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("contxt = 1", "did you mean `context`"),
        ("context = 1000", "at most 512"),
        ("context = 400\ncache_tokens = 300", "at least `context`"),
        ("max_running = 300", "at most 252"),
        ('chat_template = "{% if %}"', "broken chat template"),
    ],
)
def test_a_wrong_setting_gives_one_line(tmp_path, setting, cause):
    write_gguf(tmp_path / "m.gguf")
    (tmp_path / "config.toml").write_text(f'[models.m]\nsource = "m.gguf"\n{setting}')
    assert cause in failure(run("serve", "--port", 0, home=tmp_path))


def test_a_missing_part_and_truncated_safetensors_give_one_line(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_tensors=15)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert "00002-of-00002.gguf is missing" in failure(
        run("pull", "m-00001-of-00002.gguf", home=tmp_path)
    )
    tiny.save_model(tmp_path / "st", "llama")
    shard = min((tmp_path / "st").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "truncated" in failure(run("convert", "st", home=tmp_path))


def test_a_busy_port_gives_one_line(tmp_path):
    (tmp_path / "config.toml").write_text(scripted.config())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in failure(run("serve", "--port", port, home=tmp_path))


@pytest.mark.heavy
def test_convert_writes_a_file_that_serves(tmp_path):
    tiny.save_model(tmp_path / "tiny", "qwen2")
    assert "q4_k_m" in failure(run("convert", "tiny", "--quantize", "q9", home=tmp_path))
    result = run("convert", "tiny", "--quantize", "Q5_0", "--output", "out/é.gguf", home=tmp_path)
    assert result.stdout == "out/é.gguf\n"
    with serving(tmp_path, "", "out/é.gguf") as server:
        assert server.client.models.retrieve("é").quantization == "Q5_0"
        assert chat(server, model="é", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.heavy
def test_doctor_reports_what_is_there_and_how_to_get_what_is_not(tmp_path):
    healthy = run("doctor", home=tmp_path)
    assert healthy.returncode == 0
    assert all(
        word in healthy.stdout for word in ("usable cores", "llama-cpp-python", "chat, embed")
    )
    broken = run("doctor", home=tmp_path, PATH="", LLAMA_CPP_LIB_PATH=str(tmp_path))
    assert broken.returncode == 1
    assert "pip install" in broken.stdout
    assert "needs one" in broken.stdout


@pytest.mark.heavy
def test_installing_without_a_compiler_gives_one_line(tmp_path):
    variables = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable, "CXX": "no-such-c++"}
    command = ["sh", ROOT / "scripts" / "install.sh", tmp_path / "venv"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=ROOT)
    assert "compiler" in failure(result)
