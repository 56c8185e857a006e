"""This module assembles a whole pipeline from the trained components and the base model's own files."""

import shutil
from pathlib import Path

from shardtrain.checkpoint.manifest import PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.writer import ExportOptions, write_export
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import write_json
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.model_location import ModelLocation

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".msgpack", ".onnx", ".onnx_data", ".pb", ".ckpt", ".h5"}


def files_to_copy(recipe: PipelineRecipe) -> dict[str, Path]:
    """Return the base model's files by their path in the new pipeline, downloading any that are not here yet."""
    return {
        f"{folder}/{name}": path
        for folder, location in recipe.copies.items()
        for name, path in _component_files(location).items()
    }


def write_pipeline(
    checkpoint: Checkpoint,
    recipe: PipelineRecipe,
    root: Path,
    *,
    ema: bool,
    options: ExportOptions | None = None,
) -> None:
    for name, source in files_to_copy(recipe).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, root / name)
        note_progress()
    for export in checkpoint.manifest.exports:
        write_export(export, checkpoint.weights(ema), root / export.folder, options)
    for name, document in recipe.documents.items():
        write_json(root / name, document)


def _component_files(location: ModelLocation) -> dict[str, Path]:
    if not location.folder.is_dir():
        raise ShardtrainError(f"{location}: no such folder, though the pipeline lists this component")
    files = {
        path.name: path
        for path in location.folder.iterdir()
        if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and ".index." not in path.name
    }
    if "config.json" in files and not any(name.startswith("tokenizer") for name in files):
        # Under the name without the variant, so that the result loads without one.
        weights = location.weight_files()
        files[weights.plain_name] = weights.index or weights.parts[0]
        if weights.index:
            files |= {part.name: part for part in weights.parts}
    return files
