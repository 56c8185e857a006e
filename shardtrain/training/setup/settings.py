"""The first stage of a run, in which what the user gave becomes one complete config."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.algorithms.registry import ALGORITHMS
from shardtrain.config.checks import check_consistency
from shardtrain.config.groups.output import HELD_OUT_LOSSES
from shardtrain.config.options import OPTIONS, Invalid
from shardtrain.config.parsing import Settings, overridden
from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.families.base.family import Family
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.families.registry import FAMILIES
from shardtrain.methods.registry import METHODS
from shardtrain.metrics.registry import METRICS, metric_kinds
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.sharding.context.plans import check_context_size, context_sizes, is_planned
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation

_BATCH_SETTINGS = ("train_batch_size", "gradient_accumulation_steps")


def methods_for(family: type[Family] | None, algorithm: str = TrainConfig.algorithm) -> list[str]:
    fitting = (method for method in METHODS if issubclass(method, tuple(ALGORITHMS[algorithm].methods)))
    return [method.name for method in fitting if not family or family.support(method.requires)]


def family_of(base: BaseModel) -> type[Family]:
    pipeline = base.index.get("_class_name")
    own = (family for family in FAMILIES if pipeline in family.pipelines())
    # A plug-in's family goes before a control of another.
    controlled = (family for family in FAMILIES if pipeline in (control.pipeline for control in family.controls))
    if family := next(chain(own, controlled), None):
        return family
    raise _unsupported(f"{base.root} is a {pipeline}")


def resolve_config(given: Settings, family: type[Family] | None, base: BaseModel | None = None) -> TrainConfig:
    """Fill in the defaults of diffusers' script for this family and method, and refuse what does not apply."""
    method = METHODS[given.get("method", TrainConfig.method)]
    algorithm = ALGORITHMS[given.get("algorithm", TrainConfig.algorithm)]
    optimizer = OPTIMIZERS[given.get("optimizer", "adafactor" if given.get("use_adafactor") else "adamw")]
    support = family.support(method.requires) if family else None
    if family and not support:
        raise _unsupported(f"--method {method.name} is not available for {family.pipeline}")
    if method.name not in (fitting := methods_for(family, algorithm.name)):
        raise ShardtrainError(
            f"--algorithm {algorithm.name} has no meaning for --method {method.name}: choose {' or '.join(fitting)}"
        )
    control = family.control_for(base, given) if family and base else None
    parts = [part for part in (method, family, support, control, algorithm) if part]
    defaults = {name: value for part in parts for name, value in part.defaults.items()}
    defaults |= next(own for kind, own in algorithm.methods.items() if issubclass(method, kind))
    defaults |= optimizer.defaults
    if family and base and (distilled := family.distillation(base)):
        defaults |= {"validation_inference_steps": distilled.steps, "validation_guidance_scale": distilled.guidance}
    chosen = {"method": method.name, "algorithm": algorithm.name, "optimizer": optimizer.name}
    values = overridden(defaults, _in_plain_terms(given)) | chosen
    run = f"{f'{family.name} ' if family else ''}{method.name} with {optimizer.name}"
    run += "" if algorithm.name == TrainConfig.algorithm else f", by {algorithm.name}"
    metrics = values.get("validation_metrics", ())
    _check_given(given, foreign_settings(family, **chosen, metrics=metrics), run)
    groups = [
        group
        for part in (family, support, method, algorithm, optimizer, *metric_kinds(metrics))
        if part
        for group in part.all_settings_groups()
    ]
    filled: tuple[object, ...] = tuple(group_from(group, values) for group in dict.fromkeys(groups))
    config = group_from(TrainConfig, values | {"groups": filled, "given": given})
    check_consistency(config)
    _check_keep_best(config)
    if config.conditioning_transform:
        TRANSFORMS[config.conditioning_transform].check_installed()
    # Each of several sources settles this for itself.
    may_have_captions = not (config.instance_data_dir or config.datasets)
    if "caption_column" in given and config.instance_prompt is not None and may_have_captions:
        # As in diffusers' DreamBooth scripts, which demand the prompt even when the data has captions.
        fallback = config.instance_prompt if config.default_caption is None else config.default_caption
        return replace(config, instance_prompt=None, default_caption=fallback)
    return config


def _check_keep_best(config: TrainConfig) -> None:
    known = [
        *HELD_OUT_LOSSES * bool(config.validation_samples),
        *(k.name for k in metric_kinds(config.validation_metrics)),
    ]
    if config.keep_best and config.best_metric not in known:
        way = "pass --validation_samples" if config.best_metric in HELD_OUT_LOSSES else "add it to --validation_metrics"
        other = f", or choose from {', '.join(known)}" if known else ""
        raise ShardtrainError(f"--keep_best {config.keep_best} is not measured in this run: {way}{other}")


def _check_given(given: Settings, foreign: dict[str, str], run: str) -> None:
    for name, value in sorted(given.items()):
        if name in foreign:
            problem = f"--{name} is for {foreign[name]}, and this run is {run}"
            if not (OPTIONS[name].is_default(value) or OPTIONS[name].facts.was_ignored):
                raise ShardtrainError(problem)
            if value:
                log.warning(f"{problem}, so it has no effect")
        elif isinstance(value, Invalid):
            raise ShardtrainError(f"--{name}: {value}")


