"""The JSON files that transformers and sentence-transformers save beside the weights."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from backends.base import Pooling
from backends.errors import LoadError
from backends.system.files import read_json, read_text

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "last",
}
_POOLING_NAMES: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}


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

    @cached_property
    def pooling(self) -> Pooling | None:
        """None unless this is a sentence-transformers model."""
        if extra := self._modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise LoadError(f"{self.folder} has a {min(extra)} module, which cannot be served")
        if "Pooling" not in self._modules:
            return None
        config = read_json(self.folder / self._modules["Pooling"] / "config.json")
        modes = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
        mode = str(config.get("pooling_mode") or "+".join(modes))
        if pooling := _POOLING_NAMES.get(mode) or _POOLING_FLAGS.get(mode):
            return pooling
        raise LoadError(f"{self.folder} pools by {mode}; only mean, cls and last token are served")

    @cached_property
    def conventions(self) -> Conventions:
        generation = read_json(self.folder / "generation_config.json", {})
        ends = generation.get("eos_token_id", self.config.get("eos_token_id"))
        return Conventions(
            named_tokens=self._named_tokens(),
            end_tokens=[ends] if isinstance(ends, int) else list(ends or []),
            sampling_defaults={
                name: generation[name]
                for name in _SAMPLING_FIELDS
                if generation.get(name) is not None
            },
            normalize=not self._modules or "Normalize" in self._modules,
            max_input_tokens=self._max_input_tokens(),
            second_segment=self.second_segment,
            squash=not self._activation().endswith("Identity"),
        )

    @cached_property
    def _modules(self) -> dict[str, str]:
        modules = read_json(self.folder / "modules.json", [])
        return {module["type"].rsplit(".", 1)[-1]: module["path"] for module in modules}

    def _activation(self) -> str:
        """sentence-transformers has kept it in three places."""
        return str(
            read_json(self.folder / "config_sentence_transformers.json", {}).get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
        )

    def _max_input_tokens(self) -> int | None:
        if not self._modules:
            return None
        config = read_json(self.folder / "sentence_bert_config.json", {})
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
