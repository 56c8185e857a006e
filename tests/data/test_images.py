"""Decoding, against pixel values that are worked out here."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from shardtrain.data.media.images import centred, decode_source, framed
from shardtrain.data.samples import BadPicture
from tests.support.models import noise_image

NOISE = np.asarray(noise_image(0, (12, 8)))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def values(content):
    """What the model is given at the image's own size, as height x width x channel from 0 to 1."""
    image = decode_source(content)
    return framed(image, centred(image.size, image.size), "lanczos").transpose(1, 2, 0)


def png_of(width, height, depth, colour_type, data):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "BMP"])
def test_lossless_formats(kind):
    np.testing.assert_allclose(values(encoded(Image.fromarray(NOISE), kind, lossless=True)), NOISE / 255, atol=1e-6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    [
        (1, lambda a: a),
        (2, np.fliplr),
        (3, lambda a: np.rot90(a, 2)),
        (4, np.flipud),
        (5, lambda a: a.swapaxes(0, 1)),
        (6, np.rot90),
        (7, lambda a: np.rot90(a, 2).swapaxes(0, 1)),
        (8, lambda a: np.rot90(a, -1)),
    ],
)
def test_photographs_are_upright(kind, orientation, as_stored):
    upright = NOISE[:2, :3].repeat(8, 0).repeat(8, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    content = encoded(Image.fromarray(np.ascontiguousarray(as_stored(upright))), kind, exif=exif, **options)
    np.testing.assert_allclose(values(content), upright / 255, atol=0.02)


def test_damaged_exif_does_not_spoil_an_image():
    content = encoded(Image.fromarray(NOISE), exif=b"Exif\0\0not tags")
    np.testing.assert_allclose(values(content), NOISE / 255, atol=1e-6)


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    {
        "grey": (encoded(Image.new("L", (2, 2), 51)), (51, 51, 51)),
        "one bit": (encoded(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        "palette": (encoded(palette_image()), (200, 100, 50)),
        "transparent palette": (encoded(palette_image(), transparency=1), (255, 255, 255)),
        "transparent GIF": (encoded(palette_image(), "GIF", transparency=1), (255, 255, 255)),
        "transparent": (encoded(Image.new("RGBA", (2, 2), (9, 200, 9, 0))), (255, 255, 255)),
        "a fifth opaque": (encoded(Image.new("RGBA", (2, 2), (255, 0, 100, 51))), (255, 204, 224)),
        "grey and alpha": (encoded(Image.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        "CMYK JPEG": (encoded(Image.new("CMYK", (8, 8), (255, 0, 51, 0)), "JPEG", quality=100), (0, 255, 204)),
        "CMYK TIFF": (encoded(Image.new("CMYK", (2, 2), (0, 0, 0, 204)), "TIFF"), (51, 51, 51)),
        "AVIF": (encoded(Image.new("RGB", (8, 8), (51, 51, 51)), "AVIF", quality=100), (51, 51, 51)),
        "16-bit colour": (png_of(1, 1, 16, 2, b"\0" + struct.pack(">3H", 65535, 13107, 0)), (255, 51, 0)),
    }.values(),
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_modes(content, colour):
    assert values(content)[0, 0] * 255 == pytest.approx(colour, abs=1.01)


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "<i4")])
def test_depth_maps_are_scaled_and_keep_their_precision(kind, dtype):
    depth = np.array([[0, 1, 255], [256, 40_000, 65_535]])
    found = values(encoded(Image.fromarray(depth.astype(dtype)), kind))
    np.testing.assert_allclose(found, np.stack([depth / 65_535] * 3, axis=-1), atol=1e-7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not an image of a supported format"),
        (b"<html>404</html>", "is not an image of a supported format"),
        (encoded(noise_image(0, (64, 64)), "JPEG")[:-400], "cannot be read"),
        (encoded(noise_image(0, (64, 64)))[:-400], "cannot be read"),
        (encoded(Image.new("F", (2, 2), 37.5), "TIFF"), "its scale is unknown"),
        (encoded(Image.new("F", (2, 2), float("nan")), "TIFF"), "its scale is unknown"),
        # These have no pixels at all, so the limit can only be named if decoding is never begun.
        (png_of(20_000, 15_001, 8, 2, b""), "more than the limit of 300,000,000 pixels"),
        (png_of(1_000_000, 1_000_000, 8, 2, b""), "more than the limit of 300,000,000 pixels"),
        (png_of(1, 50_000, 8, 2, b""), "beyond the limit of 100 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_refusals(content, message):
    with pytest.raises(BadPicture, match=message):
        decode_source(content)


def test_a_200_megapixel_photograph_is_within_the_limit():
    with pytest.raises(BadPicture, match="cannot be read"):
        decode_source(png_of(16_320, 12_240, 1, 0, b""))


def test_resizing_then_the_centre():
    image = noise_image(1, (50, 32))
    expected = np.asarray(image.resize((25, 16), Image.Resampling.BILINEAR))[:, 4:20] / 255
    found = framed(image, centred(image.size, (16, 16)), "bilinear")
    np.testing.assert_allclose(found.transpose(1, 2, 0), expected, atol=1e-6)
