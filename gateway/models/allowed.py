"""Which settings a model may be given over HTTP.

An admin's key must not amount to a shell on the server. So nothing here runs a repository's code,
names a secret, calls another address, or reads a file outside `model_dir`. A setting that is not
listed can be given only in the settings file.
"""

import difflib
import json
import re
from typing import Any

from pydantic import ValidationError

from backends.artifacts.sources import Source
from gateway.errors import GatewayError, from_validation, quoted
from gateway.settings import ModelSettings, ServerSettings

OVER_HTTP = frozenset({
    "source", "backend", "quantize", "draft_model", "draft_tokens", "lookup", "pooling",
    "context", "cache_tokens", "max_running", "batch_tokens", "threads", "step_timeout",
    "gpu_layers", "split_mode", "tensor_split", "main_gpu", "flash_attention", "kv_cache",
    "device", "dtype", "memory_fraction", "fast_path", "peft_adapters",
    "replicas", "routing", "gpus",
    "aliases", "preload", "idle_timeout", "max_queue", "fallbacks", "defaults", "prices",
    "tool_format", "describe_schema", "thinking_budget", "keep_answer_room", "loop_guard",
    "overflow", "anchor_tokens", "token_arrays",
    "max_context", "cpu_experts", "host_memory", "gpu_memory", "checkpoint_memory",
})  # fmt: skip
MAX_CHARACTERS = 16_384
_LONGEST_NAME = 256


def settings_from(fields: dict[str, Any], server: ServerSettings) -> ModelSettings:
    """Stored settings come through here too, so writing to the database gives no more power."""
    _check_fields(fields)
    try:
        # Ten added models should not all be loaded at the next start.
        model = ModelSettings.model_validate({"preload": False} | fields)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise from_validation({**problem, "loc": problem["loc"] or ["settings"]}) from None
    for name in ("quantize", "backend", "device"):
        if not re.fullmatch(r"[\w:-]+", getattr(model, name) or "none", re.ASCII):
            raise GatewayError(f"`{name}`: it should be a single word.", param=name)
    for alias in model.aliases:
        check_name(alias, "aliases")
    model.source = _located(model.source, "source", server)
    model.draft_model = model.draft_model and _located(model.draft_model, "draft_model", server)
    if model.backend == "auto":
        model.backend = server.backend or "auto"
    return model


def check_name(name: str, param: str) -> None:
    """Clients take . and .. out of a URL's path, and could then never remove the model."""
    is_plain = name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME
    if not is_plain or {"", ".", ".."} & set(name.split("/")):
        rule = f"have 1 to {_LONGEST_NAME} printable characters, and not look like a file's path"
        raise GatewayError(f"`{param}`: the name {quoted(name)} should {rule}.", param=param)


def _check_fields(fields: dict[str, Any]) -> None:
    for name in fields:
        if name in OVER_HTTP:
            continue
        close = difflib.get_close_matches(name[:100].lower(), OVER_HTTP, n=1)
        if name in ModelSettings.model_fields or not close:
            problem = "cannot be set over HTTP. Put the model in the settings file, and reload"
        else:
            problem = f"is unknown. Did you mean `{close[0]}`? Others go in the settings file"
        message = f"The setting {quoted(name)} {problem}."
        raise GatewayError(message, param=name[:100], code="unsupported_parameter")
    if str(fields.get("backend")).strip().lower() == "openai":
        message = "An upstream cannot be added over HTTP. Put it in the settings file, and reload."
        raise GatewayError(message, param="backend", code="unsupported_parameter")
    if len(json.dumps(fields)) > MAX_CHARACTERS:
        raise GatewayError(f"A model's settings may take at most {MAX_CHARACTERS:,} characters.")


def _located(text: str, param: str, server: ServerSettings) -> str:
    """A hub repository, or a path in `model_dir`. The error tells nothing of any other path."""
    source = Source.parse(text)
    try:
        if folder := server.model_dir and server.model_dir.resolve():
            path = (folder / source.location).resolve()
            if path.is_relative_to(folder) and path.exists():
                return str(path) + (f":{source.quant}" if source.quant else "")
        if not source.is_local:
            return text.strip()
    except (OSError, RuntimeError, ValueError):
        pass
    choices = "a hub repository (owner/name or owner/name:QUANT)"
    files = "a path in `model_dir`" if server.model_dir else "a path, once `model_dir` is set"
    raise GatewayError(f"`{param}`: {quoted(text)} should be {choices}, or {files}.", param=param)
