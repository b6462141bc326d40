"""Builds this folder's x86 kernels, once, and puts them in the place of ggml's.

Linux binds a library's calls to the first definition that was loaded, so ours are loaded before
ggml is. Wherever that cannot be done, ggml's own run.
"""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import platformdirs

from backends.engine.sampler import QuickDraw
from backends.system.files import atomic
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# They rely on ggml's inner functions, which any release may change.
CHECKED_RELEASES = ("0.3.38",)
_STOCK = (
    "ggml_backend_buffer_name",
    "ggml_barrier",
    "ggml_compute_forward_flash_attn_ext",
    "ggml_cpu_extra_compute_forward",
    "llamafile_sgemm",
)
_FILES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FEATURES = ("avx2", "fma", "f16c")
_FLAGS = ("-O2", "-ffp-contract=fast", "-shared", "-fPIC", *(f"-m{each}" for each in _FEATURES))


class Kernels:
    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        # Why ggml's own run, if they do.
        self.obstacle: str | None = None
        try:
            self._library = ctypes.CDLL(str(_built()), ctypes.RTLD_GLOBAL)
        except (OSError, PackageNotFoundError) as error:
            self.obstacle = one_line(error)
            log.debug("using ggml's kernels: %s", self.obstacle)

    @property
    def quick_draw(self) -> QuickDraw | None:
        if self._library is None:
            return None
        integer, real = ctypes.c_int, ctypes.c_float
        arguments = ctypes.c_void_p, integer, integer, real, real, real, ctypes.c_double
        # This kind of call keeps the GIL, which would take longer to win back than the call takes.
        return ctypes.PYFUNCTYPE(integer, *arguments)(("hearthgate_draw", self._library))

    def fall_back_on(self, libllama: ctypes.CDLL) -> None:
        """A lookup through libllama's handle finds ggml's definition, and not ours."""
        for name in _STOCK:
            # A build that lacks one never calls it.
            if self._library and hasattr(libllama, name):
                stock = ctypes.cast(getattr(libllama, name), ctypes.c_void_p)
                ctypes.c_void_p.in_dll(self._library, f"stock_{name}").value = stock.value

    def switch(self, on: bool) -> None:
        """For the whole process, between passes."""
        if self._library:
            ctypes.c_int.in_dll(self._library, "hearthgate_switch").value = on


def _built() -> Path:
    package, cpu = distribution("llama-cpp-python"), Path("/proc/cpuinfo")
    if os.environ.get("HEARTHGATE_KERNELS", "").lower() in ("0", "false", "off", "no"):
        raise OSError("HEARTHGATE_KERNELS turns them off")
    if not (cpu.exists() and set(_FEATURES) <= set(cpu.read_text().split())):
        raise OSError("they are for Linux on a processor with AVX2")
    if package.version not in CHECKED_RELEASES or "LLAMA_CPP_LIB_PATH" in os.environ:
        raise OSError(f"they are for llama-cpp-python {' and '.join(CHECKED_RELEASES)}")
    if (
        b"libggml-cpu.so"
        not in Path(str(package.locate_file("llama_cpp/lib/libggml.so"))).read_bytes()
    ):
        raise OSError("they are not for a build that picks its CPU backend as it starts")
    digest = hashlib.sha256(repr((package.version, _FLAGS, *map(Path.read_bytes, _FILES))).encode())
    target = platformdirs.user_cache_path("hearthgate") / f"kernels-{digest.hexdigest()[:16]}.so"
    if not _is_whole(target):
        _compile(Path(str(package.locate_file("include"))), target)
    return target


def _is_whole(library: Path) -> bool:
    """Loading a damaged library kills the process, so ours ends with a checksum of the rest."""
    data = library.read_bytes() if library.exists() else b""
    return data[-32:] == hashlib.sha256(data[:-32]).digest()


def _compile(headers: Path, target: Path) -> None:
    if (compiler := shutil.which("cc")) is None:
        raise OSError("they need a C compiler, `cc`")
    sources = [str(file) for file in _FILES if file.suffix == ".c"]
    with atomic(target) as partial:
        command = [compiler, *_FLAGS, f"-I{headers}", *sources, "-o", str(partial)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(f"they did not compile: {result.stderr[:300]}")
        data = partial.read_bytes()
        partial.write_bytes(data + hashlib.sha256(data).digest())
