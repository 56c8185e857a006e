"""`shardtrain gather` turns a checkpoint into stock diffusers files, in one process and constant memory."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.folder import locate
from shardtrain.checkpoint.manifest import MANIFEST, SHARDS, PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.pipeline import files_to_copy, write_pipeline
from shardtrain.export.writer import ExportOptions, components, source_bytes, write_components
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_replace_entries
from shardtrain.utils.log import format_bytes, log, progress_bar

# The components that a run can take from elsewhere than its base model.
_REPLACEABLE = ("vae", "tokenizer")


def gather(
    path: Path,
    output_dir: Path | None = None,
    *,
    options: ExportOptions | None = None,
    weights: str | None = None,
    pipeline: bool = False,
    base_model: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a checkpoint's models, and return their paths. `weights` is "live", "ema", or None for both."""
    checkpoint = open_checkpoint(path)
    manifest = checkpoint.manifest
    if weights == "ema" and manifest.ema is None:
        raise ShardtrainError(f"{checkpoint.path} has no EMA weights: it was trained without --use_ema")
    if base_model and not pipeline:
        raise ShardtrainError("--base_model is only used with --pipeline")
    kinds = [weights == "ema"] if weights else sorted({False, manifest.ema is not None})
    root = output_dir or (checkpoint.path / "pipeline" if pipeline else checkpoint.path)
    inside = root.resolve().is_relative_to(checkpoint.path.resolve())
    if root.resolve().is_relative_to((checkpoint.path / SHARDS).resolve()):
        raise ShardtrainError(f"{root} holds the checkpoint's own shards: choose another --output_dir")
    if inside and manifest.total_limit and not manifest.milestone:
        log.warning(
            f"the run keeps only its newest {manifest.total_limit} checkpoints, so if it goes on it will remove "
            f"{checkpoint.path} with these files in it. --output_dir writes them elsewhere."
        )

    if pipeline:
        recipe = _recipe(checkpoint, base_model, root)
        kinds, exports = kinds[-1:], manifest.exports
        paths = [*files_to_copy(recipe), *recipe.documents]
        if adapters := [export.filename for export in exports if not export.folder]:
            log.warning(
                f"the pipeline is the base model, with {' and '.join(adapters)} beside it: after `from_pretrained`, "
                "call `load_lora_weights` or `load_textual_inversion`"
            )
    else:
        exports = [export for ema in kinds for export in components(checkpoint, ema=ema)]
        paths = []
    names = sorted({Path(name).parts[0] for name in paths + [e.folder or e.filename for e in exports]})
    total = source_bytes(exports, checkpoint.weights(kinds[-1]))
    with (
        _noticing_rotation(checkpoint.path),
        writing(root, names, total, options, overwrite=overwrite or output_dir is None) as (scratch, options),
    ):
        for ema in kinds:
            if pipeline:
                write_pipeline(checkpoint, recipe, scratch, ema=ema, options=options)
            else:
                write_components(checkpoint, scratch, ema=ema, options=options)
    return [root] if pipeline else [root / name for name in names]


@contextmanager
def _noticing_rotation(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except ShardtrainError as error:
        if (checkpoint / MANIFEST).exists():
            raise
        # Writing into the checkpoint has made its folders again.
        for folder, _, _ in os.walk(checkpoint, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
        raise ShardtrainError(
            f"{checkpoint} was removed while it was being gathered, probably by its run's --checkpoints_total_limit"
        ) from error


def distcp_folder(path: Path) -> Path | None:
    """Return the folder of `.distcp` files that `path` stands for, if it is another trainer's checkpoint."""
    found = locate(path)
    # accelerate numbers its models in the order that they were prepared.
    folders = [
        folder for folder in (found, *sorted(found.glob("pytorch_model_fsdp_*"))) if any(folder.glob("*.distcp"))
    ]
    if len(folders) > 1:
        raise ShardtrainError(f"{found} holds several models: name one of {', '.join(map(str, folders))}")
    return folders[0] if folders else None


def open_checkpoint(path: Path) -> Checkpoint:
    found = locate(path)
    if not (found / MANIFEST).exists() and not (found / SHARDS).exists():
        raise ShardtrainError(
            f"{found} is not a checkpoint: it has no {MANIFEST}, no .distcp files and no checkpoint-N folders"
        )
    if found != path:
        log.info(f"Using {found}, the newest checkpoint.")
    return Checkpoint(found)


@contextmanager
def writing(
    root: Path,
    names: list[str],
    total_bytes: int,
    options: ExportOptions | None,
    *,
    overwrite: bool,
    is_stale: Callable[[Path], bool] = lambda path: False,
) -> Iterator[tuple[Path, ExportOptions]]:
    """Check that `names` can be written in `root`; then yield a scratch folder, and options that show progress."""
    options = options or ExportOptions()
    for name in names:
        if (root / name).exists() and not overwrite:
            raise ShardtrainError(f"{root / name} exists: pass --overwrite, or choose another --output_dir")
    try:
        with atomic_replace_entries(root, is_stale) as scratch:
            needed = total_bytes // 2 if options.dtype in ("F16", "BF16") else total_bytes
            if needed > (free := shutil.disk_usage(scratch).free):
                raise ShardtrainError(f"{root}: {format_bytes(needed)} are needed, and {format_bytes(free)} are free")
            with progress_bar("gathering", total_bytes, "B") as bar:
                yield scratch, replace(options, on_progress=bar.update)
    except OSError as error:
        raise ShardtrainError(f"could not write to {root}: {error}") from error


def _recipe(checkpoint: Checkpoint, base_model: str | None, root: Path) -> PipelineRecipe:
    recipe = checkpoint.manifest.pipeline
    if recipe is None:
        raise ShardtrainError(f"{checkpoint.path} does not describe a pipeline")
    copies = dict(recipe.copies)
    for folder, location in copies.items():
        if location.name_or_path != recipe.base:
            # A component that came from elsewhere does not move with the base model.
            if folder not in _REPLACEABLE:
                raise ShardtrainError(f"{checkpoint.path} takes its {folder} from {location}, outside the base model")
            log.warning(f"the {folder} is copied from {location}, which the checkpoint names")
        elif base_model:
            location = replace(location, name_or_path=base_model, revision=None)
        # A checkpoint from another machine must not decide where downloads are written.
        if location.cache_dir and not any(Path(location.cache_dir).glob("models--*")):
            location = replace(location, cache_dir=None)
        copies[folder] = location
        try:
            source = location.folder.resolve()
        except ShardtrainError as error:
            raise ShardtrainError(f"{error}. If the base model has moved, pass --base_model.") from error
        if location.name_or_path in (base_model, recipe.base) and not replace(location, subfolder="").file(
            "model_index.json"
        ):
            raise ShardtrainError(f"{location.name_or_path} is not a pipeline. Name the base model with --base_model.")
        if root.resolve() in (source, source.parent):
            raise ShardtrainError(f"{root} is the base model: choose another --output_dir")
    return replace(recipe, copies=copies)
