"""The base class of families that make video from text, or from text and a first frame."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import IMAGE, Fields, video_field
from shardtrain.data.media import video
from shardtrain.families.base.family import IMAGES
from shardtrain.families.base.text_to_image import TextToImage
from shardtrain.utils.errors import ShardtrainError

_FRAMES_SHOWN = 5


class TextToVideo(TextToImage):
    honours = (*TextToImage.honours, "num_frames", "fps")
    refuses: ClassVar[tuple[str, ...]] = ("train_text_encoder", "with_prior_preservation")
    sample_suffix = ".mp4"
    sample_code = "frames = {}.frames[0]"
    # The frames a second that the model was trained on.
    native_fps: float = 16
    # Whether the pipeline continues a first frame.
    from_image = False

    @property
    def task(self) -> str:
        return "image-to-video" if self.from_image else "text-to-video"

    @property
    def frame_step(self) -> int:
        """The number of frames in each latent frame after the first, which has one."""
        return self.codec.vae_config["scale_factor_temporal"]

    @property
    def _fps(self) -> float:
        return self._config.fps or self.native_fps

    def fields(self, config: TrainConfig) -> Fields:
        step, least = self.frame_step, 1 + self.from_image
        for length in config.num_frames or (0,):
            if length < least or (length - 1) % step:
                fitting = max(1 + step * self.from_image, 1 + (length - 1) // step * step)
                raise ShardtrainError(
                    f"--num_frames {length} does not suit this model: choose {fitting} or {fitting + step}"
                )
        first_frame: dict[str, Any] = {"pipeline_argument": "image", "validation_flag": "validation_image"}
        first_frame |= {"validation_paths": config.validation_image, "takes_images": False}
        clips = replace(video_field(config, self._fps, IMAGES), **first_frame if self.from_image else {})
        return tuple(clips if field.name == IMAGE else field for field in super().fields(config))

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return super().call_arguments(prompt, width, height) | {"num_frames": max(self._config.num_frames)}

    def write_sample(self, pipeline: Any, arguments: dict[str, Any], path: Path) -> None:
        video.write_mp4((pipeline(**arguments).frames[0] * 255).round().astype(np.uint8), self._fps, path)

    def previews(self, path: Path) -> list[Image.Image]:
        source, numbers = path.read_bytes(), np.linspace(0, max(self._config.num_frames) - 1, _FRAMES_SHOWN).round()
        return [next(video.read_frames(source, int(number), 1, self._fps)) for number in np.unique(numbers)]
