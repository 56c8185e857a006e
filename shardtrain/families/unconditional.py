"""Unconditional `UNet2DModel`s on pixels, pretrained or new from a config."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel

from shardtrain.data.encodings import Encoding
from shardtrain.families.draws import Draws
from shardtrain.families.family import Family, Inputs, Models
from shardtrain.families.objectives import Diffusion, Objective
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import read_json
from shardtrain.runtime.hub import ModelLocation
from shardtrain.sharding.building import Blueprint, InitRecorder


class Unconditional(Family):
    name = "unconditional"
    methods = ("full",)
    settings = (*Diffusion.settings, "model_config_name_or_path")
    pipeline = "DDPMPipeline"
    related_pipelines = ("DDIMPipeline",)

    @classmethod
    def defaults(cls, method: str) -> dict[str, Any]:
        return {
            "output_dir": "ddpm-model-64",
            "resolution": 64,
            "image_interpolation_mode": "bilinear",
            "lr_scheduler": "cosine",
            "adam_beta1": 0.95,
            "adam_weight_decay": 1e-6,
            "ema_warmup": True,
            "validation_epochs": 10,
        }

    def make_objective(self) -> Objective:
        return Diffusion(self.scheduler_config, self.config)

    @cached_property
    def _unet_config(self) -> dict[str, Any]:
        source = self.config.model_config_name_or_path
        if source is None:
            return self.base.components["unet"].config()
        if Path(source).is_file():
            return read_json(Path(source))
        return ModelLocation(source, cache_dir=self.config.cache_dir).component("unet").config()

    @property
    def size_multiple(self) -> int:
        return 2 ** (len(self._unet_config.get("block_out_channels", range(4))) - 1)

    def blueprint(self, name: str) -> Blueprint:
        config = self._unet_config
        conditional = config.get("num_class_embeds") or config.get("class_embed_type")
        channels = {config.get("in_channels", 3), config.get("out_channels", 3)}
        if config.get("_class_name", "UNet2DModel") != "UNet2DModel" or conditional or channels != {3}:
            source = self.config.model_config_name_or_path or self.base.root
            raise ShardtrainError(f"{source}: expected a UNet2DModel of three channels, with no class labels")
        if self.base.root:
            blueprint = super().blueprint(name)
        else:
            with InitRecorder(self.config.run_seed).building() as recorder:
                model = UNet2DModel.from_config(config)
            blueprint = Blueprint(model, recorder.weights(model, name))
        # The pipeline has no argument for the size of its images.
        blueprint.model.register_to_config(sample_size=self.config.resolution)
        return blueprint

    def encode_text(self, models: Models, captions: list[str], device: torch.device) -> Encoding:
        return {}

    def clean_latents(self, models: Models, images: Encoding, draws: Draws) -> torch.Tensor:
        return 2 * images["pixels"] - 1

    def predict(self, models: Models, inputs: Inputs) -> torch.Tensor:
        return models["unet"](inputs.noisy, inputs.timesteps, return_dict=False)[0]

    def make_pipeline(self, models: Models, tokenizers: Any) -> Any:
        pipeline = super().make_pipeline(models, tokenizers)
        # DDPMPipeline can drive only its own scheduler.
        pipeline.scheduler = DDPMScheduler.from_config(self.scheduler_config)
        return pipeline

    def call_arguments(self, prompt: str, width: int, height: int) -> dict[str, Any]:
        return {"num_inference_steps": self.scheduler_config.get("num_train_timesteps", 1000)}
