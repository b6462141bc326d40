"""The per-request seam: what the gateway asks of a backend and what it hears back."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from backends.audio import Heard, Recording, Speak, Transcribe
from backends.errors import Fault

Task = Literal["generate", "embed", "rerank", "transcribe", "translate", "speak"]
FinishReason = Literal["stop", "length"]
ThoughtCut = Literal["budget", "token_limit", "loop"]
Pooling = Literal["mean", "cls", "last"]
CacheTier = Literal["live", "memory", "disk"]
Detail = Literal["low", "high"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose each token. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class InputFormat:
    """What an embedder or a reranker was trained to read around a caller's text."""

    # By name, such as "query" or "document".
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # False for a model that leaves its prompt's tokens out of the pooling.
    pools_prompt: bool = True
    lowercase: bool = False
    # A chat template for the roles system (the prompt), and user, or query and document.
    template: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    # Whether the template takes a message's content as a list of typed parts.
    has_parts: bool = False


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What the gateway must know of a tokenizer to build prompts without loading it."""

    size: int
    # No text has fewer tokens than its length over this, which refuses huge prompts unread.
    longest_token: int
    # Spellings that steer the model, and so must be escaped in users' text.
    control_tokens: list[str] = field(default_factory=list)
    # bos_token, eos_token and so on: the variables that chat templates use.
    named_tokens: dict[str, str] = field(default_factory=dict)
    # The fill-in-the-middle markers for prefix, suffix and middle.
    fill_in: tuple[str, str, str] | None = None
    # Text that a chat must open with even where its template leaves it out.
    chat_opening: str = ""
    # For a reranker: the tokens before a query, between it and a document, and after that.
    pair_frame: tuple[list[int], list[int], list[int]] | None = None
    # Added to the ids of a document and what follows it, for a model that has token types.
    second_segment: int = 0
    # Added tokens such as <think> and <table>, which show in replies as control tokens do not.
    # `backends.escaping` must be able to break these too.
    tags: list[str] = field(default_factory=list)
    input_format: InputFormat = field(default_factory=InputFormat)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    # Outermost first, as torch gives it.
    shape: tuple[int, ...]
    dtype: str
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    """How a model was fitted to the machine's memory."""

    context: int
    cache_tokens: int
    max_running: int
    # For each GPU. The output counts as a layer.
    gpu_layers: tuple[int, ...]
    # How many layers keep their experts in main memory.
    cpu_experts: int
    # Estimates, with the cache full. A GPU that shares main memory counts in `host_bytes`.
    host_bytes: int
    gpu_bytes: tuple[int, ...]
    # What was chosen and why, in lines for people.
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ModelInfo:
    # What it is mainly for. Requests are checked against `capabilities`.
    task: Task
    backend: str
    architecture: str
    parameters: int
    size_bytes: int
    quantization: str
    device: str
    context: int
    max_running: int
    vocabulary: Vocabulary
    chat_template: str | None = None
    # The model's generation config, under the field names of Sampling.
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)
    dimensions: int | None = None
    cache_bytes_per_token: int | None = None
    # A backend gives what its process's resident set lacks: device memory, and pages that are
    # not yet touched. The worker adds the rest.
    memory_bytes: int = 0
    tensors: list[TensorInfo] = field(default_factory=list, repr=False)
    # For an engine that takes more than one kind of request.
    other_tasks: frozenset[Task] = frozenset()
    # For chats that have tools, if the model has a second template for those.
    tool_template: str | None = None
    # The part of `memory_bytes` that is a GPU's own memory.
    gpu_bytes: int = 0
    # With one, the worker takes the figure for main memory from it.
    plan: Plan | None = None
    # Whether it takes images.
    sees: bool = False
    # If it was trained to, and still does not: why, as a clause that names the cure.
    why_blind: str = ""
    # Of a model that speaks. The first is its usual one.
    voices: tuple[str, ...] = ()
    # A sentence for the banner, if it runs more slowly here than it could.
    speed_note: str = ""

    @property
    def capabilities(self) -> frozenset[Task]:
        return self.other_tasks | {self.task}


@dataclass(frozen=True, slots=True)
class Adapter:
    """As a request: load this and keep it at hand, or say what is wrong with it.

    A Generate that names it loads it too, so a worker that has restarted needs no reminder.
    """

    # New at each loading, so that nothing cached under an earlier one is used.
    key: str
    # `path` is taken from `folder`, and may not leave it.
    folder: str
    path: str
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class DropAdapter:
    """No job may still be using it."""

    key: str


