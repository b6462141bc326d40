"""A runtime that says what a prompt tells it to, for what a small model cannot be made to say.

Without a script, its logits are a hash of everything in the slot, so that any slip in the
cache changes the reply. After DRIFT they are new each time, as if rounding changed every draw.
"""

import os
import re
import time
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from backends.base import ModelInfo, Vocabulary
from backends.engine.draws import draw_on_host
from backends.engine.generation import GenerationEngine
from backends.engine.runtime import CacheFullError, Tile
from backends.errors import BackendError
from backends.escaping import any_of, unescape

CONTROL = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
CONTROL += ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
WORDS = ["one", " two", " three", "END", "ST", "OP now"]
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in CONTROL + WORDS]
END = PIECES.index(b"<|im_end|>")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DRIFT = "[drift]"
ECHO = "[echo]"
STATE_BYTES = TILE_TOKENS = 8
# Options of ScriptedRuntime: full attention, a plug-in's hybrid, and hybrids with checkpoints.
CACHE_KINDS = [{}, {"rewinds": False}]
CACHE_KINDS += [{"rewinds": False, "checkpoint_bytes": n * STATE_BYTES} for n in (2, 100)]
_SCRIPT = re.compile(rb"\[say ([0-9a-f]*) ([0-9.]+)\]")
_CLOSER = b"</think>"
_drifts = count()


def say(reply, delay=0.0):
    """A prompt that gets `reply`, at `delay` seconds a step. ☠ aborts, ☹ fails, ☢ is NaN."""
    data = reply if isinstance(reply, bytes) else reply.encode()
    return f"[say {data.hex()} {delay}]"


class ScriptedTokenizer:
    end_tokens = frozenset([END])
    hidden_tokens = frozenset(range(256, 256 + len(CONTROL)))
    adds_space = False
    vocabulary = Vocabulary(
        size=len(PIECES),
        longest_token=max(map(len, PIECES)),
        control_tokens=CONTROL,
        named_tokens={"eos_token": "<|im_end|>"},
        fill_in=tuple(CONTROL[2:5]),
    )

    def encode(self, text, add_special):
        if waiting := re.fullmatch(r"\[wait (.*)\]", text):
            Path(waiting[1]).with_suffix(".waiting").touch()
            while not Path(waiting[1]).exists():
                time.sleep(0.02)
        tokens = []
        for part in re.split(f"({any_of(CONTROL)})", text):
            tokens += [256 + CONTROL.index(part)] if part in CONTROL else unescape(part).encode()
        return tokens

    def decode(self, tokens):
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token):
        return PIECES[token]


