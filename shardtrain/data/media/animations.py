"""Animated WebP, PNG and AVIF files as clips. Pillow decodes them, since FFmpeg cannot read all three."""

import itertools
from collections.abc import Iterator

from PIL import Image, ImageSequence

from shardtrain.data.media.images import opened, shown
from shardtrain.data.samples import BadPicture
from shardtrain.utils.heartbeat import note_progress

_FORMATS = ("WEBP", "PNG", "AVIF")
_USUAL_RATES = (6, 12, 15, 16, 24, 30, 48, 60)
# As in browsers, for a frame that states no duration.
_USUAL_MILLISECONDS = 100


def is_animation(source: bytes) -> bool:
    try:
        with opened(source) as image:
            return image.format in _FORMATS and getattr(image, "n_frames", 1) > 1
    except BadPicture:
        return False


def timed_frames(source: bytes) -> Iterator[tuple[Image.Image, float]]:
    """Yield each frame as a viewer shows it, with the second at which it ends."""
    with opened(source) as image:
        # A PNG may begin with a still for viewers that cannot animate.
        first, end, stretch = int(image.info.get("default_image", False)), 0.0, 0.0
        for frame in itertools.islice(ImageSequence.Iterator(image), first, None):
            note_progress()
            picture, milliseconds = shown(frame), frame.info.get("duration") or _USUAL_MILLISECONDS
            stretch = stretch or _stretch(milliseconds)
            yield picture, (end := end + stretch * milliseconds / 1000)


def _stretch(milliseconds: float) -> float:
    """Undo the rounding of a usual rate to whole milliseconds. At 62 for 62.5, 81 frames would count as 80."""
    # Encoders join equal frames into one that lasts longer.
    for repeats, rate in itertools.product(range(1, 9), _USUAL_RATES):
        if milliseconds in (repeats * (1000 // rate), repeats * round(1000 / rate)):
            return 1000 / rate * repeats / milliseconds
    return 1.0
