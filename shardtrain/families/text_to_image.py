"""Families with a VAE and text encoders have this much in common."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch

from shardtrain.data.encodings import Encoding, stacked
from shardtrain.data.fields import Fields, caption_field
from shardtrain.distributed.device import send
from shardtrain.families.encoders import Encoder, Models
from shardtrain.families.family import CAPTIONS, Family
from shardtrain.families.latents import VAE, VaeCodec
from shardtrain.utils.torch_internals import tree_map_only

# Most pipelines refuse a larger max_sequence_length.
MOST_TOKENS = 512
# Every family with captions honours these.
TEXT_SETTINGS = (
    *("pretrained_vae_model_name_or_path", "upcast_vae", "tokenizer_name", "single_file_config"),
    *("caption_column", "default_caption", "proportion_empty_prompts", "instance_prompt", "with_prior_preservation"),
    *("validation_prompt", "validation_guidance_scale", "validation_size"),
)


class TextLimit(NamedTuple):
    tokens: int
    # What --max_sequence_length can raise it to.
    at_most: int


class TextToImage(Family):
    honours: ClassVar[tuple[str, ...]] = (*TEXT_SETTINGS, "train_text_encoder", "validation_negative_prompt")
    # Each has a tokenizer, named like it.
    text_encoders: ClassVar[tuple[str, ...]]
    # Those that some published models lack.
    optional_text_encoders: ClassVar[tuple[str, ...]] = ()
    # Embeddings of different lengths are `listed` instead.
    collate_text = staticmethod(stacked)
    codec_class: ClassVar[type[VaeCodec]] = VaeCodec
    codec: VaeCodec

    @classmethod
    def required_components(cls) -> list[str]:
        encoders = [name for name in cls.text_encoders if name not in cls.optional_text_encoders]
        return [*super().required_components(), VAE, *encoders]

    @abstractmethod
    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        """Return the embeddings that the stock pipeline would make."""

    def text_options(self) -> tuple[object, ...]:
        """Return the settings on which `encode_text` depends. Stored embeddings are kept apart by them."""
        return ()

    def make_codec(self) -> VaeCodec:
        vae_config = self.base.components[VAE].config()
        overflows = self.dtype == torch.float16 and vae_config.get("force_upcast", True)
        return self.codec_class(vae_config, torch.float32 if overflows or self._config.upcast_vae else self.dtype)

    def make_encoders(self) -> dict[str, Encoder]:
        present = tuple(name for name in self.text_encoders if name in self.base.components)
        self.tokenizers = {name: self.base.tokenizer(name) for name in map(self.tokenizer_of, present)}
        options = (self.dtype, *self.text_options())
        text = Encoder(present, self._encode, tuple(self.tokenizers), options, collate=self.collate_text)
        return {**super().make_encoders(), CAPTIONS: text}

    def fields(self) -> Fields:
        return (*super().fields(), caption_field(self._config, CAPTIONS))

    def storage_dtype(self, name: str) -> torch.dtype:
        return self.codec.dtype if name == VAE else self.dtype

    def tokenizer_of(self, text_encoder: str) -> str:
        return text_encoder.replace("text_encoder", "tokenizer")

    def plain_tokenizer(self, encoder: str) -> Any:
        """Return the encoder's tokenizer, also where the pipeline has it inside a processor."""
        tokenizer = self.tokenizers[self.tokenizer_of(encoder)]
        return getattr(tokenizer, "tokenizer", tokenizer)

    def text_limit(self, encoder: str) -> TextLimit:
        """Return how many tokens of a caption the encoder reads. The rest are cut off."""
        tokens = self.tokenizers[self.tokenizer_of(encoder)].model_max_length
        return TextLimit(tokens, tokens)

    def token_ids(self, encoder: str, captions: list[str], device: torch.device) -> Any:
        tokenizer, length = self.tokenizers[self.tokenizer_of(encoder)], self.text_limit(encoder).tokens
        tokens = tokenizer(captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return send(tokens.input_ids, device)

    def _encode(self, models: Models, device: torch.device, captions: list[str], *others: Any) -> Encoding:
        text = self.encode_text(models, captions, device, *others)
        return tree_map_only(torch.Tensor, lambda t: t.to(self.dtype) if t.is_floating_point() else t, text)
