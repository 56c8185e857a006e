"""Video files, against frame numbers and pixel values that are worked out here."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from shardtrain.data.media import video
from shardtrain.data.media.video import examine, frames_in, is_video, read_frames, require_pyav, write_mp4
from shardtrain.data.samples import BadPicture
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import heartbeat
from tests.support.videos import number_of, numbered_frames, write_video

SUFFIXES = [".mp4", ".mov", ".webm", ".mkv", ".gif"]
NOISE = np.random.default_rng(0).integers(0, 256, (16, 32, 3), dtype=np.uint8)
MOVING = np.stack([np.roll(NOISE, shift, axis=1) for shift in range(40)])
COLOUR = (200, 40, 90)
FASTSTART = {"muxer_options": {"movflags": "faststart"}}
FRAGMENTED = {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}}
LIVE = {"muxer_options": {"live": "1"}}


@pytest.fixture
def encoded(tmp_path):
    return lambda suffix, frames, fps=16, **more: write_video(tmp_path / f"a{suffix}", frames, fps, **more).read_bytes()


def numbers(source, fps):
    return [number_of(image) for image in read_frames(source, 0, frames_in(examine(source).seconds, fps), fps)]


def first_frame(source):
    return np.asarray(next(read_frames(source, 0, 1, 16))).astype(int)


def still(kind, **options):
    file = io.BytesIO()
    Image.fromarray(NOISE).save(file, kind, **options)
    return file.getvalue()


def joined(sources, shift=0):
    """Copy the packets of several files into one MP4, with each file a second after the one before."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        for second, source in enumerate(sources):
            with av.open(io.BytesIO(source)) as container:
                stream = output.streams[0] if second else output.add_stream_from_template(container.streams[0])
                for packet in container.demux():
                    if packet.size:
                        ticks = round((second + shift) / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                        output.mux(packet)
    return file.getvalue()


@pytest.mark.full
def test_pyav_is_optional(monkeypatch):
    code = "import sys; sys.modules['av'] = None; import shardtrain.data.media.video, shardtrain.data.dataset"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ShardtrainError, match=r"needs PyAV.*pip install av"):
        require_pyav()


def test_other_files_are_not_videos():
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
    stills = [still(kind) for kind in ("PNG", "JPEG", "WEBP", "AVIF", "GIF")]
    for source in [*stills, still("GIF", comment=",,,"), heic, b"", b"GIF89a", b"The free text"]:
        assert not is_video(source)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fps", [16, 24, 30000 / 1001])
def test_every_frame_is_read_once_at_its_own_rate(encoded, suffix, fps):
    source, before = encoded(suffix, numbered_frames(81, (32, 16)), fps), heartbeat.count
    assert is_video(source)
    assert examine(source) == ((32, 16), pytest.approx(81 / fps, abs=0.005 if suffix == ".gif" else 0.0015))
    assert heartbeat.count >= before + 81
    assert numbers(source, fps) == list(range(81))
    with pytest.raises(BadPicture, match="ends before frame 81"):
        list(read_frames(source, 80, 2, fps))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_other_rates_skip_or_repeat_frames(encoded, suffix):
    source = encoded(suffix, numbered_frames(81))
    assert numbers(source, 8) == list(range(0, 81, 2))
    assert numbers(source, 32) == [number // 2 for number in range(162)]
    assert numbers(source, 12) == [number * 4 // 3 for number in range(61)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("start", [0, 1000])
def test_timestamps_are_followed_from_any_start(encoded, suffix, start):
    times = [start + time for time in (0, 0.1, 0.45, 0.48, 0.7, 0.8)]
    source = encoded(suffix, numbered_frames(6), 10, times=times)
    assert numbers(source, 10) == [0, 1, 1, 1, 1, 3, 3, 4, 5]
    assert [*map(number_of, read_frames(source, 6, 2, 10))] == [3, 4]


def test_frames_that_an_edit_list_trims_are_left_out(encoded):
    source = joined([encoded(".mp4", numbered_frames(16))], shift=-0.25)
    assert numbers(source, 16) == list(range(4, 16))
    assert [*map(number_of, read_frames(source, 2, 2, 16))] == [6, 7]


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".mp4", {"codec_options": {"g": "8", "bf": "3", "x264-params": "b-adapt=0"}}),
        (".mp4", {"codec_options": {"g": "10", "bf": "3", "x264-params": "b-adapt=0:open-gop=1"}}),
        (".mp4", {"codec_options": {"g": "8", "x264-params": "intra-refresh=1"}}),
        (".mp4", {"codec_options": {"g": "8"}, **FRAGMENTED}),
        (".mkv", {"codec": ".mp4", "codec_options": {"g": "10", "x264-params": "b-adapt=0:open-gop=1"}}),
        (".webm", {"codec_options": {"g": "8"}}),
        (".webm", {"codec_options": {"g": "8"}, **LIVE}),
        (".mkv", {}),
        (".gif", {}),
    ],
)
def test_seeking_gives_the_pixels_of_decoding_from_the_start(encoded, suffix, options):
    source = encoded(suffix, MOVING, **options)
    assert frames_in(examine(source).seconds, 16) == 40
    whole = list(read_frames(source, 0, 40, 16))
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(lambda first: list(read_frames(source, first, 2, 16)), range(39)))
    assert parts == [whole[first : first + 2] for first in range(39)]


