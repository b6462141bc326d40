"""Finding a GGUF model's projector, and serving text where it cannot be used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from backends.artifacts import storage
from backends.artifacts.projectors import choose_projector
from backends.errors import LoadError
from backends.llamacpp import loader
from backends.llamacpp.convert.official.job import ConverterError
from backends.llamacpp.projector import find_projector
from backends.spec import ModelSpec
from tests.support.driving import greedy, run
from tests.support.hub import REPO, hub_in_process
from tests.support.sight import asking, plain
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_mmproj import write_mmproj

ROOT = Path(__file__).parents[2]
GEMMA, OTHER = "gemma-3-4b-it-Q4_K_M.gguf", "Qwen3-8B-UD-Q4_K_XL.gguf"


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "gemma-3-4b-it-UD-IQ2_XXS.gguf"], "mmproj-model-f16.gguf"),
        (["Gemma-3-4B-it.MMPROJ-Q8_0.GGUF", OTHER], "Gemma-3-4B-it.MMPROJ-Q8_0.GGUF"),
        (["mmproj-google_gemma-3-4b-it-f16.gguf"], "mmproj-google_gemma-3-4b-it-f16.gguf"),
        (["mmproj-gemma-3-4b-it-f32.gguf", "mmproj-F16.gguf"], "mmproj-gemma-3-4b-it-f32.gguf"),
        (["mmproj-F16.gguf", OTHER], None),
        (["mmproj-gemma-3-12b-it-f16.gguf", "gemma-3-12b-it-Q8_0.gguf"], None),
        (["mmproj-a-f16.gguf", "mmproj-b-f16.gguf"], None),
        (["mmproj.txt", "eagle3-gemma-3-4b-it.gguf"], None),
    ],
)
def test_a_projector_is_taken_only_if_it_can_be_no_other_models(beside, expected):
    assert choose_projector([GEMMA, *beside], GEMMA) == expected


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    write_gguf(folder / "tiny-Q8_0.gguf")
    write_mmproj(folder / "mmproj-F16.gguf")
    return folder


def spec_of(source, **settings):
    return ModelSpec(source=str(source), threads=1, max_running=2, **settings)


def load(source, home, **settings):
    return loader.load(spec_of(source, **settings), home)


@pytest.mark.heavy
def test_a_projector_beside_the_model_is_used_and_planned_for(folder, tmp_path):
    blind = load(folder, tmp_path, mmproj=False).info
    assert (blind.sees, blind.why_blind) == (False, "its `mmproj` setting is false")
    for source in (folder, folder / "tiny-Q8_0.gguf"):
        engine = load(source, tmp_path)
        assert engine.info.sees
        assert not run(engine, asking(engine, plain("red"), [20]))[0].error
    assert engine.info.plan.host_bytes > blind.plan.host_bytes + 2**28
    assert loader.survey(spec_of(source), source, tmp_path).info.sees


@pytest.mark.heavy
def test_a_projector_is_named_by_its_path_or_its_name(folder, tmp_path):
    gemma = write_mmproj(folder / "second.gguf", "gemma")
    for name in (str(gemma), "Second.gguf"):
        assert load(folder / "tiny-Q8_0.gguf", tmp_path, mmproj=name).runtime.tower.path == gemma
    with pytest.raises(LoadError, match=r"`mmproj`: third\.gguf is neither a file nor"):
        load(folder / "tiny-Q8_0.gguf", tmp_path, mmproj="third.gguf")


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["damaged", "mismatch", "without libmtmd"])
def test_text_is_served_without_a_projector_unless_that_was_named(
    folder, tmp_path, monkeypatch, fault
):
    projector = folder / "mmproj-F16.gguf"
    if fault == "damaged":
        os.truncate(projector, projector.stat().st_size // 2)
    elif fault == "mismatch":
        write_mmproj(projector, "qwen-deep")
    else:
        monkeypatch.delitem(sys.modules, "llama_cpp.mtmd_cpp", raising=False)
        monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    engine = load(folder, tmp_path)
    assert not engine.info.sees
    assert fault in engine.info.why_blind
    assert not run(engine, greedy([20]))[0].error
    with pytest.raises(LoadError, match=fault):
        load(folder, tmp_path, mmproj=str(projector))


@pytest.mark.heavy
def test_a_repos_projector_is_fetched_once_and_freed_with_its_last_model(folder, tmp_path):
    shutil.copy(folder / "tiny-Q8_0.gguf", folder / "tiny-Q4_0.gguf")
    write_mmproj(folder / "mmproj-F32.gguf", "gemma")
    home, first, second = tmp_path / "home", spec_of(f"{REPO}:Q8_0"), spec_of(f"{REPO}:Q4_0")

    def projectors():
        return [path.name for path in (tmp_path / "cache").rglob("mmproj*")]

    with hub_in_process(folder, tmp_path / "cache") as requests:
        path = loader.fetch(spec_of(first.source, mmproj=False), home)
        assert loader.survey(first, path, home).info.sees
        assert not projectors()
        loader.fetch(first, home)
        loader.fetch(second, home)
        assert projectors() == ["mmproj-F16.gguf"]
        requests.clear()
        assert loader.load(first, home).info.sees
        assert not requests
    storage.free(first.parsed_source, home)
    assert projectors()
    storage.free(second.parsed_source, home)
    assert not projectors()


# It stands for a virtual environment's Python. Installing copies pip's cached wheel, if any.
PYTHON = """#!/bin/sh
cd "$(dirname "$0")"
case "$*" in
*mtmd_cpp) grep -q mtmd installed ;;
*"cache remove"*) rm cached ;;
*force-reinstall*) cp cached installed || echo "mtmd $CMAKE_ARGS" >installed ;;
esac
"""


@pytest.mark.parametrize(
    ("library", "flags", "expected"),
    [("cpu", "", "mtmd"), ("cuda", "", "lean"), ("cuda", "-DGGML_CUDA=on", "mtmd -DGGML_CUDA=on")],
)
def test_installing_replaces_a_build_without_libmtmd_but_loses_no_gpu(
    tmp_path, library, flags, expected
):
    (libraries := tmp_path / "lib/python3/site-packages/llama_cpp/lib").mkdir(parents=True)
    (libraries / f"libggml-{library}.so").touch()
    (programs := tmp_path / "bin").mkdir()
    for name in ("python", "pip"):
        (programs / name).write_text(PYTHON)
        (programs / name).chmod(0o755)
    for name in ["installed"] if flags else ["installed", "cached"]:
        (programs / name).write_text("lean")
    variables = {"PATH": "/usr/bin:/bin", "CXX": "true", "CMAKE_ARGS": flags}
    command = ["sh", ROOT / "scripts" / "install.sh", tmp_path]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert (programs / "installed").read_text().strip() == expected
    assert ("reads no images" in result.stderr) == (expected == "lean")


@pytest.mark.heavy
def test_a_tower_that_cannot_be_converted_is_tried_again_only_by_a_pull(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"vision_config": {"depth": 1}}')
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "home" / "models").mkdir(parents=True)
    spec, jobs = spec_of(tmp_path), []

    def convert(job):
        jobs.append(job)
        if len(jobs) == 1:
            raise ConverterError("an unknown tower", is_lasting=True)
        write_mmproj(job.output)

    monkeypatch.setattr("backends.llamacpp.convert.official.running.run", convert)
    monkeypatch.setattr("backends.llamacpp.convert.projectors.source_tree", lambda: tmp_path)
    assert find_projector(spec, tmp_path / "home", fetch=False).is_to_come
    for _ in range(2):
        assert "an unknown tower" in find_projector(spec, tmp_path / "home").why_not
    for retry in (True, False):
        assert find_projector(spec, tmp_path / "home", retry=retry).path.exists()
    assert [job.is_projector for job in jobs] == [True, True]
