"""What works, and what is said, when packages are absent."""

import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.server import ROOT, run

_NOT_ON_A_BARE_GPU_MACHINE = [
    *("msgspec", "pydantic", "fastapi", "llama_cpp", "gguf", "platformdirs", "hypothesis"),
    *("openai", "accelerate", "psutil", "sentence_transformers"),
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
    command = [sys.executable, "-m", "benchmarks.gpu", "--shapes", "tiny", "--streams", "1", "4"]
    output = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert "1 passed" in output
    assert [line.split("|")[2].strip() for line in output.splitlines() if "| tiny" in line] == [
        "1 at once",
        "4 at once",
        "4 mixed requests",
    ]
