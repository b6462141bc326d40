"""Whether llama.cpp's converter takes a checkpoint, judged by its config and without torch."""

import ast
import re
from functools import cache

from backends.artifacts.checkpoint import Checkpoint
from backends.errors import LoadError
from backends.llamacpp.convert.architectures import UnsupportedError, check_graph
from backends.llamacpp.convert.official.package import source_tree
from backends.system.extras import INSTALL_COMMAND, missing

_QUANT_METHODS = ("bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")
# The converter's modules for diffusion models, and for T5, which stays on torch.
_UNSERVED = ("dream", "llada", "t5")
# libllama runs other encoders' classifiers with a layer missing, or the wrong activation.
_ENCODER_RERANKERS = ("roberta", "xlm-roberta", "modernbert")
_TASK = re.compile(r"(Text)?(Model|ForMaskedLM|ForSequenceClassification|ForCausalLM)$")


def lacking(names: list[str], reason: str = "") -> LoadError:
    return LoadError(
        f"{reason}llama.cpp's converter needs {' and '.join(names)}: {INSTALL_COMMAND}. "
        "Or serve a GGUF repo of the model (owner/name-GGUF:Q4_K_M)"
    )


def architecture_for(checkpoint: Checkpoint, reason: str) -> str:
    """A name that the converter knows it by. `reason` is why ours does not take it."""
    _check_task(checkpoint)
    check_graph(checkpoint.config)
    quantization = checkpoint.config.get("quantization_config") or {}
    method = quantization.get("quant_method")
    if quantization and method not in _QUANT_METHODS:
        raise UnsupportedError(f"weights that are already quantised with {method or quantization}")
    has_pieces = any(checkpoint.folder.glob("*.model"))
    if names := missing("torch", "transformers", *["sentencepiece"] * has_pieces):
        raise lacking(names, f"the built-in converter does not take {reason}, and ")
    candidates = _candidates(checkpoint)
    for name in candidates:
        if _modules().get(name) not in (None, *_UNSERVED):
            return name
    raise UnsupportedError(f"the architecture {candidates[0]}")


def _check_task(checkpoint: Checkpoint) -> None:
    config, name = checkpoint.config, _names(checkpoint)[0]
    is_served = checkpoint.is_causal_reranker or (
        checkpoint.is_reranker
        and config.get("model_type") in _ENCODER_RERANKERS
        and not checkpoint.second_segment
    )
    if config.get("is_encoder_decoder") or ("Classification" in name and not is_served):
        raise UnsupportedError(f"a {name}")


def _names(checkpoint: Checkpoint) -> list[str]:
    config = checkpoint.config
    return config.get("architectures") or [str(config.get("model_type"))]


def _candidates(checkpoint: Checkpoint) -> list[str]:
    """The converter knows most embedders only by the name of the model that they are made from."""
    name = _names(checkpoint)[0]
    if not checkpoint.pooling:
        inner = (checkpoint.config.get("text_config") or {}).get("architectures") or []
        return [name, *inner]
    base = _TASK.sub("", name)
    if base == "Gemma3":
        # Its Gemma3TextModel is EmbeddingGemma, which always attends both ways.
        return ["Gemma3TextModel" if checkpoint.is_bidirectional else "Gemma3ForCausalLM"]
    return [name, f"{base}ForCausalLM", f"{base}Model"]


@cache
def _modules() -> dict[str, str]:
    """The converter's module for each architecture. Importing the table would import torch."""
    tree = ast.parse((source_tree() / "conversion" / "__init__.py").read_bytes())
    [table] = (
        node.value
        for node in tree.body
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == "TEXT_MODEL_MAP"
    )
    return dict(ast.literal_eval(table or "{}"))