@dataclass(frozen=True, slots=True)
class ShareCores:
    threads: int


@dataclass(frozen=True, slots=True)
class Grammar:
    """As a request: compile this and keep it at hand, or say what is wrong with it."""

    # In llguidance's JSON form.
    source: str
    # Control tokens that it may match by their spelling.
    markers: tuple[str, ...] = ()
    scope: str = ""
    # Then every process of the model compiles it, and again after a restart.
    is_warm_up: bool = False
    owner: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Thinking:
    """When the engine should close a reply's thought, so that the model goes on to answer."""

    # What a reply that thinks starts with. Empty if the prompt has opened the thought.
    opener: str
    # Any of these ends the thought. The first is its closer.
    ends: tuple[str, ...]
    # What the engine writes: the closer, and what stands around it. Read as in `Tokenize`.
    closing: str
    # The most tokens after the opener.
    budget: int | None = None
    keep_answer_room: bool = False
    loop_guard: bool = False


@dataclass(frozen=True, slots=True)
class Image:
    """A picture's file as its sender gave it. The worker decodes it only when it has to."""

    data: bytes = field(repr=False, compare=False)
    # Of `data`.
    digest: bytes
    # "low" is the fewest tokens that the model reads a picture in.
    detail: Detail = "high"

    @classmethod
    def of(cls, data: bytes, detail: Detail = "high") -> "Image":
        return cls(data, hashlib.sha256(data).digest(), detail)


@dataclass(frozen=True, slots=True)
class Generate:
    """`n` continuations of each prompt. Choice `p * n + i` is sample `i` of prompt `p`."""

    prompts: list[list[int]]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    # None for no logprobs, else how many alternatives to give beside each token.
    logprobs: int | None = None
    score_prompt: bool = False
    # The reply is a text of its own, so a space that the tokenizer puts before any text goes.
    starts_text: bool = False
    # False lets the backend report seldom, which saves waking the gateway at every step.
    stream: bool = True
    # The source of a Grammar with these markers. Markers show in the text, with or without one.
    grammar: str | None = None
    markers: tuple[str, ...] = ()
    # Owners take turns. What is cached for one scope is never used for another.
    owner: str = ""
    scope: str = ""
    adapter: Adapter | None = None
    # If set, a full context keeps this many tokens at its start, and slides the rest.
    anchor: int | None = None
    # Tokens that the reply is expected to have, more or less.
    prediction: list[int] = field(default_factory=list)
    # The worker puts the compiled grammar here before its engine sees the request.
    compiled: Any = field(default=None, repr=False)
    # Gives way to all work that is not.
    background: bool = False
    # The text goes on to the end of the token that completes a stop.
    keep_stop: bool = False
    # Whether a seeded or greedy request follows the draws that it made before: see engine/seeds.py.
    remember_draws: bool = True
    thinking: Thinking | None = None
    # Those whose tokens are in the prompts: see `TokenizeImage`.
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Ask:
    """How likely is `token` after the token at offset `after` of a stretch?"""

    after: int
    token: int
    # Counts every token whose text starts with this one's, as `",` does with a closing quote.
    or_longer: bool = False
    # The runs of tokens that it is a part of, if they are among a Score's `rivals`.
    paths: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Stretch:
    """Tokens that go on from an earlier stretch, or from nothing if `parent` is -1."""

    parent: int
    tokens: list[int]
    asks: list[Ask]


@dataclass(frozen=True, slots=True)
class Score:
    """Reads trees of tokens, and gives a logprob for each ask, in order."""

    stretches: list[Stretch]
    owner: str = ""
    scope: str = ""
    adapter: Adapter | None = None
    images: list[Image] = field(default_factory=list)
    # Ranges of paths that compete. An engine may leave a path unread once it is less likely than
    # `cutoff` times the best of its range. The logprob of an ask that was not reached is NaN.
    rivals: list[tuple[int, int]] = field(default_factory=list)
    cutoff: float = 0.0

    @property
    def inputs(self) -> list[list[int]]:
        return [stretch.tokens for stretch in self.stretches]


@dataclass(frozen=True, slots=True)
class Embed:
    inputs: list[list[int]]
    dimensions: int | None = None
    owner: str = ""
    background: bool = False


