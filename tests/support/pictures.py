"""Draws pictures, and words them as each API takes them."""

import base64
import io

from PIL import Image, ImageDraw, ImageFont

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RED, GREEN, BLUE = "#ff0000", "#00ff00", "#0000ff"


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour, size=(64, 48), kind="PNG"):
    return saved(Image.new("RGB", size, colour), kind)


def sign(word, kind="PNG"):
    image = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(image).text((256, 192), word, "black", ImageFont.load_default(130), "mm")
    return saved(image, kind)


def encoded(data):
    return base64.b64encode(data).decode()


def url(data):
    """Its type is that of a PNG, whatever the file is."""
    return data if isinstance(data, str) else f"data:image/png;base64,{encoded(data)}"


def for_chat(data, detail="auto"):
    return {"type": "image_url", "image_url": {"url": url(data), "detail": detail}}


def for_responses(data, detail="auto"):
    return {"type": "input_image", "image_url": url(data), "detail": detail}


def for_anthropic(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


def turn(*content, role="user", kind="text"):
    parts = [{"type": kind, "text": each} if isinstance(each, str) else each for each in content]
    return {"role": role, "content": parts}
