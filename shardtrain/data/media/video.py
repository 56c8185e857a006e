"""Videos, decoded as a player shows them at any frame rate. PyAV is optional, so it is imported late."""

import io
import itertools
import math
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from shardtrain.data.media.animations import is_animation, timed_frames
from shardtrain.data.media.containers import demuxer_of, gif_blocks, is_whole
from shardtrain.data.media.images import MAX_ELONGATION
from shardtrain.data.samples import BadPicture
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import IS_LFS_POINTER, POINTER_START
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.text import format_size

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAME_PIXELS = 8192 * 4320
MAX_SECONDS = 600
MAX_FRAMES = 120 * MAX_SECONDS
# Matroska rounds its timestamps to milliseconds, and GIF to hundredths of a second.
_SLACK, _GIF_SLACK = 0.002, 0.0051
# FFmpeg may guess only among these, since some of the other formats that it knows open further files.
_OTHER_DEMUXERS = "asf,avi,flv,ivf,mpeg,mpegts,mxf,nut,ogg,yuv4mpegpipe"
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


def is_video(source: bytes, *, by_content: bool = True) -> bool:
    """Tell a clip from an image. Without `by_content`, only GIF, MP4 and Matroska can be clips."""
    if (demuxer := demuxer_of(source)) == "gif":
        return len([*itertools.islice(filter(b",".__eq__, gif_blocks(source)), 2)]) > 1
    if demuxer or not by_content:
        return demuxer is not None
    return is_animation(source) or source[8:12] == b"AVI " or has_video_stream(io.BytesIO(source), _OTHER_DEMUXERS)


def has_video_stream(file: BinaryIO, demuxers: str = f"{_OTHER_DEMUXERS},mov,matroska") -> bool:
    """Say whether FFmpeg finds moving pictures in a file, of which it reads only the start."""
    import av

    try:
        with av.open(file, "r", options={"format_whitelist": demuxers}, metadata_errors="replace") as container:
            return _moving_stream(container) is not None
    except (av.FFmpegError, OSError):
        return False


def examine(source: bytes, *, by_content: bool = True) -> VideoFacts:
    """Decode every frame once, so that a bad file is found before training starts."""
    if is_animation(source):
        for count, (picture, seconds) in enumerate(timed_frames(source), 1):
            _check_size(*picture.size)
            _check_length(seconds, count)
        return VideoFacts(picture.size, seconds)
    converted = set()
    with _opened(source, must_be_whole=True, takes_open_gop=by_content) as (container, stream):
        # Matroska states only when the whole file ends.
        stated = ((container.duration or 0) - max(container.start_time or 0, 0)) / 1e6
        _check_length(_seconds(stream, stream.duration) or stated, stream.frames)
        opening, frames = _from_start(container, stream)
        (size, turn), latest = _geometry(stream, opening), 0.0
        for count, frame in enumerate(frames, 1):
            if (frame.width, frame.height) != (opening.width, opening.height):
                before, after = (format_size(each.width, each.height) for each in (opening, frame))
                raise BadPicture(f"changes size from {before} to {after}")
            if transfer := _HDR_TRANSFERS.get(frame.color_trc):
                raise BadPicture(f"is HDR ({transfer}), which shardtrain does not tone-map: convert it to SDR")
            if by_content and (kind := (frame.format.name, frame.colorspace, frame.color_range)) not in converted:
                _check_colours(frame)
                converted.add(kind)
            if (time := frame.time - opening.time) < latest:
                raise BadPicture(f"is damaged or joined: its timestamps go backwards after {latest:.2f} seconds")
            latest, seconds = time, time + _duration(stream, frame)
            _check_length(seconds, count)
        return VideoFacts(Image.new("1", size).transpose(turn).size if turn is not None else size, seconds)


def frames_in(seconds: float, fps: float) -> int:
    """Count the last frame if the video covers half of it, so that rounded timestamps neither add nor lose one."""
    # Halving a frame rate often leaves exactly half a frame, which rounding must not tip either way.
    return max(1, math.floor(seconds * fps + 0.55))