@dataclass(frozen=True, slots=True)
class Tokenize:
    """Control tokens in `texts` are read as such, unless `backends.escaping` broke them."""

    texts: list[str]
    add_special: bool
    # Longer results lose the end of their text, and keep their closing special tokens.
    truncate: int | None = None
    owner: str = ""


@dataclass(frozen=True, slots=True)
class TokenizeImage:
    """Asks for the tokens that stand for an image in a prompt, or for what is wrong with it.

    They are the model's own markers, around negative ids that are made from the image's digest.
    So whatever compares prompts also tells images apart. A prompt must have all of them or none.
    """

    image: Image
    scope: str = ""
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Detokenize:
    inputs: list[list[int]]
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Inspect:
    """Asks for the engine's Load."""


Request = (
    Generate
    | Score
    | Embed
    | Recording
    | Transcribe
    | Speak
    | Tokenize
    | TokenizeImage
    | Detokenize
    | Grammar
    | Inspect
    | Adapter
    | DropAdapter
    | ShareCores
)


@dataclass(frozen=True, slots=True)
class Load:
    # Jobs that the model is working on; the rest wait.
    active: int = 0
    # In tokens. A prefix that sequences share counts once, and as running if any of them is.
    cache_capacity: int = 0
    cache_running: int = 0
    cache_parked: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    kept_drafts: int = 0


@dataclass(frozen=True, slots=True)
class Candidate:
    piece: bytes
    logprob: float
    token: int = -1


@dataclass(frozen=True, slots=True)
class TokenScore:
    piece: bytes
    # None for a prompt's first token, which nothing predicts.
    logprob: float | None
    top: list[Candidate]
    # False for a token that adds nothing to the text, such as the one that ends a turn.
    shown: bool = True
    token: int = -1


@dataclass(slots=True)
class Delta:
    """What one choice gained. `prompt_scores` comes once, before any text."""

    index: int
    text: str = ""
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    # How many tokens the choice has written since its last delta.
    tokens: int = 0
    # The stop string that ended it, if one did.
    stop: str | None = None
    # Comes with `finish_reason`: why the engine closed the thought, if it did.
    thought_cut: ThoughtCut | None = None


@dataclass(slots=True)
class Usage:
    """Running totals, so that a request which is cut short still has its count."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    # Slid out of the context.
    dropped_tokens: int = 0
    # Tokens of the prediction that the reply has, and that it lacks.
    accepted_tokens: int = 0
    rejected_tokens: int = 0
    # The forward passes that it had tokens in.
    passes: int = 0
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0
    # The slowest tier that `cached_tokens` came from, if there are any.
    cache_tier: CacheTier = "live"
    # What has been transcribed, rounded up, and what has been spoken.
    audio_seconds: int = 0
    characters: int = 0


@dataclass(slots=True)
class Event:
    """News of one job. Each job has exactly one event with `done`, its last."""

    job: int
    done: bool = False
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    deltas: list[Delta] = field(default_factory=list)
    # Little-endian float32, one per input.
    vectors: list[bytes] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    load: Load | None = None
    # The error is that its worker died, so another could still do the job.
    lost: bool = False
    # Whose fault the error is.
    fault: Fault = "backend"
    heard: Heard | None = None
    # The next part of a sound file.
    sound: bytes = b""

    @property
    def has_output(self) -> bool:
        """Whether it has a part of a reply that comes in parts."""
        return bool(self.deltas or self.heard or self.sound)


class Listener(Protocol):
    def __call__(self, event: Event, /) -> None: ...


class Backend(Protocol):
    """One served model, as the gateway's event loop sees it."""

    restarts: int
    # Called with what the model is after a restart, since its files or its memory may have changed.
    on_restart: Callable[[ModelInfo], None]

    @property
    def state(self) -> str:
        """One word for the health check; "ready" means that requests are answered."""

    async def fetch(self) -> int:
        """Bring the model's files onto this machine and return their size, or raise LoadError."""

    async def start(self) -> ModelInfo:
        """Load and warm the model, or raise LoadError."""

    async def submit(self, request: Request, listener: Listener) -> int:
        """Start a job and return its number, or raise UnavailableError."""

    def cancel(self, job: int) -> None:
        """Stop a job early. Its listener still gets a last event, with the usage."""

    async def close(self) -> None: ...