class ScriptedTower:
    """It sees only a picture's first pixel. Each 64 pixels of width are a tile, up to four."""

    def __init__(self, tokens=TILE_TOKENS, is_causal=True):
        self.tile = Tile(tokens, 3, is_causal)
        self.encoded = []

    def lay_out(self, picture, detail):
        tiles = 1 if detail == "low" else min(4, -(-picture.width // 64))
        return [*b"<img>", *[self.tile] * tiles, *b"</img>"]

    def encode(self, picture, detail, pause):
        self.encoded.append(colour := int.from_bytes(bytes(picture.getpixel((0, 0)))))
        for _ in range(self.lay_out(picture, detail).count(self.tile)):
            pause()
            yield np.full(self.tile.tokens, colour)


class ScriptedRuntime:
    draw = staticmethod(draw_on_host)
    mixes_adapters = can_shift = False
    cache_format = "scripted"
    tower = None

    def __init__(
        self, capacity=4096, max_running=8, batch_tokens=64, rewinds=True, checkpoint_bytes=None
    ):
        """One that does not rewind is a hybrid, and has checkpoints if it has bytes for them."""
        self.needs_checkpoints = checkpoint_bytes is not None
        self.checkpoint_bytes = checkpoint_bytes
        self.capacity = capacity
        self.max_running = max_running
        self.slots = max_running + 4
        self.batch_tokens = batch_tokens
        self.batch_rows = 16
        self.passes = []
        self.rewinds = rewinds
        # Each slot is a list of (cell, token). Forks share cells.
        self._held = [[] for _ in range(self.slots)]
        self._cells = count()

    @property
    def used(self):
        return len({cell for held in self._held for cell, _ in held})

    def forward(self, chunks):
        total = sum(len(chunk.tokens) for chunk in chunks)
        assert 0 < total <= self.batch_tokens
        assert sum(chunk.rows for chunk in chunks) <= self.batch_rows
        if self.used + total > self.capacity:
            raise CacheFullError
        assert self.mixes_adapters or len({chunk.adapter for chunk in chunks}) == 1
        self.passes.append(list(chunks))
        rows, delays = [], [0.0]
        for chunk in chunks:
            held = self._held[chunk.slot]
            assert chunk.start == len(held)
            held += [(next(self._cells), token) for token in self._seen(chunk)]
            pieces = [PIECES[t] if t >= 0 else b"#%06x" % ~t for _, t in held]
            for end in range(len(held) - chunk.rows + 1, len(held) + 1):
                rows.append(_logits(chunk.adapter.encode() + b"".join(pieces[:end]), delays))
        time.sleep(max(delays))
        return np.array(rows, np.float32).reshape(-1, len(PIECES))

    def _seen(self, chunk):
        """In a slot, an image's token is the complement of its colour."""
        tokens = list(chunk.tokens)
        if self.tower:
            tile, before = self.tower.tile, self._image_tokens(chunk.slot, chunk.start)
            assert chunk.lag == before // tile.tokens * (tile.tokens - tile.positions)
            assert tile.is_causal or not chunk.tiles or len(tokens) == tile.tokens
        covered = {}
        for placed in chunk.tiles:
            covered |= dict(enumerate(placed.embeddings.tolist(), placed.start - chunk.start))
        assert all((at in covered) == (token < 0) for at, token in enumerate(tokens))
        return [~covered[at] if token < 0 else token for at, token in enumerate(tokens)]

    def _image_tokens(self, slot, length):
        return sum(token < 0 for _, token in self._held[slot][:length])

    def _check_cut(self, slot, length):
        assert not self.tower or self._image_tokens(slot, length) % self.tower.tile.tokens == 0

    def fork(self, source, target, length):
        self._check_cut(source, length)
        assert not self._held[target]
        assert self.can_resume(source, length)
        self._held[target] = self._held[source][:length]

    def truncate(self, slot, length):
        assert length == 0 or self.can_resume(slot, length)
        self._check_cut(slot, length)
        del self._held[slot][length:]

    def checkpoint(self, slot):
        self._check_cut(slot, len(self._held[slot]))
        return self._digest(self._held[slot])

    def resume(self, source, target, length, checkpoint):
        assert source == target or not self._held[target]
        self._held[target] = self._held[source][:length]
        assert bytes(checkpoint) == bytes(self._digest(self._held[target]))

    def save_tokens(self, slot, start, end):
        assert end <= len(self._held[slot])
        tokens = [token for _, token in self._held[slot][start:end]]
        return np.array([start, *tokens], np.int32).view(np.uint8)

    def restore_tokens(self, slot, start, end, saved):
        first, *tokens = np.frombuffer(saved, np.int32).tolist()
        assert first <= start == len(self._held[slot])
        assert end <= first + len(tokens)
        if self.used + len(tokens) > self.capacity:
            raise CacheFullError
        self._held[slot] += [(next(self._cells), t) for t in tokens[start - first : end - first]]

    def _digest(self, held):
        """It has STATE_BYTES."""
        tokens = np.array([token for _, token in held], np.int32)
        return np.array([len(held), zlib.crc32(tokens)], np.uint32).view(np.uint8)

    def shift(self, slot, start, count):
        moved = {cell for cell, _ in self._held[slot][start + count :]}
        others = [held for other, held in enumerate(self._held) if other != slot]
        assert not any(cell in moved for held in others for cell, _ in held)
        del self._held[slot][start : start + count]

    def load_adapter(self, adapter):
        """Its key alone changes the logits."""

    def drop_adapter(self, key):
        pass

    def can_resume(self, slot, length):
        held = len(self._held[slot])
        return length <= held if self.rewinds else length == held


def _logits(text, delays):
    if ECHO.encode() in text:
        colours = b" ".join(re.findall(rb"<img>(#[0-9a-f]{6})", text))
        text = text.replace(ECHO.encode(), say(colours).encode())
    scripts = list(_SCRIPT.finditer(text))
    if not scripts:
        seed = next(_drifts) if DRIFT.encode() in text else zlib.crc32(text)
        return np.random.default_rng(seed).normal(0, 3, len(PIECES))
    script = scripts[-1]
    delays.append(float(script[2]))
    said = text[script.end() :].rpartition(b"<|im_start|>assistant\n")[2]
    reply = bytes.fromhex(script[1].decode())
    if _CLOSER in said and _CLOSER in reply:
        # The engine may have closed its thought early.
        said, reply = said.partition(_CLOSER)[2], reply.partition(_CLOSER)[2]
    rest = reply[len(said) :]
    if rest.startswith("☠".encode()):
        os.abort()
    if rest.startswith("☹".encode()):
        raise BackendError("the device fell over")
    logits = np.full(len(PIECES), np.nan if rest.startswith("☢".encode()) else 0.0)
    fitting = [piece for piece in PIECES if rest.startswith(piece)]
    logits[PIECES.index(max(fitting, key=len)) if fitting else END] += 50
    return logits


def engine(runtime, context=1024, template=TEMPLATE):
    info = ModelInfo(
        task="generate",
        backend="scripted",
        architecture="scripted",
        parameters=0,
        size_bytes=0,
        quantization="none",
        device="cpu",
        context=context,
        max_running=runtime.max_running,
        vocabulary=ScriptedTokenizer.vocabulary,
        chat_template=template,
        sees=bool(getattr(runtime, "tower", None)),
        memory_bytes=1000 * getattr(runtime, "capacity", 0),
        sampling_defaults={"temperature": 0.0, "top_k": 1} if template else {},
    )
    return GenerationEngine(info, runtime, ScriptedTokenizer())


class _Numbering(ScriptedTokenizer):
    def piece(self, token):
        return b"%d " % token


def numbering_engine(runtime, context):
    """It spells each token as its id, so that a reply can be fed back."""
    return GenerationEngine(engine(runtime, context).info, runtime, _Numbering())


def fetch(spec, home, *, refresh=False):
    return home


def load(spec, home):
    if (home / "refuse-to-load").exists() or (home / f"refuse-{spec.parsed_source.name}").exists():
        raise BackendError("told not to load")
    with suppress(FileNotFoundError):
        (home / "refuse-once").unlink()
        raise BackendError("told not to load, once")
    while (home / "hold-loading").exists():
        time.sleep(0.05)
    context = spec.context or 4096
    runtime = ScriptedRuntime(spec.cache_tokens or 4 * context, spec.max_running or 8, 512)
    report = home / f"threads-{spec.parsed_source.name}"
    runtime.use_threads = lambda count: report.write_text(str(count))
    if spec.parsed_source.name.startswith("see"):
        runtime.tower = ScriptedTower()
    return engine(runtime, context)


def config(server="", model=""):
    # Lookup would hurry the replies that tests need to be slow.
    model += "" if "lookup" in model else "\nlookup = false"
    return f'[server]\n{server}\n[models.script]\nsource = "a/b"\nbackend = "scripted"\n{model}\n'
