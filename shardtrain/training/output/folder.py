"""This module claims a run's folder, clears it, and leaves the result in it."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardtrain.checkpoint.folder import checkpoints_in, locked, set_aside
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.parsing import Settings, to_yaml
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.shared_folders import ranks_not_sharing
from shardtrain.distributed.world import World
from shardtrain.export.pipeline import write_pipeline
from shardtrain.export.writer import ExportOptions, is_model_weights, write_export
from shardtrain.families.base_model import BaseModel
from shardtrain.methods.method import Method
from shardtrain.methods.registry import METHODS
from shardtrain.training.checkpointing.resume import ResumePoint
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import atomic_replace_entries, atomic_write, remove, remove_scratch
from shardtrain.utils.log import log
from shardtrain.utils.tensorfile import FLOAT_CODES

_RESULT_PATTERNS = ("config.json", "model_index.json", "*.safetensors", "*.bin")
_SOURCES = (
    "pretrained_model_name_or_path",
    "pretrained_vae_model_name_or_path",
    "controlnet_model_name_or_path",
    "lora_model_name_or_path",
    "tokenizer_name",
)
VALIDATION = "validation"


@contextmanager
def claimed(run: Path, world: World) -> Iterator[None]:
    """Lock the run's folder for a block, once all ranks are known to share it. Every rank must call this."""
    if hosts_without_folder := ranks_not_sharing(run, world.channel):
        raise ShardtrainError(
            f"--output_dir {run} is not the same folder for rank 0 and for {first_few(hosts_without_folder)}. "
            "Put it on a file system that all nodes share."
        )
    with ExitStack() as stack:
        world.channel.on_main(lambda: stack.enter_context(locked(run)))
        # Before the disk is measured: a killed save may have left most of a checkpoint.
        world.channel.on_main(lambda: remove_scratch(run))
        yield


def _continues_here(run: Path, resumed: ResumePoint | None) -> bool:
    return resumed is not None and resumed.path.resolve().is_relative_to(run.resolve())


def check_nothing_is_lost(config: TrainConfig, base: BaseModel, resumed: ResumePoint | None) -> None:
    run = Path(config.output_dir)
    for name in _SOURCES:
        source = Path(config.flat().get(name) or "/").resolve()
        if source == run.resolve() or (source.is_file() and source.parent == run.resolve()):
            raise ShardtrainError(
                f"--{name} is in --output_dir {run}, where the result would replace it: choose another"
            )
        for checkpoint in checkpoints_in(run).values():
            if source.is_relative_to(checkpoint.resolve()):
                raise ShardtrainError(
                    f"--{name} is inside {checkpoint}, which this run may remove: choose another --output_dir"
                )
    patterns = [
        *_RESULT_PATTERNS,
        *(map(glob.escape, base.folders()) if METHODS[config.method].leaves_pipeline else ()),
    ]
    earlier = [
        *checkpoints_in(run).values(),
        *(path for pattern in patterns for path in run.glob(pattern)),
    ]
    if earlier and not (config.overwrite_output_dir or _continues_here(run, resumed)):
        raise ShardtrainError(
            f"{run} holds an earlier run ({first_few([path.name for path in earlier], 3)}). Continue it with "
            "--resume_from_checkpoint latest, replace it with --overwrite_output_dir, or choose another --output_dir."
        )


def clear_the_way(run: Path, settings: Settings, resumed: ResumePoint | None) -> list[Path]:
    """Return the checkpoints of an overwritten run, set aside until this one has saved one of its own."""
    replaced = []
    if resumed and _continues_here(run, resumed):
        for step, path in checkpoints_in(run).items():
            # Left in place, these would win over this run's checkpoints in `latest` and in rotation.
            if step >= resumed.step and path.resolve() != resumed.path.resolve():
                log.warning(f"moved {path}, which this run does not continue, to {set_aside(path)}")
    else:
        replaced = [set_aside(path) for path in checkpoints_in(run).values()]
        for path in list((run / VALIDATION).glob("step-*")):
            remove(path)
    with atomic_write(run / "run.yaml") as scratch:
        scratch.write_text(to_yaml(settings), encoding="utf-8")
    return replaced


def write_result(config: TrainConfig, method: Method, last: Path) -> list[Path]:
    """Gather the last checkpoint into the run's folder, laid out as diffusers' scripts leave theirs."""
    options = ExportOptions(FLOAT_CODES[config.save_weight_dtype])
    checkpoint, run = Checkpoint(last), Path(config.output_dir)
    manifest, ema = checkpoint.manifest, config.use_ema and checkpoint.manifest.ema is not None
    # Another method's result in this folder is left whole.
    replaces_model = not method.leaves_pipeline and any(export.config for export in manifest.exports)
    try:
        with atomic_replace_entries(run, lambda old: replaces_model and is_model_weights(old)) as scratch:
            if method.leaves_pipeline and manifest.pipeline:
                write_pipeline(checkpoint, manifest.pipeline, scratch, ema=ema, options=options)
            else:
                for export in manifest.exports:
                    write_export(export, checkpoint.weights(ema), scratch, options)
            return [run / path.relative_to(scratch) for path in sorted(scratch.rglob("*")) if path.is_file()]
    except OSError as error:
        raise ShardtrainError(
            f"could not write the result: {error}. `shardtrain gather {last}` makes it later."
        ) from error
