"""`hearthgate doctor`: the hardware, the backends, and how to get what is missing."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from backends.artifacts.sources import Source
from backends.errors import BackendError, ConfigError
from backends.pytorch.loader import INSTALL_COMMAND, is_installed
from backends.registry import backend_names
from backends.system.hardware import usable_cores
from gateway.settings import ServerSettings
from gateway.settings.loading import load_settings
from gateway.store.database import FILE_NAME, check_store, connect

# Run in a child, because a library built for another CPU ends the process that loads it.
_LLAMA_PROBE = """
from backends.llamacpp.library import device, kernels, llama_cpp, system_info
print(llama_cpp.__version__, device(), system_info())
print(kernels.obstacle or kernels.shortfall or "")
print(*kernels.usable)
"""
_TORCH_PROBE = """
import torch, transformers
from backends.pytorch.devices import choose_device
print(f"{torch.__version__} with transformers {transformers.__version__} on", choose_device("auto"))
"""
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python"


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str


def examine(config: Path | None) -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    yield Finding(
        "ok", "hearthgate", f"{version('hearthgate')}, Python {platform.python_version()}"
    )
    yield Finding("ok", "cpu", f"{platform.machine()}, {usable_cores()} usable cores")
    yield Finding(
        "ok", "memory", f"{memory.available / 1e9:.1f} of {memory.total / 1e9:.1f} GB free"
    )
    gpu = _gpu()
    yield Finding("ok", "gpu", gpu or "none found")
    yield Finding("ok", "backends", ", ".join(backend_names()))
    yield from _llama(gpu)
    yield _torch(gpu)
    yield _compiler()
    yield from _settings(config)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        # The first import of llama.cpp may have to compile our kernels.
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _gpu() -> str | None:
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return "Apple silicon"
    answer = _run("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader")
    return "; ".join(answer.stdout.splitlines()) if answer.returncode == 0 else None


def _llama(gpu: str | None) -> Iterator[Finding]:
    answer = _run(sys.executable, "-P", "-c", _LLAMA_PROBE)
    if answer.returncode != 0:
        cause = _cause(answer)
        yield Finding("FAIL", "llama.cpp", f"does not load ({cause}). Build it with: {_REBUILD}")
        return
    build, obstacle, usable = answer.stdout.splitlines()[-3:]
    release, device, summary = build.split(maxsplit=2)
    features = [part.split(":")[-1].split()[0] for part in summary.split("|") if "= 1" in part]
    yield Finding(
        "ok", "llama.cpp", f"llama-cpp-python {release} on {device}: {' '.join(features)}"
    )
    yield _kernels(usable.upper().split(), obstacle)
    if gpu and device == "cpu":
        flag = "METAL" if sys.platform == "darwin" else "CUDA"
        yield Finding("note", "llama.cpp", f"for the GPU: CMAKE_ARGS=-DGGML_{flag}=on {_REBUILD}")


def _kernels(usable: list[str], obstacle: str) -> Finding:
    if not usable:
        return Finding("note", "kernels", f"Hearthgate's faster CPU kernels are off: {obstacle}")
    detail = f"Hearthgate's own, for {', '.join(usable)}, and ggml does call them"
    if obstacle:
        return Finding("note", "kernels", f"{detail}; {obstacle}")
    return Finding("ok", "kernels", detail)


def _torch(gpu: str | None) -> Finding:
    if not is_installed():
        return Finding("note", "torch", f"not installed; {INSTALL_COMMAND}")
    answer = _run(sys.executable, "-P", "-c", _TORCH_PROBE)
    if answer.returncode != 0:
        return Finding("FAIL", "torch", f"does not load ({_cause(answer)}); {INSTALL_COMMAND}")
    if gpu and answer.stdout.split()[-1] == "cpu":
        return Finding(
            "note", "torch", f"{answer.stdout.strip()}; pytorch.org has builds for the GPU"
        )
    return Finding("ok", "torch", answer.stdout.strip())


def _cause(answer: subprocess.CompletedProcess[str]) -> str:
    causes = [line for line in answer.stderr.splitlines() if "Error" in line.split(":")[0]]
    return causes[0] if causes else f"exit status {answer.returncode}"


def _compiler() -> Finding:
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return Finding("ok", "compiler", found)
    fix = "xcode-select --install" if sys.platform == "darwin" else "apt install build-essential"
    return Finding("note", "compiler", f"none; building llama-cpp-python needs one: {fix}")


def _settings(config: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(config)
    except (ConfigError, BackendError) as error:
        yield Finding("FAIL", "settings", str(error))
        return
    yield Finding("ok", "settings", f"models: {', '.join(settings.models)}")
    home = settings.server.home
    existing = next(folder for folder in (home, *home.parents) if folder.exists())
    if existing.is_dir() and os.access(existing, os.W_OK):
        yield Finding("ok", "home", f"{home}, {shutil.disk_usage(existing).free / 1e9:.0f} GB free")
    else:
        yield Finding("FAIL", "home", f"cannot write to {home}; set HEARTHGATE_HOME")
    yield _database(settings.server) if settings.server.database else _store(home / FILE_NAME)
    for name, model in settings.models.items():
        source = Source.parse(model.source)
        if source.is_local and not model.is_upstream and not source.path.exists():
            yield Finding("FAIL", name, f"{source.path} does not exist")


def _store(path: Path) -> Finding:
    try:
        stored = check_store(path)
    except ConfigError as error:
        return Finding("FAIL", "store", str(error))
    return Finding("ok", "store", f"{path}, format {stored}" if stored else "none yet")


def _database(settings: ServerSettings) -> Finding:
    try:
        with closing(connect(settings)) as store:
            store.check_keys()
            return Finding("ok", "store", f"PostgreSQL, {store.name}")
    except ConfigError as error:
        return Finding("FAIL", "store", str(error))
