"""Compiles this folder's C files into one library, once for each version of them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import platformdirs
from filelock import FileLock

from backends.system.files import atomic

# They rely on ggml's inner functions, which any release may change.
CHECKED_RELEASES = ("0.3.38",)
FILES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FEATURES = ("avx2", "fma", "f16c")
_FLAGS = ("-O2", "-ffp-contract=fast", "-fPIC", *(f"-m{each}" for each in _FEATURES))
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
# By the last word of a file's name.
_MORE_FLAGS = {
    "avx512": _AVX512,
    "amx": (*_AVX512, "-mavx512vbmi", "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16"),
}


def built(*, installs: bool = False) -> Path:
    """The library in the Python environment, or else one in the user's cache.

    Where there can be none, an OSError says why.
    """
    package, cpu = distribution("llama-cpp-python"), Path("/proc/cpuinfo")
    if not (cpu.exists() and set(_FEATURES) <= set(cpu.read_text().split())):
        raise OSError("they are for Linux on a processor with AVX2")
    if package.version not in CHECKED_RELEASES or "LLAMA_CPP_LIB_PATH" in os.environ:
        raise OSError(f"they are for llama-cpp-python {' and '.join(CHECKED_RELEASES)}")
    libggml = Path(str(package.locate_file("llama_cpp/lib/libggml.so")))
    if b"libggml-cpu.so" not in libggml.read_bytes():
        raise OSError("they are not for a build that picks its CPU backend as it starts")
    recipe = package.version, _FLAGS, _MORE_FLAGS, *map(Path.read_bytes, FILES)
    name = f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if is_whole(target := Path(sys.prefix, "share", "hearthgate", name)):
        return target
    if not installs:
        target = platformdirs.user_cache_path("hearthgate") / name
    if not is_whole(target):
        # Workers that start together wait for the first one's library.
        with FileLock(target.with_name("kernels.lock")):
            if not is_whole(target):
                _build(Path(str(package.locate_file("include"))), target)
    return target


def is_whole(library: Path) -> bool:
    """Loading a damaged library kills the process, so ours ends with a checksum of the rest."""
    data = library.read_bytes() if library.exists() else b""
    return data[-32:] == hashlib.sha256(data[:-32]).digest()


def _build(headers: Path, target: Path) -> None:
    if shutil.which("cc") is None:
        raise OSError("they need a C compiler, `cc`")
    # A compiler that is too old for some instructions builds the kernels for the others.
    known = {"": (), **{name: flags for name, flags in _MORE_FLAGS.items() if _accepts(flags)}}
    sources = [file for file in FILES if file.suffix == ".c" and _instructions(file) in known]
    with atomic(target) as partial, tempfile.TemporaryDirectory() as folder:

        def compiled(source: Path) -> str:
            output = f"{folder}/{source.stem}.o"
            _cc(*known[_instructions(source)], f"-I{headers}", "-c", str(source), "-o", output)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            _cc("-shared", *pool.map(compiled, sources), "-o", str(partial))
        data = partial.read_bytes()
        partial.write_bytes(data + hashlib.sha256(data).digest())


def _instructions(source: Path) -> str:
    last = source.stem.rpartition("_")[2]
    return last if last in _MORE_FLAGS else ""


def _accepts(flags: tuple[str, ...]) -> bool:
    command = ["cc", *flags, "-E", "-x", "c", os.devnull]
    return not subprocess.run(command, capture_output=True, check=False).returncode


def _cc(*arguments: str) -> None:
    command = ["cc", *_FLAGS, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(f"they did not compile: {result.stderr[:300]}")
