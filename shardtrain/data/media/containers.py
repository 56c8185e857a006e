"""The containers that videos come in: which one a file is, and whether all of it is there."""

import struct
from collections.abc import Iterator

from shardtrain.data.samples import BadPicture

# AVIF, HEIC and Canon's raw photographs share MP4's container.
_IMAGE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1", b"crx ")
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"


def demuxer_of(source: bytes) -> str | None:
    """Name FFmpeg's reader for the containers whose lengths are followed here."""
    if source.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if source.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    size, kind = int.from_bytes(source[:4], "big"), source[4:8]
    if kind == b"ftyp":
        return None if any(source[at : at + 4] in _IMAGE_BRANDS for at in range(8, min(size, 256), 4)) else "mov"
    # Old QuickTime files have no `ftyp`.
    return "mov" if kind in (b"moov", b"mdat", b"wide", b"free", b"skip") and size <= len(source) else None


def gif_blocks(source: bytes) -> Iterator[bytes]:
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


def is_whole(source: bytes, demuxer: str | None) -> bool:
    """Follow the lengths that the file states, since FFmpeg takes the end of the bytes for the end of the video."""
    if demuxer == "gif":
        return b";" in gif_blocks(source)
    if demuxer is None:
        return not source.startswith(b"RIFF") or 8 + int.from_bytes(source[4:8], "little") <= len(source)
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
