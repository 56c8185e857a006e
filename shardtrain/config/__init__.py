"""One typed definition of each setting, behind its flag, its YAML key and the reference page."""

from shardtrain.config import groups

__all__ = ["groups"]
