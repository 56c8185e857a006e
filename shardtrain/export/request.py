"""What a user may ask of `gather`, and which of those wishes exclude each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.export.lora.layers import layers_in
from shardtrain.export.sources import DenoiserFinder
from shardtrain.export.writer import DEFAULT_OPTIONS, ExportOptions
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Request:
    options: ExportOptions = DEFAULT_OPTIONS
    # "live", "ema", or None for both.
    weights: str | None = None
    pipeline: bool = False
    merge: bool = False
    single_file: bool = False
    for_comfyui: bool = False
    lora_scale: float | None = None
    weight_name: str | None = None
    base_model: str | None = None
    find_denoiser: DenoiserFinder | None = None
    # It hashes a model as training does, so that a merge into other weights is noticed.
    fingerprint: Callable[[ModelLocation], str] | None = None
    overwrite: bool = False
    # The files that the user named as inputs, which even `overwrite` must leave.
    inputs: tuple[Path, ...] = ()

    @property
    def uses_base(self) -> bool:
        return self.pipeline or self.merge or self.single_file

    @property
    def default_folder(self) -> str:
        """Where the result goes within a checkpoint."""
        return "single_file" if self.single_file else "merged" if self.merge else "pipeline" if self.pipeline else ""

    def asks_for_merged_result(self, manifest: Manifest) -> bool:
        """Say whether this asks for what the run itself left, and that was a pipeline with its LoRA merged in."""
        is_merged = manifest.pipeline is not None and manifest.pipeline.merged
        return is_merged and not (self.merge or self.single_file or self.for_comfyui)

    def completed(self, manifest: Manifest) -> "Request":
        """Add what is implied, and refuse what cannot be honoured."""
        request = self
        if self.asks_for_merged_result(manifest):
            request = replace(self, pipeline=True, merge=True)
        elif self.single_file and any(map(layers_in, manifest.exports)):
            request = replace(self, merge=True)
        request._check()
        return request

    def named(self, exports: list[Export]) -> list[Export]:
        """Give `weight_name` to the first file that is not a model's. Its companions keep their endings."""
        if self.weight_name is None:
            return exports
        loose = [export for export in exports if not export.folder and export.config is None]
        if not loose:
            raise ShardtrainError(
                "--weight_name is for an adapter's file or --single_file: diffusers finds the weights in a model's "
                "folder by their usual name"
            )
        old, new = (name.removesuffix(_SUFFIX) for name in (loose[0].filename, self.weight_name))
        names = {
            each.filename: new + each.filename.removeprefix(old) for each in loose if each.filename.startswith(old)
        }
        return [replace(export, filename=names.get(export.filename, export.filename)) for export in exports]

    def _check(self) -> None:
        if (self.base_model or self.find_denoiser) and not self.uses_base:
            flag = "--base_model" if self.base_model else "--denoiser_name_or_path"
            raise ShardtrainError(f"{flag} is only used with --pipeline, --merge or --single_file")
        if self.for_comfyui and self.uses_base:
            raise ShardtrainError(
                "--format comfyui writes a LoRA's file alone: leave out --pipeline, --merge and --single_file. "
                "For a whole model in ComfyUI, pass only --single_file."
            )
        if self.single_file and self.pipeline:
            raise ShardtrainError("--single_file writes one file, and --pipeline writes folders: choose one")
        if self.lora_scale is not None and not self.merge:
            raise ShardtrainError("--lora_scale is the strength of a LoRA that --merge or --single_file folds in")
        if self.lora_scale is not None and not math.isfinite(self.lora_scale):
            raise ShardtrainError("--lora_scale must be a finite number")
        name = self.weight_name
        if name is not None and (not name or name[0] == "." or "/" in name or not name.isprintable()):
            raise ShardtrainError(
                f'--weight_name "{name}" must be a plain name, such as style.safetensors. --output_dir says where.'
            )
