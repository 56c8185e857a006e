"""The warning of captions and prompts that are longer than a text encoder reads."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardtrain.cache.kinds import CAPTION_LENGTHS
from shardtrain.cache.results import Result
from shardtrain.config.groups.methods import TextualInversionSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.digests import digest, file_digest
from shardtrain.data.fields import TextField, text_fields
from shardtrain.data.index.items import Item
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.families.base.family import CAPTIONS
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.methods.method import Method
from shardtrain.methods.textual_inversion import TextualInversion
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import log
from shardtrain.utils.model_location import SMALL_SUFFIXES

_ITEMS_AT_ONCE = 1024
# A tokenizer adds at most this many tokens of its own: the marks of the start, of the first word and of the end.
_ADDED_TOKENS = 3

# A source, one of its buckets, and the index in that at which the part begins.
_Part = tuple[Source, Sequence[Item], int]


class _Cut(NamedTuple):
    """The texts that one encoder truncates."""

    texts: int
    # The tokens of the longest, and where that is.
    longest: int
    place: str


def warn_of_long_captions(config: TrainConfig, method: Method, mixture: Mixture, pool: RankPool) -> None:
    """Say how many captions and prompts each text encoder cuts, and where. Every rank must call this."""
    family = method.family
    if not isinstance(family, TextToImage):
        return
    fields = [field for field in text_fields(method.fields) if field.encoder == CAPTIONS]
    lines = []
    for field in fields:
        if sources := [s for s in mixture.one_of_each_entry() if _own(s, field).fixed is None]:
            lines += _lines(family, f"{field.label}s", *_cuts_in_data(family, field, sources, pool))
    own_fields = [_own(source, field) for source in mixture.one_of_each_entry() for field in fields]
    for flag, prompts in _prompts(config, method, own_fields).items():
        places = [f'"{prompt[:40]}..."' for prompt in prompts]
        texts = [_with_learned_word(prompt, config, method) for prompt in prompts]
        cuts = {name: _Cut(count, size, places[at]) for name, count, size, at in _cuts(family, texts)}
        lines += _lines(family, f"prompts of {flag}", len(prompts), cuts)
    if lines:
        log.warning("the ends of long texts are cut off, so put what matters first:\n  " + "\n  ".join(lines))


def _own(source: Source, field: TextField) -> TextField:
    return next(each for each in text_fields(source.fields) if each.name == field.name)


def _prompts(config: TrainConfig, method: Method, fields: list[TextField]) -> dict[str, list[str]]:
    """Return the texts that do not come from the data, by the flag that makes them."""
    fixed_by = "--num_vectors" if isinstance(method, TextualInversion) else "--instance_prompt"
    return {
        fixed_by: [text for field in fields for text in field.fixed or ()],
        "--class_prompt": [config.class_prompt or ""] if config.with_prior_preservation else [],
        "--validation_prompt": list(config.validation_prompt) if config.num_validation_images else [],
    }


def _with_learned_word(prompt: str, config: TrainConfig, method: Method) -> str:
    """Put a word of one token for each vector of the new word, which the tokenizer has yet to learn."""
    if not isinstance(method, TextualInversion):
        return prompt
    settings = config.of(TextualInversionSettings)
    word = re.escape(settings.placeholder_token or "")
    return re.sub(rf"{word}( {word}_\d+)*", lambda _: f" {settings.initializer_token} " * settings.num_vectors, prompt)


def _cuts_in_data(
    family: TextToImage, field: TextField, sources: list[Source], pool: RankPool
) -> tuple[int, dict[str, _Cut]]:
    """Return the number of the field's texts, and what each encoder cuts of them."""
    buckets = [(source, items.distinct()) for source in sources for items in source.dataset.buckets.values()]
    parts = [(source, items, first) for source, items in buckets for first in range(0, len(items), _ITEMS_AT_ONCE)]

    def measure(part: _Part) -> tuple[int, list[tuple[str, int, int, int]]]:
        note_progress()
        texts = [text for item in _items(part) for text in item[field.name]]
        return len(texts), list(_cuts(family, texts))

    # Tokenizing a million captions takes minutes, which a restart need not spend again.
    stored = pool.on_main(lambda: _stored_lengths(family, [source.dataset.fingerprint for source in sources]))
    if (results := pool.on_main(stored.load)) is None:
        results = pool.map(measure, parts, "measuring captions", threaded=False)
        pool.on_main(lambda: stored.save(results))
    cuts: dict[str, _Cut] = {}
    for part, (_, found) in zip(parts, results, strict=True):
        for encoder, count, longest, at in found:
            cut = cuts.get(encoder, _Cut(0, 0, ""))
            if longest > cut.longest:
                cut = cut._replace(longest=longest, place=_place(part, field, at))
            cuts[encoder] = cut._replace(texts=cut.texts + count)
    return sum(count for count, _ in results), cuts


def _place(part: _Part, field: TextField, index: int) -> str:
    picture, text = [(item.image.picture, text) for item in _items(part) for text in item[field.name]][index]
    is_default = text == _own(part[0], field).default
    return "--default_caption" if is_default else f'that of "{picture.name}" in {picture.place}'


def _items(part: _Part) -> Sequence[Item]:
    _, items, first = part
    return items[first : first + _ITEMS_AT_ONCE]


def _stored_lengths(family: TextToImage, fingerprints: list[str]) -> Result:
    limits = [(name, family.text_limit(name).tokens) for name in family.encoders[CAPTIONS].models]
    files = [path for name in family.tokenizers for path in sorted(family.base.components[name].folder.iterdir())]
    tokenizers = [file_digest(path) for path in files if path.suffix in SMALL_SUFFIXES]
    return Result.of(CAPTION_LENGTHS, digest(repr((limits, tokenizers, fingerprints, _ITEMS_AT_ONCE))))


def _cuts(family: TextToImage, texts: list[str]) -> Iterator[tuple[str, int, int, int]]:
    """Yield each encoder that cuts any of the texts, how many it cuts, and the tokens and index of the longest."""
    uses = Counter(texts)
    for encoder in family.encoders[CAPTIONS].models:
        limit = family.text_limit(encoder).tokens
        # An ASCII character is at most one token, but any other may be several.
        if candidates := [text for text in uses if len(text) + _ADDED_TOKENS > limit or not text.isascii()]:
            tokenizer = family.plain_tokenizer(encoder)
            tokens = tokenizer(candidates, return_attention_mask=False, verbose=False).input_ids
            if sizes := {text: len(ids) for text, ids in zip(candidates, tokens, strict=True) if len(ids) > limit}:
                longest = max(sizes, key=sizes.__getitem__)
                yield encoder, sum(uses[text] for text in sizes), sizes[longest], texts.index(longest)


def _lines(family: TextToImage, subject: str, total: int, cuts: dict[str, _Cut]) -> list[str]:
    """Describe the cuts. Encoders that cut alike, as two CLIPs do, share a line."""
    encoders: dict[tuple[str, str], list[str]] = {}
    for encoder, cut in sorted(cuts.items()):
        limit = family.text_limit(encoder)
        what = f"{cut.texts:,} of {total:,} {subject}, at {limit.tokens} tokens"
        where = f"The longest has {cut.longest:,}: {cut.place}"
        if limit.at_most > limit.tokens:
            where += f". --max_sequence_length {min(cut.longest, limit.at_most)} would keep more."
        encoders.setdefault((what, where), []).append(encoder)
    return [f"{what}, by {' and '.join(names)}. {where}" for (what, where), names in encoders.items()]
