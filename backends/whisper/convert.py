"""A program that writes a Whisper checkpoint in CTranslate2's format, as one zip file.

CTranslate2's own converter would need torch and transformers, only to read the weights.
"""

import shutil
import sys
import zipfile
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from backends.artifacts.checkpoint import Checkpoint
from backends.system.files import read_json
from backends.system.logs import explain

_COPIED = ("tokenizer.json", "preprocessor_config.json")


class _Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        files = map(load_file, checkpoint.weight_files)
        self._arrays = {name.removeprefix("model."): a for f in files for name, a in f.items()}

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        """Each is read once, so the checkpoint's memory goes as the conversion's grows."""
        return self._arrays.pop(name).astype(np.float32, copy=False)

    def get(self, name: str, default: NDArray[np.float32]) -> NDArray[np.float32]:
        return self[name] if name in self._arrays else default

    def fill_linear(self, spec: Any, *names: str) -> None:
        """Several layers are joined into one. Whisper's keys have no bias."""
        weights = {name: self[f"{name}.weight"] for name in names}
        biases = [self.get(f"{n}.bias", np.zeros(len(w), np.float32)) for n, w in weights.items()]
        spec.weight, spec.bias = np.concatenate([*weights.values()]), np.concatenate(biases)

    def fill_norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self[f"{name}.weight"], self[f"{name}.bias"]

    def fill_attention(self, spec: Any, name: str, *groups: str) -> None:
        """Each of `groups` has the letters of the projections that CTranslate2 takes as one."""
        for linear, letters in zip(spec.linear[:-1], groups, strict=True):
            self.fill_linear(linear, *(f"{name}.{letter}_proj" for letter in letters))
        self.fill_linear(spec.linear[-1], f"{name}.out_proj")
        self.fill_norm(spec.layer_norm, f"{name}_layer_norm")

    def fill_stack(self, spec: Any, stack: str) -> None:
        spec.position_encodings.encodings = self[f"{stack}.embed_positions.weight"]
        self.fill_norm(spec.layer_norm, f"{stack}.layer_norm")
        for number, layer in enumerate(spec.layer):
            name = f"{stack}.layers.{number}"
            self.fill_attention(layer.self_attention, f"{name}.self_attn", "qkv")
            if stack == "decoder":
                self.fill_attention(layer.attention, f"{name}.encoder_attn", "q", "kv")
            self.fill_linear(layer.ffn.linear_0, f"{name}.fc1")
            self.fill_linear(layer.ffn.linear_1, f"{name}.fc2")
            self.fill_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


def _spec(checkpoint: Checkpoint) -> Any:
    from ctranslate2.specs import WhisperSpec

    config, weights = checkpoint.config, _Weights(checkpoint)
    sizes = product(("encoder", "decoder"), ("layers", "attention_heads"))
    spec = WhisperSpec(*(config[f"{stack}_{size}"] for stack, size in sizes))
    weights.fill_linear(spec.encoder.conv1, "encoder.conv1")
    weights.fill_linear(spec.encoder.conv2, "encoder.conv2")
    weights.fill_stack(spec.encoder, "encoder")
    weights.fill_stack(spec.decoder, "decoder")
    spec.decoder.embeddings.weight = embeddings = weights["decoder.embed_tokens.weight"]
    spec.decoder.projection.weight = weights.get("proj_out.weight", embeddings)
    spec.register_vocabulary(tokens := _vocabulary(checkpoint))
    _configure(spec.config, checkpoint, tokens)
    return spec


def _vocabulary(checkpoint: Checkpoint) -> list[str]:
    tokenizer, size = checkpoint.tokenizer, checkpoint.config["vocab_size"]
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)[:size]
    # Older tokenizers leave the timestamps out.
    return tokens + [f"<|{step / 50:.2f}|>" for step in range(size - len(tokens))]


def _configure(config: Any, checkpoint: Checkpoint, tokens: list[str]) -> None:
    given = checkpoint.config | read_json(checkpoint.folder / "generation_config.json", {})
    config.suppress_ids = given.get("suppress_tokens") or []
    config.suppress_ids_begin = given.get("begin_suppress_tokens") or []
    first, end = tokens.index("<|startoftranscript|>") + 1, tokens.index("<|translate|>")
    config.lang_ids = list(range(first, end))
    # Where a model does not say which heads follow the sound, Whisper takes the upper layers'.
    layers, heads = given["decoder_layers"], given["decoder_attention_heads"]
    upper = list(product(range(layers // 2, layers), range(heads)))
    config.alignment_heads = given.get("alignment_heads") or upper


def convert(folder: Path, target: Path, weight_type: str) -> None:
    spec = _spec(Checkpoint(folder))
    spec.validate()
    spec.optimize(weight_type)
    with TemporaryDirectory() as scratch, zipfile.ZipFile(target, "w") as archive:
        spec.save(scratch)
        for name in (name for name in _COPIED if (folder / name).exists()):
            shutil.copy(folder / name, scratch)
        for path in Path(scratch).iterdir():
            archive.write(path, path.name)


if __name__ == "__main__":
    # CTranslate2 would import it if it could, which takes longer than the conversion.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    except Exception as error:
        sys.exit(explain(error))
