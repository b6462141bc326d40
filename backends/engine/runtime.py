"""The per-step seam: all that differs from one way of running a model to another."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from backends.base import Adapter, Detail, Event, Load, ModelInfo, Vocabulary
from backends.engine.draws import Draw, Drawn
from backends.engine.sampler import Floats
from backends.errors import BackendError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# A piece of a cache, outside it. Nobody writes to it once it is made.
Saved = NDArray[np.uint8]


class CacheFullError(Exception):
    """The chunks do not fit in the cache. Nothing has changed."""


class OutOfMemoryError(BackendError):
    """The pass needs more working memory than the device has. Nothing has changed."""


@dataclass(frozen=True, slots=True)
class Tile:
    """A part of an image that the model reads as one run of embeddings."""

    tokens: int
    # How far it moves the positions of what follows. With M-RoPE that is less than `tokens`.
    positions: int
    # False if its tokens attend to each other both ways. Then it is a whole chunk by itself.
    is_causal: bool = True
    # Anything small that the runtime wants back, such as its rows and columns.
    grid: Any = None


@dataclass(frozen=True, slots=True)
class PlacedTile:
    # Of its first token in the slot, which may be before the chunk's.
    start: int
    tile: Tile
    # As `Tower.encode` gave them, for the whole tile.
    embeddings: Any


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens that continue `slot` from position `start`. Its last `rows` get logits."""

    slot: int
    start: int
    tokens: Sequence[int]
    rows: int
    adapter: str = ""
    # They stand for its negative tokens.
    tiles: Sequence[PlacedTile] = ()
    # Tokens less positions, over the tiles that end at or before `start`.
    lag: int = 0


class Runtime(Protocol):
    """A causal model and a cache that holds sequences in slots numbered from 0."""

    slots: int
    # The tokens that all slots together can hold.
    capacity: int
    # How many sequences may generate at once: at least two fewer than `slots`.
    max_running: int
    # The most tokens, and the most rows of logits, that one forward pass takes.
    batch_tokens: int
    batch_rows: int
    # Whether the tokens of the last pass can always be truncated away, as speculation needs.
    rewinds: bool

    def forward(self, chunks: Sequence[Chunk]) -> Any:
        """The wanted rows in order, valid until the next call. May raise either error above.

        The result can be indexed with a list of rows.
        """

    def draw(self, logits: Any, draws: Sequence[Draw], /) -> list[Drawn | None]:
        """One result for each row. `draw_on_host` does it for a numpy array."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Make the empty slot `target` share the first `length` tokens of `source`."""

    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens; 0 empties the slot."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a fork or truncation at `length` would continue correctly."""


@runtime_checkable
class Adapts(Protocol):
    """A Runtime that takes LoRA adapters. A chunk names one by its key."""

    # False if all the chunks of a pass must have the same one.
    mixes_adapters: bool

    def load_adapter(self, adapter: Adapter) -> None:
        """Or raise LoadError, and change nothing."""

    def drop_adapter(self, key: str) -> None: ...


@runtime_checkable
class Shifts(Protocol):
    """A Runtime that can move cached tokens, which otherwise have to be computed again."""

    can_shift: bool

    def shift(self, slot: int, start: int, count: int) -> None:
        """Drop `count` tokens from `start`, and move those after them down.

        No other slot shares the tokens that move.
        """


@runtime_checkable
class Resumes(Protocol):
    """A Runtime that can keep what its cache forgets: a recurrent state, or a sliding window."""

    # False for a model that forgets nothing.
    needs_checkpoints: bool
    # The most that the engine may hold in checkpoints.
    checkpoint_bytes: int

    def checkpoint(self, slot: int) -> Saved:
        """What it takes to come back to the slot's present length."""

    def resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        """Like `fork`, to the length at which `source`, or a slot that it came from, was saved.

        If `target` is `source`, like `truncate`. After any error, such as CacheFullError,
        `target` is empty.
        """


@runtime_checkable
class Saves(Protocol):
    """A Runtime whose cached tokens can be taken out and put back, even in another process."""

    # Equal for two runtimes of one model if they can read each other's. Empty if it cannot save.
    cache_format: str

    def save_tokens(self, slot: int, start: int, end: int) -> Saved:
        """The keys and values of those tokens, without what a checkpoint holds."""

    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        """Add tokens to a slot that holds `start` of them. `saved` may have more on either side.

        After CacheFullError or BackendError, nothing has changed. A runtime that needs
        checkpoints must `resume` the slot before it goes on.
        """


class Tower(Protocol):
    """Turns pictures, which are RGB, into embeddings. Both calls may raise BackendError."""

    def lay_out(self, picture: "Picture", detail: Detail) -> list[int | Tile]:
        """Its tiles, among the tokens that mark them. Called from several threads at once."""

    def encode(
        self, picture: "Picture", detail: Detail, pause: Callable[[], None]
    ) -> Iterable[Any]:
        """For each tile, an array or a tensor with a row for each token.

        It has a thread of its own. It prepares the pixels, and then calls `pause` before each
        layer or so. From then on the runtime runs only during a pause, and other images are
        encoded only after it has yielded a tile. What `pause` raises must be let through.
        """


@runtime_checkable
class Sees(Protocol):
    """A Runtime whose chunks may have tiles. No fork or truncation ends inside one."""

    tower: Tower | None


@runtime_checkable
class Threaded(Protocol):
    """A Runtime or an Encoder that can give cores up to other models."""

    def use_threads(self, count: int) -> None: ...


class Encoder(Protocol):
    """A model that pools each input to one vector."""

    # What one pass should hold for speed. A single longer input is still accepted.
    batch_tokens: int
    batch_inputs: int

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats: ...


class Tokenizer(Protocol):
    """Called from several threads at once."""

    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    # Tokens that never appear in a reply's text.
    hidden_tokens: frozenset[int]
    # True if encoding puts a space before the text, as SentencePiece does.
    adds_space: bool

    def encode(self, text: str, add_special: bool) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def piece(self, token: int) -> bytes:
        """The token's raw bytes, which may be part of a character."""


class Engine(Protocol):
    """A loaded model that a worker process drives one step at a time."""

    info: ModelInfo
    # Its Runtime or its Encoder.
    runtime: Any

    @property
    def tokenizer(self) -> Any:
        """Its Tokenizer, or None for a model that does not take its input as tokens."""

    @property
    def busy(self) -> bool: ...

    def add(self, job: int, request: Any, arrived: float) -> None:
        """Queue a request that the model is capable of. `arrived` is monotonic time."""

    def cancel(self, job: int) -> list[Event]:
        """The job's last event, or nothing if it has already ended."""

    def step(self) -> list[Event]: ...

    def load(self) -> Load: ...
