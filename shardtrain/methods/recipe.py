"""From the user's settings to a family, a method and a complete config."""

import secrets
from dataclasses import replace
from pathlib import Path

from shardtrain.config.checks import check_consistency, is_changed
from shardtrain.config.parsing import Settings, overridden
from shardtrain.config.schema import TrainConfig
from shardtrain.families import FAMILIES
from shardtrain.families.base_model import BaseModel, new_base_model, open_base_model
from shardtrain.families.family import Family
from shardtrain.families.single_file import converted_folder
from shardtrain.methods import METHODS
from shardtrain.methods.method import Blueprints, Method
from shardtrain.runtime.errors import ShardtrainError


def find_base_model(settings: Settings, *, with_weights: bool = True) -> BaseModel:
    config = TrainConfig(**settings)
    name = config.pretrained_model_name_or_path
    if bool(name) == bool(config.model_config_name_or_path):
        raise ShardtrainError(
            "pass --pretrained_model_name_or_path; or, for a new unconditional model, "
            "--model_config_name_or_path instead"
        )
    if not name:
        return new_base_model(config)
    if Path(name).is_file():
        name = str(converted_folder(Path(name), config))
    return open_base_model(config, name, with_weights=with_weights)


def family_of(base: BaseModel, method: str) -> type[Family]:
    pipeline = base.index.get("_class_name")
    family = next((known for known in FAMILIES if pipeline in (known.pipeline, *known.related_pipelines)), None)
    if family is None or method not in family.methods:
        problem = f"--method {method} is not available for {pipeline}" if family else f"{base.root} is a {pipeline}"
        supported = "".join(f"\n  {known.pipeline}: {', '.join(known.methods)}" for known in FAMILIES)
        raise ShardtrainError(f"{problem}. What can be trained:{supported}")
    return family


def foreign_settings(family: type[Family] | None, method: type[Method]) -> dict[str, str]:
    """The settings that belong to other families or methods, each with what it is for."""
    foreign = {}
    for own, kind, alternatives in ((family, "the family", FAMILIES), (method, "--method", METHODS.values())):
        for name in {name for other in alternatives for name in other.settings}:
            if own and name not in own.settings:
                foreign[name] = f"{kind} {' or '.join(other.name for other in alternatives if name in other.settings)}"
    return foreign


def complete_config(settings: Settings, family: type[Family] | None) -> TrainConfig:
    """Fill in the defaults of diffusers' script for this family and method, and refuse what does not apply."""
    method = METHODS[settings.get("method", TrainConfig.method)]
    defaults = {**method.defaults, **(family.defaults(method.name) if family else {})}
    batch_settings = ("train_batch_size", "gradient_accumulation_steps")
    settings = {name: value for name, value in settings.items() if value is not None or name not in batch_settings}
    if "gradient_checkpointing" in settings:
        settings = {"recompute": "full" if settings["gradient_checkpointing"] else "off", **settings}
    left_to_planner: Settings = dict.fromkeys(batch_settings) if settings.get("global_batch_size") else {}
    config = TrainConfig(**left_to_planner | overridden(defaults, settings))
    for name, owner in sorted(foreign_settings(family, method).items()):
        if is_changed(config, name):
            this = f"{family.name} {method.name}" if family else method.name
            raise ShardtrainError(f"--{name} is for {owner}, and this run is {this}")
    check_consistency(config)
    if "caption_column" in settings and config.instance_prompt is not None and not config.instance_data_dir:
        # As in diffusers' DreamBooth scripts, which demand the prompt even when the data has captions.
        fallback = config.instance_prompt if config.default_caption is None else config.default_caption
        return replace(config, instance_prompt=None, default_caption=fallback)
    return config


def config_for(settings: Settings, base: BaseModel) -> TrainConfig:
    return complete_config(settings, family_of(base, settings.get("method", TrainConfig.method)))


def new_seed() -> int:
    return secrets.randbelow(2**31)


def make_method(config: TrainConfig, base: BaseModel) -> Method:
    family = family_of(base, config.method)(config, base)
    sides = {
        "resolution": config.resolution,
        **({"bucket_step": config.bucket_step} if config.aspect_ratio_buckets else {}),
    }
    for name, side in sides.items():
        if side % family.size_multiple:
            raise ShardtrainError(f"--{name} {side} must be a multiple of {family.size_multiple} for this model")
    if config.cpu_offload and config.validation_mode == "sharded" and not family.encoders:
        # With every weight on the host, the stock pipeline would take that for its device.
        raise ShardtrainError("an unconditional model with --cpu_offload needs --validation_mode summon")
    return METHODS[config.method](family)


def make_blueprints(method: Method) -> Blueprints:
    """Every model of the run, on the meta device. This checks the weight files, but reads no weights."""
    family = method.family
    blueprints = {name: family.blueprint(name) for name in (family.denoiser, *family.encoders)}
    root = family.base.root
    if root and root.variant and family.base.with_weights and not family.base.components[family.denoiser].has_variant():
        raise ShardtrainError(f'{root}: its {family.denoiser} has no weights of the variant "{root.variant}"')
    method.prepare(blueprints)
    return blueprints
