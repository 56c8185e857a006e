"""Captions that are lists of tags can be shuffled and thinned at each use, as in kohya's scripts."""

from typing import NamedTuple

from shardtrain.config.schema import TrainConfig
from shardtrain.utils.seeds import uniform


class TagRules(NamedTuple):
    shuffles: bool
    dropout: float
    # So many tags at the start stay as they are.
    kept: int

    @staticmethod
    def of(config: TrainConfig) -> "TagRules | None":
        rules = TagRules(config.shuffle_caption, config.caption_tag_dropout_rate, config.keep_tokens)
        return rules if rules.shuffles or rules.dropout else None

    def applied(self, caption: str, seed: int) -> str:
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        places = [place for place in range(self.kept, len(tags)) if uniform(seed, "tag dropout", place) >= self.dropout]
        if self.shuffles:
            places.sort(key=lambda place: uniform(seed, "tag order", place))
        return ", ".join([*tags[: self.kept], *(tags[place] for place in places)])
