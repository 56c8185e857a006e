"""Git LFS pointers."""

from shardtrain.utils.files import refuse_lfs_pointer

__all__ = ["refuse_lfs_pointer"]
