"""The base class of families with a VAE and text encoders."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from shardtrain.config.groups.families import TextLengthSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import MASKED_IMAGES
from shardtrain.data.encodings.batching import Encoding, listed, stacked
from shardtrain.data.fields import REFERENCE, Fields, asks_for_references, caption_field, reference_field
from shardtrain.distributed.device import send
from shardtrain.families.base.codecs import VAE, VaeCodec
from shardtrain.families.base.controls import Control, Inpainting, chosen_control
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.family import CAPTIONS, IMAGES, Family, Inputs
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.widening import widen
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import tree_map_only

# Most pipelines refuse a larger max_sequence_length.
MOST_TOKENS = 512
# Every family that takes reference images honours these.
REFERENCE_SETTINGS = ("reference_image_column", "reference_data_dir")


class TextLimit(NamedTuple):
    tokens: int
    # What --max_sequence_length can raise it to.
    at_most: int


class TextToImage(Family):
    honours: ClassVar[tuple[str, ...]] = (
        *("pretrained_vae_model_name_or_path", "upcast_vae", "tokenizer_name", "single_file_config"),
        *("caption_column", "default_caption", "proportion_empty_prompts", "instance_prompt"),
        *("shuffle_caption", "caption_tag_dropout_rate", "keep_tokens"),
        *("with_prior_preservation", "train_text_encoder"),
        *("validation_prompt", "validation_negative_prompt", "validation_guidance_scale", "validation_size"),
    )
    # The settings that a subclass cannot honour, of those and of its groups.
    refuses: ClassVar[tuple[str, ...]] = ()
    # Each has a tokenizer, named like it.
    text_encoders: ClassVar[tuple[str, ...]]
    # Those that some published models lack.
    optional_text_encoders: ClassVar[tuple[str, ...]] = ()
    # The one that reads --max_sequence_length tokens, if `TextLengthSettings` is among the settings.
    long_text_encoder: ClassVar[str | None] = None
    codec_class: ClassVar[type[VaeCodec]] = VaeCodec
    codec_options: ClassVar[Mapping[str, Any]] = {}
    codec: VaeCodec
    # The side of the square of latent positions that the denoiser takes as one token.
    patch_size = 1
    # How many reference images a sample may have, and whether a run may do without.
    most_references: ClassVar[int] = 0
    needs_references: ClassVar[bool] = False
    # The denoiser's layer that is widened for one of `controls`.
    input_layer: ClassVar[str | None] = None

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        if control := self.control_for(base, config.given):
            self.control, self.pipeline = control(self, config), control.pipeline
            if base.config_of(self.denoiser)["in_channels"] != self._input_width(base, control):
                self.widened_layer = self.input_layer
        super().__init__(config, base, seed)

    @classmethod
    def control_for(cls, base: BaseModel, given: Mapping[str, Any]) -> type[Control] | None:
        if not (cls.controls and {cls.denoiser, VAE} <= base.components.keys()):
            return None
        widths = {control: cls._input_width(base, control) for control in cls.controls}
        found, model = base.config_of(cls.denoiser)["in_channels"], f"the {cls.denoiser} of {base.root}"
        return chosen_control(widths, cls._input_width(base, None), found, given, model)

    @classmethod
    def _input_width(cls, base: BaseModel, control: type[Control] | None) -> int:
        codec = cls.codec_class(base.config_of(VAE), torch.float32, **cls.codec_options)
        return (codec.channels + (control.added_channels(codec) if control else 0)) * cls.patch_size**2

    @classmethod
    def setting_names(cls) -> set[str]:
        return super().setting_names().union(REFERENCE_SETTINGS if cls.most_references else ()) - set(cls.refuses)

    @classmethod
    def required_components(cls) -> list[str]:
        encoders = [name for name in cls.text_encoders if name not in cls.optional_text_encoders]
        return [*super().required_components(), VAE, *encoders]

    @abstractmethod
    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        """Return the embeddings that the stock pipeline would make."""

    def text_options(self) -> tuple[object, ...]:
        """Return the settings on which `encode_text` depends. Stored embeddings are kept apart by them."""
        return (self.text_length,) if self.long_text_encoder else ()

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        """Return the pipeline's arguments that stand for a prompt, given what `encode_text` made of that one.

        Those of a negative prompt have the same names after "negative_". A family that leaves this out has its text
        encoders loaded for each validation.
        """
        raise NotImplementedError

    @property
    def takes_embeddings(self) -> bool:
        return type(self).prompt_arguments is not TextToImage.prompt_arguments

    @cached_property
    def text_length(self) -> int:
        return self.settings(TextLengthSettings).max_sequence_length

    @property
    def size_multiple(self) -> int:
        return max(8, self.codec.scale * self.patch_size)

    def make_codec(self) -> VaeCodec:
        vae_config = self.base.config_of(VAE)
        overflows = self.dtype == torch.float16 and vae_config.get("force_upcast", True)
        dtype = torch.float32 if overflows or self._config.upcast_vae else self.dtype
        return self.codec_class(vae_config, dtype, **self.codec_options)

    def make_encoders(self) -> dict[str, Encoder]:
        present = tuple(name for name in self.text_encoders if name in self.base.components)
        self.tokenizers = {name: self.base.tokenizer(name) for name in map(self.tokenizer_of, present)}
        options, collate = (self.dtype, *self.text_options()), listed if self.padding_mask else stacked
        text = Encoder(present, self._encode, tuple(self.tokenizers), options, collate=collate)
        masked = self.further_vae_encoders(MASKED_IMAGES) if isinstance(self.control, Inpainting) else {}
        return {**super().make_encoders(), **masked, CAPTIONS: text}

    def further_vae_encoders(self, *names: str) -> dict[str, Encoder]:
        """Return the VAE's encoder under other names, each of which is precomputed, or not, on its own."""
        encoder = self.codec.encoder()
        return {name: replace(encoder, options=(*encoder.options, name)) for name in names}

    def blueprint(self, name: str) -> Blueprint:
        blueprint = super().blueprint(name)
        if name == self.denoiser and self.widened_layer:
            widen(blueprint, self.widened_layer, self._input_width(self.base, type(self.control)))
        return blueprint

    def fields(self, config: TrainConfig) -> Fields:
        if config.with_prior_preservation and (self.control or self._edits(config)):
            given = "conditions" if self.control else "references"
            raise ShardtrainError(f"--with_prior_preservation does not work with {given}: class images have none")
        references = [reference_field(config, self.most_references, IMAGES)] if self._edits(config) else []
        fields = (*super().fields(config), *references, caption_field(config, CAPTIONS))
        return self.control.data_fields(fields, config) if self.control else fields

    def _edits(self, config: TrainConfig) -> bool:
        return self.needs_references or bool(self.most_references and asks_for_references(config))

    @property
    def task(self) -> str:
        return "image-to-image" if self.control or self._edits(self._config) else "text-to-image"

    def with_references(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return the noisy latents, and then those of each reference, of which the pipelines take the mode."""
        means = inputs.encodings[REFERENCE]["mean"] if REFERENCE in inputs.encodings else []
        return [inputs.noisy, *map(self.latent_mode, means)]

    def latent_mode(self, mean: torch.Tensor) -> torch.Tensor:
        """Return the likeliest latents of an encoded picture, normalised and in the compute dtype."""
        return self.codec.normalized(mean.float()).to(self.dtype)

    def pack_latents(self, *images: torch.Tensor) -> torch.Tensor:
        """Make one sequence of the images' latents, with a token for each patch."""
        tokens = [pixel_unshuffle(image, self.patch_size).flatten(2).transpose(1, 2).contiguous() for image in images]
        return torch.cat(tokens, dim=1) if tokens[1:] else tokens[0]

    def unpack_latents(self, tokens: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Invert `pack_latents` for the first image, which has the size of `like`."""
        rows, columns = (side // self.patch_size for side in like.shape[2:])
        return pixel_shuffle(tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), self.patch_size)

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        length = {"max_sequence_length": self.text_length} if self.long_text_encoder else {}
        arguments = super().call_arguments(prompt, width, height) | length
        return self.control.call_arguments(arguments) if self.control else arguments

    @contextmanager
    def sampling(self, pipeline: Any, denoisers: Iterable[str]) -> Iterator[None]:
        with super().sampling(pipeline, denoisers), self.control.sampling(pipeline) if self.control else nullcontext():
            yield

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
        if encoder == self.long_text_encoder:
            return TextLimit(self.text_length, MOST_TOKENS)
        tokens = self.tokenizers[self.tokenizer_of(encoder)].model_max_length
        return TextLimit(tokens, tokens)

    def token_ids(self, encoder: str, captions: list[str], device: torch.device) -> Any:
        tokenizer, length = self.tokenizers[self.tokenizer_of(encoder)], self.text_limit(encoder).tokens
        tokens = tokenizer(captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return send(tokens.input_ids, device)

    def encode_with_both_clips(
        self, models: Models, captions: list[str], device: torch.device
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the first two encoders' last but one hidden states side by side, and the first output of each."""
        outputs = [
            models[name](self.token_ids(name, captions, device), output_hidden_states=True)
            for name in self.text_encoders[:2]
        ]
        return torch.cat([output.hidden_states[-2] for output in outputs], dim=-1), [output[0] for output in outputs]

    def _encode(self, models: Models, device: torch.device, captions: list[str], *others: Any) -> Encoding:
        text = self.encode_text(models, captions, device, *others)
        return tree_map_only(torch.Tensor, lambda t: t.to(self.dtype) if t.is_floating_point() else t, text)
