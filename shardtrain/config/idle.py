"""The settings that have no effect in a run. Stock command lines are full of them."""

from collections.abc import Collection
from pathlib import Path

from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig

# Only a config that lists every setting has all of these, as a run.yaml of commit 5803ed6 does. Nobody chose them.
_SIGNS_OF_A_DUMP = {"ddpm_num_steps", "lr_power", "num_class_images"}


def idle_settings(config: TrainConfig) -> dict[str, str]:
    """Return each idle setting, with the reason as the end of "has no effect ..."."""
    values, idle = config.flat(), dict[str, str]()

    def holds(condition: str) -> bool:
        name, _, value = condition.partition(" ")
        return values.get(name) == value if value else bool(values.get(name))

    for name in values:
        facts = OPTIONS[name].facts
        reasons = [f"without --{each}" for each in facts.needs if not holds(each)]
        if reasons := reasons + [f"with --{each}" for each in facts.idle_with if holds(each)]:
            idle[name] = reasons[-1]
    if not (config.shuffle_caption or config.caption_tag_dropout_rate):
        idle["keep_tokens"] = "without --shuffle_caption or --caption_tag_dropout_rate"
    if "lr_warmup_steps" in idle:
        idle["lr_warmup_steps"] += ": choose constant_with_warmup"
    if base := config.pretrained_model_name_or_path:
        idle |= {} if Path(base).is_file() else {"single_file_config": "unless the base model is a single file"}
        idle |= {"revision": "on a local base model"} if Path(base).exists() else {}
        if not (config.validation_prompt or config.with_prior_preservation):
            sampling = ("validation_guidance_scale", "validation_negative_prompt", "validation_size")
            idle |= dict.fromkeys(sampling, "without --validation_prompt")
    return {name: reason for name, reason in idle.items() if name in values}


def idle_notes(config: TrainConfig, among: Collection[str]) -> list[str]:
    """Return notes on those of these settings that the user set in vain. One that is off or empty asks for nothing."""
    if config.given.keys() >= _SIGNS_OF_A_DUMP:
        return []
    values, by_reason = config.flat(), dict[str, list[str]]()
    for name, reason in idle_settings(config).items():
        if name in among and name in config.given and values[name]:
            by_reason.setdefault(reason, []).append(f"--{name}")
    return [
        f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}"
        for reason, flags in by_reason.items()
    ]
