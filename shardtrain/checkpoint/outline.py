"""An outline says which tensors a checkpoint holds, in a size that does not depend on how many ranks wrote it.

The headers of all files list ranks x tensors pieces. So each rank outlines the files that it verifies, and the ranks
merge their outlines. From the result, a rank can tell which few headers describe its own rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardtrain.checkpoint.shard_files import Piece, scaled_rows


@dataclass
class Outline:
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

    def merge(self, other: "Outline") -> None:
        self.first_pieces |= other.first_pieces
        self.scaled |= other.scaled
        for key, rows in other.rows.items():
            self.rows[key] = max(rows, self.rows.get(key, 0))
