"""The pipeline that training starts from: its index, and where each component is."""

import inspect
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import transformers

from shardtrain.config.groups.model import ModelSource
from shardtrain.export.sources import DENOISERS
from shardtrain.families.loading.own_denoiser import OwnDenoiser, find_denoiser, warn_of_other_prediction
from shardtrain.families.loading.single_file import converted_folder
from shardtrain.sharding.weights.blueprint import Blueprint, empty_model
from shardtrain.sharding.weights.lazy import pretrained_weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json, refuse_lfs_pointer
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.stamps import lenient_stamp

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
# Neither training nor sampling needs these, and downloads often leave them out.
_OPTIONAL = ("feature_extractor", "image_encoder", "safety_checker")


@dataclass
class BaseModel:
    index: dict[str, Any]
    scheduler_config: dict[str, Any]
    # None, and no components, for a model that is new from a source.
    root: ModelLocation | None = None
    components: dict[str, ModelLocation] = field(default_factory=dict)
    # A plan needs only configs, and should download nothing else.
    with_weights: bool = True
    # What model_index.json lists but the folder lacks, and a pipeline can do without.
    absent: tuple[str, ...] = ()
    # What --denoiser_name_or_path names. It is among the components too.
    own_denoiser: OwnDenoiser | None = None
    # The weight files as they were when each was first opened.
    _stamps: dict[Path, str] = field(default_factory=dict)

    def is_named(self, word: str) -> bool:
        """Say whether the model's own name has a word. Some published models differ in nothing else but weights."""
        return bool(self.root and word in re.split(r"[\W_]", Path(self.root.name_or_path).name.lower()))

    def folders(self) -> list[str]:
        """List the components that the index names, which are the folders of a saved pipeline."""
        return _listed(self.index)

    def with_own_denoiser_as(self, name: str) -> "BaseModel":
        """Return the pipeline with the user's denoiser, if there is one, in the place of another component."""
        if (before := self.own_denoiser) is None or before.component == name:
            return self
        self.component_class(name)
        moved = replace(before, component=name, original=self.components[name])
        components = self.components | {before.component: before.original, name: moved.location()}
        return replace(self, components=components, own_denoiser=moved)

    def component_class(self, name: str) -> Any:
        if name not in self.folders():
            raise ShardtrainError(f"{self.root}: model_index.json lists no {name}")
        library, class_name = self.index[name]
        # Since transformers 5, every tokenizer is the fast one.
        found = getattr(_LIBRARIES.get(str(library)), str(class_name).removesuffix("Fast"), None)
        if found is None:
            raise ShardtrainError(f"{self.root}: {name} is a {library}.{class_name}, which is not a stock class")
        return found

    def config_of(self, name: str) -> dict[str, Any]:
        """Return a diffusers model's config, with its class's defaults for what the file leaves out."""
        declared = inspect.signature(self.component_class(name).__init__).parameters.values()
        defaults = {each.name: each.default for each in declared if each.default is not each.empty}
        return defaults | self.components[name].config()

    def blueprint(self, name: str) -> Blueprint:
        """Return a component as a frozen model on the meta device."""
        self.check_unchanged()
        blueprint = self.blueprint_at(self.component_class(name), self.components[name])
        if self.with_weights:
            self._stamps |= {path: lenient_stamp(path) for path in self.components[name].weight_files().parts}
        blueprint.model.requires_grad_(False)
        return blueprint

    def blueprint_at(self, model_class: Any, location: ModelLocation) -> Blueprint:
        config = location.config()
        if config.get("quantization_config"):
            raise ShardtrainError(f"{location}: its weights are quantised. Train on the model that it was made from.")
        try:
            model = empty_model(model_class, config)
        except Exception as error:
            raise ShardtrainError(
                f"{location}: its config.json does not describe a {model_class.__name__}: {error}"
            ) from error
        return Blueprint(model, pretrained_weights(model, location) if self.with_weights else {})

    def check_unchanged(self) -> None:
        """Refuse to go on with other weights than those that the run began with."""
        for path, before in self._stamps.items():
            if not path.exists() or lenient_stamp(path) != before:
                raise ShardtrainError(f"{path}, of the base model, has been moved or changed since this run began")

    def tokenizer(self, name: str) -> Any:
        """Load a component that has no weights: a tokenizer, or a processor."""
        tokenizer_class, folder = self.component_class(name), self.components[name].folder
        vocabularies = ("tokenizer.json", "vocab.json", "spiece.model")
        if name != "image_processor" and not any((folder / file).is_file() for file in vocabularies):
            raise ShardtrainError(f"{self.components[name]}: no tokenizer files")
        try:
            return tokenizer_class.from_pretrained(folder)
        except ImportError as error:
            needs = "torchvision: pip install torchvision" if "torchvision" in str(error).lower() else f"more: {error}"
            raise ShardtrainError(f"{self.components[name]}: its {self.index[name][1]} needs {needs}") from error
        except Exception as error:  # The tokenizers library raises nothing more specific.
            for path in folder.iterdir():
                refuse_lfs_pointer(path)
            raise ShardtrainError(f"{self.components[name]}: the tokenizer cannot be loaded: {error}") from error


