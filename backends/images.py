"""Reads an image's file as a viewer would show it: upright, opaque and in RGB."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import ExifTags, Image, ImageStat, UnidentifiedImageError

from backends.errors import RequestError

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 70_000_000
# A baseline JPEG is shrunk while it is decoded, so its size costs little memory.
MAX_JPEG_PIXELS = 210_000_000
# Processors refuse a thinner image, or scale it to nothing.
MAX_RATIO = 200
# Each is a pass over all the pixels, and can be a few bytes. Encoders write about ten.
MAX_SCANS = 100
# No model reads more. A larger image has its sides halved until it fits.
KEPT_PIXELS = 2**24

# The file's own first bytes choose among these, whatever type it was sent as.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_JPEGS = ("JPEG", "MPO")
# By EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Of 255. What is lighter than this would not show on white.
_LIGHT = 230
_START_OF_SCAN = b"\xff\xda\x00"
# Pillow walks a file's chunks and padding in Python, while other threads wait for the interpreter.
_MOST_READS = 500_000

# Pillow's default is below a phone's largest photo. It needs some limit, because merely opening a
# GIF can paint a whole frame. It only warns below twice that limit.
Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class Header(NamedTuple):
    media_type: str
    pixels: int


class _File(io.BytesIO):
    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise RequestError("is in far more pieces than any program writes")
        return super().read(size)


def read_header(data: bytes) -> Header:
    """Refuses a file that is past the limits, and decodes nothing."""
    with _opened(data) as image:
        # Phones write a JPEG with a second picture in it, which Pillow calls an MPO.
        kind = str(image.format).lower().replace("mpo", "jpeg")
        return Header(f"image/{kind}", image.width * image.height)


def decode(data: bytes) -> Image.Image:
    """In the mode RGB. An animation gives its first frame."""
    with _opened(data) as image:
        size = _kept_size(image.size)
        image.draft(None, size)
        image.load()
        turn, shown = _turn(image), _opaque(_in_eight_bits(image))
    shown = shown if shown.size == size else shown.resize(size, Image.Resampling.BOX)
    return shown if turn is None else shown.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Errors are worded to follow the image's name."""
    check_bytes(len(data))
    try:
        image = Image.open(_File(data), formats=_FORMATS)
        _check_size(image)
        if image.format in _JPEGS and data.count(_START_OF_SCAN) > MAX_SCANS:
            raise RequestError(f"is a JPEG with over {MAX_SCANS} scans")
        yield image
    except Image.DecompressionBombError:
        most = f"{MAX_JPEG_PIXELS:,} for a JPEG that is not progressive, and else {MAX_PIXELS:,}"
        raise RequestError(f"has too many pixels: the most is {most}") from None
    except UnidentifiedImageError:
        raise RequestError("is not a PNG, JPEG, WebP or GIF file") from None
    # Pillow's readers raise all of these for a damaged file.
    except (OSError, SyntaxError, ValueError, EOFError, IndexError) as error:
        raise RequestError(f"is damaged or cut short ({str(error)[:100]})") from error


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise RequestError(f"is over {MAX_BYTES // 2**20} MB")


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    is_baseline = image.format in _JPEGS and not image.info.get("progressive")
    if width * height > (most := MAX_JPEG_PIXELS if is_baseline else MAX_PIXELS):
        raise RequestError(f"has {width} by {height} pixels, and the most is {most:,} in all")
    if max(width, height) > MAX_RATIO * min(width, height):
        raise RequestError(
            f"has {width} by {height} pixels, and one side may be {MAX_RATIO} times the other"
        )


def _kept_size(size: tuple[int, int]) -> tuple[int, int]:
    width, height = size
    while width * height > KEPT_PIXELS:
        width, height = math.ceil(width / 2), math.ceil(height / 2)
    return width, height


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Viewers show a picture whose EXIF is damaged as it is stored. `exif_transpose` fails."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow lets its parser's own errors through, of any type.
        return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow reads 16-bit colour as 8 bits, but would clip 16-bit grey to white."""
    return image.point(lambda value: value / 257).convert("L") if image.mode == "I;16" else image


def _opaque(image: Image.Image) -> Image.Image:
    """On white, unless what is drawn is itself nearly white, as text for a dark theme is."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    darkest, _ = ImageStat.Stat(image.convert("L"), alpha).extrema[0]
    is_light = darkest > _LIGHT and alpha.getbbox() is not None
    page = Image.new("RGB", image.size, "black" if is_light else "white")
    page.paste(image, mask=alpha)
    return page