def test_only_what_is_needed_is_decoded_and_converted(encoded, monkeypatch):
    source, before = encoded(".mp4", numbered_frames(81), codec_options={"g": "8"}), heartbeat.count
    converted, convert = [], video._to_image
    monkeypatch.setattr(video, "_to_image", lambda *given: converted.append(1) or convert(*given))
    assert [*map(number_of, read_frames(source, 18, 2, 4))] == [72, 76]
    assert len(converted) == 2
    assert heartbeat.count - before < 25


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_turned_upright(encoded, quarters, mirrored):
    expected = np.rot90(NOISE, quarters)[:, :: -1 if mirrored else 1]
    plain = np.rot90(first_frame(encoded(".mp4", [NOISE] * 2)), quarters)[:, :: -1 if mirrored else 1]
    for suffix, pixels in ((".mkv", expected), (".mp4", plain)):
        source = encoded(suffix, [NOISE] * 2, rotation=90 * quarters, mirrored=mirrored)
        assert examine(source).size == expected.shape[1::-1]
        assert np.array_equal(first_frame(source), pixels)


def test_pixels_are_made_square_before_turning(encoded):
    source = encoded(".mp4", MOVING[:2], pixel_aspect=1.5, rotation=90)
    assert examine(source).size == next(read_frames(source, 1, 1, 16)).size == (16, 48)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize(
    ("matrix", "full_range"), [(None, False), ("ITU601", False), ("ITU601", True), ("ITU709", False), ("ITU709", True)]
)
def test_colours_follow_the_matrix_and_range(encoded, suffix, matrix, full_range):
    source = encoded(suffix, np.full((2, 16, 16, 3), COLOUR, np.uint8), matrix=matrix, full_range=full_range)
    luma = np.dot(COLOUR, (0.2126, 0.7152, 0.0722) if matrix == "ITU709" else (0.299, 0.587, 0.114))
    with av.open(io.BytesIO(source)) as container:
        stored = bytes(next(container.decode()).planes[0])[0]
    assert stored == pytest.approx(luma if full_range else 16 + luma * 219 / 255, abs=1)
    assert np.abs(first_frame(source) - COLOUR).max() <= 2


