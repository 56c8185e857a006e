"""A repository that was cloned without Git LFS has a few lines of text in place of each large file."""

from pathlib import Path

from shardtrain.utils.errors import ShardtrainError

POINTER_START = "version https://git-lfs.github.com/spec/"
# It follows the file's name in a message.
IS_LFS_POINTER = "is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository"


def is_lfs_pointer(path: Path) -> bool:
    """A file that cannot be read is not one, so that its reader reports the real cause."""
    try:
        with path.open("rb") as file:
            return file.read(len(POINTER_START)) == POINTER_START.encode()
    except OSError:
        return False


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise ShardtrainError(f"{path} {IS_LFS_POINTER}")
