"""Training an IP-Adapter, with which a picture prompts a frozen denoiser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from shardtrain.checkpoint.manifest import Export
from shardtrain.config.groups.methods import IpAdapterSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.conditions import with_dropout
from shardtrain.data.encodings.batching import Encoding
from shardtrain.data.fields import Column, Fields, PictureField
from shardtrain.distributed.device import constant
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import Encoder, Models
from shardtrain.families.base.family import Family, Inputs
from shardtrain.families.base.ip_adapter import IpAdapterSupport
from shardtrain.methods.ip_adapter_files import FILENAME, find_image_encoder, starting_weights
from shardtrain.methods.method import Blueprints, Method, PipelineMaker
from shardtrain.sharding.weights.blueprint import InitRecorder
from shardtrain.utils.errors import ShardtrainError

# The names of the field, of its encoder, and of that encoder's model in a pipeline.
_FIELD, _ENCODER, _MODEL = "reference", "prompt pictures", "image_encoder"
_USUAL_SIDE = 224


class IpAdapter(Method):
    name = "ip_adapter"
    title = "An IP-Adapter"
    requires = IpAdapterSupport
    settings_groups = (IpAdapterSettings,)
    honours = Method.caption_settings
    defaults = {"learning_rate": 1e-4, "conditioning_dropout_prob": 0.1, "output_dir": "ip-adapter"}
    support: IpAdapterSupport

    def __init__(self, family: Family, config: TrainConfig, seed: int) -> None:
        if not (source := config.of(IpAdapterSettings).image_encoder_name_or_path):
            raise ShardtrainError(
                "--method ip_adapter needs --image_encoder_name_or_path, such as h94/IP-Adapter/models/image_encoder"
            )
        self._location = find_image_encoder(source, config.cache_dir)
        self._vision = transformers.CLIPVisionConfig.from_dict(self._location.config())
        super().__init__(family, config, seed)
        model = (transformers.CLIPVisionModelWithProjection, self._location)
        family.add_encoder(_ENCODER, Encoder((_MODEL,), self._encode, options=(family.dtype,)), {_MODEL: model})

    @classmethod
    def data_fields(cls, fields: Fields, config: TrainConfig, support: Any) -> Fields:
        column = Column.of(config, "reference_image_column", "reference_file_name", "reference")
        if column.others:
            raise ShardtrainError("--method ip_adapter takes one --reference_image_column")
        source = config.of(IpAdapterSettings).image_encoder_name_or_path
        vision = find_image_encoder(source, config.cache_dir).config() if source else {}
        picture = PictureField(
            name=_FIELD,
            label="reference image",
            column=column,
            encoder=_ENCODER,
            shares_crop=False,
            side=vision.get("image_size", _USUAL_SIDE),
            is_optional=not (config.reference_data_dir or "reference_image_column" in config.given),
            folder=config.reference_data_dir,
            folder_flag="reference_data_dir",
            pipeline_argument="ip_adapter_image",
            validation_paths=config.validation_image,
            validation_flag="validation_image",
        )
        return with_dropout((*(field for field in fields if field.name != _FIELD), picture), config)

    def _encode(self, models: Models, device: torch.device, pixels: torch.Tensor) -> Encoding:
        mean, std = (constant(values, device).view(3, 1, 1) for values in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
        return {"embedding": models[_MODEL](((pixels - mean) / std).to(self.family.dtype)).image_embeds}

    def prepare(self, blueprints: Blueprints) -> None:
        denoiser = blueprints[self.family.denoiser]
        with InitRecorder(self._seed).building() as recorder:
            self.support.install(denoiser.model, self._vision.projection_dim)
        names, new = self.support.file_keys(denoiser.model), recorder.weights(denoiser.model, self.family.denoiser)
        source = self.settings(IpAdapterSettings).ip_adapter_model_name_or_path
        if source and self.family.base.with_weights and not self.resumed:
            shapes = {key: denoiser.model.get_parameter(name).shape for key, name in names.items()}
            stored = starting_weights(source, self._config.cache_dir, shapes)
            denoiser.weights |= {name: stored[key] for key, name in names.items()}
        else:
            given = denoiser.weights
            denoiser.weights |= {name: given.get(self.support.source_of(name), new[name]) for name in names.values()}

    def predict(self, models: Models, inputs: Inputs, draws: Draws) -> torch.Tensor:
        # The stock pipelines guide against an embedding of zeros.
        embeddings = inputs.unless_dropped(inputs.encodings[_FIELD]["embedding"])
        return self.family.predict(models, inputs, **self.support.arguments(inputs, embeddings))

    def exports(self, blueprints: Blueprints) -> list[Export]:
        denoiser = self.family.denoiser
        names = self.support.file_keys(blueprints[denoiser].model)
        return [Export("", FILENAME, {key: f"{denoiser}.{name}" for key, name in names.items()})]

    def make_pipeline(self, models: Models, tokenizers: Mapping[str, Any]) -> Any:
        side = self._vision.image_size
        processor = transformers.CLIPImageProcessor(size=side, crop_size=side)
        return super().make_pipeline(models, {**tokenizers, "feature_extractor": processor})

    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        pipeline = make_pipeline({})
        pipeline.load_ip_adapter(str(folder), subfolder="", weight_name=FILENAME)
        return pipeline

    def usage(self, result: str) -> list[str]:
        location, arguments = self._location, f", {_MODEL}={_MODEL}"
        if self._vision.image_size != _USUAL_SIDE:
            # The base's processor would cut pictures to its safety checker's size. The loader makes another.
            unfit = ("feature_extractor", "safety_checker")
            arguments += "".join(f", {name}=None" for name in unfit if name in self.family.base.components)
        classes, torch_import, *loading = self.family.loading_code(arguments=arguments)
        place = repr(location.name_or_path) + (f", subfolder={location.subfolder!r}" if location.subfolder else "")
        return [
            classes,
            torch_import,
            "from transformers import CLIPVisionModelWithProjection",
            f"{_MODEL} = CLIPVisionModelWithProjection.from_pretrained({place}, dtype={self.family.dtype})",
            *loading,
            f"pipeline.load_ip_adapter({result!r}, subfolder='', weight_name={FILENAME!r})",
        ]
