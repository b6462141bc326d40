"""Puts this folder's x86 kernels in the place of ggml's.

Linux binds a library's calls to the first definition that was loaded, so ours are loaded before
ggml is. Wherever that cannot be done, ggml's own run.
"""

import ctypes
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError
from itertools import count, takewhile

from backends.base import TensorInfo
from backends.engine.sampler import QuickDraw
from backends.llamacpp.kernels.building import FILES, built
from backends.llamacpp.kernels.calling import ContextMemory, call_ggml
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# In the order of `Instructions` in table.h. With "off", ggml's kernels do everything.
INSTRUCTIONS = ("off", "avx2", "avx512", "amx")
_F32, _F16 = 0, 1
_NOTABLE_SHARE = 0.1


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
        # Of the weights that ours can multiply.
        self._types: set[str] = set()
        # Why ggml's own run, if they do.
        self.obstacle: str | None = None
        # Why ours do not use the processor's best instructions, if they do not.
        self.shortfall: str | None = None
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
        if (compiled := max(row.instructions for row in self._rows)) < best:
            self.shortfall = f"`cc` is too old to compile those for {INSTRUCTIONS[best].upper()}"
            best = compiled
        if setting in INSTRUCTIONS[:best]:
            self.shortfall = f"HEARTHGATE_KERNELS keeps them to {setting.upper()}"
            best = INSTRUCTIONS.index(setting)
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
        if (library := self._library) is None:
            return
        sources = "".join(file.read_text() for file in FILES)
        for name in set(re.findall(r"\(\*stock_(\w+)\)", sources)):
            # A build that lacks one never calls it.
            if hasattr(libllama, name) and hasattr(library, f"stock_{name}"):
                stock = ctypes.cast(getattr(libllama, name), ctypes.c_void_p)
                ctypes.c_void_p.in_dll(library, f"stock_{name}").value = stock.value
        if not self._are_called(libllama):
            self.obstacle = "ggml does not call them: it was loaded first, or binds its own calls"
            self.usable, self._chosen.value = (), 0
            return
        library.hearthgate_offer_buffer()
        name_of = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(("ggml_type_name", libllama))
        masks = [row.types for row in self._rows if row.name.endswith(b"_products")]
        kinds = [kind for kind in range(64) if any(mask >> kind & 1 for mask in masks)]
        self._types = {name_of(kind).decode().upper() for kind in kinds}

    def _are_called(self, libllama: ctypes.CDLL) -> bool:
        """Has ggml multiply zeros. If it passes us by, it must never be given packed weights."""
        call, side, before = partial(call_ggml, libllama), ctypes.c_int64(32), self.calls()
        memory = ctypes.create_string_buffer(2**20)
        context = call("init", ContextMemory(len(memory), ctypes.addressof(memory)))
        factors = [call("new_tensor_2d", context, kind, side, side) for kind in (_F16, _F32)]
        graph = call("new_graph", context)
        call("build_forward_expand", graph, call("mul_mat", context, *factors))
        call("graph_compute_with_ctx", context, graph, 1)
        call("free", context)
        return self.calls() != before

    def note_on(self, tensors: Sequence[TensorInfo]) -> str:
        """For the banner of a model on the CPU: which of its work is left to ggml, and why."""
        if self.obstacle:
            return f"Hearthgate's faster CPU kernels are off: {self.obstacle}."
        # An input's embeddings are only looked up.
        sizes = Counter[str]()
        for each in tensors:
            sizes[each.dtype.upper()] += each.size_bytes * ("embd" not in each.name)
        left = [kind for kind in sorted(sizes) if sizes[kind] and kind not in self._types]
        if (share := sum(sizes[kind] for kind in left) / max(1, sizes.total())) > _NOTABLE_SHARE:
            return (
                f"Hearthgate has no faster CPU kernels for {', '.join(left)}, "
                f"which is {share:.0%} of the weights."
            )
        if self.shortfall:
            return f"Hearthgate's CPU kernels could be faster: {self.shortfall}."
        return ""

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
