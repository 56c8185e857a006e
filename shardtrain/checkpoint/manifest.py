"""The manifest of a checkpoint: what it holds, and how to turn it into files for users. See docs/checkpoints.md."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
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
    """The error for files that are missing, or not as they were written."""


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
    """The parts that make a whole pipeline of the exports."""

    # JSON files by their path, model_index.json among them.
    documents: dict[str, dict[str, Any]]
    # The components to copy, unchanged, by folder.
    copies: dict[str, ModelLocation]
    # The folder or Hub id of the base model, which most of them come from.
    base: str | None
    # Pairs of a pattern of the denoiser's layers and ComfyUI's name for them, if the family declares any. They are
    # tried in order, which a JSON object would lose.
    comfyui_names: Sequence[Sequence[str]] | None = None
    # Whether the run's result is this pipeline with the LoRA merged in, because no stock loader could add it.
    merged: bool = False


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
        # Through JSON once, so that the checksum sorts the keys as the strings that a reader will see.
        content = json.loads(json.dumps(self, default=_fields_of))
        content |= {"format": FORMAT, "format_version": FORMAT_VERSION}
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


def _fields_of(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}


def _from_json(content: dict[str, Any]) -> Manifest:
    """Read the format. Every key is spelled out, so that renaming a field fails here, and cannot change the format.

    A key that is added later needs a default.
    """
    if recipe := content["pipeline"]:
        copies = {
            name: ModelLocation(at["name_or_path"], at["subfolder"], at["revision"], at["variant"], at["cache_dir"])
            for name, at in recipe["copies"].items()
        }
        recipe = PipelineRecipe(
            recipe["documents"], copies, recipe["base"], recipe.get("comfyui_names"), recipe.get("merged", False)
        )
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
    return checksum(json.dumps(content, sort_keys=True).encode())
