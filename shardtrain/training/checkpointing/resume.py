"""Finding the checkpoint to resume from, and fitting this run to it."""

from dataclasses import dataclass, replace
from pathlib import Path

from shardtrain.checkpoint.best import BEST
from shardtrain.checkpoint.folder import checkpoints_in, locate
from shardtrain.checkpoint.manifest import MODEL, DamagedCheckpoint, Export
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import CheckpointTensors, open_verified
from shardtrain.config.batch_size import BatchSplit, batch_splits, splits_of
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.world import World
from shardtrain.families.loading.base_model import BaseModel, open_base_model
from shardtrain.methods.method import Blueprints
from shardtrain.methods.roles import by_role
from shardtrain.training.checkpointing.changes import continued_progress
from shardtrain.training.checkpointing.stock_checkpoints import is_stock_checkpoint, read_stock_checkpoint, stock_step
from shardtrain.training.progress import Progress
from shardtrain.training.state import stored_weights
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    step: int
    # None for a checkpoint of diffusers' own scripts.
    checkpoint: Checkpoint | None


def find_resume_point(config: TrainConfig, world: World) -> ResumePoint | None:
    """Find the checkpoint to resume from, and verify it byte for byte. Every rank must call this."""
    wanted, run = config.resume_from_checkpoint, Path(config.output_dir)
    if not wanted:
        return None
    if wanted != "latest":
        return _open(world.channel.on_main(lambda: _named(wanted, run)), world)
    damage = []
    for path in world.channel.on_main(lambda: list(checkpoints_in(run).values())[::-1]):
        try:
            point = _open(path, world)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning(f"falling back to {path}, since what is newer is damaged: {'; '.join(damage)}")
        return point
    if damage:
        raise ShardtrainError(f"no checkpoint in {run} is intact:\n  " + first_few(damage, 5, "\n  "))
    log.info(f"No checkpoint in {run}: starting afresh.")
    return None


def _open(path: Path, world: World) -> ResumePoint:
    if world.channel.on_main(lambda: is_stock_checkpoint(path)):
        return ResumePoint(path, stock_step(path), None)
    checkpoint = open_verified(path, world)
    return ResumePoint(path, checkpoint.manifest.step, checkpoint)


def _named(wanted: str, run: Path) -> Path:
    for path in (run / wanted, Path(wanted)):
        if path.is_dir() or (path.name == BEST and checkpoints_in(path.parent)):
            return locate(path)
    present = ", ".join(path.name for path in checkpoints_in(run).values()) or "none"
    raise ShardtrainError(f"--resume_from_checkpoint: {wanted} does not exist. The checkpoints in {run}: {present}")


def continued_splits(config: TrainConfig, checkpoint: Checkpoint, ranks: int, contexts: list[int]) -> list[BatchSplit]:
    """Return the ways to keep the checkpoint's global batch, on which the order of samples rests."""
    wanted = checkpoint.manifest.progress["global_batch"]
    if config.global_batch_size not in (None, wanted):
        raise ShardtrainError(
            f"{checkpoint.path} has a global batch of {wanted}, which cannot change: pass --global_batch_size {wanted}"
        )
    if config.global_batch_size or config.train_batch_size is None:
        return batch_splits(config, ranks, contexts)
    if not (splits := splits_of(wanted, ranks, contexts, config.train_batch_size)):
        advice = _batch_advice(wanted, config.train_batch_size, ranks, contexts[0])
        raise ShardtrainError(
            f"{checkpoint.path} has a global batch of {wanted}, which {ranks} ranks with --train_batch_size "
            f"{config.train_batch_size} cannot make. {advice}"
        )
    if (accumulation := splits[0].accumulation) != config.gradient_accumulation_steps:
        log.info(
            f"Using --gradient_accumulation_steps {accumulation}, not {config.gradient_accumulation_steps}, "
            f"to keep the checkpoint's global batch of {wanted}."
        )
    return splits


