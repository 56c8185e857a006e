"""This module finds what a resume changes, so that a run's records describe only training that happened."""

from dataclasses import fields, replace

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import DataSource
from shardtrain.training.progress import Progress
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log

# The trained weights do not depend on the settings under these headings, beyond rounding.
_NEUTRAL_SECTIONS = ("Sharding, memory and speed", "Checkpoints", "Validation", "Reporting")
# These stand under such a heading, but change the numbers.
_ARITHMETIC = ("mixed_precision", "quantize_frozen", "fp8_training")
_NEUTRAL_SETTINGS = {
    *(
        "cache_dir",
        "dataloader_num_workers",
        "precompute",
        "precompute_dir",
        "trust_index",
        "offload_ema",
        "output_kohya_format",
    ),
    *("global_batch_size", "train_batch_size", "gradient_accumulation_steps", "validation_samples"),
}
# These say where something is. What counts is whether its content has changed.
_DATA_PLACES = {
    *(each.name for each in fields(DataSource)),
    "conditioning_data_dir",
    "reference_data_dir",
    "mask_data_dir",
}
_DATA_PLACES -= {"datasets"}  # It holds settings as well as places.
_MODEL_PLACES = {"pretrained_model_name_or_path", "pretrained_vae_model_name_or_path", "tokenizer_name", "revision"}
# To lower these to a checkpoint's step is the way to end a run early.
_LENGTH = {"max_train_steps", "num_train_epochs"}


def continued_progress(checkpoint: Checkpoint, fresh: Progress, settings: Settings, total_steps: int) -> Progress:
    """Report what differs from the checkpoint's run, and record it. Refuse changes that no update would follow."""
    before, stored = checkpoint.manifest.run_config, Progress.from_manifest(checkpoint.manifest.progress)
    changed = [name for name, value in settings.items() if before.get(name, value) != value]
    listed = "".join(f"\n  {name}: {before[name]} -> {settings[name]}" for name in changed)
    log.info(f"Resuming from {checkpoint.path}, at step {stored.step}.{listed and f' Changed settings:{listed}'}")

    is_other_data = stored.data_fingerprint != fresh.data_fingerprint
    # The first release recorded nothing of the base model's content, so another path counts as a move.
    known = stored.base_fingerprints
    replaced = [name for name, content in fresh.base_fingerprints.items() if known.get(name, content) != content]
    moved = (set() if is_other_data else _DATA_PLACES) | (set() if replaced else _MODEL_PLACES)
    differences = {name: before[name] for name in changed if _affects_training(name) and name not in moved}
    differences |= {"the training data": "other content"} if is_other_data else {}
    differences |= {f"the base model's {name}": "other content" for name in replaced}

    if stored.step == total_steps and (untrained := [name for name in differences if name not in _LENGTH]):
        raise ShardtrainError(
            f"{checkpoint.path} ends this run, so nothing would be trained with what has changed: "
            f"{first_few(untrained, 8)}. To go on with the changes, raise --max_train_steps. "
            "For a new run, choose another --output_dir."
        )
    if is_other_data:
        log.warning(
            "the training data or its resolution has changed since this checkpoint, so the order of samples may differ"
        )
    if replaced:
        log.warning(f"the base model's files have changed since this checkpoint: {', '.join(replaced)}")
    history = [*stored.history, *([{"step": stored.step, "settings": differences}] if differences else [])]
    return replace(
        stored, data_fingerprint=fresh.data_fingerprint, base_fingerprints=fresh.base_fingerprints, history=history
    )


def _affects_training(name: str) -> bool:
    return name in _ARITHMETIC or not (name in _NEUTRAL_SETTINGS or OPTIONS[name].section in _NEUTRAL_SECTIONS)
