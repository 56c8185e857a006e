"""A whole pipeline, assembled from the trained components and the base model's own files."""

import shutil
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shardtrain.checkpoint.manifest import Export, PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.lora.layers import adapted_components, lora_of
from shardtrain.export.writer import ExportOptions, Part, source_bytes, write_export
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import refuse_lfs_pointer, write_json
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.log import PATIENCE_SECONDS, progress_bar
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import TensorSource

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".msgpack", ".onnx", ".onnx_data", ".pb", ".ckpt", ".h5"}


def files_to_copy(recipe: PipelineRecipe) -> dict[str, Path]:
    """Return the base model's files by their path in the new pipeline, downloading any that are not here yet."""
    return {
        f"{folder}/{name}": path
        for folder, location in recipe.copies.items()
        for name, path in _component_files(folder, location).items()
    }


def write_pipeline(
    checkpoint: Checkpoint, recipe: PipelineRecipe, root: Path, *, ema: bool, options: ExportOptions
) -> None:
    manifest, weights = checkpoint.manifest, checkpoint.weights(ema)
    for export in manifest.exports:
        write_export(export, weights, root / export.folder, options, manifest)
    if recipe.merged:
        lora = lora_of(manifest, "A merged result")
        models, recipe = merged_models(recipe, adapted_components(lora), lora, weights, options.dtype)
        total = sum(source_bytes([export], source) for export, source in models)
        with progress_bar("merging", total, "B", delay=PATIENCE_SECONDS) as bar:
            for export, source in models:
                write_export(export, source, root / export.folder, replace(options, on_progress=bar.update))
    write_recipe(recipe, root)


def merged_models(
    recipe: PipelineRecipe, adapted: list[str], lora: Export, adapters: TensorSource, dtype: str | None
) -> tuple[list[Part], PipelineRecipe]:
    """Return the `adapted` components with a LoRA merged in, and the recipe of the others."""
    # Imported only now, because importing torch takes longer than a plain export does.
    from shardtrain.export.lora.merge import MergedModel

    models = [MergedModel(name, recipe.copies[name], lora, adapters, dtype) for name in adapted]
    others = {name: location for name, location in recipe.copies.items() if name not in adapted}
    return [(model.export, model) for model in models], replace(recipe, copies=others)


def write_recipe(recipe: PipelineRecipe, root: Path) -> None:
    """Write all of a pipeline but its trained components."""
    for name, source in files_to_copy(recipe).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, root / name)
        note_progress()
    for name, document in recipe.documents.items():
        write_json(root / name, document)


def _component_files(component: str, location: ModelLocation) -> dict[str, Path]:
    # This also keeps a manifest, or a link in a model, from having any other folder copied.
    if not location.holds(component):
        raise ShardtrainError(f"{location}: the pipeline lists it as its {component}, but there is none there")
    files = {
        path.name: path
        for path in location.folder.iterdir()
        if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and ".index." not in path.name and path.name[0] != "."
    }
    for path in files.values():
        _check_link(path)
    if "config.json" in files and not any(name.startswith("tokenizer") for name in files):
        # Under the name without the variant, so that the result loads without one.
        weights = location.weight_files()
        files[weights.plain_name] = weights.index or weights.parts[0]
        if weights.index:
            files |= {part.name: part for part in weights.parts}
        for part in weights.parts:
            _check_weights(part)
    return files


def _check_link(path: Path) -> None:
    """Refuse a link that would bring a file of the user's into a result, which may be published."""
    target, model = path.resolve(), path.parent.resolve().parent
    # The Hub's cache and git-annex keep every file of a model as a link to a store.
    is_stored = "blobs" in target.parts[-3:-1] or "annex" in target.parts
    is_mirrored = target.parts[-2:] == path.parts[-2:]
    is_inside = target.is_relative_to(model) and (model / "model_index.json").exists()
    if path.is_symlink() and not (is_inside or is_stored or is_mirrored):
        raise ShardtrainError(f"{path} is a link that leads out of the model, to {target}: replace it by a copy")


def _check_weights(path: Path) -> None:
    """Refuse a file that would not load. Training never opens those of a safety checker, for one."""
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")
        else:
            _check_link(path)
    except (SafetensorError, OSError) as error:
        raise ShardtrainError(f"{path}: damaged or incomplete ({error})") from error
