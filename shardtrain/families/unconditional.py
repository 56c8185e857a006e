"""The family of unconditional `UNet2DModel`s on pixels, pretrained or new from a config."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.models.unets.unet_2d import UNet2DOutput

from shardtrain.config.groups.families import DiffusionSettings
from shardtrain.families.base.encoders import Models
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.objectives import Diffusion
from shardtrain.families.base.support import FineTuningSupport
from shardtrain.sharding.weights.blueprint import Blueprint, InitRecorder
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json
from shardtrain.utils.model_location import ModelLocation


class Unconditional(Family):
    name = "unconditional"
    settings_groups = (DiffusionSettings,)
    honours = ("model_config_name_or_path",)
    pipeline = "DDPMPipeline"
    related_pipelines = ("DDIMPipeline",)
    supports = (FineTuningSupport,)
    defaults = {
        "output_dir": "ddpm-model-64",
        "resolution": 64,
        "image_interpolation_mode": "bilinear",
        "lr_scheduler": "cosine",
        "adam_beta1": 0.95,
        "adam_weight_decay": 1e-6,
        "ema_warmup": True,
        "validation_epochs": 10,
    }

    def make_objective(self) -> Diffusion:
        return Diffusion(self.base.scheduler_config, self.settings(DiffusionSettings))

    @cached_property
    def _unet_config(self) -> dict[str, Any]:
        source = self._config.model_config_name_or_path
        if source is None:
            return self.base.components["unet"].config()
        if Path(source).is_file():
            return read_json(Path(source))
        return ModelLocation(source, cache_dir=self._config.cache_dir).component("unet").config()

    @property
    def size_multiple(self) -> int:
        return 2 ** (len(self._unet_config.get("block_out_channels", range(4))) - 1)

    def blueprint(self, name: str) -> Blueprint:
        config = self._unet_config
        conditional = config.get("num_class_embeds") or config.get("class_embed_type")
        channels = {config.get("in_channels", 3), config.get("out_channels", 3)}
        if config.get("_class_name", "UNet2DModel") != "UNet2DModel" or conditional or channels != {3}:
            source = self._config.model_config_name_or_path or self.base.root
            raise ShardtrainError(f"{source}: expected a UNet2DModel of three channels, with no class labels")
        if self.base.root:
            blueprint = super().blueprint(name)
        else:
            with InitRecorder(self._seed).building() as recorder:
                model = UNet2DModel.from_config(config)
            blueprint = Blueprint(model, recorder.weights(model, name))
        # The pipeline has no argument for the size of its images.
        blueprint.model.register_to_config(sample_size=self._config.resolution)
        return blueprint

    def predict(self, models: Models, inputs: Inputs, **extra: Any) -> torch.Tensor:
        return models["unet"](inputs.noisy, inputs.timesteps, return_dict=False, **extra)[0]

    def scheduler_class(self) -> Any:
        return DDPMScheduler  # DDPMPipeline cannot drive every other.

    @contextmanager
    def sampling(self, pipeline: Any, denoisers: Iterable[str]) -> Iterator[None]:
        # The pipeline hands its last result to numpy, which has no bf16.
        as_fp32 = pipeline.unet.register_forward_hook(lambda unet, _, output: UNet2DOutput(output.sample.float()))
        with as_fp32, super().sampling(pipeline, denoisers):
            yield

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return {"num_inference_steps": self.objective.scheduler_config.get("num_train_timesteps", 1000)}

    def loading_dtypes(self) -> dict[str, torch.dtype]:
        return {"default": torch.float32}  # The pipeline hands its result to numpy, which has no bf16.
