"""What works, and what is said, when packages are absent."""

import subprocess
import sys
import time

import pytest

from benchmarks import gpu
from tests.support import tiny
from tests.support.server import ROOT, run

_NOT_ON_A_BARE_GPU_MACHINE = [
    *("msgspec", "pydantic", "fastapi", "llama_cpp", "gguf", "platformdirs", "hypothesis"),
    *("openai", "accelerate", "psutil", "sentence_transformers", "compressed_tensors"),
]


def without(folder, *packages):
    """Variables under which Python cannot import `packages`."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules |= dict.fromkeys({packages})"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("arguments", [["--backend", "torch"], []])
@pytest.mark.heavy
def test_without_the_extra_the_message_gives_the_install_command(tmp_path, arguments):
    tiny.save_model(tmp_path / "m", "gemma2", head_dim=16)
    result = run("serve", "m", "--port", 0, *arguments, home=tmp_path, **without(tmp_path, "torch"))
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert 'pip install ".[torch]"' in result.stderr.splitlines()[-1]


@pytest.mark.heavy
def test_the_gpu_command_needs_only_torch_transformers_triton_numpy_and_pytest(tmp_path):
    pytest.importorskip("triton")
    variables = without(tmp_path, *_NOT_ON_A_BARE_GPU_MACHINE) | {"PYTEST_ADDOPTS": "-k static"}
    lines = gpu_command(variables, "--weights", "fp8")
    assert any("1 passed" in line for line in lines)
    assert rows_of(lines) == [
        ["fp8", "one stream", "the engine"],
        ["fp8", "128 in and 128 out, 2 at once", "the engine"],
    ]


@pytest.mark.heavy
def test_the_gpu_command_measures_through_the_server_where_it_is_installed():
    lines = gpu_command(None, "--skip-tests", "--weights", "int4")
    assert rows_of(lines) == [["int4", "one stream", "HTTP"]]


def test_the_gpu_command_stops_a_part_at_its_deadline(capsys, monkeypatch):
    monkeypatch.setattr(gpu, "_LAST_WORDS_SECONDS", 0.05)
    assert not gpu.run("part", ["sleep", "600"], time.monotonic() + 0.05)
    assert capsys.readouterr().out.startswith("part: ")


def test_a_part_that_is_stopped_can_say_what_it_found(tmp_path, monkeypatch):
    ready, said = tmp_path / "ready", tmp_path / "said"
    program = (
        "import pathlib, signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"try: pathlib.Path({str(ready)!r}).touch(); time.sleep(600)\n"
        f"finally: pathlib.Path({str(said)!r}).touch()"
    )
    wait = subprocess.Popen.wait

    def wait_once_ready(child, timeout=None):
        while not ready.exists() and child.poll() is None:
            time.sleep(0.01)
        return wait(child, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_ready)
    monkeypatch.setattr(gpu, "_LAST_WORDS_SECONDS", 600)
    assert not gpu.run("part", [sys.executable, "-c", program], time.monotonic() + 0.5)
    assert said.exists()


def gpu_command(variables, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--shape", "tiny", "--streams", "2"]
    command += ["--minutes", "30", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=variables, text=True).splitlines()


def rows_of(lines):
    return [line.split(" | ")[1:4] for line in lines if line.startswith("| tiny")]
