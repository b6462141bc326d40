"""Whatever we cache is made again if it is damaged."""

import os
import shutil
import subprocess
import sys

import pytest

from backends.artifacts import hub
from backends.artifacts.records import Download
from backends.artifacts.sources import Source
from backends.llamacpp import loader
from backends.llamacpp.kernels import building
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.kernels import require_kernels, use_an_old_compiler

DAMAGE = {
    "empty": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
}


@pytest.mark.heavy
def test_a_truncated_kernel_library_does_not_crash_the_start(tmp_path, monkeypatch):
    require_kernels()
    (folder := tmp_path / "hearthgate").mkdir()
    os.truncate(shutil.copy(building.built(), folder), 5000)
    use_an_old_compiler(tmp_path, monkeypatch)
    # Another prefix hides the library that was compiled at install.
    code = f"import sys; sys.prefix = {str(tmp_path)!r}; from backends.llamacpp.library import *"
    code += "; assert not kernels.obstacle"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_kernel_library_with_any_changed_byte_is_not_loaded(tmp_path):
    require_kernels()
    data, copy = building.built().read_bytes(), tmp_path / "copy.so"
    flipped = data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]
    for content in (data, flipped, *(damage(data) for damage in DAMAGE.values())):
        copy.write_bytes(content)
        assert building.is_whole(copy) == (content == data)


def test_a_damaged_conversion_is_made_again(tmp_path):
    tiny.save_model(tmp_path / "model", "qwen3")
    spec = ModelSpec(source=str(tmp_path / "model"))
    path = loader.fetch(spec, tmp_path)
    data, made = path.read_bytes(), path.stat().st_mtime_ns
    assert loader.fetch(spec, tmp_path).stat().st_mtime_ns == made
    for damage in (*DAMAGE.values(), lambda data: data[:-64]):
        path.write_bytes(damage(data))
        assert loader.fetch(spec, tmp_path).read_bytes() == data


@pytest.mark.parametrize("damage", [*DAMAGE.values(), lambda _: b'{"root": "a", "files": []}'])
def test_a_damaged_record_of_a_download_is_made_again(tmp_path, monkeypatch, damage):
    (tmp_path / "a.gguf").touch()
    monkeypatch.setattr(hub, "_plan", lambda *_: (Download(str(tmp_path), ["a.gguf"]), True))
    hub.locate(Source("a/b"), tmp_path)
    [record] = (tmp_path / "downloads").iterdir()
    record.write_bytes(damage(data := record.read_bytes()))
    assert (hub.locate(Source("a/b"), tmp_path), record.read_bytes()) == (tmp_path / "a.gguf", data)
