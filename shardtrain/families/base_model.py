"""The pipeline that training starts from: its index, and where each component is."""

from dataclasses import dataclass, field
from typing import Any

import diffusers
import transformers

from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import read_json
from shardtrain.runtime.hub import ModelLocation
from shardtrain.sharding.building import Blueprint, empty_model, pretrained_blueprint

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


@dataclass
class BaseModel:
    index: dict[str, Any]
    scheduler_config: dict[str, Any]
    # None, and no components, for a model that is new from a config.
    root: ModelLocation | None = None
    components: dict[str, ModelLocation] = field(default_factory=dict)
    # A plan needs only configs, and should download nothing else.
    with_weights: bool = True

    def component_class(self, name: str) -> Any:
        if name not in self.index or self.index[name][0] is None:
            raise ShardtrainError(f"{self.root}: model_index.json lists no {name}")
        library, class_name = self.index[name]
        # Since transformers 5, every tokenizer is the fast one.
        found = getattr(_LIBRARIES.get(library), class_name.removesuffix("Fast"), None)
        if found is None:
            raise ShardtrainError(f"{self.root}: {name} is a {library}.{class_name}, which is not a stock class")
        return found

    def blueprint(self, name: str) -> Blueprint:
        """A component as a frozen model on the meta device."""
        blueprint = self.blueprint_at(self.component_class(name), self.components[name])
        blueprint.model.requires_grad_(False)
        return blueprint

    def blueprint_at(self, model_class: Any, location: ModelLocation) -> Blueprint:
        if self.with_weights:
            return pretrained_blueprint(model_class, location)
        return Blueprint(empty_model(model_class, location.config()), {})

    def tokenizer(self, name: str) -> Any:
        folder = self.components[name].folder
        if not any((folder / file).is_file() for file in ("tokenizer.json", "vocab.json", "spiece.model")):
            raise ShardtrainError(f"{self.components[name]}: no tokenizer files")
        return self.component_class(name).from_pretrained(folder)


def open_base_model(config: TrainConfig, name_or_path: str, *, with_weights: bool = True) -> BaseModel:
    root = ModelLocation(name_or_path, "", config.revision, config.variant, config.cache_dir).pinned()
    if not (root.folder / "model_index.json").is_file():
        single = " It holds one model; pass the pipeline around it." if (root.folder / "config.json").exists() else ""
        raise ShardtrainError(f"{name_or_path} has no model_index.json, so it is not a diffusers pipeline.{single}")
    index = read_json(root.folder / "model_index.json")
    listed = [name for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and entry[0]]
    components = {name: root.component(name) for name in listed}
    for name, replacement in (
        ("vae", config.pretrained_vae_model_name_or_path),
        ("tokenizer", config.tokenizer_name),
    ):
        if replacement:
            components[name] = ModelLocation(replacement, cache_dir=config.cache_dir).pinned().component(name)
    scheduler = read_json(components.get("scheduler", root).folder / "scheduler_config.json")
    return BaseModel(index, scheduler, root, components, with_weights)


def new_base_model(config: TrainConfig) -> BaseModel:
    """The pipeline around an unconditional model that is trained from scratch."""
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=config.ddpm_num_steps, beta_schedule=config.ddpm_beta_schedule
    )
    index = {
        "_class_name": "DDPMPipeline",
        "scheduler": ["diffusers", "DDPMScheduler"],
        "unet": ["diffusers", "UNet2DModel"],
    }
    return BaseModel(
        index, {**{k: v for k, v in scheduler.config.items() if k[0] != "_"}, "_class_name": "DDPMScheduler"}
    )
