"""Rewards, which score a model's samples. docs/plugins.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from io import BytesIO
from statistics import fmean
from typing import Any

import torch
import transformers
from PIL import Image

from shardtrain.config.groups.algorithms import ClipSettings
from shardtrain.config.registry import Component, Registry
from shardtrain.config.schema import TrainConfig
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

# A picture, or the frames of a clip.
Media = Image.Image | list[Image.Image]

_JPEG_QUALITY = 95
_MOST_FRAMES_SCORED = 8


class Reward(Component, ABC):
    def __init__(self, config: TrainConfig) -> None:
        self._config = config

    def memory_bytes(self) -> int:
        """Return what the reward takes on each device, without loading anything."""
        return 0

    def check_files(self) -> None:
        """Find what `load` will need, or raise. A run calls this before any long work, and a plan never does."""

    def load(self, device: torch.device) -> None:
        """Load what `score` needs. Each rank has its own copy."""

    @abstractmethod
    def score(self, samples: list[Media], prompt: str) -> Sequence[float]:
        """Return a number for each of a prompt's samples. Higher is better."""


class JpegSize(Reward):
    """Minus the kilobytes of a JPEG file, or the mean of that over a clip's frames."""

    name = "jpeg_size"

    def score(self, samples: list[Media], prompt: str) -> list[float]:
        def kilobytes(picture: Image.Image) -> float:
            picture.save(file := BytesIO(), "JPEG", quality=_JPEG_QUALITY)
            return file.tell() / 1000

        return [-fmean(map(kilobytes, _frames(sample))) for sample in samples]


class Clip(Reward):
    """The cosine between the embeddings of a picture and its prompt, or its mean over some of a clip's frames."""

    name = "clip"
    settings_groups = (ClipSettings,)

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        if not (source := self.settings(ClipSettings).reward_model):
            raise ShardtrainError("--reward clip needs --reward_model, such as yuvalkirstain/PickScore_v1")
        self._source = source
        with torch.device("meta"):
            self._model = transformers.AutoModel.from_config(self._pretrained(transformers.AutoConfig))
        if not hasattr(self._model, "get_image_features") or not hasattr(self._model, "get_text_features"):
            raise ShardtrainError(
                f"--reward_model: {source} is a {type(self._model).__name__}, and no CLIP-style model"
            )

    def memory_bytes(self) -> int:
        return 4 * sum(parameter.numel() for parameter in self._model.parameters())

    def check_files(self) -> None:
        ModelLocation(self._source, cache_dir=self._config.cache_dir).weight_files()
        self._pretrained(transformers.AutoProcessor)

    def load(self, device: torch.device) -> None:
        self._model = self._pretrained(transformers.AutoModel, dtype=torch.float32).to(device)
        self._processor, self._device = self._pretrained(transformers.AutoProcessor), device

    def score(self, samples: list[Media], prompt: str) -> list[float]:
        text = self._processor.tokenizer([prompt], padding="max_length", truncation=True, return_tensors="pt")
        wanted, scores = self._model.get_text_features(**text.to(self._device)).pooler_output, []
        for shown in map(some_frames, samples):
            pixels = self._processor.image_processor(shown, return_tensors="pt").to(self._device)
            seen = self._model.get_image_features(**pixels).pooler_output
            scores.append(torch.cosine_similarity(seen, wanted).mean().item())
        return scores

    def _pretrained(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(
                self._source, cache_dir=self._config.cache_dir, trust_remote_code=False, **options
            )
        except (OSError, ValueError) as error:
            raise ShardtrainError(f"--reward_model: {self._source} cannot be loaded: {error}") from error


def _frames(sample: Media) -> list[Image.Image]:
    return sample if isinstance(sample, list) else [sample]


def some_frames(sample: Media) -> list[Image.Image]:
    """Return a picture, or a few frames from all over a clip."""
    frames = _frames(sample)
    return frames[:: -(-len(frames) // _MOST_FRAMES_SCORED)]


REWARDS: Registry[type[Reward]] = Registry("--reward", JpegSize, Clip)
