"""Animated WebP, PNG and AVIF files as clips. Pillow decodes them, since FFmpeg cannot read all three."""

import itertools
from collections.abc import Iterator

from PIL import Image, ImageSequence

from shardtrain.data.media.images import opened, shown
from shardtrain.data.samples import BadPicture
from shardtrain.utils.heartbeat import note_progress

_FORMATS = ("WEBP", "PNG", "AVIF")
_USUAL_RATES = (6, 12, 15, 16, 24, 30, 60)
# As in browsers, for a frame that states no duration.
_USUAL_MILLISECONDS = 100
_FRAMES_FOR_RATE = 32


def is_animation(source: bytes) -> bool:
    try:
        with opened(source) as image:
            return image.format in _FORMATS and getattr(image, "n_frames", 1) > 1
    except BadPicture:
        return False


def timed_frames(source: bytes) -> Iterator[tuple[Image.Image, float]]:
    """Yield each frame as a viewer shows it, with the second at which it ends."""
    durations = {milliseconds for _, milliseconds in itertools.islice(_frames(source), _FRAMES_FOR_RATE)}
    stretch, end = _stretch(durations), 0.0
    for frame, milliseconds in _frames(source):
        yield shown(frame), (end := end + stretch * milliseconds / 1000)


def _frames(source: bytes) -> Iterator[tuple[Image.Image, float]]:
    with opened(source) as image:
        # A PNG may begin with a still for viewers that cannot animate.
        for frame in itertools.islice(ImageSequence.Iterator(image), int(image.info.get("default_image", 0)), None):
            note_progress()
            frame.load()  # Until then, a WebP's frame has the duration of the one before.
            yield frame, frame.info.get("duration") or _USUAL_MILLISECONDS


def _stretch(durations: set[float]) -> float:
    """Undo the rounding of a usual rate to whole milliseconds. At 62 for 62.5, 81 frames would count as 80."""
    shortest = min(durations)
    # Encoders join equal frames into one that lasts longer. Those that round each timestamp lose no time.
    if all(each % shortest == 0 for each in durations):
        return next((1000 / rate / shortest for rate in _USUAL_RATES if abs(1000 / rate - shortest) < 1), 1.0)
    return 1.0