def test_transparent_gif_pixels_are_white():
    frames = np.zeros((2, 4, 4, 4), np.uint8)
    frames[0, :2] = frames[1, 2:] = (*COLOUR, 255)
    file, (one, two) = io.BytesIO(), map(Image.fromarray, frames)
    one.save(file, "GIF", save_all=True, append_images=[two], duration=100, disposal=2)
    shown = np.stack(list(read_frames(file.getvalue(), 0, 2, 10)))
    assert np.array_equal(shown, np.where(frames[..., 3:], COLOUR, 255))


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".mp4", {}),
        (".mp4", FASTSTART),
        (".mp4", FRAGMENTED),
        (".webm", {}),
        (".webm", LIVE),
        (".mkv", {}),
        (".gif", {}),
    ],
)
def test_files_that_are_cut_short_are_refused(encoded, suffix, options):
    source = encoded(suffix, MOVING[:12], **options)
    examine(source)
    for length in (40, len(source) // 3, len(source) // 2, len(source) - 100):
        with pytest.raises(BadPicture, match="is cut short"):
            examine(source[:length])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_data_after_the_end_is_harmless(encoded, suffix):
    assert numbers(encoded(suffix, numbered_frames(4)) + b"a phone's own trailer", 16) == [0, 1, 2, 3]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damage_is_refused(encoded, suffix):
    source = bytearray(encoded(suffix, MOVING))
    third = len(source) // 3
    source[third : 2 * third] = bytes(third)
    with pytest.raises(BadPicture, match=r"is damaged|cannot be read|is cut short"):
        examine(bytes(source))


@pytest.mark.parametrize("with_cover", [False, True])
def test_sound_alone_is_refused(with_cover):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        if with_cover:
            cover = container.add_stream("mjpeg", width=32, height=16, pix_fmt="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic
            container.mux(cover.encode(av.VideoFrame.from_ndarray(NOISE)))
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(sound.encode(frame) + sound.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        assert len(container.streams.video) == with_cover
    with pytest.raises(BadPicture, match="has no video stream"):
        examine(file.getvalue())


def test_a_change_of_size_is_refused(encoded):
    parts = [encoded(".mp4", numbered_frames(4, size), codec=".webm") for size in ((16, 16), (32, 16))]
    with pytest.raises(BadPicture, match="changes size from 16w x 16h to 32w x 16h"):
        examine(joined(parts))


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_refused(encoded, suffix, transfer, name):
    with pytest.raises(BadPicture, match=rf"is HDR \({name}\).*tone-map"):
        examine(encoded(suffix, numbered_frames(2), transfer=transfer))


@pytest.mark.parametrize(
    ("suffix", "options", "limit", "value", "message", "is_in_header"),
    [
        (".mp4", {}, "MAX_FRAME_PIXELS", 255, "is 16w x 16h, beyond the limit", True),
        (".mp4", {"pixel_aspect": 2}, "MAX_FRAME_PIXELS", 256, "is 32w x 16h, beyond the limit", False),
        (".mp4", {}, "MAX_SECONDS", 1, "is longer than the limit", True),
        (".webm", {}, "MAX_SECONDS", 1, "is longer than the limit", True),
        (".webm", LIVE, "MAX_SECONDS", 1, "is longer than the limit", False),
        (".mp4", {}, "MAX_FRAMES", 19, "more than the limit of 19 frames", True),
        (".mkv", {}, "MAX_FRAMES", 19, "more than the limit of 19 frames", False),
    ],
)
def test_limits(encoded, monkeypatch, suffix, options, limit, value, message, is_in_header):
    source, before = encoded(suffix, numbered_frames(20), **options), heartbeat.count
    monkeypatch.setattr(video, limit, value)
    with pytest.raises(BadPicture, match=message):
        examine(source)
    assert (heartbeat.count == before) == is_in_header


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    write_video(tmp_path / "other.mp4", numbered_frames(2))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    assert not is_video(playlist)
    for read in (examine, first_frame):
        with pytest.raises(BadPicture, match="is not a video of a supported format"):
            read(playlist)


def test_written_videos_keep_their_colours_and_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path("step:1 %d é.partial")
    write_mp4(np.full((5, 18, 34, 3), COLOUR, np.uint8), 12.5, path)
    with av.open(io.BytesIO(path.read_bytes())) as container:
        stream, frame = container.streams[0], next(container.decode())
        assert (stream.name, stream.pix_fmt, stream.frames, stream.average_rate) == ("h264", "yuv420p", 5, 12.5)
        assert (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc) == (1, 1, 1, 13)
    assert examine(path.read_bytes()) == ((34, 18), pytest.approx(0.4))
    assert np.abs(first_frame(path.read_bytes()) - COLOUR).max() <= 2
    write_mp4(numbered_frames(81), 16, path)
    assert numbers(path.read_bytes(), 16) == list(range(81))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_reported():
    with pytest.raises(OSError, match="No space left"):
        write_mp4(numbered_frames(2), 16, Path("/dev/full"))


@pytest.mark.parametrize("suffix", [".webp", ".png", ".avi", ".flv", ".ts"])
@pytest.mark.parametrize("fps", [16, 24])
def test_animations_and_other_containers_are_clips(encoded, suffix, fps):
    source = encoded(suffix, numbered_frames(81, (32, 16)), fps)
    assert is_video(source)
    assert not is_video(source, by_content=False)
    assert numbers(source, fps) == list(range(81))
    assert [*map(number_of, read_frames(source, 30, 2, fps / 2))] == [60, 62]


@pytest.mark.parametrize("suffix", [".webp", ".png", ".avi"])
def test_those_are_refused_when_cut_short(encoded, suffix):
    source = encoded(suffix, MOVING)
    with pytest.raises(BadPicture):
        examine(source[: len(source) * 2 // 3])


@pytest.mark.parametrize("tag", [1, 2, *range(4, 15)])
def test_a_clip_that_passes_the_scan_can_be_read_whatever_its_colour_matrix(encoded, tag):
    source = encoded(".mp4", numbered_frames(5), matrix="ITU709", tag=tag)
    try:
        examine(source)
    except BadPicture as error:
        assert tag in (8, 10, 11, 12, 13, 14)
        assert f"(matrix {tag})" in str(error)
    else:
        assert numbers(source, 16) == list(range(5))


def test_a_lossless_cut_of_open_gop_h264_has_the_frames_from_its_keyframe_on(encoded):
    options = {"g": "10", "bf": "3", "x264-params": "b-adapt=0:open-gop=1:scenecut=0"}
    whole, file = encoded(".mp4", MOVING, codec_options=options), io.BytesIO()
    with av.open(io.BytesIO(whole)) as container, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(container.streams[0])
        packets = [packet for packet in container.demux() if packet.size]
        start = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
        origin = packets[start].pts
        assert packets[start + 1].pts < origin, "a frame that needs what was cut off"
        for packet in packets[start:]:
            packet.pts, packet.dts, packet.stream = packet.pts - origin, packet.dts - origin, stream
            output.mux(packet)
    assert frames_in(examine(file.getvalue()).seconds, 16) == 30
    assert list(read_frames(file.getvalue(), 0, 30, 16)) == list(read_frames(whole, 10, 30, 16))


@pytest.mark.parametrize(("fps", "exact"), [(10, True), (25, True), (50, True), (16, True), (24, True), (30, False)])
def test_an_animations_durations_are_only_stretched_if_all_were_rounded_alike(fps, exact):
    edges = [round(1000 * number / fps) if exact else number * (1000 // fps) for number in range(82)]
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, numbered_frames(81))
    first.save(file, "WEBP", save_all=True, append_images=others, duration=np.diff(edges).tolist(), lossless=True)
    assert numbers(file.getvalue(), fps) == list(range(81))


@pytest.mark.parametrize("container", ["mpeg", "asf"])
def test_h264_in_a_container_that_lacks_its_timestamps(container):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("libx264", 25, {"crf": "8"}, width=16, height=16)
        for values in numbered_frames(40):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(values, "rgb24")))
        output.mux(stream.encode())
    assert numbers(file.getvalue(), 25) == list(range(40))
