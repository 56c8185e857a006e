"""Tokenizers and processors of the published classes and settings, with a token for each letter or byte."""

import inspect
import json
import string
from pathlib import Path
from typing import Any

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.published import Part
from shardtrain.demo.miniature import letter_tokenizer

_TURNS = ["<|im_start|>", "<|im_end|>"]
# By Qwen2.5-VL's name for the id of each.
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% if enable_thinking is false %}!{% endif %}{% endif %}"
)
# The real one spells out the system's message, which would be 200 of these tokens.
_INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.content[0].text[: 5 if loop.first else 9999] }}]{% endfor %}"
)


def stand_in(part: Part, pipeline: str) -> Any:
    settings = {key: value for key, value in part.config.items() if key != "tokenizer_class"}
    if part.class_name == "CLIPTokenizer":
        return transformers.CLIPTokenizer(letter_tokenizer().get_vocab(), [], **settings)
    if part.class_name == "T5TokenizerFast":
        pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase, "&"]
        return transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0, **settings)
    if part.class_name == "GemmaTokenizerFast":
        return _gemma(**settings)
    if part.class_name == "Qwen2Tokenizer":
        return _qwen(pipeline, **settings)
    if part.class_name == "Qwen2VLProcessor":
        images = transformers.Qwen2VLImageProcessor(**settings)
        return transformers.Qwen2VLProcessor(images, _qwen(pipeline), transformers.Qwen2VLVideoProcessor())
    if part.class_name == "PixtralProcessor":
        tokenizer = _bytes(bos_token="<s>", add_bos_token=True, **settings)
        tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
        return transformers.PixtralProcessor(transformers.PixtralImageProcessor(), tokenizer, chat_template=_INSTRUCT)
    return getattr(transformers, part.class_name)(**settings)


def save(part: Part, tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if named := part.config.get("tokenizer_class"):
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": named}))


def _bytes(**settings: Any) -> Any:
    vocabulary = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], **settings)
    tokenizer.add_tokens(_TURNS)
    return tokenizer


def _gemma(**settings: Any) -> Any:
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_letters]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.GemmaTokenizer(vocabulary, [], add_bos_token=True, **settings)
    # Sana's instruction would be 1,200 tokens. Its last line is still spelled out.
    lines = inspect.signature(diffusers.SanaPipeline.__call__).parameters["complex_human_instruction"].default
    tokenizer.add_tokens(lines[:-1])
    return tokenizer


def _qwen(pipeline: str, **settings: Any) -> Any:
    tokenizer = _bytes(chat_template=_CHAT, **settings)
    if pipeline.startswith("QwenImage"):
        stock = getattr(diffusers, pipeline)(*[None] * (5 + ("Edit" in pipeline)))
        # With this as one token, the system's turn has as many tokens as the pipeline drops.
        system = stock.prompt_template_encode.split("\n")[1].removesuffix(_TURNS[1])
        tokenizer.add_tokens([system[: 17 - stock.prompt_template_encode_start_idx], *VISION_TOKENS.values()])
    return tokenizer
