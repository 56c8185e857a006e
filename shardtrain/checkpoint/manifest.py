"""manifest.json says what a checkpoint holds, and how to turn it into files for users. See docs/checkpoints.md."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json, write_json
from shardtrain.utils.model_location import ModelLocation

FORMAT = "shardtrain-checkpoint"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARDS = "shards"

# The groups of tensors. A tensor's full name is "<group>/<component>.<name in the model>".
MODEL, EMA, OPTIMIZER = "model", "ema", "optimizer"


class DamagedCheckpoint(ShardtrainError):
    """Files are missing, or are not as they were written."""


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True)
class Export:
    """A weights file for a stock loader, described as data so that `gather` needs no model code."""

    folder: str
    filename: str
    # From the key in the file to the stored tensor's name within its group.
    keys: dict[str, str]
    # A model has a config.json, and may be split over several files. An adapter has neither.
    config: dict[str, Any] | None = None
    # By key in the file: a factor to apply, and scalars to add that no stored tensor holds.
    scales: dict[str, float] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class PipelineRecipe:
    """What to put around the exports to make a whole pipeline."""

    # JSON files by their path, model_index.json among them.
    documents: dict[str, dict[str, Any]]
    # The components to copy, unchanged, by folder.
    copies: dict[str, ModelLocation]
    # The folder or Hub id of the base model, which most of them come from.
    base: str | None


@dataclass(frozen=True)
class ShardFile:
    size: int
    # The header holds the checksums of the file's tensors.
    header_size: int
    header_checksum: str


@dataclass(frozen=True)
class Manifest:
    step: int
    exports: list[Export]
    pipeline: PipelineRecipe | None = None
    # The settings of diffusers' EMAModel, if there is an EMA.
    ema: dict[str, Any] | None = None
    # How many checkpoints the run that wrote this keeps, and whether this one is exempt.
    total_limit: int | None = None
    milestone: bool = False
    layout: dict[str, Any] = field(default_factory=dict)
    progress: dict[str, Any] = field(default_factory=dict)
    run_config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, ShardFile] = field(default_factory=dict)

    def write(self, checkpoint: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **_to_json(self)}
        write_json(checkpoint / MANIFEST, {**content, "checksum": _checksum_of(content)})

    @staticmethod
    def read(checkpoint: Path) -> "Manifest":
        path = checkpoint / MANIFEST
        try:
            content = read_json(path)
        except ShardtrainError as error:
            raise DamagedCheckpoint(str(error)) from error
        recorded = content.pop("checksum", None)
        try:
            intact = recorded == _checksum_of(content)
        except RecursionError:
            intact = False
        if content.pop("format", None) != FORMAT:
            raise DamagedCheckpoint(f"{path}: not the manifest of a shardtrain checkpoint")
        version = content.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ShardtrainError(
                f"{checkpoint} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade shardtrain"
            )
        if not intact:
            raise DamagedCheckpoint(f"{path}: does not match its checksum")
        try:
            manifest = _from_json(content)
            paths = [PurePosixPath(name) for name in manifest._paths()]
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{path}: not in the format that it claims ({error!r})") from error
        for name in paths:
            if name.is_absolute() or ".." in name.parts:
                raise ShardtrainError(f'{path}: the path "{name}" leads out of its folder')
        return manifest

    def _paths(self) -> list[str]:
        exported = [part for export in self.exports for part in (export.folder, export.filename)]
        assembled = [*self.pipeline.documents, *self.pipeline.copies] if self.pipeline else []
        copied = [at.subfolder for at in self.pipeline.copies.values()] if self.pipeline else []
        return [*self.files, *exported, *assembled, *copied]


# The two functions below are the format. They spell out every key, so that renaming a field cannot change it.
# A key that is added later needs a default in `_from_json`.


def _to_json(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.pipeline
    return {
        "step": manifest.step,
        "exports": [
            {
                "folder": export.folder,
                "filename": export.filename,
                "keys": export.keys,
                "config": export.config,
                "scales": export.scales,
                "constants": export.constants,
            }
            for export in manifest.exports
        ],
        "pipeline": recipe
        and {
            "documents": recipe.documents,
            "copies": {
                name: {
                    "name_or_path": at.name_or_path,
                    "subfolder": at.subfolder,
                    "revision": at.revision,
                    "variant": at.variant,
                    "cache_dir": at.cache_dir,
                }
                for name, at in recipe.copies.items()
            },
            "base": recipe.base,
        },
        "ema": manifest.ema,
        "total_limit": manifest.total_limit,
        "milestone": manifest.milestone,
        "layout": manifest.layout,
        "progress": manifest.progress,
        "run_config": manifest.run_config,
        "files": {
            name: {"size": file.size, "header_size": file.header_size, "header_checksum": file.header_checksum}
            for name, file in manifest.files.items()
        },
    }


def _from_json(content: dict[str, Any]) -> Manifest:
    if recipe := content["pipeline"]:
        copies = {
            name: ModelLocation(at["name_or_path"], at["subfolder"], at["revision"], at["variant"], at["cache_dir"])
            for name, at in recipe["copies"].items()
        }
        recipe = PipelineRecipe(recipe["documents"], copies, recipe["base"])
    return Manifest(
        step=content["step"],
        exports=[
            Export(each["folder"], each["filename"], each["keys"], each["config"], each["scales"], each["constants"])
            for each in content["exports"]
        ],
        pipeline=recipe,
        ema=content["ema"],
        total_limit=content["total_limit"],
        milestone=content["milestone"],
        layout=content["layout"],
        progress=content["progress"],
        run_config=content["run_config"],
        files={
            name: ShardFile(file["size"], file["header_size"], file["header_checksum"])
            for name, file in content["files"].items()
        },
    )


def _checksum_of(content: dict[str, Any]) -> str:
    # Through JSON once, so that keys are sorted as the strings that a reader will see.
    return checksum(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode())
