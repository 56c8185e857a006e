"""Claiming a run's folder, clearing it, and leaving the result in it."""

import glob
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardtrain.checkpoint.folder import OVERWRITTEN, SET_ASIDE, begin_overwriting, checkpoints_in, locked, set_aside
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.distributed.world import World
from shardtrain.export.pipeline import write_pipeline
from shardtrain.export.writer import ExportOptions, is_model_weights, source_bytes, write_export
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.methods.method import Method
from shardtrain.methods.registry import METHODS
from shardtrain.training.checkpointing.resume import ResumePoint
from shardtrain.training.evaluation.record import VALIDATION, validation_folders
from shardtrain.training.output.records import foreign_records
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import atomic_replace_entries, remove, remove_scratch
from shardtrain.utils.log import PATIENCE_SECONDS, log, progress_bar
from shardtrain.utils.tensorfile import FLOAT_CODES

_RESULT_PATTERNS = ("config.json", "model_index.json", "*.safetensors", "*.bin")
_SOURCES = (
    "pretrained_model_name_or_path",
    "denoiser_name_or_path",
    "pretrained_vae_model_name_or_path",
    "controlnet_model_name_or_path",
    "lora_model_name_or_path",
    "tokenizer_name",
)
_VALIDATION_FILE = re.compile(
    r"contact-sheet\.png|validation\.json|prompt-[0-9]+-(image|condition|closest-[0-9]+)-[0-9]+\.\w+|\.incomplete-\w+"
)
# A request to stop is an empty file, or a word.
_STOP_FILE_BYTES = 64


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
    """Say whether the checkpoint is this run's own, which it is even as a link to another disk."""
    if resumed is None:
        return False
    is_linked_here = any(path.resolve() == resumed.path.resolve() for path in checkpoints_in(run).values())
    return is_linked_here or resumed.path.resolve().is_relative_to(run.resolve())


def check_nothing_is_lost(config: TrainConfig, base: BaseModel, resumed: ResumePoint | None) -> None:
    run = Path(config.output_dir)
    # A LoRA of a widened model may be exported merged.
    leaves_pipeline = METHODS[config.method].leaves_pipeline or config.inpaint or config.concat_conditioning
    replaced = base.folders() if leaves_pipeline else []
    for name in _SOURCES:
        source = Path(config.flat().get(name) or "/").resolve()
        is_replaced = source.is_file() or (name == "denoiser_name_or_path" and source.name in replaced)
        if source == run.resolve() or (is_replaced and source.parent == run.resolve()):
            raise ShardtrainError(
                f"--{name} is in --output_dir {run}, where the result would replace it: choose another"
            )
        for checkpoint in (*checkpoints_in(run).values(), run / OVERWRITTEN):
            if source.is_relative_to(checkpoint.resolve()):
                raise ShardtrainError(
                    f"--{name} is inside {checkpoint}, which this run may remove: choose another --output_dir"
                )
    patterns = [*_RESULT_PATTERNS, *map(glob.escape, replaced)]
    checkpoints = list(checkpoints_in(run).values())
    earlier = [*checkpoints, *(path for pattern in patterns for path in run.glob(pattern))]
    # The user has already said that the earlier run may go, to a start that ended before its first save.
    is_overwriting = config.resume_from_checkpoint == "latest" and not checkpoints and (run / OVERWRITTEN).is_dir()
    if earlier and not (config.overwrite_output_dir or is_overwriting or _continues_here(run, resumed)):
        aside = [*checkpoints_in(run / SET_ASIDE).values(), *checkpoints_in(run / OVERWRITTEN).values()]
        if checkpoints or aside:
            way = f"Continue it with --resume_from_checkpoint {'latest' if checkpoints else aside[-1]}, replace it"
        else:
            way = "It has no checkpoint to continue from. Replace it"
        raise ShardtrainError(
            f"{run} holds an earlier run ({first_few([path.name for path in earlier], 3)}). "
            f"{way} with --overwrite_output_dir, or choose another --output_dir."
        )


