"""Images, decoded as a viewer shows them and cut to size."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from shardtrain.data.samples import BadPicture, Picture
from shardtrain.utils.files import IS_LFS_POINTER, POINTER_START
from shardtrain.utils.text import format_size

# Above a 200-megapixel camera, which Pillow's own limit is not.
MAX_PIXELS = 300_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Above panoramas and comic strips. Resizing a one-pixel line to cover a square would take many GiB.
MAX_ELONGATION = 100
# A picture that goes with an image may be a resized copy, whose sides were rounded to a multiple of 64 or so.
_ASPECT_TOLERANCE = 0.07
# Not all that Pillow knows: some of its other formats run outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
# Not `ImageOps.exif_transpose`, which writes the other tags again, and fails on those that cameras get wrong.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]
# A transparent image is taken as it is shown on white, or as its colours alone, or as its alpha channel.
# A "mask" is left to `decode_mask`.
Reading = Literal["shown", "colours", "alpha", "mask"]


class Frame(NamedTuple):
    """The geometry of a training input: resized, mirrored if `flip`, and cropped at `corner`."""

    resized: Size
    corner: tuple[int, int]
    size: Size
    flip: bool


def decode(picture: Picture) -> Image.Image:
    """Decode a picture upright and opaque: in mode RGB, or in mode F from 0 to 1 if it has more than 8 bits of grey."""
    return decode_source(picture.read())


def decode_source(source: bytes, reading: Reading = "shown") -> Image.Image:
    with opened(source) as image:
        return shown(image, reading)


def shown(image: Image.Image, reading: Reading = "shown") -> Image.Image:
    """Decode an open image, or its current frame."""
    image.load()
    if reading != "shown" and image.has_transparency_data:
        layers = image.convert("RGBA")
        return upright((layers.getchannel("A") if reading == "alpha" else layers).convert("RGB"), image)
    return upright(_plain(image), image)


def upright(decoded: Image.Image, original: Image.Image) -> Image.Image:
    turn = _UPRIGHT.get(_orientation(original))
    return decoded if turn is None else decoded.transpose(turn)


def read_header(source: bytes) -> tuple[Size, bool]:
    """Return the upright size, and whether there is transparency, from as little as the start of a file."""
    with opened(source) as image:
        # Pillow would decode a PNG to look for tags at its end.
        is_turned = (image.format != "PNG" or "exif" in image.info) and _orientation(image) in (5, 6, 7, 8)
        # A TIFF's size is already that of the upright picture.
        return image.size[::-1] if is_turned and image.format != "TIFF" else image.size, image.has_transparency_data


@contextmanager
def opened(source: bytes) -> Iterator[Image.Image]:
    if source.startswith(POINTER_START.encode()):
        raise BadPicture(IS_LFS_POINTER)
    try:
        with Image.open(io.BytesIO(source), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ELONGATION * min(image.size):
                raise BadPicture(f"is {format_size(*image.size)}, beyond the limit of {MAX_ELONGATION} to 1")
            yield image
    except Image.DecompressionBombError as error:
        raise BadPicture(f"has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise BadPicture(f"is not an image of a supported format ({', '.join(_FORMATS)})") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of any class for damaged files.
        if "out of memory" in str(error):
            raise MemoryError from error
        raise BadPicture(f"cannot be read ({error})") from error


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers ignore damaged tags too.


def _plain(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, dtype=np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise BadPicture(f"has values outside 0 to {white}, so its scale is unknown: save it as a 16-bit PNG")
        return Image.fromarray(values / np.float32(white))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def have_one_shape(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _ASPECT_TOLERANCE


def covering(original: Size, size: Size) -> Size:
    """Return the smallest resizing of `original` that covers `size`, rounded as torchvision does."""
    (width, height), (wanted_width, wanted_height) = original, size
    if width * wanted_height >= height * wanted_width:
        return wanted_height * width // height, wanted_height
    return wanted_width, wanted_width * height // width


def centred(original: Size, size: Size, flip: bool = False) -> Frame:
    resized = covering(original, size)
    return Frame(resized, (round((resized[0] - size[0]) / 2), round((resized[1] - size[1]) / 2)), size, flip)


def framed(image: Image.Image, frame: Frame, interpolation: str) -> np.ndarray:
    """Cut the image to its frame, and return it channels first, from 0 to 1."""
    image = image.resize(frame.resized, Image.Resampling[interpolation.upper()])
    if frame.flip:
        image = ImageOps.mirror(image)
    (left, top), (width, height) = frame.corner, frame.size
    image = image.crop((left, top, left + width, top + height))
    return np.stack([np.asarray(image).clip(0, 1)] * 3) if image.mode == "F" else from_image(image)


def channels_first(image: Image.Image) -> np.ndarray:
    return np.stack([*map(np.asarray, image.split())])


def from_image(image: Image.Image) -> np.ndarray:
    return channels_first(image) / np.float32(255)


def to_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray((values.transpose(1, 2, 0) * 255).round().astype(np.uint8))
