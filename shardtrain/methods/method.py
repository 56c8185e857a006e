"""What the loop needs to know of a way of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.data.samples import Needs
from shardtrain.families.family import Family
from shardtrain.sharding.building import Blueprint

Blueprints = dict[str, Blueprint]
# Makes a stock pipeline of the given models, and of the base model's for the components not given.
PipelineMaker = Callable[[dict[str, Any]], Any]

CAPTION_SETTINGS = ("caption_column", "default_caption", "proportion_empty_prompts")
DREAMBOOTH_SETTINGS = (
    "instance_data_dir",
    "instance_prompt",
    "with_prior_preservation",
    "train_text_encoder",
)
FINE_TUNING_DEFAULTS = {
    "train_batch_size": 16,
    "learning_rate": 1e-4,
    "num_train_epochs": 100,
    "center_crop": False,
}


class Method(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    # The settings that only some methods honour, and this one does.
    settings: ClassVar[tuple[str, ...]]
    # Where diffusers' scripts for this method differ from TrainConfig's defaults.
    defaults: ClassVar[Mapping[str, Any]]
    # Whether a run leaves a whole pipeline, or only its exports.
    leaves_pipeline: ClassVar[bool] = False

    def __init__(self, family: Family) -> None:
        self.family = family
        self.config = family.config

    def needs(self) -> Needs:
        if not self.family.tokenizers:
            return Needs(captions=())
        prompt = self.config.instance_prompt
        return Needs(captions=None if prompt is None else (prompt,))

    @abstractmethod
    def prepare(self, blueprints: Blueprints) -> None:
        """Add what is new to the frozen meta models, and make what trains require gradients."""

    @abstractmethod
    def exports(self, blueprints: Blueprints) -> list[Export]:
        """Stored tensors are named "<component>.<name in the model>"."""

    @abstractmethod
    def load_result(self, folder: Path, make_pipeline: PipelineMaker) -> Any:
        """A pipeline with the finished run's files in it, loaded as a user would."""

    @abstractmethod
    def usage(self, base: str, result: str) -> list[str]:
        """Python that does the same, for a user: it imports what it needs, and sets `pipeline`."""

    def optimizer_options(self, component: str) -> dict[str, float]:
        config = self.config
        if config.train_text_encoder and component in self.family.text_encoders:
            return {"lr": config.text_encoder_lr, "weight_decay": config.adam_weight_decay_text_encoder}
        return {"lr": config.learning_rate, "weight_decay": config.adam_weight_decay}

    def trained_components(self) -> list[str]:
        """For methods that change the base model's own components."""
        family = self.family
        return [family.denoiser, *(family.trainable_text_encoders if self.config.train_text_encoder else ())]

    def pipeline_recipe(self, exports: list[Export]) -> PipelineRecipe:
        base = self.family.base
        made = {"scheduler", *(export.folder for export in exports)}
        index = {key: value for key, value in base.index.items() if key not in ("_module", "_name_or_path")}
        return PipelineRecipe(
            documents={
                "model_index.json": index,
                "scheduler/scheduler_config.json": self.family.scheduler_config,
            },
            copies={name: location for name, location in base.components.items() if name not in made},
            base=base.root.name_or_path if base.root else None,
        )

    def _base_pipeline_usage(self, base: str, *, pipeline: str = "", arguments: str = "") -> list[str]:
        config, pipeline = self.config, pipeline or self.family.pipeline
        options = "".join(f", {name}={value!r}" for name in ("revision", "variant") if (value := getattr(config, name)))
        loader = "from_single_file" if Path(base).is_file() else "from_pretrained"
        if config.single_file_config:
            options += f", config={config.single_file_config!r}"
        if vae := config.pretrained_vae_model_name_or_path:
            subfolder = self.family.base.components["vae"].subfolder
            options += (
                f", vae=AutoencoderKL.from_pretrained({vae!r}{f', subfolder={subfolder!r}' if subfolder else ''})"
            )
        lines = [
            f"from diffusers import {'AutoencoderKL, ' if vae else ''}{pipeline}",
            f"pipeline = {pipeline}.{loader}({base!r}{options}{arguments})",
        ]
        # Neither the flag nor a single file's marks reach the scheduler that diffusers loads.
        schedule = "".join(
            f", {key}={value!r}"
            for key in ("prediction_type", "rescale_betas_zero_snr")
            if (value := self.family.scheduler_config.get(key))
        )
        if schedule and (config.prediction_type or Path(base).is_file()):
            lines.append(f"pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config{schedule})")
        return lines
