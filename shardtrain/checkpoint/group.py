"""The rows of a group's tensors, among the files of the ranks that wrote them."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardtrain.checkpoint.manifest import DamagedCheckpoint
from shardtrain.checkpoint.shard_files import Piece, ShardFiles, scaled_rows
from shardtrain.utils.tensorfile import Chunk, TensorSpec

_NUMBERS_A_PIECE = 5


@dataclass
class Outline:
    """The tensors that a checkpoint holds, in a size that does not depend on how many ranks wrote it.

    The headers of all files list ranks x tensors pieces. So each rank outlines the files that it verifies, and the
    ranks merge their outlines. From the result, a rank can tell which few headers describe its own rows.
    """

    # By a tensor's full name: the piece that it begins with, and the row at which its last piece ends.
    first_pieces: dict[str, Piece] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    # The moments that have block scales. Those have a name for each shard, and so are not listed themselves.
    scaled: set[str] = field(default_factory=set)

    def add(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        for key, piece in pieces:
            if scales_of := scaled_rows(key):
                self.scaled.add(scales_of[0])
                continue
            if piece.first_row == 0:
                self.first_pieces[key] = piece
            self.rows[key] = max(piece.end_row, self.rows.get(key, 0))

    def merge(self, other: "Outline") -> "Outline":
        self.first_pieces |= other.first_pieces
        self.scaled |= other.scaled
        for key, rows in other.rows.items():
            self.rows[key] = max(rows, self.rows.get(key, 0))
        return self


class Pieces:
    """The pieces of one tensor that have been found so far."""

    def __init__(self, key: str, first: Piece, rows: int) -> None:
        self.key, self.first, self.rows = key, first, rows
        # There may be one for each rank, and as objects they would take ten times the memory.
        self._later = array("Q")

    @property
    def spec(self) -> TensorSpec:
        spec = self.first.spec
        return TensorSpec(spec.dtype, (self.rows, *spec.shape[1:])) if spec.shape else spec

    def add(self, piece: Piece) -> None:
        if piece.first_row:
            self._later.extend((piece.first_row, piece.spec.rows, piece.file, piece.position, piece.checksum))
            self.rows = max(self.rows, piece.end_row)

    def holding(self, rows: slice) -> list[Piece] | None:
        """Return the pieces that hold these rows, in order, or None if some are still to be found."""
        dtype, row_shape = self.first.spec.dtype, self.first.spec.shape[1:]
        found = [self.first] if rows.start < self.first.end_row else []
        for start, count, *place in sorted(zip(*[iter(self._later)] * _NUMBERS_A_PIECE, strict=True)):
            if start < rows.stop and rows.start < start + count:
                found.append(Piece(start, TensorSpec(dtype, (count, *row_shape)), *place))
        held = sum(min(rows.stop, piece.end_row) - max(rows.start, piece.first_row) for piece in found)
        return found if held == rows.stop - rows.start else None

    def likely_files(self, rows: slice) -> range:
        """Guess the files of these rows from the first piece, as FSDP gives equal shares to consecutive ranks."""
        file, each = self.first.file, max(1, self.first.spec.rows)
        return range(file + rows.start // each, file + (rows.stop - 1) // each + 1)


class Group:
    """Tensors by their names within a group. A file's header is read once, when it is first needed."""

    def __init__(self, files: ShardFiles) -> None:
        self._files = files
        self.pieces: dict[str, Pieces] = {}
        self._unread: set[int] = set()
        # By their full names: the block scales that have been found, and the moments that have any.
        self._scales: dict[str, Piece] = {}
        self._scaled: set[str] = set()

    @staticmethod
    def outlined(files: ShardFiles, name: str, outline: Outline) -> "Group":
        """Open a group without reading any file."""
        group = Group(files)
        group._unread, group._scaled = set(files.of_group(name)), outline.scaled
        for key, first in outline.first_pieces.items():
            if key.startswith(f"{name}/"):
                group.pieces[_name_in_group(key)] = Pieces(key, first, outline.rows[key])
        return group

    @staticmethod
    def read(files: ShardFiles, name: str) -> "Group":
        """Open a group by reading all of its headers."""
        group = Group(files)
        early: list[tuple[str, Piece]] = []
        for file in files.of_group(name):
            for key, piece in files.pieces(file):
                if scales_of := scaled_rows(key):
                    group._scaled.add(scales_of[0])
                    group._scales[key] = piece
                elif known := group.pieces.get(_name_in_group(key)):
                    known.add(piece)
                elif piece.first_row == 0:
                    group.pieces[_name_in_group(key)] = Pieces(key, piece, piece.end_row)
                else:
                    early.append((key, piece))
        # The format lets a tensor's later rows lie in an earlier file.
        for key, piece in early:
            if _name_in_group(key) not in group.pieces:
                raise DamagedCheckpoint(f"{files.checkpoint}: no file holds the first rows of {key}")
            group.pieces[_name_in_group(key)].add(piece)
        return group

    def overlaid_with(self, other: "Group") -> "Group":
        """Return these tensors, with those of `other` in place of their namesakes."""
        both = Group(self._files)
        both.pieces, both._unread = self.pieces | other.pieces, self._unread | other._unread
        return both

    def spec(self, name: str) -> TensorSpec:
        return self.pieces[name].spec

    def chunks(self, name: str) -> Iterator[Chunk]:
        for piece in self._holding(name, slice(0, self.pieces[name].rows)):
            yield from self._files.chunks(name, piece)

    def read_rows(self, name: str, rows: slice, into: memoryview) -> None:
        """Read rows without checking them, since checksums cover whole pieces. Verify the checkpoint first."""
        for piece in self._holding(name, rows):
            start, stop = max(rows.start, piece.first_row), min(rows.stop, piece.end_row)
            row_bytes = piece.spec.nbytes // piece.spec.rows
            part = into[(start - rows.start) * row_bytes : (stop - rows.start) * row_bytes]
            self._files.read(piece, (start - piece.first_row) * row_bytes, part)

    def scales(self, key: str) -> "Group | None":
        """Return a group that holds only the block scales of this full name, if they were stored."""
        if not (scales_of := scaled_rows(key)) or scales_of[0] not in self._scaled:
            return None
        moment, rows = scales_of
        if key not in self._scales and rows.start < rows.stop <= self.pieces[_name_in_group(moment)].rows:
            piece = self._holding(_name_in_group(moment), rows)[0]
            # Only a shard of the very same rows has them, so other layouts need not search.
            if (piece.first_row, piece.end_row) == (rows.start, rows.stop):
                self._read_headers([piece.file])
                if key not in self._scales:
                    self._read_headers(self._unread)  # Another replica may have written them.
        if key not in self._scales:
            return None
        alone = Group(self._files)
        alone.pieces[_name_in_group(key)] = Pieces(key, self._scales[key], self._scales[key].end_row)
        return alone

    def _holding(self, name: str, rows: slice) -> list[Piece]:
        pieces = self.pieces[name]
        # Scalars, and the rows of the first piece, need no header at all.
        if rows.stop > pieces.first.end_row:
            self._read_headers(pieces.likely_files(rows))
        if (found := pieces.holding(rows)) is None:
            self._read_headers(self._unread)
            if (found := pieces.holding(rows)) is None:
                raise DamagedCheckpoint(
                    f"{self._files.checkpoint}: rows {rows.start} to {rows.stop} of {pieces.key} are not stored once"
                )
        return found

    def _read_headers(self, files: Iterable[int]) -> None:
        for file in sorted(self._unread.intersection(files)):
            for key, piece in self._files.pieces(file):
                if scaled_rows(key):
                    self._scales[key] = piece
                elif (known := self.pieces.get(_name_in_group(key))) and known.key == key:
                    known.add(piece)
            self._unread.remove(file)


def _name_in_group(key: str) -> str:
    return key.partition("/")[2]
