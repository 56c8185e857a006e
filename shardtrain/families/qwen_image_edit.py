"""The families of Qwen-Image-Edit and Edit-Plus, whose text encoder sees the reference images too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock
from PIL import Image
from torch.nn.functional import pad

from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import Fields
from shardtrain.data.media.images import Size, from_image, to_image
from shardtrain.distributed.device import send
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.language_model import LanguageModelFamily
from shardtrain.families.qwen_image import QwenImage
from shardtrain.utils.torch_internals import is_tracing

_PROCESSOR = "processor"
_REFERENCES = "references"
# The pipelines scale every reference to this for the VAE, whatever the size of the sample.
_REFERENCE_AREA = stock.VAE_IMAGE_SIZE
# The models learned with a picture's tokens on a grid, as transformers 4 placed them. Version 5 does so only if it is
# told which tokens those are, which the stock pipelines leave out: huggingface/diffusers#14194.
_MARKING_CODE = [
    "def mark_pictures(encoder, args, given):",
    '    return args, {"mm_token_type_ids": (given["input_ids"] == encoder.config.image_token_id).int()} | given',
    "pipeline.text_encoder.register_forward_pre_hook(mark_pictures, with_kwargs=True)",
]


class QwenImageEdit(QwenImage):
    name = "qwen_image_edit"
    pipeline = "QwenImageEditPipeline"
    supports = LanguageModelFamily.supports
    # With random crops not even the captions could be precomputed.
    defaults = {**QwenImage.defaults, "center_crop": True}
    most_references, needs_references = 1, True
    # The pixels that the pipeline scales a reference to for the text encoder.
    seen_area: ClassVar[int] = _REFERENCE_AREA

    @classmethod
    def required_components(cls) -> list[str]:
        return [*super().required_components(), _PROCESSOR]

    @cached_property
    def _stock(self) -> Any:
        return getattr(diffusers, self.pipeline)(None, None, None, None, None, None)

    def make_encoders(self) -> dict[str, Encoder]:
        encoders = super().make_encoders()
        self.tokenizers[_PROCESSOR] = self.base.tokenizer(_PROCESSOR)
        text = replace(encoders["captions"], other_components=tuple(self.tokenizers), reads_on_host=True)
        options = (*encoders["images"].options, _REFERENCE_AREA)
        references = replace(encoders["images"], encode=self._encode_reference, options=options, reads_on_host=True)
        return encoders | {"captions": text, _REFERENCES: references}

    def fields(self, config: TrainConfig) -> Fields:
        changes: dict[str, Any] = {"caption": {"encoder_also_reads": ("reference",)}}
        changes["reference"] = {"encoder": _REFERENCES}
        return tuple(replace(field, **changes.get(field.name, {})) for field in super().fields(config))

    def text_options(self) -> tuple[object, ...]:
        return (*super().text_options(), "pictures on a grid")

    def _encode_reference(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        size, encodings = _scaled_size(pixels, _REFERENCE_AREA), []
        # One at a time, since the batch was sized for the pictures as they were.
        for picture in pixels:
            scaled = (
                torch.empty(3, *size[::-1]) if is_tracing() else torch.from_numpy(from_image(_resized(picture, size)))
            )
            encodings.append(self.codec.encode(models, device, send(scaled[None], device)))
        return {part: torch.cat([encoding[part] for encoding in encodings]) for part in encodings[0]}

    def picture_marks(self, count: int) -> str:
        """Return what precedes a caption, to say where the pictures go. This template has its own mark."""
        return ""

    def encode_text(self, models: Models, captions: list[str], device: torch.device, *references: Any) -> Encoding:
        processor, (pixels,) = self.tokenizers[_PROCESSOR], references
        sizes, marks = [_scaled_size(each, self.seen_area) for each in pixels], self.picture_marks(len(pixels))
        patches = sum(processor.image_processor.get_number_of_image_patches(h, w, {}) for w, h in sizes)
        pictured = patches // processor.image_processor.merge_size**2 + len(self.tokenize([marks]).input_ids[0])
        length = self.dropped_tokens + pictured + self.text_length
        if is_tracing():
            # The vision tower needs real values. As many tokens of text cost nearly the same.
            states = self.hidden_states(models, device, input_ids=[[0] * length] * len(captions))[-1]
            return {"tokens": list(states[:, self.dropped_tokens :])}

        images = [
            _resized(each[row], size) for row in range(len(captions)) for each, size in zip(pixels, sizes, strict=True)
        ]
        texts = [self.in_template(marks + self._without_marks(caption)) for caption in captions]
        inputs = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
        # Always to the full length, so that not even a caption's rounding depends on the others in its batch.
        ids, mask = (pad(each, (0, length - each.shape[1])) for each in (inputs.input_ids, inputs.attention_mask))
        pictures = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        pictures["mm_token_type_ids"] = (ids == processor.image_token_id).int()
        states = self.hidden_states(models, device, input_ids=ids, attention_mask=mask, **pictures)[-1]
        return {
            "tokens": [row[self.dropped_tokens : end] for row, end in zip(states, mask.sum(1).tolist(), strict=True)]
        }

    @contextmanager
    def sampling(self, pipeline: Any, denoisers: Iterable[str]) -> Iterator[None]:
        marking = pipeline.text_encoder.register_forward_pre_hook(_mark_pictures, with_kwargs=True)
        with marking, super().sampling(pipeline, denoisers):
            yield

    def preparing_code(self) -> list[str]:
        return [*_MARKING_CODE, *super().preparing_code()]

    def _without_marks(self, caption: str) -> str:
        """Remove the tokens for which the processor would look for another picture."""
        for token in (self.tokenizers[_PROCESSOR].image_token, self.tokenizers[_PROCESSOR].video_token):
            caption = caption.replace(token, " ")
        return caption


class QwenImageEditPlus(QwenImageEdit):
    name = "qwen_image_edit_plus"
    pipeline = "QwenImageEditPlusPipeline"
    most_references = 10
    seen_area = stock.CONDITION_IMAGE_SIZE

    def picture_marks(self, count: int) -> str:
        return "".join(f"Picture {number + 1}: <|vision_start|><|image_pad|><|vision_end|>" for number in range(count))


def _scaled_size(pixels: torch.Tensor, area: int) -> Size:
    return stock.calculate_dimensions(area, pixels.shape[-1] / pixels.shape[-2])


def _resized(picture: torch.Tensor, size: Size) -> Image.Image:
    return to_image(picture.numpy()).resize(size, Image.Resampling.LANCZOS)


def _mark_pictures(encoder: Any, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, {"mm_token_type_ids": (given["input_ids"] == encoder.config.image_token_id).int()} | given
