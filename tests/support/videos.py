"""Small videos, in which a frame's brightness can tell its number."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import Image

# Each suffix has a container, a codec, a pixel format and the codec's options.
_KINDS = {
    ".mp4": ("mp4", "libx264", "yuv420p", {"crf": "8", "preset": "veryfast"}),
    ".mov": ("mov", "libx264", "yuv420p", {"crf": "8", "preset": "veryfast"}),
    ".webm": ("webm", "libvpx-vp9", "yuv420p", {"lossless": "1", "deadline": "realtime", "cpu-used": "8"}),
    ".mkv": ("matroska", "ffv1", "bgr0", {}),
    ".avi": ("avi", "libx264", "yuv420p", {"crf": "8", "preset": "veryfast"}),
    ".flv": ("flv", "libx264", "yuv420p", {"crf": "8", "preset": "veryfast"}),
    ".ts": ("mpegts", "libx264", "yuv420p", {"crf": "8", "preset": "veryfast"}),
}
_MATRICES = {"ITU709": 1, "ITU601": 6}
# Neighbours stay apart in the 220 levels of limited range.
_STEP = 3
MAX_NUMBERED = 255 // _STEP + 1


def numbered_frames(count, size=(16, 16)):
    """Return grey frames of that width and height. The numbers start again after `MAX_NUMBERED` frames."""
    levels = (np.arange(count) % MAX_NUMBERED * _STEP).astype(np.uint8)
    return np.tile(levels[:, None, None, None], (1, size[1], size[0], 3))


def number_of(image):
    """Read the number of an image, or of an array from 0 to 255."""
    return round(float(np.mean(np.asarray(image))) / _STEP)


def write_video(path, frames, fps=16, *, times=None, **options):
    """Write uint8 RGB frames, which start at `times` in seconds if those are given. The last one lasts 1 / fps."""
    path, rate = Path(path), Fraction(fps).limit_denominator(1001)
    path.parent.mkdir(parents=True, exist_ok=True)
    times = [number / rate for number in range(len(frames))] if times is None else list(times)
    write = _WITH_PILLOW.get(path.suffix.lower(), _encode)
    write(path, frames, rate, [*times, times[-1] + 1 / rate], **options)
    return path


def _write_gif(path, frames, rate, edges, **options):
    # Pillow chooses an exact palette, which FFmpeg's encoder does not. It merges equal neighbours.
    first, *others = map(Image.fromarray, frames)
    durations = np.diff([10 * int(edge * 100 + 0.5) for edge in edges]).tolist()
    first.save(path, "GIF", save_all=True, append_images=others, duration=durations if others else 0, **options)


def _write_animation(path, frames, rate, edges, **options):
    # As ComfyUI does, with one duration for all, rounded down to milliseconds.
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, duration=int(1000 / rate), lossless=True, **options)


_WITH_PILLOW = {".gif": _write_gif, ".webp": _write_animation, ".png": _write_animation}


def _encode(
    path,
    frames,
    rate,
    edges,
    rotation=0,
    mirrored=False,
    pixel_aspect=None,
    matrix=None,
    tag=None,
    full_range=False,
    transfer=None,
    codec=None,
    codec_options=None,
    muxer_options=None,
):
    """`rotation` is anticlockwise in degrees, `codec` is a suffix, and `matrix` is "ITU709" or "ITU601".

    `tag` is the number that the file then states for its matrix, if not the true one.
    """
    _, encoder, pixels, defaults = _KINDS[codec or path.suffix.lower()]
    tick = 1 / rate if path.suffix.lower() == ".avi" else Fraction(1, 240_000)
    ticks = [round(edge / tick) for edge in edges]
    durations = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
    colours = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full_range else "MPEG"}
    with av.open(f"file:{path}", "w", _KINDS[path.suffix.lower()][0], container_options=muxer_options) as container:
        stream = container.add_stream(encoder, rate, defaults | (codec_options or {}))
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixels
        context.time_base, context.thread_count = tick, 1
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if pixel_aspect:
            context.sample_aspect_ratio = Fraction(pixel_aspect)
        if matrix:
            context.colorspace, context.color_range = tag or _MATRICES[matrix], 2 if full_range else 1
        if transfer:
            context.color_trc = transfer
        packets = []
        for values, start in zip(frames, ticks, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), format="rgb24")
            flags = Interpolation.BILINEAR | Interpolation.ACCURATE_RND
            frame = frame.reformat(
                format=pixels, interpolation=flags, threads=1, **({} if pixels == "bgr0" else colours)
            )
            frame.pts, frame.time_base = start, tick
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            packet.duration = durations[packet.pts]
            container.mux(packet)
