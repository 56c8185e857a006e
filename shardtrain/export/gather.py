"""`shardtrain gather`: from a checkpoint to stock diffusers files, in one process and constant memory."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.folder import locate
from shardtrain.checkpoint.manifest import MANIFEST, SHARDS, Export, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.lora.comfyui import comfyui_export
from shardtrain.export.lora.layers import adapted_components, layers_in, lora_of
from shardtrain.export.pipeline import files_to_copy, merged_models, write_recipe
from shardtrain.export.sources import DenoiserFinder, located_recipe
from shardtrain.export.writer import DEFAULT_OPTIONS, ExportOptions, components, source_bytes, write_export
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_replace_entries
from shardtrain.utils.log import format_bytes, log, progress_bar
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import TensorSource


def gather(
    path: Path,
    output_dir: Path | None = None,
    *,
    options: ExportOptions = DEFAULT_OPTIONS,
    weights: str | None = None,
    pipeline: bool = False,
    merge: bool = False,
    for_comfyui: bool = False,
    base_model: str | None = None,
    find_denoiser: DenoiserFinder | None = None,
    fingerprint: Callable[[ModelLocation], str] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a checkpoint's models, and return their paths. `weights` is "live", "ema", or None for both.

    `fingerprint` hashes a model as training does, so that a merge into other weights is noticed.
    """
    checkpoint = open_checkpoint(path)
    manifest = checkpoint.manifest
    is_runs_result = bool(manifest.pipeline and manifest.pipeline.merged) and not (merge or for_comfyui)
    pipeline, merge = pipeline or is_runs_result, merge or is_runs_result
    uses_base = pipeline or merge
    if weights == "ema" and manifest.ema is None:
        raise ShardtrainError(f"{checkpoint.path} has no EMA weights: it was trained without --use_ema")
    if (base_model or find_denoiser) and not uses_base:
        flag = "--base_model" if base_model else "--denoiser_name_or_path"
        raise ShardtrainError(f"{flag} is only used with --pipeline or --merge")
    if for_comfyui and uses_base:
        raise ShardtrainError("--format comfyui writes a LoRA's file alone: leave out --pipeline and --merge")
    uses_ema = [weights == "ema"] if weights else sorted({False, manifest.ema is not None})
    root = output_dir or checkpoint.path / ("merged" if merge else "pipeline" if pipeline else "")
    _check_destination(checkpoint, root)

    with _noticing_rotation(checkpoint.path):
        parts: list[tuple[Export, TensorSource]]
        rest_of_pipeline = None
        if merge:
            lora = lora_of(manifest, "--merge")
            adapted, adapters = adapted_components(lora), checkpoint.weights(uses_ema[-1])
            recipe = located_recipe(checkpoint, root, base_model, find_denoiser, None if pipeline else adapted)
            parts, others = merged_models(recipe, lora, adapters, options.dtype)
            parts += [(export, adapters) for export in manifest.exports] if is_runs_result else []
            if fingerprint:
                _warn_of_other_weights(checkpoint, {name: recipe.copies[name] for name in adapted}, fingerprint)
            rest_of_pipeline = others if pipeline else None
        elif pipeline:
            rest_of_pipeline = located_recipe(checkpoint, root, base_model, find_denoiser)
            parts = [(export, checkpoint.weights(uses_ema[-1])) for export in manifest.exports]
            _warn_of_adapters(manifest.exports)
        else:
            exports = [comfyui_export(manifest, checkpoint.weights(False))] if for_comfyui else manifest.exports
            wanted = replace(manifest, exports=exports)
            parts = [(export, checkpoint.weights(ema)) for ema in uses_ema for export in components(wanted, ema=ema)]

        paths = [export.folder or export.filename for export, _ in parts]
        paths += [*files_to_copy(rest_of_pipeline), *rest_of_pipeline.documents] if rest_of_pipeline else []
        names = sorted({Path(name).parts[0] for name in paths})
        with replacing(root, names, overwrite=overwrite or output_dir is None) as scratch:
            write_with_progress(parts, scratch, options, manifest)
            if rest_of_pipeline:
                write_recipe(rest_of_pipeline, scratch)
    return [root] if pipeline else [root / name for name in names]


def _check_destination(checkpoint: Checkpoint, root: Path) -> None:
    manifest = checkpoint.manifest
    if root.resolve().is_relative_to((checkpoint.path / SHARDS).resolve()):
        raise ShardtrainError(f"{root} holds the checkpoint's own shards: choose another --output_dir")
    if root.resolve().is_relative_to(checkpoint.path.resolve()) and manifest.total_limit and not manifest.milestone:
        log.warning(
            f"the run keeps only its newest {manifest.total_limit} checkpoints, so if it goes on it will remove "
            f"{checkpoint.path} with these files in it. --output_dir writes them elsewhere."
        )


def _warn_of_other_weights(
    checkpoint: Checkpoint, models: dict[str, ModelLocation], fingerprint: Callable[[ModelLocation], str]
) -> None:
    # A checkpoint may record none.
    recorded = checkpoint.manifest.progress.get("base_fingerprints") or {}
    for name, location in models.items():
        if name in recorded and recorded[name] != fingerprint(location):
            log.warning(f"{location} does not have the files that the LoRA was trained on. It is merged all the same.")


def _warn_of_adapters(exports: list[Export]) -> None:
    if adapters := [export.filename for export in exports if not export.folder]:
        merging = ". --merge folds a LoRA in" if any(map(layers_in, exports)) else ""
        log.warning(
            f"the pipeline is the base model, with {' and '.join(adapters)} beside it: after `from_pretrained`, "
            f"call `load_lora_weights` or `load_textual_inversion`{merging}"
        )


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
    candidates = [found, *sorted(found.glob("pytorch_model_fsdp_*"))]
    folders = [folder for folder in candidates if any(folder.glob("*.distcp"))]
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
def replacing(
    root: Path, names: list[str], *, overwrite: bool, is_stale: Callable[[Path], bool] = lambda path: False
) -> Iterator[Path]:
    """Check that `names` can be written in `root`, and yield a scratch folder whose entries then move there."""
    for name in names:
        if (root / name).exists() and not overwrite:
            raise ShardtrainError(f"{root / name} exists: pass --overwrite, or choose another --output_dir")
    try:
        with atomic_replace_entries(root, is_stale) as scratch:
            yield scratch
    except OSError as error:
        raise ShardtrainError(f"could not write to {root}: {error}") from error


def write_with_progress(
    parts: list[tuple[Export, TensorSource]], scratch: Path, options: ExportOptions, manifest: Manifest | None = None
) -> None:
    """Write each export from its source, unless the disk has no room for them all."""
    total = sum(source_bytes([export], source) for export, source in parts)
    needed, free = total // 2 if options.dtype in ("F16", "BF16") else total, shutil.disk_usage(scratch).free
    if needed > free:
        raise ShardtrainError(f"{scratch.parent}: {format_bytes(needed)} are needed, and {format_bytes(free)} are free")
    with progress_bar("gathering", total, "B") as bar:
        for export, source in parts:
            write_export(export, source, scratch / export.folder, replace(options, on_progress=bar.update), manifest)
