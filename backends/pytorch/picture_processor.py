"""A model's own processor, which turns a picture into pixels for its tower and into tokens."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from backends.base import Detail

# For models whose tokens grow with the picture. A phone's photo would be 12,000 for Qwen3-VL.
MOST_TOKENS = 4096
_LOW_SIDE = 512
# Each processor takes those that it knows.
_LOW = {"do_image_splitting": False, "do_pan_and_scan": False, "max_soft_tokens": 70}
_NOT_FOR_IMAGES = {"video_processor": None, "feature_extractor": None}


def load_processor(folder: Path, config: Any) -> Any:
    """Without its parts for video and sound, which need further libraries such as torchvision."""
    pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if config.model_type == "mistral3":
        return _Pixtral(
            pixels, tokenizer, config.vision_config.patch_size * config.spatial_merge_size
        )
    own: Any = transformers.PROCESSOR_MAPPING[type(config)]

    class ForImages(own):  # type: ignore[misc]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """transformers would allow no part to be None."""

    saved, _ = own.get_processor_dict(folder)
    given = saved | _NOT_FOR_IMAGES | {"image_processor": pixels, "tokenizer": tokenizer}
    taken = inspect.signature(own.__init__).parameters
    return ForImages(**{name: value for name, value in given.items() if name in taken})


@dataclass
class _Pixtral:
    """In the place of Mistral's processor, which cannot be imported without torchvision."""

    image_processor: Any
    tokenizer: Any
    # Of the square that one token stands for.
    side: int
    image_token = "[IMG]"

    def __call__(self, images: Any, text: list[str], **options: Any) -> dict[str, Any]:
        # The model fails on an image of one token.
        least, layout = (2 * self.side,) * 2, options.get("input_data_format")
        images = [each if max(each.size) > self.side else each.resize(least) for each in images]
        pixels = self.image_processor(
            images, patch_size=self.side, return_tensors="pt", input_data_format=layout
        )
        whole, *following = text[0].split(self.image_token)
        for size, after in zip(pixels["image_sizes"], following, strict=True):
            rows, columns = (size // self.side).tolist()
            whole += "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]" + after
        return {**pixels, **self.tokenizer([whole], add_special_tokens=False, return_tensors="pt")}


class PictureProcessor:
    def __init__(self, processor: Any, config: Any) -> None:
        self._processor, pixels = processor, processor.image_processor
        self._low = {name: value for name, value in _LOW.items() if hasattr(pixels, name)}
        # Qwen's chat template writes these two, where other processors write their own.
        self._before, self._after = (
            [getattr(config, name)] if hasattr(config, name) else []
            for name in ("vision_start_token_id", "vision_end_token_id")
        )

    def __call__(self, picture: Image.Image, detail: Detail) -> tuple[list[int], dict[str, Any]]:
        """The tokens that stand for it, and the tensors that the model would be called with."""
        inputs = self._processor(
            images=[self._scaled(picture, detail)],
            text=[self._processor.image_token],
            add_special_tokens=False,
            padding=False,
            return_tensors="pt",
            # A picture that is 1 or 3 pixels high would be taken for channels.
            input_data_format="channels_first",
            **(self._low if detail == "low" else {}),
        )
        return [*self._before, *inputs.pop("input_ids")[0].tolist(), *self._after], dict(inputs)

    def _scaled(self, picture: Image.Image, detail: Detail) -> Image.Image:
        pixels, scale = self._processor.image_processor, 1.0
        if detail == "low" and not self._low:
            scale = _LOW_SIDE / max(picture.size)
        elif hasattr(pixels, "merge_size"):
            area = MOST_TOKENS * (pixels.patch_size * pixels.merge_size) ** 2
            scale = math.sqrt(area / (picture.width * picture.height))
        if scale >= 1:
            return picture
        width, height = (math.ceil(side * scale) for side in picture.size)
        return picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
