"""The base class of flow-matching families whose text encoder is a language model."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import torch

from shardtrain.config.groups.families import FlowMatchingSettings, FluxSettings, TextLengthSettings
from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.batching import Encoding
from shardtrain.distributed.device import send
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.objectives import FlowMatching, Objective
from shardtrain.families.base.support import DREAMBOOTH_DEFAULTS, FineTuningSupport, LoraSupport
from shardtrain.families.base.text_to_image import MOST_TOKENS, TextLimit, TextToImage
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


class _Lora(LoraSupport):
    defaults = DREAMBOOTH_DEFAULTS
    denoiser_layers = ("to_q", "to_k", "to_v", "to_out.0")


class _FineTuning(FineTuningSupport):
    defaults = DREAMBOOTH_DEFAULTS


class LanguageModelFamily(TextToImage):
    settings_groups: ClassVar[tuple[type, ...]] = (FlowMatchingSettings, TextLengthSettings, FluxSettings)
    refuses: ClassVar[tuple[str, ...]] = ("train_text_encoder",)
    supports: ClassVar[tuple[type, ...]] = (_FineTuning, _Lora)
    defaults = {"max_sequence_length": MOST_TOKENS, "weighting_scheme": "none", "image_interpolation_mode": "bilinear"}
    denoiser = "transformer"
    text_encoders = ("text_encoder",)
    long_text_encoder = "text_encoder"
    patch_size = 2

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        super().__init__(config, base, seed)
        self.guidance_scale = config.of(FluxSettings).guidance_scale
        # diffusers' commands pass it to every one of these families, so it is not refused.
        if not self.takes_guidance and not OPTIONS["guidance_scale"].is_default(self.guidance_scale):
            log.warning(
                f"--guidance_scale has no effect, since {self.name} takes none. See --validation_guidance_scale."
            )

    @abstractmethod
    def in_template(self, caption: str) -> str:
        """Return the text that the stock pipeline tokenizes for a caption."""

    def make_objective(self) -> Objective:
        return FlowMatching(self.base.scheduler_config, self.settings(FlowMatchingSettings), patch=self.patch_size)

    def prompt_arguments(self, text: Encoding) -> dict[str, Any]:
        return {"prompt_embeds": text["tokens"]}

    @property
    def dropped_tokens(self) -> int:
        """The number of tokens at the template's start, which the encoder reads but the transformer does not get."""
        return 0

    def text_options(self) -> tuple[object, ...]:
        return (self.text_length, self.in_template(""))

    def text_limit(self, encoder: str) -> TextLimit:
        return TextLimit(self.text_length - self._template_tokens, MOST_TOKENS - self._template_tokens)

    @cached_property
    def _template_tokens(self) -> int:
        count = len(self.tokenize([self.in_template("")]).input_ids[0]) - self.dropped_tokens
        if count >= self.text_length:
            raise ShardtrainError(
                f"--max_sequence_length {self.text_length} leaves no room beside the template's {count} tokens"
            )
        return count

    def tokenize(self, texts: list[str], **options: Any) -> Any:
        return self.plain_tokenizer("text_encoder")(texts, **options)

    def in_chat(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self.tokenizers["tokenizer"].apply_chat_template(messages, tokenize=False, **options)
        except ValueError as error:
            raise ShardtrainError(f"{self.base.components['tokenizer']}: has no usable chat template") from error

    def padded_states(self, models: Models, captions: list[str], device: torch.device) -> tuple[torch.Tensor, ...]:
        """Return every layer's hidden states, with those of the padding."""
        tokens = self._padded_tokens(captions)
        return self.hidden_states(models, device, input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)

    def unpadded_states(
        self, models: Models, captions: list[str], device: torch.device, layer: int
    ) -> list[torch.Tensor]:
        """Return one layer's hidden states for each caption's own tokens."""
        tokens = self._padded_tokens(captions, padding_side="right")
        # The encoder is causal, so padding that follows a caption needs no mask.
        states = self.hidden_states(models, device, input_ids=tokens.input_ids)[layer]
        return [row[self.dropped_tokens : sum(mask)] for row, mask in zip(states, tokens.attention_mask, strict=True)]

    def hidden_states(self, models: Models, device: torch.device, **inputs: Any) -> tuple[torch.Tensor, ...]:
        """Run the encoder on inputs from the host, and return every layer's hidden states."""
        encoder = models["text_encoder"]
        tensors = {name: send(torch.as_tensor(rows), device) for name, rows in inputs.items()}
        # The logits of every token would be several times as large as all of the hidden states.
        options = {"logits_to_keep": 1} if hasattr(encoder, "lm_head") else {}
        return encoder(**tensors, **options, output_hidden_states=True, use_cache=False).hidden_states

    def _padded_tokens(self, captions: list[str], **options: Any) -> Any:
        # Always to the full length, so that not even a caption's rounding depends on the others in its batch.
        texts, length = list(map(self.in_template, captions)), self.dropped_tokens + self.text_length
        return self.tokenize(texts, padding="max_length", max_length=length, truncation=True, **options)
