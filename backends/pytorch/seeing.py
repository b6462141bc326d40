"""Whether a checkpoint takes images on torch, by its files alone."""

from dataclasses import replace

from backends.artifacts.checkpoint import Checkpoint
from backends.base import ModelInfo
from backends.spec import ModelSpec
from backends.system.files import read_json

# Those whose logits the tests compare with transformers'. Another may place images in its own way.
FAMILIES = (
    *("idefics3", "gemma3", "gemma4", "mistral3", "llava"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def with_sight(info: ModelInfo, spec: ModelSpec, checkpoint: Checkpoint) -> ModelInfo:
    if info.task != "generate" or not checkpoint.config.get("vision_config"):
        return info
    why_blind = obstacle(spec, checkpoint)
    return replace(info, sees=not why_blind, why_blind=why_blind)


def obstacle(spec: ModelSpec, checkpoint: Checkpoint) -> str:
    if spec.mmproj is False:
        return "its `mmproj` setting is false"
    if spec.tensor_parallel > 1:
        return "images do not go with `tensor_parallel`"
    if (family := checkpoint.config.get("model_type")) not in FAMILIES:
        return f"the torch backend reads no images for {family}; try the llama backend"
    nested = read_json(checkpoint.folder / "processor_config.json", {}).get("image_processor")
    if not (nested or (checkpoint.folder / "preprocessor_config.json").exists()):
        return "its files lack the settings of an image processor"
    return ""
