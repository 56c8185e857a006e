"""The family of Wan's VACE models, which follow a control video, a mask and reference images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import interpolate, pad, pixel_unshuffle

from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import CONTROL_VIDEOS, vace_fields
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import Fields
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.family import Inputs
from shardtrain.families.wan import Wan


class WanVace(Wan):
    name = "wan_vace"
    pipeline = "WanVACEPipeline"
    refuses = (*Wan.refuses, "image_to_video")
    most_references = 10

    @property
    def task(self) -> str:
        return "video-to-video"

    def make_encoders(self) -> dict[str, Encoder]:
        encoders = super().make_encoders() | self.further_vae_encoders("masked images", CONTROL_VIDEOS)
        return encoders | {"images": replace(encoders["images"], encode=self._encode_clip_or_reference)}

    def _encode_clip_or_reference(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        return self.codec.encode(models, device, pixels if pixels.ndim == 5 else pixels[:, :, None])

    def fields(self, config: TrainConfig) -> Fields:
        return vace_fields(super().fields(config), config, self.codec.scale)

    def _references(self, encodings: Mapping[str, Encoding]) -> list[torch.Tensor]:
        means = encodings["reference"]["mean"] if "reference" in encodings else []
        return [self.codec.normalized(mean.float()) for mean in means]

    def clean_latents(self, encodings: Mapping[str, Encoding], field: str, draws: Draws) -> torch.Tensor:
        """Put the references before the clip, the last one first. The pipeline denoises them too."""
        return torch.cat([*self._references(encodings)[::-1], super().clean_latents(encodings, field, draws)], dim=2)

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        encodings = inputs.encodings
        inactive, reactive = (self.latent_mode(encodings[name]["mean"]) for name in ("masked", "conditioning"))
        cells = pixel_unshuffle(encodings["inpaint_mask"]["raw"].transpose(1, 2), self.codec.scale).transpose(1, 2)
        hole = interpolate(cells.to(self.dtype), inactive.shape[2:], mode="nearest-exact")
        clip = torch.cat([inactive, reactive, hole], dim=1)
        # A reference has only the inactive channels.
        spare = (0, 0, 0, 0, 0, 0, 0, clip.shape[1] - inactive.shape[1])
        references = [pad(reference.to(self.dtype), spare) for reference in self._references(encodings)]
        control = torch.cat([*references[::-1], clip], dim=2)
        scales = control.new_ones(len(self._transformer["vace_layers"]))
        return super().predict(
            models, inputs, control_hidden_states=control, control_hidden_states_scale=scales, **extra
        )

    def pipeline_options(self) -> dict[str, Any]:
        return {"boundary_ratio": self._boundary}
