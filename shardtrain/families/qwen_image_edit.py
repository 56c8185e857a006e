"""These are the families of Qwen-Image-Edit and Edit-Plus, whose text encoder sees the reference images too."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock
from PIL import Image
from torch.nn.functional import pad

from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings import Encoding
from shardtrain.data.fields import CAPTION, MOST_REFERENCES, REFERENCE, Fields
from shardtrain.data.images import Size, to_image
from shardtrain.families.base_model import BaseModel
from shardtrain.families.encoders import Encoder, Models
from shardtrain.families.family import CAPTIONS
from shardtrain.families.language_model import AttentionLora, DreamBoothFineTuning, hidden_states
from shardtrain.families.qwen_image import QwenImage
from shardtrain.families.text_to_image import REFERENCE_SETTINGS
from shardtrain.utils.log import log
from shardtrain.utils.torch_internals import is_tracing

_PROCESSOR = "processor"
_NATIVE_SIDE = 1024


class QwenImageEdit(QwenImage):
    name = "qwen_image_edit"
    pipeline = "QwenImageEditPipeline"
    honours = (*QwenImage.honours, *REFERENCE_SETTINGS)
    supports = (DreamBoothFineTuning, AttentionLora)
    # With random crops not even the captions could be precomputed.
    defaults = {**QwenImage.defaults, "center_crop": True}
    most_references, needs_references = 1, True
    # The pixels that the pipeline scales a reference to for the text encoder.
    seen_area: ClassVar[int] = _NATIVE_SIDE**2

    def __init__(self, config: TrainConfig, base: BaseModel, seed: int) -> None:
        super().__init__(config, base, seed)
        if config.resolution != _NATIVE_SIDE:
            log.info(
                f"References are trained at --resolution {config.resolution}, but {self.pipeline} always scales "
                f"them as for {_NATIVE_SIDE}, also in validation."
            )

    @classmethod
    def required_components(cls) -> list[str]:
        return [*super().required_components(), _PROCESSOR]

    @cached_property
    def _stock(self) -> Any:
        return getattr(diffusers, self.pipeline)(None, None, None, None, None, None)

    def make_encoders(self) -> dict[str, Encoder]:
        encoders = super().make_encoders()
        self.tokenizers[_PROCESSOR] = self.base.tokenizer(_PROCESSOR)
        text = replace(encoders[CAPTIONS], other_components=tuple(self.tokenizers), reads_on_host=True)
        return encoders | {CAPTIONS: text}

    def fields(self, config: TrainConfig) -> Fields:
        return tuple(
            replace(f, encoder_also_reads=(REFERENCE,)) if f.name == CAPTION else f for f in super().fields(config)
        )

    def picture_marks(self, count: int) -> str:
        """Return what precedes a caption, to say where the pictures go. This template has its own mark."""
        return ""

    def encode_text(self, models: Models, captions: list[str], device: torch.device, *references: Any) -> Encoding:
        processor, (pixels,) = self.tokenizers[_PROCESSOR], references
        sizes, marks = [self._seen_size(each) for each in pixels], self.picture_marks(len(pixels))
        patches = sum(processor.image_processor.get_number_of_image_patches(h, w, {}) for w, h in sizes)
        pictured = patches // processor.image_processor.merge_size**2 + len(self.tokenize([marks]).input_ids[0])
        length = self.dropped_tokens + pictured + self.length
        if is_tracing():
            # The vision tower needs real values. As many tokens of text cost nearly the same.
            states = hidden_states(models, device, input_ids=[[0] * length] * len(captions))[-1]
            return {"tokens": list(states[:, self.dropped_tokens :])}

        images = [
            to_image(each[row].numpy()).resize(size, Image.Resampling.LANCZOS)
            for row in range(len(captions))
            for each, size in zip(pixels, sizes, strict=True)
        ]
        texts = [self.in_template(marks + self._without_marks(caption)) for caption in captions]
        inputs = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
        # Always to the full length, so that not even a caption's rounding depends on the others in its batch.
        ids, mask = (pad(each, (0, length - each.shape[1])) for each in (inputs.input_ids, inputs.attention_mask))
        pictures = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        states = hidden_states(models, device, input_ids=ids, attention_mask=mask, **pictures)[-1]
        return {
            "tokens": [row[self.dropped_tokens : end] for row, end in zip(states, mask.sum(1).tolist(), strict=True)]
        }

    def _seen_size(self, pixels: torch.Tensor) -> Size:
        return stock.calculate_dimensions(self.seen_area, pixels.shape[-1] / pixels.shape[-2])

    def _without_marks(self, caption: str) -> str:
        """The processor would look for one more picture for each of these in a caption."""
        for token in (self.tokenizers[_PROCESSOR].image_token, self.tokenizers[_PROCESSOR].video_token):
            caption = caption.replace(token, " ")
        return caption


class QwenImageEditPlus(QwenImageEdit):
    name = "qwen_image_edit_plus"
    pipeline = "QwenImageEditPlusPipeline"
    most_references = MOST_REFERENCES
    seen_area = stock.CONDITION_IMAGE_SIZE

    def picture_marks(self, count: int) -> str:
        return "".join(f"Picture {number + 1}: <|vision_start|><|image_pad|><|vision_end|>" for number in range(count))
