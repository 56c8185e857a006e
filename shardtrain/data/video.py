"""This module decodes videos as a player shows them, at any frame rate. PyAV is optional, so it is imported late."""

import io
import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from shardtrain.data.images import MAX_ELONGATION
from shardtrain.data.samples import BadPicture
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.lfs import IS_LFS_POINTER, POINTER_START

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAME_PIXELS = 8192 * 4320
MAX_SECONDS = 600
MAX_FRAMES = 120 * MAX_SECONDS
# Matroska rounds its timestamps to milliseconds, and GIF to hundredths of a second.
_SLACK, _GIF_SLACK = 0.002, 0.0051
# AVIF, HEIC and Canon's raw photographs share MP4's container.
_IMAGE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1", b"crx ")
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
# The keys are the signs of a display matrix's upper left corner.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class VideoFacts(NamedTuple):
    # This is the width and height that a player shows.
    size: tuple[int, int]
    seconds: float


def require_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise ShardtrainError("Video needs PyAV. Install it with `pip install av`.") from error


def is_video(source: bytes) -> bool:
    """Tell a video from an image by its content. This does not need PyAV."""
    if (demuxer := _demuxer(source)) == "gif":
        return len([*itertools.islice(filter(b",".__eq__, _gif_blocks(source)), 2)]) > 1
    return demuxer is not None


def examine(source: bytes) -> VideoFacts:
    """Decode every frame once, so that a bad file is found before training starts."""
    with _opened(source, must_be_whole=True) as (container, stream):
        # Matroska states only when the whole file ends.
        stated = ((container.duration or 0) - max(container.start_time or 0, 0)) / 1e6
        _check_length(_seconds(stream, stream.duration) or stated, stream.frames)
        opening, frames = _from_start(container, stream)
        (size, turn), latest = _geometry(stream, opening), 0.0
        for count, frame in enumerate(frames, 1):
            if (frame.width, frame.height) != (opening.width, opening.height):
                raise BadPicture(f"changes size from {opening.width}x{opening.height} to {frame.width}x{frame.height}")
            if transfer := _HDR_TRANSFERS.get(frame.color_trc):
                raise BadPicture(f"is HDR ({transfer}), which shardtrain does not tone-map: convert it to SDR")
            if (time := frame.time - opening.time) < latest:
                raise BadPicture(f"is damaged: its timestamps go backwards after {latest:.2f} seconds")
            latest, seconds = time, time + _duration(stream, frame)
            _check_length(seconds, count)
        return VideoFacts(Image.new("1", size).transpose(turn).size if turn is not None else size, seconds)


def frames_in(seconds: float, fps: float) -> int:
    """Count the last frame if the video covers half of it, so that rounded timestamps neither add nor lose one."""
    # Halving a frame rate often leaves exactly half a frame, which rounding must not tip either way.
    return max(1, math.floor(seconds * fps + 0.55))


def read_frames(source: bytes, first: int, count: int, fps: float) -> Iterator[Image.Image]:
    """Yield `count` RGB frames from number `first` on, where frame i is the one on display after i / fps seconds."""
    is_gif = _demuxer(source) == "gif"
    slack = _GIF_SLACK if is_gif else _SLACK
    # A GIF's frames are painted over one another. Elsewhere a seek is tried, and trusted only if it lands well.
    for seek in (True, False) if first and not is_gif else (False,):
        with _opened(source) as (container, stream):
            opening, frames = _from_start(container, stream)
            start, geometry = opening.time, _geometry(stream, opening)
            if seek:
                if (later := _from_keyframe(container, stream, start + first / fps + slack)) is None:
                    continue
                frames = later
            shown, following, image = next(frames), next(frames, None), None
            for number in range(first, first + count):
                while following is not None and following.time <= start + number / fps + slack:
                    shown, following, image = following, next(frames, None), None
                if following is None and number >= frames_in(shown.time - start + _duration(stream, shown), fps):
                    raise BadPicture(f"ends before frame {number} at {fps:g} frames a second")
                image = image or _to_image(shown, *geometry)
                yield image
            return


