"""Tiny random checkpoints that see, each with its family's own processor."""

import copy
import json
from typing import NamedTuple

import torch
import transformers

from tests.support import tiny
from tests.support.torch_models import RECURRENT, WRAPPED


class Family(NamedTuple):
    # What its chat template writes for an image.
    placeholder: str
    # The tokens that its tokenizer must have, by their names there and in the config.
    tokens: dict
    pixels: dict
    processor: dict
    text: dict
    tower: dict
    config: dict


def _qwen(text, tower, patch=16):
    names = {"vision_start": "vision_start", "image": "image_pad", "vision_end": "vision_end"}
    tokens = {f"{name}_token": f"<|{word}|>" for name, word in names.items()}
    size = {"shortest_edge": 4096, "longest_edge": 2**24}
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "size": size}
    return Family("".join(tokens.values()), tokens, pixels, {}, text, tower, {})


def _pixels(kind, **settings):
    return {"image_processor_type": f"{kind}ImageProcessor", **settings}


_QWEN_TEXT, _QWEN3 = WRAPPED["qwen3_vl"]
_QWEN3 = _QWEN3 | {"depth": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_QWEN2 = {"depth": 1, "num_heads": 2, "embed_dim": 32, "hidden_size": 64}
_QWEN25 = WRAPPED["qwen3_5"][1] | {"window_size": 56, "fullatt_block_indexes": []}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MROPE = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_PARTIAL = {"rope_parameters": _MROPE | {"rope_theta": 1e4}}
_GEMMA_TEXT, _SIGLIP = WRAPPED["gemma3"]
# What an image's tokens attend to in the last layer changes no logit after them.
_GEMMA_TEXT = _GEMMA_TEXT | {"layer_types": _GEMMA_TEXT["layer_types"] * 2, "num_hidden_layers": 4}
_GEMMA4_TEXT = _GEMMA_TEXT | {
    "global_head_dim": 16,
    "vocab_size_per_layer_input": tiny.SHAPE["vocab_size"],
    "hidden_size_per_layer_input": 8,
    "use_bidirectional_attention": "vision",
}
_GEMMA4 = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 999}

FAMILIES = {
    "qwen2_vl": _qwen(_QWEN_TEXT, _QWEN2, 14),
    "qwen2_5_vl": _qwen(_QWEN_TEXT, _QWEN25, 14),
    "qwen3_vl": _qwen(_QWEN_TEXT | {"num_hidden_layers": 3}, _QWEN3),
    "qwen3_vl_moe": _qwen(_QWEN_TEXT | _EXPERTS, _QWEN3),
    "qwen3_5": _qwen(RECURRENT["qwen3_5_text"] | _PARTIAL, WRAPPED["qwen3_5"][1]),
    "qwen3_5_moe": _qwen(RECURRENT["qwen3_5_moe_text"] | _PARTIAL, WRAPPED["qwen3_5"][1]),
    "gemma3": Family(
        "<start_of_image>",
        {"boi_token": "<start_of_image>", "image_token": "<soft>", "eoi_token": "<end_of_image>"},
        _pixels("Gemma3", size={"height": 32, "width": 32}),
        {"image_seq_length": 16},
        _GEMMA_TEXT,
        _SIGLIP,
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": Family(
        "<|image|>",
        {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        | {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"},
        _pixels("Gemma4", max_soft_tokens=140),
        {},
        _GEMMA4_TEXT,
        _GEMMA4,
        {},
    ),
    "mistral3": Family(
        "[IMG]",
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        _pixels("Pixtral", size={"longest_edge": 1024}, patch_size=32),
        {"patch_size": 32, "spatial_merge_size": 2},
        WRAPPED["mistral3"][0],
        _SIGLIP | {"image_size": 1024, "patch_size": 32},
        {},
    ),
    "llava": Family(
        "<image>",
        {"image_token": "<image>"},
        _pixels("CLIP", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        {"patch_size": 8, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
        {"model_type": "llama"},
        _SIGLIP | {"num_hidden_layers": 2},
        {},
    ),
    "idefics3": Family(
        "<image>",
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>"},
        _pixels("Idefics3", size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        {"image_seq_len": 4},
        *WRAPPED["idefics3"],
        {},
    ),
}


def save(folder, name):
    """Returns the model, as transformers runs it."""
    family = copy.deepcopy(FAMILIES[name])
    tokenizer = tiny.save_tokenizer(folder, "qwen2")
    tokenizer.add_tokens(list(family.tokens.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    _update(
        folder / "tokenizer_config.json",
        {"extra_special_tokens": family.tokens, "pad_token": "<unk>"},
    )
    _update(folder / "preprocessor_config.json", family.pixels)
    _update(folder / "processor_config.json", family.processor)
    shape = tiny.SHAPE | {"max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(
        name, text_config=shape | family.text, vision_config=family.tower, **family.config
    )
    config.initializer_range = config.vision_config.initializer_range = 0.15
    for key, token in family.tokens.items():
        setattr(config, f"{key}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        # Gemma's projector starts as zeros, which would hide the picture.
        if not parameter.any():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def _update(path, fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