def _in_plain_terms(given: Settings) -> Settings:
    """Spell out the settings that are short for others."""
    settings = {name: value for name, value in given.items() if value is not None or name not in _BATCH_SETTINGS}
    settings |= {name: (text,) for name, text in given.items() if isinstance(text, str) and OPTIONS[name].is_list}
    if "gradient_checkpointing" in given:
        settings.setdefault("recompute", "full" if given["gradient_checkpointing"] else "off")
    if given.get("cache_latents"):
        settings = {"precompute": "on", "center_crop": True} | settings
    if given.get("random_crop"):
        settings.setdefault("center_crop", False)
    if given.get("no_hflip"):
        settings.setdefault("random_flip", False)
    if given.get("offset_noise"):
        settings.setdefault("noise_offset", 0.1)
    if isinstance(given.get("aspect_ratio_buckets"), str):
        settings["bucket_list"] = settings.pop("aspect_ratio_buckets")
    if settings.get("bucket_list") or given.get("use_aspect_ratio_buckets"):
        settings.setdefault("aspect_ratio_buckets", True)
    return dict.fromkeys(_BATCH_SETTINGS) | settings if given.get("global_batch_size") else settings


def setting_owners() -> list[tuple[str, dict[str, set[str]]]]:
    """Return each kind of component as a message introduces it, with the settings that each of its members takes."""

    def names(parts: Iterable[type[Component] | None]) -> set[str]:
        return {name for part in parts if part for name in part.setting_names()}

    def brought_by(supports: Iterable[type[Component] | None]) -> set[str]:
        """Leave out what some family takes with any method. A support brings that to its own pair alone."""
        return names(supports) - names(FAMILIES)

    return [
        (FAMILIES.label, {family.name: names([family]) | brought_by(family.supports) for family in FAMILIES}),
        (METHODS.label, {m.name: names([m]) | brought_by(f.support(m.requires) for f in FAMILIES) for m in METHODS}),
        (ALGORITHMS.label, {algorithm.name: algorithm.setting_names() for algorithm in ALGORITHMS}),
        (OPTIMIZERS.label, {optimizer.name: optimizer.setting_names() for optimizer in OPTIMIZERS}),
    ]


def foreign_settings(
    family: type[Family] | None, method: str, algorithm: str, optimizer: str, metrics: Iterable[str] = ()
) -> dict[str, str]:
    """Return the settings that belong to other components than these, each with what it is for."""
    foreign = {}
    for own, (label, taken_by) in zip(
        (family.name if family else None, method, algorithm, optimizer), setting_owners(), strict=True
    ):
        for name in set().union(*taken_by.values()) - taken_by[own] if own else ():
            foreign[name] = f"{label} {' or '.join(other for other, names in taken_by.items() if name in names)}"
    foreign |= {name: f"{METRICS.label} {metric.name}" for metric in METRICS for name in metric.setting_names()}
    support = family.support(METHODS[method].requires) if family else None
    brought = {
        *(support.honours if support else ()),
        *(n for kind in metric_kinds(metrics) for n in kind.setting_names()),
    }
    return {name: owners for name, owners in foreign.items() if name not in brought}


def allowed_contexts(config: TrainConfig, base: BaseModel, ranks: int) -> list[int]:
    """List the sizes that a context group may have, in the order that they are tried."""
    name = family_of(base).denoiser
    class_name = base.component_class(name).__name__
    denoiser = base.config_of(name) if name in base.components else {}
    if not (size := config.context_parallel_size):
        sizes = context_sizes(class_name, denoiser, ranks)
        return sizes if not sizes[1:] or _can_divide_controlnet(config) else [1]
    check_context_size(size, class_name, denoiser, ranks, "--context_parallel_size")
    return [size]


def _can_divide_controlnet(config: TrainConfig) -> bool:
    """Say whether any ControlNet of the run moves its tokens as the plans expect. A Union has one more."""
    if source := config.flat().get("controlnet_model_name_or_path"):
        return is_planned(ModelLocation(source, cache_dir=config.cache_dir).component("controlnet").config())
    return not config.control_modes


def check_sizes(config: TrainConfig, family: Family) -> None:
    sides = {"resolution": [config.resolution], "validation_size": [*config.validation_size]}
    if config.aspect_ratio_buckets and config.bucket_list:
        sides["bucket_list"] = [side for size in config.bucket_sizes for side in size]
    elif config.aspect_ratio_buckets:
        sides["bucket_step"] = [config.bucket_step]
    for name, side in ((name, side) for name, given in sides.items() for side in given):
        if side % family.size_multiple:
            raise ShardtrainError(f"--{name} {side} must be a multiple of {family.size_multiple} for this model")


def make_algorithm(config: TrainConfig, base: BaseModel, seed: int) -> Algorithm:
    """Build the run's family, its method around that, and its algorithm around both."""
    family = family_of(base)(config, base, seed)
    check_sizes(config, family)
    if config.cpu_offload and config.validation_mode == "sharded" and not family.encoders:
        # With every weight on the host, the stock pipeline would take that for its device.
        raise ShardtrainError("an unconditional model with --cpu_offload needs --validation_mode summon")
    return ALGORITHMS[config.algorithm](METHODS[config.method](family, config, seed), config, seed)


def _unsupported(problem: str) -> ShardtrainError:
    supported = "".join(f"\n  {family.pipeline}: {', '.join(methods_for(family))}" for family in FAMILIES)
    return ShardtrainError(
        f"{problem}. What can be trained:{supported}\n\n  A plug-in can add more: see docs/plugins.md."
    )