def read_frames(source: bytes, first: int, count: int, fps: float) -> Iterator[Image.Image]:
    """Yield `count` RGB frames from number `first` on, where frame i is the one on display after i / fps seconds."""
    if is_animation(source):
        yield from _frames_of_animation(source, range(first, first + count), fps)
        return
    demuxer = demuxer_of(source)
    slack = _GIF_SLACK if demuxer == "gif" else _SLACK
    # Only these two have an index of keyframes. A seek is tried, and trusted only if it lands well.
    for seek in (True, False) if first and demuxer in ("mov", "matroska") else (False,):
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


def _frames_of_animation(source: bytes, numbers: range, fps: float) -> Iterator[Image.Image]:
    frames = timed_frames(source)
    shown, end = next(frames)
    for number in numbers:
        while end <= number / fps + _SLACK and (following := next(frames, None)):
            shown, end = following
        yield shown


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


@contextmanager
def _opened(
    source: bytes, *, must_be_whole: bool = False, takes_open_gop: bool = True
) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    require_pyav()
    import av

    if source.startswith(POINTER_START.encode()):
        raise BadPicture(IS_LFS_POINTER)
    if not (demuxer := demuxer_of(source)) and not is_video(source):
        raise BadPicture("is not a video of a supported format")
    if must_be_whole and not is_whole(source, demuxer):
        raise BadPicture("is cut short: its data ends before the video does")
    try:
        allowed = {"format_whitelist": demuxer or _OTHER_DEMUXERS}
        with av.open(io.BytesIO(source), "r", demuxer, allowed, metadata_errors="replace") as container:
            if (stream := _moving_stream(container)) is None:
                raise BadPicture("has no video stream")
            if stream.codec_context is None:
                raise BadPicture("has a video codec that PyAV cannot decode")
            _check_size(stream.width, stream.height)
            # Without `explode`, decoders paint over damage in silence. That of H.264 marks such frames, and with it
            # would also refuse a stream that was cut at an open GOP, whose first frames name some that are gone.
            marks_damage = takes_open_gop and stream.codec_context.name == "h264"
            stream.codec_context.options = {"err_detect": "crccheck" if marks_damage else "crccheck+explode"}
            stream.codec_context.thread_count = 1
            yield container, stream
    except (BadPicture, MemoryError):
        raise
    except Exception as error:  # PyAV raises errors of many classes for damaged files.
        raise BadPicture(f"cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _moving_stream(container: "InputContainer") -> "VideoStream | None":
    import av

    return next((s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic), None)


def _check_colours(frame: "VideoFrame") -> None:
    import av

    try:
        _converted(frame, "rgb24")
    except av.FFmpegError as error:
        raise BadPicture(
            f"has colours that FFmpeg cannot turn into RGB (matrix {frame.colorspace}): encode it again in BT.709"
        ) from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadPicture(f"is {format_size(width, height)}, beyond the limit of {MAX_FRAME_PIXELS:,} pixels a frame")
    if max(width, height) > MAX_ELONGATION * min(width, height):
        raise BadPicture(f"is {format_size(width, height)}, beyond the limit of {MAX_ELONGATION} to 1")


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS + _SLACK:
        raise BadPicture(f"is longer than the limit of {MAX_SECONDS // 60} minutes: cut it into clips")
    if frames > MAX_FRAMES:
        raise BadPicture(f"has more than the limit of {MAX_FRAMES:,} frames: cut it into clips")


def _decoded(container: "InputContainer", stream: "VideoStream") -> Iterator["VideoFrame"]:
    # AVI and ASF know only when each frame is decoded, so the frames take those times in the order that they are shown.
    kind, times, following = container.format.name, deque[int | None](), None
    for packet in container.demux(stream):
        note_progress()
        frames = stream.decode(packet)
        times.extend([packet.dts] * bool(packet.size and kind in ("avi", "asf")))
        for frame in frames:
            if kind in ("avi", "asf"):
                frame.pts = times.popleft() if times else None
            # MPEG's program streams state the time of only some frames.
            if frame.pts is None and kind in ("asf", "mpeg"):
                frame.pts = following or 0
            following = (frame.pts or 0) + round(_duration(stream, frame) / _seconds(stream, 1))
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
