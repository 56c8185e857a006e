"""Text encoders read a limited number of tokens. This stage says which captions and prompts lose their ends."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardtrain.config.method_settings import TextualInversionSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset
from shardtrain.data.fields import TextField, text_fields
from shardtrain.data.items import Item
from shardtrain.data.repeats import without_copies
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.family import CAPTIONS
from shardtrain.families.text_to_image import TextToImage
from shardtrain.methods.method import Method
from shardtrain.methods.textual_inversion import TextualInversion
from shardtrain.utils.log import log

_ITEMS_AT_ONCE = 1024
# A tokenizer adds at most this many tokens of its own: the marks of the start, of the first word and of the end.
_ADDED_TOKENS = 3


class _Cut(NamedTuple):
    """This is what one encoder cuts of some texts."""

    texts: int
    # The tokens of the longest, and where that is.
    longest: int
    place: str


def warn_of_long_captions(config: TrainConfig, method: Method, dataset: Dataset, pool: RankPool) -> None:
    """Say how many captions and prompts each text encoder cuts, and where. Every rank must call this."""
    family = method.family
    if not isinstance(family, TextToImage):
        return
    fields = [field for field in text_fields(method.fields) if field.encoder == CAPTIONS]
    lines = []
    for field in fields:
        if field.fixed is None:
            lines += _lines(family, f"{field.label}s", *_cuts_in_data(family, field, dataset, pool))
    for flag, prompts in _prompts(config, method, fields).items():
        places = [f'"{prompt[:40]}..."' for prompt in prompts]
        texts = [_with_learned_word(prompt, config, method) for prompt in prompts]
        cuts = {name: [_Cut(count, size, places[at])] for name, count, size, at in _cuts(family, texts)}
        lines += _lines(family, f"prompts of {flag}", len(prompts), cuts)
    if lines:
        log.warning("the ends of long texts are cut off, so put what matters first:\n  " + "\n  ".join(lines))


def _prompts(config: TrainConfig, method: Method, fields: list[TextField]) -> dict[str, list[str]]:
    """Return the texts that do not come from the data, by the flag that makes them."""
    fixed_by = "--num_vectors" if isinstance(method, TextualInversion) else "--instance_prompt"
    return {
        fixed_by: [text for field in fields for text in field.fixed or ()],
        "--class_prompt": [config.class_prompt or ""] if config.with_prior_preservation else [],
        "--validation_prompt": list(config.validation_prompt) if config.num_validation_images else [],
    }


def _with_learned_word(prompt: str, config: TrainConfig, method: Method) -> str:
    """The tokenizer has yet to learn the new word, so a word of one token stands in for each of its vectors."""
    if not isinstance(method, TextualInversion):
        return prompt
    settings = config.of(TextualInversionSettings)
    word = re.escape(settings.placeholder_token or "")
    return re.sub(rf"{word}( {word}_\d+)*", lambda _: f" {settings.initializer_token} " * settings.num_vectors, prompt)


def _cuts_in_data(
    family: TextToImage, field: TextField, dataset: Dataset, pool: RankPool
) -> tuple[int, dict[str, list[_Cut]]]:
    """Return the number of texts, and what each encoder cuts of each part of them."""

    def measure(part: tuple[list[Item], int]) -> tuple[int, dict[str, _Cut]]:
        bucket, first = part
        # Copies of the item before this part were counted with it.
        items = list(without_copies(bucket[max(0, first - 1) : first + _ITEMS_AT_ONCE]))[bool(first) :]
        texts = [text for item in items for text in item[field.name]]
        owners = [item.image.picture for item in items for _ in item[field.name]]

        def place(at: int) -> str:
            if texts[at] == field.default:
                return "--default_caption"
            return f'that of "{owners[at].name}" in {owners[at].place}'

        return len(texts), {name: _Cut(count, size, place(at)) for name, count, size, at in _cuts(family, texts)}

    parts = [(items, first) for items in dataset.buckets.values() for first in range(0, len(items), _ITEMS_AT_ONCE)]
    results = pool.map(measure, parts, "measuring captions", threaded=False)
    cuts = {name: [found[name] for _, found in results if name in found] for name in family.encoders[CAPTIONS].models}
    return sum(count for count, _ in results), cuts


def _cuts(family: TextToImage, texts: list[str]) -> Iterator[tuple[str, int, int, int]]:
    """Yield each encoder that cuts any of the texts, how many it cuts, and the tokens and index of the longest."""
    uses = Counter(texts)
    for encoder in family.encoders[CAPTIONS].models:
        limit = family.text_limit(encoder).tokens
        # An ASCII character is at most one token, but any other may be several.
        if candidates := [text for text in uses if len(text) + _ADDED_TOKENS > limit or not text.isascii()]:
            tokenizer = family.tokenizers[family.tokenizer_of(encoder)]
            tokens = tokenizer(candidates, return_attention_mask=False, verbose=False).input_ids
            if sizes := {text: len(ids) for text, ids in zip(candidates, tokens, strict=True) if len(ids) > limit}:
                longest = max(sizes, key=sizes.__getitem__)
                yield encoder, sum(uses[text] for text in sizes), sizes[longest], texts.index(longest)


def _lines(family: TextToImage, subject: str, total: int, cuts: dict[str, list[_Cut]]) -> list[str]:
    """Describe the cuts. Encoders that cut alike, as two CLIPs do, share a line."""
    encoders: dict[tuple[str, str], list[str]] = {}
    for encoder, parts in cuts.items():
        if parts:
            limit, worst = family.text_limit(encoder), max(parts, key=lambda part: part.longest)
            what = f"{sum(part.texts for part in parts):,} of {total:,} {subject}, at {limit.tokens} tokens"
            where = f"The longest has {worst.longest:,}: {worst.place}"
            if limit.at_most > limit.tokens:
                where += f". --max_sequence_length {min(worst.longest, limit.at_most)} would keep more."
            encoders.setdefault((what, where), []).append(encoder)
    return [f"{what}, by {' and '.join(names)}. {where}" for (what, where), names in encoders.items()]
