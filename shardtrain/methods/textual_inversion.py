"""Learning the embeddings of a new word."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.manifest import Export
from shardtrain.config.groups.methods import TextualInversionSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import Fields, TextField
from shardtrain.families.base.family import Family
from shardtrain.families.base.support import TextualInversionSupport
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.methods.method import Blueprints, Method, PipelineMaker
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.utils.errors import ShardtrainError

_KINDS = {"object": ("photo", "picture", "snapshot"), "style": ("painting", "picture", "drawing")}
_QUALITIES = ("", "sharp ", "bright ", "dim ", "cropped ", "close ", "detailed ", "simple ")
_LINKS = {"object": "of a", "style": "in the style of"}


class ExtendedEmbedding(nn.Module):
    """A frozen table, and trained rows for the ids from `first_new_id` on.

    With the rows in a parameter of their own, the others have no gradient, no weight decay and no optimizer state.
    """

    def __init__(self, base_layer: nn.Embedding, first_new_id: int, count: int) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.first_new_id = first_new_id
        self.new_rows = nn.Parameter(torch.empty(count, base_layer.embedding_dim, device="meta"))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        is_new = ids >= self.first_new_id
        known = self.base_layer(ids.masked_fill(is_new, 0))
        new = nn.functional.embedding((ids - self.first_new_id).clamp(min=0), self.new_rows)
        return torch.where(is_new.unsqueeze(-1), new.to(known.dtype), known)


class TextualInversion(Method):
    name = "textual_inversion"
    title = "A textual inversion"
    requires = TextualInversionSupport
    settings_groups = (TextualInversionSettings,)
    defaults = {
        **Method.fine_tuning_defaults,
        "output_dir": "text-inversion-model",
        "max_train_steps": 5000,
        "repeats": 100,
        "random_flip": True,
        "image_interpolation_mode": "bicubic",
        "max_grad_norm": 0.0,
        "validation_inference_steps": 25,
    }
    adds_tokens = True

    support: TextualInversionSupport
    family: TextToImage

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        super().__init__(family, config, seed)
        self._settings = settings = config.of(TextualInversionSettings)
        word = settings.placeholder_token
        if not word or not settings.initializer_token:
            raise ShardtrainError("--method textual_inversion needs --placeholder_token and --initializer_token")
        if word.split() != [word] or word == "__metadata__":
            raise ShardtrainError(f'--placeholder_token "{word}" must be one word, such as <cat-toy>')
        self._tokens = _tokens(settings)

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, support: Any) -> Fields:
        settings = config.of(TextualInversionSettings)
        captions = _captions(settings) if settings.placeholder_token else None
        return tuple(replace(field, fixed=captions) if isinstance(field, TextField) else field for field in fields)

    def example_prompt(self) -> str | None:
        return self._settings.placeholder_token

    def prepare(self, blueprints: Blueprints) -> None:
        for component in self.family.trainable_text_encoders:
            self._extend(blueprints[component], self.family.tokenizers[self.family.tokenizer_of(component)])

    def _extend(self, blueprint: Blueprint, tokenizer: Any) -> None:
        config, count = self._settings, len(self._tokens)
        initial = tokenizer.encode(config.initializer_token, add_special_tokens=False)
        if len(initial) != 1:
            raise ShardtrainError(
                f'--initializer_token "{config.initializer_token}" is {len(initial)} tokens: choose a commoner word'
            )
        first_new_id = len(tokenizer)
        if any(token in tokenizer.get_vocab() for token in self._tokens):
            raise ShardtrainError(
                f'the tokenizer already has "{config.placeholder_token}": choose another --placeholder_token'
            )
        tokenizer.add_tokens(self._tokens)
        longest = max(map(len, tokenizer(list(_captions(config))).input_ids))
        if longest > tokenizer.model_max_length:
            raise ShardtrainError(
                f"--num_vectors {count} is {longest - tokenizer.model_max_length} more than a caption has room for"
            )

        model = blueprint.model
        name = self.support.embedding_layer(model)
        extended = ExtendedEmbedding(model.get_submodule(name), first_new_id, count)
        model.set_submodule(name, extended)
        if table := blueprint.weights.pop(f"{name}.weight", None):
            blueprint.weights[f"{name}.base_layer.weight"] = table
            rows = partial(table.read, slice(initial[0], initial[0] + 1))
            blueprint.weights[f"{name}.new_rows"] = LazyTensor.computed(
                extended.new_rows.shape, lambda: rows().expand(count, -1)
            )

    def exports(self, blueprints: Blueprints) -> list[Export]:
        return [
            Export("", self.support.filename(component), {self._tokens[0]: f"{component}.{name}"})
            for component in self.family.trainable_text_encoders
            for name, parameter in blueprints[component].model.named_parameters()
            if parameter.requires_grad
        ]

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        pipeline = make_pipeline({})
        for name in self.family.trainable_text_encoders:
            pipeline.load_textual_inversion(
                str(folder),
                weight_name=self.support.filename(name),
                text_encoder=getattr(pipeline, name),
                tokenizer=getattr(pipeline, self.family.tokenizer_of(name)),
            )
        return pipeline

    def usage(self, result: str) -> list[str]:
        return self.family.loading_code() + [
            f"pipeline.load_textual_inversion({result!r}, weight_name={self.support.filename(name)!r}, "
            f"text_encoder=pipeline.{name}, tokenizer=pipeline.{self.family.tokenizer_of(name)})"
            for name in self.family.trainable_text_encoders
        ]


def _tokens(settings: TextualInversionSettings) -> list[str]:
    """Return the names that the stock loader gives to a word's vectors."""
    word = settings.placeholder_token or ""
    return [word, *(f"{word}_{index}" for index in range(1, settings.num_vectors))]


def _captions(settings: TextualInversionSettings) -> tuple[str, ...]:
    kind, words = settings.learnable_property, " ".join(_tokens(settings))
    return tuple(f"a {quality}{noun} {_LINKS[kind]} {words}" for noun in _KINDS[kind] for quality in _QUALITIES)
