"""This module finds the pipeline that training starts from: its index, and where each component is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import transformers

from shardtrain.config.schema import ModelSource
from shardtrain.families.single_file import converted_folder
from shardtrain.sharding.blueprint import Blueprint, empty_model, pretrained_blueprint
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json
from shardtrain.utils.model_location import ModelLocation

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


@dataclass
class BaseModel:
    index: dict[str, Any]
    scheduler_config: dict[str, Any]
    # None, and no components, for a model that is new from a source.
    root: ModelLocation | None = None
    components: dict[str, ModelLocation] = field(default_factory=dict)
    # A plan needs only configs, and should download nothing else.
    with_weights: bool = True

    def folders(self) -> list[str]:
        """List the components that the index names, which are the folders of a saved pipeline."""
        return _listed(self.index)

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
        """Return a component as a frozen model on the meta device."""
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


def find_base_model(source: ModelSource, *, with_weights: bool = True) -> BaseModel:
    """Read the base model's index and scheduler, downloading or converting it if need be."""
    name = source.pretrained_model_name_or_path
    if bool(name) == bool(source.model_config_name_or_path):
        raise ShardtrainError(
            "pass --pretrained_model_name_or_path; or, for a new unconditional model, "
            "--model_config_name_or_path instead"
        )
    if not name:
        return new_base_model(source)
    if Path(name).is_file():
        name = str(converted_folder(Path(name), source))
    return open_base_model(source, name, source.revision, with_weights=with_weights)


def open_base_model(
    source: ModelSource, name_or_path: str, revision: str | None, *, with_weights: bool = True
) -> BaseModel:
    root = ModelLocation(name_or_path, "", revision, source.variant, source.cache_dir).pinned()
    if not (root.folder / "model_index.json").is_file():
        single = " It holds one model; pass the pipeline around it." if (root.folder / "config.json").exists() else ""
        raise ShardtrainError(f"{name_or_path} has no model_index.json, so it is not a diffusers pipeline.{single}")
    index = read_json(root.folder / "model_index.json")
    components = {name: root.component(name) for name in _listed(index)}
    for name, replacement in (
        ("vae", source.pretrained_vae_model_name_or_path),
        ("tokenizer", source.tokenizer_name),
    ):
        if replacement:
            components[name] = ModelLocation(replacement, cache_dir=source.cache_dir).pinned().component(name)
    scheduler = read_json(components.get("scheduler", root).folder / "scheduler_config.json")
    return BaseModel(index, scheduler, root, components, with_weights)


def new_base_model(source: ModelSource) -> BaseModel:
    """Return the pipeline around an unconditional model that is trained from scratch."""
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=source.ddpm_num_steps, beta_schedule=source.ddpm_beta_schedule
    )
    index = {
        "_class_name": "DDPMPipeline",
        "scheduler": ["diffusers", "DDPMScheduler"],
        "unet": ["diffusers", "UNet2DModel"],
    }
    return BaseModel(
        index, {**{k: v for k, v in scheduler.config.items() if k[0] != "_"}, "_class_name": "DDPMScheduler"}
    )


def _listed(index: dict[str, Any]) -> list[str]:
    return [name for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and entry[0]]