def check_paths(config: TrainConfig) -> None:
    """Refuse paths that would fail later, or that would cost the user a file."""
    stop, logs = config.stop_path, Path(config.output_dir, config.logging_dir)
    if stop.is_dir() or (config.stop_file and stop.is_file() and stop.stat().st_size > _STOP_FILE_BYTES):
        raise ShardtrainError(f"--stop_file: {stop} is in use for something else. A run deletes it when it stops.")
    folders = {"--output_dir": Path(config.output_dir, VALIDATION), "--class_data_dir": config.class_data_dir}
    folders["--logging_dir"] = logs if set(config.report_to) - {"none"} else None
    for flag, folder in folders.items():
        if file := folder and next(filter(Path.is_file, (Path(folder), *Path(folder).parents)), None):
            raise ShardtrainError(f"{flag}: {file} is a file, and the run needs a folder of that name")


def clear_the_way(config: TrainConfig, resumed: ResumePoint | None) -> None:
    """Move what this run does not continue out of its way. Only what a run wrote is ever removed."""
    run = Path(config.output_dir)
    if (run / SET_ASIDE).is_dir() and any((run / SET_ASIDE).iterdir()):
        log.info(f"{run / SET_ASIDE} holds what earlier starts have set aside. Delete it when you no longer need it.")
    for path in foreign_records(run):
        log.warning(f"moved {path}, which is not as shardtrain wrote it, to {set_aside(path)}")
    if resumed and _continues_here(run, resumed):
        # Left in place, these would win over this run's checkpoints in `latest` and in rotation.
        later = [path for step, path in checkpoints_in(run).items() if step >= resumed.step]
        later = [path for path in later if path.resolve() != resumed.path.resolve()]
        for path in later:
            log.warning(f"moved {path}, which this run does not continue, to {set_aside(path)}")
        # A run that goes back may take another course, and so would not make the same samples again.
        for step, path in validation_folders(run).items() if later else ():
            if step > resumed.step:
                set_aside(path, f"../{SET_ASIDE}/{path.parent.name}")
        _forget_validations(run, after=resumed.step)
        return
    if config.overwrite_output_dir:
        begin_overwriting(run)
    _forget_validations(run, after=-1)


def _forget_validations(run: Path, after: int) -> None:
    for step, folder in validation_folders(run).items():
        if step > after and not folder.is_symlink():
            for path in folder.iterdir():
                if _VALIDATION_FILE.fullmatch(path.name):
                    remove(path)
            if not any(folder.iterdir()):
                folder.rmdir()


def write_result(config: TrainConfig, method: Method, last: Path) -> list[Path]:
    """Gather the last checkpoint into the run's folder, laid out as diffusers' scripts leave theirs."""
    checkpoint, run = Checkpoint(last), Path(config.output_dir)
    manifest, ema = checkpoint.manifest, config.use_ema and checkpoint.manifest.ema is not None
    # Another method's result in this folder is left whole.
    replaces_model = not method.leaves_pipeline and any(export.config for export in manifest.exports)
    total = source_bytes(manifest.exports, checkpoint.weights(ema))
    try:
        with (
            atomic_replace_entries(run, lambda old: replaces_model and is_model_weights(old)) as scratch,
            progress_bar("writing the result", total, "B", delay=PATIENCE_SECONDS) as bar,
        ):
            options = ExportOptions(FLOAT_CODES[config.save_weight_dtype], on_progress=bar.update)
            if method.leaves_pipeline:
                # Not the checkpoint's own recipe, since the base model may have moved after that was written.
                write_pipeline(checkpoint, method.pipeline_recipe(manifest.exports), scratch, ema=ema, options=options)
                method.family.base.check_unchanged()
            else:
                for export in manifest.exports:
                    write_export(export, checkpoint.weights(ema), scratch, options, manifest)
            return [run / path.relative_to(scratch) for path in sorted(scratch.rglob("*")) if path.is_file()]
    except (OSError, ShardtrainError) as error:
        raise ShardtrainError(
            f"could not write the result: {error}. `shardtrain gather {last}` makes it later."
        ) from error