def find_base_model(source: ModelSource, *, with_weights: bool = True) -> BaseModel:
    """Read the base model's index and scheduler, downloading or converting it if need be."""
    name = source.pretrained_model_name_or_path
    if bool(name) == bool(source.model_config_name_or_path):
        raise ShardtrainError(
            "pass --pretrained_model_name_or_path; or, for a new unconditional model, "
            "--model_config_name_or_path instead"
        )
    if not name:
        if source.denoiser_name_or_path:
            raise ShardtrainError("--denoiser_name_or_path needs a base model: pass --pretrained_model_name_or_path")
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
    if strange := [name for name in _listed(index) if not name.isidentifier()]:
        raise ShardtrainError(f'{name_or_path}: model_index.json lists "{strange[0]}", which is no name of a component')
    components = {name: root.component(name) for name in _listed(index)}
    for name, replacement in (("vae", source.pretrained_vae_model_name_or_path), ("tokenizer", source.tokenizer_name)):
        if replacement:
            components[name] = ModelLocation(replacement, cache_dir=source.cache_dir).pinned().component(name)
    absent = _absent_options(components, with_weights)
    if absent:
        log.warning(f"{name_or_path} lacks files of {' or '.join(absent)}, so pipelines are made without")
        index |= {name: [None, None] for name in absent}
        components = {name: location for name, location in components.items() if name not in absent}
    for name, location in components.items():
        if not location.holds(name):
            raise ShardtrainError(
                f"{location.name_or_path}: model_index.json lists {name}, but its folder is missing or has no config. "
                "Complete the download; or, if the pipeline can do without it, list it as [null, null]."
            )
    scheduler = read_json(components.get("scheduler", root).folder / "scheduler_config.json")
    base = BaseModel(index, scheduler, root, components, with_weights, absent)
    return _with_own_denoiser(base, root, source.denoiser_name_or_path) if source.denoiser_name_or_path else base


def _with_own_denoiser(base: BaseModel, root: ModelLocation, name_or_path: str) -> BaseModel:
    name = next((name for name in DENOISERS if name in base.components), None)
    if name is None:
        raise ShardtrainError(f"--denoiser_name_or_path: {root} has no unet or transformer to replace")
    denoiser = find_denoiser(name_or_path, name, base.components[name], with_weights=base.with_weights)
    warn_of_other_prediction(denoiser, base.scheduler_config)
    if denoiser.schedule:
        log.info(f"{name_or_path} is marked with {denoiser.schedule}, which replaces the base model's setting.")
    return replace(
        base,
        scheduler_config=base.scheduler_config | denoiser.schedule,
        # The other components keep the variant, but this denoiser need not have it.
        root=replace(root, variant=None),
        components=base.components | {name: denoiser.location()},
        own_denoiser=denoiser,
    )


def _absent_options(components: dict[str, ModelLocation], with_weights: bool) -> tuple[str, ...]:
    def is_whole(name: str, location: ModelLocation) -> bool:
        needs_weights = with_weights and location.is_local and name != "feature_extractor"
        has_weights = any(path.suffix in (".safetensors", ".bin") for path in location.folder.iterdir())
        return location.holds(name) and (has_weights or not needs_weights)

    absent = {name for name in _OPTIONAL if name in components and not is_whole(name, components[name])}
    # The safety checker cannot run without the feature extractor.
    absent |= {"safety_checker"} & components.keys() if "feature_extractor" in absent else set()
    return tuple(sorted(absent))


def new_base_model(source: ModelSource) -> BaseModel:
    """Return the pipeline around an unconditional model that is trained from scratch."""
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=source.ddpm_num_steps, beta_schedule=source.ddpm_beta_schedule
    )
    config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
    index = {"scheduler": ["diffusers", "DDPMScheduler"], "unet": ["diffusers", "UNet2DModel"]}
    return BaseModel({"_class_name": "DDPMPipeline", **index}, config | {"_class_name": "DDPMScheduler"})


def _listed(index: dict[str, Any]) -> list[str]:
    return [name for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and entry[0]]