def write_mp4(frames: np.ndarray, fps: float, path: Path) -> None:
    """Write uint8 frames of shape [time, height, width, 3] and even sides as H.264 that browsers play."""
    require_pyav()
    import av

    # FFmpeg would take a name with a colon for a URL, and may not report a failed write.
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        # These numbers mean BT.709's matrix and primaries, limited range, and sRGB's transfer curve.
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_range, codec.color_trc = 1, 1, 1, 13
        for values in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), format="rgb24")
            container.mux(stream.encode(_converted(frame, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")))
            note_progress()
        container.mux(stream.encode())
    path.write_bytes(encoded.getbuffer())


def _demuxer(source: bytes) -> str | None:
    if source.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if source.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    size, kind = int.from_bytes(source[:4], "big"), source[4:8]
    if kind == b"ftyp":
        return None if any(source[at : at + 4] in _IMAGE_BRANDS for at in range(8, min(size, 256), 4)) else "mov"
    # Old QuickTime files have no `ftyp`.
    return "mov" if kind in (b"moov", b"mdat", b"wide", b"free", b"skip") and size <= len(source) else None


def _gif_blocks(source: bytes) -> Iterator[bytes]:
    """Yield the byte that starts each block: a comma for a frame, and a semicolon for the end."""

    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    at = 13 + palette(source[10:11])
    while (kind := source[at : at + 1]) in (b",", b"!"):
        yield kind
        at += 11 + palette(source[at + 9 : at + 10]) if kind == b"," else 2
        while at < len(source) and source[at]:
            at += source[at] + 1
        at += 1
    yield kind


def _is_whole(source: bytes, demuxer: str) -> bool:
    """Follow the lengths that the file states, since FFmpeg takes the end of the bytes for the end of the video."""
    if demuxer == "gif":
        return b";" in _gif_blocks(source)
    return _is_whole_mp4(source) if demuxer == "mov" else _is_whole_matroska(source)


def _is_whole_mp4(source: bytes) -> bool:
    at, kinds = 0, set[bytes]()
    while at + 8 <= len(source):
        size, kind = struct.unpack_from(">I4s", source, at)
        size = int.from_bytes(source[at + 8 : at + 16], "big") if size == 1 else size or len(source) - at
        # Some phones append data that is not a box.
        if size < 8 or (at := at + size) > len(source):
            return kind not in (b"moov", b"moof", b"mdat") and {b"moov", b"mdat"} <= kinds
        kinds.add(kind)
    return {b"moov", b"mdat"} <= kinds


def _is_whole_matroska(source: bytes) -> bool:
    def after_number(at: int) -> int:
        if at < len(source) and not source[at]:
            raise BadPicture(f"is damaged at byte {at:,}")
        return at + 9 - int.from_bytes(source[at : at + 1], "big").bit_length()

    at, end = 0, len(source)
    while at < end:
        middle = after_number(at)
        body = after_number(middle)
        kind, unknown = source[at:middle], (1 << 7 * (body - middle)) - 1
        size = int.from_bytes(source[middle:body], "big") & unknown
        if body + (0 if size == unknown else size) > len(source):
            return False
        if kind == _SEGMENT and size != unknown:
            end = body + size
        # A live recording states no size for these two, so it is their contents that are followed.
        at = body if kind in (_SEGMENT, _CLUSTER) else body + size
    return at == end and _CLUSTER in source


@contextmanager
def _opened(source: bytes, must_be_whole: bool = False) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    require_pyav()
    import av

    if source.startswith(POINTER_START.encode()):
        raise BadPicture(IS_LFS_POINTER)
    if not (demuxer := _demuxer(source)):
        raise BadPicture("is not a video of a supported format (MP4, MOV, Matroska, WebM, GIF)")
    if must_be_whole and not _is_whole(source, demuxer):
        raise BadPicture("is cut short: its data ends before the video does")
    try:
        # FFmpeg is never left to guess the format, since some of those that it knows open other files.
        with av.open(io.BytesIO(source), "r", format=demuxer, metadata_errors="replace") as container:
            cover = av.stream.Disposition.attached_pic
            if (stream := next((s for s in container.streams.video if not s.disposition & cover), None)) is None:
                raise BadPicture("has no video stream")
            if stream.codec_context is None:
                raise BadPicture("has a video codec that PyAV cannot decode")
            _check_size(stream.width, stream.height)
            # Without `explode`, decoders paint over damage in silence.
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1
            yield container, stream
    except BadPicture:
        raise
    except Exception as error:  # PyAV raises errors of many classes for damaged files.
        raise BadPicture(f"cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadPicture(f"is {width}x{height}, beyond the limit of {MAX_FRAME_PIXELS:,} pixels a frame")
    if max(width, height) > MAX_ELONGATION * min(width, height):
        raise BadPicture(f"is {width}x{height}, beyond the limit of {MAX_ELONGATION} to 1")


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS + _SLACK:
        raise BadPicture(f"is longer than the limit of {MAX_SECONDS // 60} minutes: cut it into clips")
    if frames > MAX_FRAMES:
        raise BadPicture(f"has more than the limit of {MAX_FRAMES:,} frames: cut it into clips")


def _decoded(container: "InputContainer", stream: "VideoStream") -> Iterator["VideoFrame"]:
    for packet in container.demux(stream):
        note_progress()
        frames = stream.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt or frame.pts is None for frame in frames):
            raise BadPicture("is damaged: one of its frames cannot be decoded")
        yield from frames


def _from_start(container: "InputContainer", stream: "VideoStream") -> tuple["VideoFrame", Iterator["VideoFrame"]]:
    frames = _decoded(container, stream)
    if (opening := next(frames, None)) is None:
        raise BadPicture("has no frames")
    return opening, itertools.chain([opening], frames)


def _from_keyframe(container: "InputContainer", stream: "VideoStream", time: float) -> Iterator["VideoFrame"] | None:
    """Return the frames from a keyframe at or before `time`, or None if seeking finds no such frame."""
    import av

    try:
        container.seek(math.floor(time / _seconds(stream, 1)), stream=stream)
        landed, frames = _from_start(container, stream)
    except (av.FFmpegError, BadPicture):
        return None
    return frames if landed.key_frame and landed.time <= time else None


def _seconds(stream: "VideoStream", ticks: int | None) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _duration(stream: "VideoStream", frame: "VideoFrame") -> float:
    return _seconds(stream, frame.duration) or float(1 / (stream.guessed_rate or 25))


def _geometry(stream: "VideoStream", frame: "VideoFrame") -> tuple[tuple[int, int], Image.Transpose | None]:
    """Return the size that has square pixels, and the turn that then makes a frame upright."""
    size = round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height
    _check_size(*size)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return size, None
    corner = struct.unpack_from("=2i4x2i", bytes(matrix))
    # Any other angle is taken to the nearest quarter turn.
    kept = (0, 3) if abs(corner[0]) >= abs(corner[1]) else (1, 2)
    return size, _UPRIGHT.get(tuple(int(np.sign(value)) * (at in kept) for at, value in enumerate(corner)))


def _converted(frame: "VideoFrame", pixels: str, **colours: str) -> "VideoFrame":
    from av.video.reformatter import Interpolation as Flags

    # The default flags round coarsely, in a way that depends on the processor.
    flags = Flags.BICUBIC | Flags.ACCURATE_RND | Flags.BITEXACT | Flags.FULL_CHR_H_INT
    return frame.reformat(format=pixels, interpolation=flags, threads=1, **colours)  # type: ignore[arg-type]


def _to_image(frame: "VideoFrame", size: tuple[int, int], turn: Image.Transpose | None) -> Image.Image:
    # PyAV follows the frame's own matrix and range, and takes an untagged frame for limited BT.601.
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    image = Image.fromarray(_converted(frame, "rgba" if has_alpha else "rgb24").to_ndarray())
    if has_alpha:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image = image.resize(size, Image.Resampling.BICUBIC)
    return image if turn is None else image.transpose(turn)
