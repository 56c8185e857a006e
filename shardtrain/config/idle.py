"""This module finds the settings that have no effect in a run. Stock command lines are full of them."""

from pathlib import Path

from shardtrain.config.schema import TrainConfig

# Settings that do nothing without the one that they are listed under.
_NEEDS = {
    "dataset_name": ("dataset_config_name",),
    "masked_loss": ("mask_column", "mask_data_dir"),
    "push_to_hub": ("hub_model_id", "hub_private_repo", "hub_token"),
    "aspect_ratio_buckets": ("bucket_step", "bucket_list"),
    "train_text_encoder": ("text_encoder_lr", "adam_weight_decay_text_encoder"),
    "with_prior_preservation": ("class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight"),
    "ema_warmup": ("ema_inv_gamma", "ema_power"),
    "use_ema": ("ema_max_decay", "ema_inv_gamma", "ema_power", "ema_update_after_step", "offload_ema"),
    "model_config_name_or_path": ("ddpm_num_steps", "ddpm_beta_schedule"),
}
# Settings that do nothing unless another has this value.
_NEEDS_VALUE = {
    ("lr_scheduler", "cosine_with_restarts"): ("lr_num_cycles",),
    ("lr_scheduler", "polynomial"): ("lr_power",),
    ("weighting_scheme", "logit_normal"): ("logit_mean", "logit_std"),
    ("weighting_scheme", "mode"): ("mode_scale",),
    ("timestep_bias_strategy", "range"): ("timestep_bias_begin", "timestep_bias_end"),
}
# Settings that the one that they are listed under overrules.
_OVERRULED_BY = {
    "max_train_steps": ("num_train_epochs",),
    "bucket_list": ("bucket_step",),
    "validation_epochs": ("validation_steps",),
    "instance_data_dir": ("caption_column",),
    "conditioning_data_dir": ("conditioning_image_column",),
    "conditioning_transform": ("conditioning_image_column", "conditioning_data_dir"),
    "mask_data_dir": ("mask_column",),
    "reference_data_dir": ("reference_image_column",),
    "controlnet_model_name_or_path": ("num_double_layers", "num_single_layers"),
    "lora_model_name_or_path": ("rank", "lora_alpha", "lora_dropout", "lora_layers", "lora_blocks", "use_dora"),
}
# Only a config that lists every setting has all of these, as the first release's run.yaml does. Nobody chose them.
_SIGNS_OF_A_DUMP = {"ddpm_num_steps", "lr_power", "num_class_images"}


def idle_settings(config: TrainConfig) -> dict[str, str]:
    """Return each idle setting, with the reason as the end of "has no effect ..."."""
    values, idle = config.flat(), dict[str, str]()
    for switch, names in _NEEDS.items():
        idle |= dict.fromkeys(() if values[switch] else names, f"without --{switch}")
    for (choice, value), names in _NEEDS_VALUE.items():
        idle |= dict.fromkeys(() if values.get(choice) == value else names, f"without --{choice} {value}")
    for winner, names in _OVERRULED_BY.items():
        idle |= dict.fromkeys(names if values.get(winner) else (), f"with --{winner}")
    if not (config.shuffle_caption or config.caption_tag_dropout_rate or config.datasets):
        idle["keep_tokens"] = "without --shuffle_caption or --caption_tag_dropout_rate"
    if config.optimizer == "prodigy":
        idle["text_encoder_lr"] = "with --optimizer prodigy, which finds one step size for all that trains"
    if config.recompute == "off":
        idle["recompute_blocks"] = "with --recompute off"
    if config.lr_scheduler == "constant":
        idle["lr_warmup_steps"] = "with --lr_scheduler constant: choose constant_with_warmup"
    if base := config.pretrained_model_name_or_path:
        idle |= {} if Path(base).is_file() else {"single_file_config": "unless the base model is a single file"}
        idle |= {"revision": "on a local base model"} if Path(base).exists() else {}
        if not (config.validation_prompt or config.with_prior_preservation):
            sampling = ("validation_guidance_scale", "validation_negative_prompt", "validation_size")
            idle |= dict.fromkeys(sampling, "without --validation_prompt")
    if (bias := values.get("timestep_bias_strategy")) in ("none", "range"):
        names = ("timestep_bias_portion", *(["timestep_bias_multiplier"] if bias == "none" else []))
        idle |= dict.fromkeys(names, f"with --timestep_bias_strategy {bias}")
    return {name: reason for name, reason in idle.items() if name in values}


def idle_notes(config: TrainConfig) -> list[str]:
    """Return a note on the idle settings that the user gave. One that is off, zero or empty asks for nothing."""
    if config.given >= _SIGNS_OF_A_DUMP:
        return []
    values, by_reason = config.flat(), dict[str, list[str]]()
    for name, reason in idle_settings(config).items():
        if name in config.given and values[name]:
            by_reason.setdefault(reason, []).append(f"--{name}")
    return [
        f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}"
        for reason, flags in by_reason.items()
    ]
