"""The modules that sentence-transformers runs around a model, as its files describe them."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from backends.base import InputFormat, Pooling
from backends.errors import LoadError
from backends.system.files import read_json

_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "last",
}
_POOLING_NAMES: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Module(NamedTuple):
    kind: str
    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        return dict(read_json(self.folder / "config.json", {}))

    @property
    def activation(self) -> str:
        return str(self.config.get("activation_function", "Tanh")).rsplit(".", 1)[-1]


class Modules:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        listed = read_json(folder / "modules.json", [])
        for path in (Path(each["path"]) for each in listed):
            if path.is_absolute() or ".." in path.parts:
                raise self._refusal("has a module outside its folder")
        self.all = [Module(each["type"].rsplit(".")[-1], folder / each["path"]) for each in listed]
        self.settings: dict[str, Any] = read_json(folder / "config_sentence_transformers.json", {})
        self.transformer: dict[str, Any] = read_json(folder / "sentence_bert_config.json", {})

    def find(self, kind: str) -> Module | None:
        return next((module for module in self.all if module.kind == kind), None)

    @property
    def normalize(self) -> bool:
        return not self.all or self.all[-1].kind == "Normalize"

    @property
    def after_pooling(self) -> list[Module]:
        """Without a last Normalize, which has to follow a cut to fewer dimensions."""
        modules = self.all[2:-1] if self.normalize else self.all[2:]
        return [module for module in modules if module.kind != "Dropout"]

    @property
    def dimensions(self) -> int | None:
        """Of its vectors, if a Dense module decides that."""
        sizes = [module.config["out_features"] for module in self.all if module.kind == "Dense"]
        return sizes[-1] if sizes else None

    @cached_property
    def pooling(self) -> Pooling | None:
        """None if no module pools. This is also where modules that we lack are refused."""
        served = [("Transformer",), ("Pooling", "LogitScore"), *[_AFTER_POOLING] * len(self.all)]
        for module, kinds in zip(self.all, served, strict=False):
            if module.kind not in kinds:
                raise self._refusal(f"has a {module.kind} module")
            if module.kind == "Dense" and module.activation not in ACTIVATIONS:
                raise self._refusal(f"has a Dense module with {module.activation}")
        if not (pooler := self.find("Pooling")):
            return None
        flags = [key for key, on in pooler.config.items() if key.startswith("pooling_mode_") and on]
        mode = str(pooler.config.get("pooling_mode") or "+".join(flags))
        if pooling := _POOLING_NAMES.get(mode) or _POOLING_FLAGS.get(mode):
            return pooling
        raise LoadError(f"{self._folder} pools by {mode}; only mean, cls and last token are served")

    def input_format(self, template: str | None, reranks: bool) -> InputFormat:
        prompts = {name: text or "" for name, text in self.settings.get("prompts", {}).items()}
        pooler = self.find("Pooling")
        leaves_out = pooler and not pooler.config.get("include_prompt", True)
        message = self.transformer.get("modality_config", {}).get("message")
        if not self.all and reranks and template and "query" in template and "document" in template:
            message = {"format": "structured" if "content[0]" in template else "flat"}
        return InputFormat(
            prompts=prompts,
            default_prompt=prompts.get(self.settings.get("default_prompt_name") or "", ""),
            pools_prompt=not leaves_out or bool(message) or self.pooling == "last",
            lowercase=bool(self.transformer.get("do_lower_case")),
            template=template if message else None,
            template_variables=(self.transformer.get("processing_kwargs") or {}).get(
                "chat_template", {}
            ),
            has_parts=bool(message) and message.get("format") == "structured",
        )

    def _refusal(self, what: str) -> LoadError:
        return LoadError(f"{self._folder} {what}, which cannot be served")
