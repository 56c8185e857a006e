"""The files in a tar, found and read in place."""

import io
import tarfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.cache.kinds import SHARDS
from shardtrain.cache.results import Result
from shardtrain.data.digests import digest
from shardtrain.data.samples import BadPicture, check_size
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import refuse_lfs_pointer
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.stamps import file_stamp

_CHUNK_BYTES = 1 << 20


class TarMember(NamedTuple):
    tar: Path
    name: str
    offset: int
    size: int
    # The checksum of the block before the content, which shows whether the offset still leads to this file.
    header: int

    @property
    def place(self) -> str:
        return str(self.tar)

    def stamp(self) -> str:
        return f"{file_stamp(self.tar)}|{self.offset}|{self.header}"

    def read(self, most: int = -1) -> bytes:
        check_size(self.size)
        try:
            with self.tar.open("rb") as file:
                file.seek(self.offset - tarfile.BLOCKSIZE)
                header = file.read(tarfile.BLOCKSIZE)
                content = file.read(self.size if most < 0 else min(most, self.size))
        except OSError as error:
            raise BadPicture(f"cannot be read ({error.strerror})") from error
        if zlib.crc32(header) != self.header:
            _listing(self.tar).forget()
            raise Rewritten(
                f'{self.tar} was rewritten, and "{self.name}" is not where it was. Start again to index it.'
            )
        return content


class Rewritten(ShardtrainError):
    """A tar whose offsets have all become doubtful. Unlike a bad sample, it cannot be skipped."""


def members_and_links(path: Path) -> tuple[list[TarMember], list[str]]:
    """List a tar's files, and the names of its links. This is remembered, since it takes a seek for each."""
    entries, links = _listing(path).load_or_compute(lambda: _walk(path))
    return [TarMember(path, *entry) for entry in entries], links


def _listing(path: Path) -> Result:
    return Result.of(SHARDS, digest(file_stamp(path)))


class _SmallReads(io.BufferedReader):
    """A file that refuses large reads, since tarfile reads an extended header whole, whatever size it states."""

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > _CHUNK_BYTES:
            raise tarfile.ReadError(f"it has a header past the limit of {_CHUNK_BYTES >> 20} MiB")
        return super().read(size)


def _walk(path: Path) -> tuple[list[Any], list[str]]:
    refuse_lfs_pointer(path)
    entries, links = [], []
    try:
        with _SmallReads(io.FileIO(str(path))) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                note_progress()
                if member.isfile():
                    file.seek(member.offset_data - tarfile.BLOCKSIZE)
                    header = zlib.crc32(file.read(tarfile.BLOCKSIZE))
                    entries.append((member.name, member.offset_data, member.size, header))
                elif member.islnk() or member.issym():
                    links.append(member.name)
            # tarfile takes a cut between two files for the end, and so it does the first block of zeros.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
            while rest := file.read(_CHUNK_BYTES):
                if rest.strip(b"\0"):
                    raise ShardtrainError(
                        f"{path} goes on after its end mark, so it is damaged or is several tars joined together. "
                        "Unpack it with `tar --ignore-zeros`, and pack it again."
                    )
    except OSError as error:
        raise ShardtrainError(f"{path}: {error.strerror}") from error
    except tarfile.TarError as error:
        raise ShardtrainError(
            f"{path}: not a whole, uncompressed tar file ({error}). "
            "Compressed shards cannot be read in any order: decompress them."
        ) from error
    return entries, links
