"""The kinds of things in the cache: where each is, and how its files are told from the user's own."""

import os
from pathlib import Path
from typing import NamedTuple

_DIGEST = "[0-9a-f]{32}"
# The start of a folder's name in the cache of the `datasets` library.
TABLE_PREFIX = "shardtrain-"


class Kind(NamedTuple):
    name: str
    description: str
    # A pattern for the names of its entries.
    entries: str
    # If its entries are folders, a pattern for the relative paths of all files that they may hold.
    files: str | None = None

    @property
    def root(self) -> Path:
        """The folder of its entries, unless a flag names another."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        if self is TABLES:
            # They are as large as the data, so they go where the user has made room for data sets.
            hub_home = Path(os.environ.get("HF_HOME") or home / "huggingface").expanduser()
            return Path(os.environ.get("HF_DATASETS_CACHE") or hub_home / "datasets")
        return Path(os.environ.get("SHARDTRAIN_CACHE") or home / "shardtrain") / self.name


_INDEX_FILES = (
    rf"{_DIGEST}\.(note|listed|checked|scan|scanned|wanted|part|missing)|refuted-{_DIGEST}-\w+"
    rf"|{_DIGEST}\.table/(about\.json|rows|distinct|(items|problems)\.(jsonl|places))"
)
_STORE_FILES = rf"{_DIGEST}\.(safetensors|entries|files)|verified/{_DIGEST}"
_MODEL_FILES = (
    r"((unet|transformer|vae|text_encoder|tokenizer|scheduler|feature_extractor|safety_checker)(_\d)?/)?"
    r"((\w*config|model_index|tokenizer|vocab|special_tokens_map|added_tokens)\.json|merges\.txt|spiece\.model"
    r"|chat_template\.jinja|(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)"
)
_TABLE_FILES = r".+/.+\.arrow|.+/dataset_info\.json|.+\.lock"
_INDUCTOR_FILES = r"([0-9a-z]{2}|aotautograd|cache|dynamo|fxgraph|locks|triton)/.+"
_RESULT = rf"{_DIGEST}(\.json)?"

INDEXES = Kind("indexes", "an index", _DIGEST, _INDEX_FILES)
ENCODINGS = Kind("encodings", "encodings", _DIGEST, _STORE_FILES)
CONVERTED = Kind("converted", "a converted model", r"[0-9a-f]{16}|\.incomplete-\w+", _MODEL_FILES)
TABLES = Kind("tables", "a copy of Parquet files", TABLE_PREFIX + _DIGEST, _TABLE_FILES)
COMPILED = Kind("compiled", "compiled code", r"node-\d+", _INDUCTOR_FILES)
SHARDS = Kind("shards", "listings of tar shards", _RESULT)
CAPTION_LENGTHS = Kind("captions", "lengths of captions", _RESULT)
TRACES = Kind("traces", "shapes that models are known to take", _RESULT)
WEIGHTS = Kind("weights", "hashes of weights", _RESULT)

KINDS = (INDEXES, ENCODINGS, CONVERTED, TABLES, COMPILED, SHARDS, CAPTION_LENGTHS, TRACES, WEIGHTS)