def check_can_continue(config: TrainConfig, checkpoint: Checkpoint) -> None:
    for name, default in (("method", None), ("algorithm", TrainConfig.algorithm), ("optimizer", "adamw")):
        if (before := checkpoint.manifest.run_config.get(name, default)) != getattr(config, name):
            raise ShardtrainError(f"{checkpoint.path} was trained with --{name} {before}, not {getattr(config, name)}")
    # A forgotten flag would end the average, and rotation would then remove it for good.
    if checkpoint.manifest.ema is not None and not config.use_ema and "use_ema" not in config.given:
        raise ShardtrainError(f"{checkpoint.path} has an EMA: pass --use_ema to keep it, or --use_ema false to drop it")


def continued_base(base: BaseModel, config: TrainConfig, checkpoint: Checkpoint, world: World) -> BaseModel:
    """Reopen a Hub model at the run's first commit, unless `--revision` names another. Every rank must call this."""
    root, before = base.root, checkpoint.manifest.run_config
    name, commit = before.get("pretrained_model_name_or_path"), before.get("revision")
    if root is None or root.is_local or config.revision or not commit or name != root.name_or_path:
        return base
    if commit != root.revision:
        log.info(f"{root} has changed. Keeping commit {commit}; pass --revision main for the newest.")
    return world.node_by_node(lambda: open_base_model(config, root.name_or_path, commit))


def _batch_advice(global_batch: int, batch: int, ranks: int, context: int) -> str:
    if global_batch % (ranks // context):
        counts = ", ".join(str(count * context) for count in range(1, global_batch + 1) if global_batch % count == 0)
        return f"Run on a number of ranks that divides it: {counts}."
    per_rank = global_batch // (ranks // context)
    size = max(size for size in range(1, batch + 1) if per_rank % size == 0)
    return f"Pass --train_batch_size {size} --gradient_accumulation_steps {per_rank // size}."


def continue_from(
    point: ResumePoint | None,
    fresh: Progress,
    settings: Settings,
    total_steps: int,
    blueprints: Blueprints,
    exports: list[Export],
) -> tuple[CheckpointTensors | None, Progress]:
    """Return the tensors and the progress to go on with. Refuse a checkpoint of another model."""
    if point is None:
        return None, fresh
    state = stored_weights({name: blueprint.model for name, blueprint in blueprints.items()}, exports)
    if point.checkpoint is None:
        if len(by_role(state)) > 1:
            raise ShardtrainError(
                f"{point.path} is of diffusers' own script, and lacks the other roles of --algorithm "
                f"{settings['algorithm']}: start from its weights instead"
            )
        if settings["optimizer"] != "adamw":
            raise ShardtrainError(
                f"{point.path} is of diffusers' own script, and resumes only with AdamW: start from its weights instead"
            )
        stored, loss_scale = read_stock_checkpoint(point.path, blueprints, exports)
        log.info(
            f"Resuming from {point.path}, of diffusers' own script, at step {point.step}. The order of samples is new."
        )
        return stored, replace(fresh, step=point.step, position=point.step * fresh.global_batch, loss_scale=loss_scale)
    check_fit(point.checkpoint, {name: tuple(tensor.shape) for name, tensor in state.items()})
    progress = continued_progress(point.checkpoint, fresh, settings, total_steps)
    return CheckpointTensors.of(point.checkpoint), progress


def check_fit(checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse a checkpoint of another model, given the shapes of what this run stores."""
    stored = checkpoint.group(MODEL)
    problems = [f"{name} is not in this model" for name in stored.pieces if name not in shapes]
    for name, shape in shapes.items():
        if name not in stored.pieces:
            problems.append(f"{name} is not in the checkpoint")
        elif (found := stored.spec(name).shape) != shape:
            problems.append(f"{name} is {list(found)} there and {list(shape)} here")
    if problems:
        raise ShardtrainError(f"{checkpoint.path} is of another model: {first_few(problems, 3, '; ')}")
