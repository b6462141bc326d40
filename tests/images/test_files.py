"""A file becomes the picture that a viewer shows, or is refused in words that say why."""

import struct
import zlib
from contextlib import suppress

import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from backends import images
from backends.errors import RequestError
from backends.images import decode, read_header
from tests.support.pictures import plain, saved

KINDS = ["PNG", "JPEG", "WEBP", "GIF"]
WHITE, RED = (255, 255, 255), (255, 0, 0)


def corners(image):
    right, bottom = image.width - 2, image.height - 2
    return [image.getpixel(at) for at in ((1, 1), (right, 1), (1, bottom), (right, bottom))]


def quarters():
    image = Image.new("RGB", (64, 32), "white")
    for at, colour in (((0, 0), "red"), ((32, 0), "lime"), ((0, 16), "blue")):
        image.paste(Image.new("RGB", (32, 16), colour), at)
    return image


def assert_looks_like(data, expected):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", expected.size)
    for found, wanted in zip(corners(image), corners(expected), strict=True):
        assert found == pytest.approx(wanted, abs=8)


def png(width, height, depth=8, colour_type=2, rows=b""):
    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def jpeg_that_claims(width, height, **options):
    data = saved(quarters(), "JPEG", **options)
    return data.replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, height, width), 1)


def gif_that_clears(side):
    """Its frame is to give way to the background, which Pillow paints while it opens the file."""
    screen, frame = struct.pack("<HH3x", side, side), struct.pack("<4Hx", 0, 0, side, side)
    return b"GIF89a" + screen + b"!\xf9\4\x08\0\0\1\0," + frame + b"\2\2D\1\0;"


def jpeg_with_scans(more):
    data = saved(quarters(), "JPEG", progressive=True)
    return data[:-2] + data[data.rfind(b"\xff\xda") : -2] * more + data[-2:]


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_known_by_its_content(kind):
    assert_looks_like(data := saved(quarters(), kind), quarters())
    assert read_header(data) == (f"image/{kind.lower()}", 64 * 32)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    image = quarters()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    assert_looks_like(saved(image, kind, exif=image.getexif()), ImageOps.exif_transpose(image))


def test_damaged_exif_is_passed_over():
    assert_looks_like(saved(quarters(), "PNG", exif=b"Exif\0\0nonsense"), quarters())


@pytest.mark.parametrize("mode", ["CMYK", "L"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_for_print_or_in_grey(mode, progressive):
    image = quarters().convert(mode)
    assert_looks_like(saved(image, "JPEG", progressive=progressive), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["P", "1", "LA"])
def test_a_png_with_a_palette_or_few_channels(mode):
    image = quarters().convert(mode, dither=Image.Dither.NONE)
    assert_looks_like(saved(image), image.convert("RGB"))


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3), (4, 2), (6, 4)])
def test_sixteen_bits_are_scaled_and_not_clipped(colour_type, channels):
    pixel = [0x4040] * channels if channels % 2 else [0x4040] * (channels - 1) + [0xFFFF]
    rows = (b"\0" + struct.pack(f">{channels}H", *pixel) * 4) * 4
    assert corners(decode(png(4, 4, 16, colour_type, rows))) == [(64, 64, 64)] * 4


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
@pytest.mark.parametrize(("ink", "page"), [((0, 0, 0), WHITE), (RED, WHITE), (WHITE, (0, 0, 0))])
def test_what_is_drawn_on_a_clear_page_shows(kind, ink, page):
    image = Image.new("RGBA", (32, 32), (*ink, 0))
    image.paste((*ink, 255), (0, 0, 16, 16))
    assert corners(decode(saved(image, kind, lossless=True))) == [ink, page, page, page]


def test_half_clear_is_blended_and_all_clear_is_white():
    assert corners(decode(saved(Image.new("RGBA", (4, 4), (*RED, 128)))))[0] == (255, 127, 127)
    assert corners(decode(saved(Image.new("RGBA", (4, 4)))))[0] == WHITE


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_is_read(kind):
    data = saved(quarters(), kind, save_all=True, append_images=[Image.new("RGB", (64, 32))])
    assert_looks_like(data, quarters())
    assert read_header(data).media_type == f"image/{kind.lower()}".replace("mpo", "jpeg")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_picture_larger_than_any_model_reads_is_halved(kind, monkeypatch):
    monkeypatch.setattr(images, "KEPT_PIXELS", 64 * 32)
    assert_looks_like(saved(quarters().resize((255, 127)), kind), quarters())


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_largest_photos_of_phones_are_within_the_limits():
    assert read_header(jpeg_that_claims(16320, 12240)).pixels == 16320 * 12240
    assert read_header(png(9248, 6936)).pixels == 9248 * 6936


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: png(10_000, 10_000), "10000 by 10000 pixels, and the most is 70,000,000"),
        (lambda: jpeg_that_claims(20_000, 20_000), "the most is 210,000,000"),
        (lambda: jpeg_that_claims(10_000, 10_000, progressive=True), "the most is 70,000,000"),
        (lambda: gif_that_clears(15_000), "too many pixels"),
        (lambda: gif_that_clears(65_535), "too many pixels"),
        (lambda: jpeg_with_scans(100), "over 100 scans"),
        (lambda: png(1, 201), "200 times the other"),
        (lambda: plain("red") + bytes(images.MAX_BYTES), "over 32 MB"),
        (lambda: b"", "not a PNG, JPEG, WebP or GIF"),
        (lambda: b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (lambda: plain("red", kind="TIFF"), "not a PNG"),
    ],
)
def test_limits_are_checked_before_any_decoding(make, words, monkeypatch):
    data = make()
    # One of Pillow's plug-ins paints as it is imported.
    Image.init()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("painted"))
    for read in (read_header, decode):
        with pytest.raises(RequestError, match=words):
            read(data)


def test_a_file_in_countless_pieces_is_refused(monkeypatch):
    monkeypatch.setattr(images, "_MOST_READS", 1000)
    data = plain("red", kind="JPEG")
    assert decode(data[:20] + bytes(500) + data[20:]).size == (64, 48)
    for read in (read_header, decode):
        with pytest.raises(RequestError, match="pieces"):
            read(data[:20] + bytes(2000) + data[20:])


@pytest.mark.parametrize("kind", KINDS)
def test_damage_anywhere_gives_a_picture_or_a_refusal(kind):
    data = saved(Image.radial_gradient("L").resize((24, 24)).convert("RGB"), kind)
    with pytest.raises(RequestError, match="cut short"):
        decode(data[: len(data) - 40])
    for at in range(0, len(data), 7):
        for damaged in (data[:at], data[:at] + b"\x01" + data[at + 1 :]):
            with suppress(RequestError):
                assert decode(damaged).mode == "RGB"
