"""Finding the image, conditioning and caption columns of a table."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from shardtrain.config.checks import is_changed
from shardtrain.config.schema import TrainConfig
from shardtrain.data.samples import Needs
from shardtrain.runtime.errors import ShardtrainError

# Tried only when the flag is left at its default, and its own name is absent.
_USUAL_NAMES = {
    "image_column": ("file_name", "filename"),
    "conditioning_image_column": (),
    "caption_column": ("caption", "captions", "prompt"),
}


class Columns(NamedTuple):
    image: str
    conditioning: str | None
    caption: str | None


@lru_cache(1024)
def normalized(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def matches(headers: Iterable[str], config: TrainConfig, flag: str) -> list[str]:
    """The headers that `flag` could mean, of the most exact kind that there is."""
    wanted = normalized(getattr(config, flag))
    usual = () if is_changed(config, flag) else _USUAL_NAMES[flag]
    headers = list(headers)
    for names in ((wanted,), (f"{wanted}_file_name",), usual):
        if found := [header for header in headers if normalized(header) in names]:
            return found
    return []


def find_columns(headers: list[str], origin: str, config: TrainConfig, needs: Needs) -> Columns:
    def find(flag: str, required: bool) -> str | None:
        found = matches(headers, config, flag)
        if len(found) > 1:
            raise ShardtrainError(
                f"{origin}: --{flag} could mean any of the columns {found}: name one, or rename the others"
            )
        if not found and (required or is_changed(config, flag)):
            raise ShardtrainError(
                f'{origin}: no column "{getattr(config, flag)}" among {", ".join(filter(None, headers))}. '
                f"Name the right one with --{flag}."
            )
        return found[0] if found else None

    return Columns(
        find("image_column", True) or "",
        find("conditioning_image_column", not config.conditioning_data_dir) if needs.conditioning else None,
        find("caption_column", config.default_caption is None) if needs.captions is None else None,
    )
