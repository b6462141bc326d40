"""Puts this folder's x86 kernels in the place of ggml's.

Linux binds a library's calls to the first definition that was loaded, so ours are loaded before
ggml is. Wherever that cannot be done, ggml's own run.
"""

import ctypes
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError
from itertools import count, takewhile

from backends.engine.sampler import QuickDraw
from backends.llamacpp.kernels.building import FILES, built
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# In the order of `Instructions` in table.h. With "off", ggml's kernels do everything.
INSTRUCTIONS = ("off", "avx2", "avx512", "amx")


class _Row(ctypes.Structure):
    """`Kernel` in table.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("op", ctypes.c_int),
        ("typed", ctypes.c_int),
        ("types", ctypes.c_uint64),
        ("functions", ctypes.c_void_p * 3),
        ("instructions", ctypes.c_int),
        ("calls", ctypes.c_uint64),
    )


class Kernels:
    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._rows: list[_Row] = []
        self._chosen = ctypes.c_int()
        # Why ggml's own run, if they do.
        self.obstacle: str | None = None
        # The instruction sets that can be chosen here, the best last.
        self.usable: tuple[str, ...] = ()
        try:
            self._load(os.environ.get("HEARTHGATE_KERNELS", "").lower())
        except (OSError, PackageNotFoundError) as error:
            self.obstacle = one_line(error)
            log.debug("using ggml's kernels: %s", self.obstacle)

    def _load(self, setting: str) -> None:
        if setting in ("0", "false", "off", "no"):
            raise OSError("HEARTHGATE_KERNELS turns them off")
        self._library = library = ctypes.CDLL(str(built()), ctypes.RTLD_GLOBAL)
        library.hearthgate_kernel.restype = ctypes.POINTER(_Row)
        self._rows = [at[0] for at in takewhile(bool, map(library.hearthgate_kernel, count()))]
        best = library.hearthgate_usable_instructions()
        if setting in INSTRUCTIONS:
            best = min(best, INSTRUCTIONS.index(setting))
        self.usable = INSTRUCTIONS[1 : best + 1]
        self._chosen = ctypes.c_int.in_dll(library, "hearthgate_instructions")
        self._chosen.value = best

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
        sources = "".join(file.read_text() for file in FILES)
        for name in set(re.findall(r"\(\*stock_(\w+)\)", sources)):
            # A build that lacks one never calls it.
            if self._library and hasattr(libllama, name):
                stock = ctypes.cast(getattr(libllama, name), ctypes.c_void_p)
                ctypes.c_void_p.in_dll(self._library, f"stock_{name}").value = stock.value
        if self._library:
            self._library.hearthgate_offer_buffer()

    def switch(self, on: bool) -> None:
        """For the whole process, between passes."""
        self._chosen.value = len(self.usable) if on else 0

    @contextmanager
    def limited_to(self, instructions: str) -> Iterator[None]:
        """One of `usable`, or "off". For the whole process, between passes."""
        before, self._chosen.value = self._chosen.value, ("off", *self.usable).index(instructions)
        try:
            yield
        finally:
            self._chosen.value = before

    def calls(self) -> Counter[tuple[str, str]]:
        """How many nodes each kernel has computed so far, by its name and its instructions."""
        return Counter(
            {(row.name.decode(), INSTRUCTIONS[row.instructions]): row.calls for row in self._rows}
        )
