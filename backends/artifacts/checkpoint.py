"""The JSON files that transformers and sentence-transformers save beside the weights."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from backends.artifacts.modules import Modules
from backends.base import InputFormat, Pooling
from backends.errors import LoadError
from backends.system.files import read_json, read_text

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# A model with one of these changes its logits after the output layer.
_LOGIT_SCALES = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier")


@dataclass(frozen=True, slots=True)
class Conventions:
    """How a model's authors meant it to be run, beyond its weights and its vocabulary."""

    named_tokens: dict[str, str] = field(default_factory=dict)
    end_tokens: list[int] = field(default_factory=list)
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)
    normalize: bool = True
    max_input_tokens: int | None = None
    # For a reranker: see Vocabulary, and whether its scores go through the logistic function.
    second_segment: int = 0
    squash: bool = True
    # Whether what is pooled becomes a score, and not a vector.
    reranks: bool = False
    input_format: InputFormat = field(default_factory=InputFormat)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        index = read_json(self.folder / "model.safetensors.index.json", {})
        names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        files = [self.folder / Path(name).name for name in names]
        if missing := [file for file in files if not file.exists()]:
            raise LoadError(f"{missing[0]} is missing; fetch the model again")
        return files

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        path = self.folder / "tokenizer.json"
        if not path.exists():
            raise LoadError(
                f"{path} is missing; write it with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        return dict(read_json(path))

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        older = read_json(self.folder / "special_tokens_map.json", {})
        return {**older, **read_json(self.folder / "tokenizer_config.json", {})}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. As in transformers, a file of its own wins over the tokenizer's config."""
        processor = read_json(self.folder / "chat_template.json", {})
        found = _by_name(processor) | _by_name(self.tokenizer_config)
        if (path := self.folder / "chat_template.jinja").exists():
            found["default"] = read_text(path)
        others = sorted(self.folder.glob("additional_chat_templates/*.jinja"))
        return found | {path.stem: read_text(path) for path in others}

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def is_reranker(self) -> bool:
        names = self.config.get("architectures") or []
        labels = len(self.config.get("id2label") or []) or self.config.get("num_labels")
        return labels == 1 and any(name.endswith("ForSequenceClassification") for name in names)

    @property
    def second_segment(self) -> int:
        has_types = self.is_reranker and self.config.get("type_vocab_size", 0) > 1
        return self.config["vocab_size"] if has_types else 0

    @property
    def is_causal_reranker(self) -> bool:
        """It scores its last token, by a classifier or by the logits of two words."""
        text = self.config.get("text_config") or self.config
        is_decoder = "num_key_value_heads" in text and "bert" not in str(text.get("model_type"))
        return bool(self.modules.find("LogitScore")) or (self.is_reranker and is_decoder)

    @property
    def is_bidirectional(self) -> bool:
        """Whether a model that is causal by its architecture has been told to look ahead."""
        looks_ahead = self.config.get("use_bidirectional_attention") is True
        return looks_ahead or self.config.get("is_causal") is False

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.folder)

    @cached_property
    def pooling(self) -> Pooling | None:
        """None unless its files say that it is an embedder, or a reranker that pools."""
        if pooling := self.modules.pooling:
            return pooling
        if self.modules.find("LogitScore"):
            text = self.config.get("text_config") or self.config
            for name in (name for name in _LOGIT_SCALES if text.get(name) not in (None, 1)):
                raise LoadError(f"a reranker with `{name}` cannot be served")
        return "last" if self.is_causal_reranker else "mean" if self.is_bidirectional else None

    @cached_property
    def conventions(self) -> Conventions:
        generation = read_json(self.folder / "generation_config.json", {})
        text = self.config.get("text_config") or {}
        ends = (text | self.config | generation).get("eos_token_id")
        is_cross_encoder = self.modules.settings.get("model_type") == "CrossEncoder"
        reranks = self.is_causal_reranker or (
            is_cross_encoder and bool(self.modules.find("Pooling"))
        )
        return Conventions(
            named_tokens=self._named_tokens(),
            end_tokens=[ends] if isinstance(ends, int) else list(ends or []),
            sampling_defaults={
                name: generation[name]
                for name in _SAMPLING_FIELDS
                if generation.get(name) is not None
            },
            normalize=self.modules.normalize,
            max_input_tokens=self._max_input_tokens(),
            second_segment=self.second_segment,
            squash=not self._activation().endswith("Identity"),
            reranks=reranks,
            input_format=self.modules.input_format(self.chat_template, reranks),
        )

    def _activation(self) -> str:
        """sentence-transformers has kept it in three places."""
        return str(
            self.modules.settings.get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
        )

    def _max_input_tokens(self) -> int | None:
        if not self.modules.all:
            return None
        config = self.modules.transformer
        length = config.get("max_seq_length") or self.tokenizer_config.get("model_max_length")
        # Tokenizers without a limit save 10**30.
        return int(length) if length and length < 2**24 else None

    def _named_tokens(self) -> dict[str, str]:
        spellings = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.tokenizer_config.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in spellings.items() if isinstance(text, str)}


def _by_name(config: dict[str, Any]) -> dict[str, str]:
    template = config.get("chat_template") or {}
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}
    return {"default": template} if isinstance(template, str) else dict(template)
