"""What a resume changes, so that a run's records describe only training that happened."""

from dataclasses import replace

from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings
from shardtrain.training.progress import Progress
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log

# To lower these to a checkpoint's step is the way to end a run early.
_LENGTH = {"max_train_steps", "num_train_epochs"}


def continued_progress(checkpoint: Checkpoint, fresh: Progress, settings: Settings, total_steps: int) -> Progress:
    """Report what differs from the checkpoint's run, and record it. Refuse changes that no update would follow."""
    before, stored = checkpoint.manifest.run_config, Progress.from_manifest(checkpoint.manifest.progress)
    # What is recorded only if it is set has its default otherwise.
    unset = {n: each.recorded(each.default) for n, each in OPTIONS.items() if each.facts.recorded == "if set"}
    before, settings = unset | before, unset | settings
    changed = [name for name, value in settings.items() if before.get(name, value) != value]
    listed = "".join(f"\n  {name}: {before[name]} -> {settings[name]}" for name in changed)
    log.info(f"Resuming from {checkpoint.path}, at step {stored.step}.{listed and f' Changed settings:{listed}'}")

    is_other_data = stored.data_fingerprint != fresh.data_fingerprint
    # Where a checkpoint records nothing of the base model's content, another path counts as a move.
    known = stored.base_fingerprints
    replaced = [name for name, content in fresh.base_fingerprints.items() if known.get(name, content) != content]
    moved = [*["data"] * (not is_other_data), *["model"] * (not replaced)]
    facts = {name: OPTIONS[name].facts for name in changed}
    differences = {name: before[name] for name, own in facts.items() if own.changes_result and own.locates not in moved}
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
