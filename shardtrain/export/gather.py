"""`shardtrain gather`: from a checkpoint or a LoRA's file to the files that other tools load, in constant memory."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardtrain.checkpoint.best import Best
from shardtrain.checkpoint.folder import locate
from shardtrain.checkpoint.manifest import MANIFEST, SHARDS, Export, Manifest, PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.lora.comfyui import comfyui_export
from shardtrain.export.lora.layers import adapted_components, layers_in, lora_of, scaled
from shardtrain.export.pipeline import files_to_copy, merged_models, write_recipe
from shardtrain.export.request import Request
from shardtrain.export.sources import check_not_in, located_recipe
from shardtrain.export.writer import ExportOptions, Part, components, source_bytes, write_export
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_replace_entries
from shardtrain.utils.log import format_bytes, log, progress_bar
from shardtrain.utils.model_location import ModelLocation

if TYPE_CHECKING:
    from shardtrain.export.lora.file import LoraFile


class _Contents(NamedTuple):
    parts: list[Part]
    # What else a whole pipeline needs.
    rest_of_pipeline: PipelineRecipe | None = None


def gather(source: "Path | LoraFile", output_dir: Path | None = None, **wishes: Any) -> list[Path]:
    """Write the models of a checkpoint or of a LoRA's file, and return their paths. `wishes` are a `Request`'s."""
    opened = open_checkpoint(source) if isinstance(source, Path) else source
    manifest, given = opened.manifest, Request(**wishes)
    request = given.completed(manifest)
    if request.weights == "ema" and manifest.ema is None:
        raise ShardtrainError(f"{opened.path} has no EMA weights: it was trained without --use_ema")
    root = output_dir or opened.path / request.default_folder
    if isinstance(opened, Checkpoint):
        _check_destination(opened, root)

    with _noticing_rotation(opened.path) if isinstance(opened, Checkpoint) else nullcontext():
        parts, rest = _Gathering(opened, request, root).contents(keep_lora=given.asks_for_merged_result(manifest))
        paths = [export.folder or export.filename for export, _ in parts]
        paths += [*files_to_copy(rest), *rest.documents] if rest else []
        names = sorted({Path(name).parts[0] for name in paths})
        for path in request.inputs:
            if any(path.resolve().is_relative_to((root / name).resolve()) for name in names):
                raise ShardtrainError(f"the result would replace {path}: choose another --output_dir or --weight_name")
        with replacing(root, names, overwrite=request.overwrite or output_dir is None) as scratch:
            write_with_progress(parts, scratch, request.options, manifest)
            if rest:
                write_recipe(rest, scratch)
    return [root] if request.pipeline else [root / name for name in names]


class _Gathering:
    """The choice of what to write, and of where its tensors come from."""

    def __init__(self, source: "Checkpoint | LoraFile", request: Request, root: Path) -> None:
        self._source, self._manifest, self._request, self._root = source, source.manifest, request, root
        # Where only one set of weights is written, it is the last.
        self._emas = [request.weights == "ema"] if request.weights else sorted({False, source.manifest.ema is not None})

    def contents(self, *, keep_lora: bool) -> _Contents:
        """Describe the result. `keep_lora` puts a LoRA's files beside its merge."""
        manifest, request, weights = self._manifest, self._request, self._source.weights(self._emas[-1])
        if request.single_file:
            return _Contents([self._single_file()])
        if request.merge:
            adapted = adapted_components(lora_of(manifest, "--merge"))
            beside = [(export, weights) for export in request.named(manifest.exports if keep_lora else [])]
            parts, others = self._merged(self._recipe(None if request.pipeline else adapted), adapted)
            return _Contents(parts + beside, others if request.pipeline else None)
        exports = request.named([comfyui_export(manifest, weights)] if request.for_comfyui else manifest.exports)
        _refuse_partial_dora(exports)
        if request.pipeline:
            recipe = self._recipe(None)
            _warn_of_adapters(exports)
            return _Contents([(export, weights) for export in exports], recipe)
        wanted = replace(manifest, exports=exports)
        return _Contents(
            [(export, self._source.weights(ema)) for ema in self._emas for export in components(wanted, ema=ema)]
        )

    def _single_file(self) -> Part:
        # Imported only now, because importing torch takes longer than a plain export does.
        from shardtrain.export.single_file.assembly import SingleFile, single_file_components
        from shardtrain.export.stored_model import StoredModel

        manifest, request, weights = self._manifest, self._request, self._source.weights(self._emas[-1])
        parts: list[Part] = [(export, weights) for export in manifest.exports if export.folder]
        trained = [export.folder for export, _ in parts]
        changed = adapted_components(lora_of(manifest, "--merge")) if request.merge else trained
        held = single_file_components(manifest, changed)
        if from_base := [name for name in held if name not in trained]:
            recipe = self._recipe(from_base)
            if request.merge:
                parts, recipe = self._merged(recipe, [name for name in changed if name in held])
            frozen = [
                StoredModel(name, recipe.copies[name], request.options.dtype) for name in held if name not in changed
            ]
            parts += [(model.export, model) for model in frozen]
        documents = manifest.pipeline.documents if manifest.pipeline else {}
        by_folder = {export.folder: (export, source) for export, source in parts}
        file = SingleFile([by_folder[name] for name in held], documents.get("scheduler/scheduler_config.json", {}))
        return request.named([file.export])[0], file

    def _merged(self, recipe: PipelineRecipe, adapted: list[str]) -> tuple[list[Part], PipelineRecipe]:
        request, lora = self._request, lora_of(self._manifest, "--merge")
        lora = lora if request.lora_scale is None else scaled(lora, request.lora_scale)
        merged = merged_models(recipe, adapted, lora, self._source.weights(self._emas[-1]), request.options.dtype)
        if request.fingerprint:
            _warn_of_other_weights(self._manifest, {name: recipe.copies[name] for name in adapted}, request.fingerprint)
        return merged

    def _recipe(self, wanted: list[str] | None) -> PipelineRecipe:
        request, recipe = self._request, self._manifest.pipeline
        if isinstance(self._source, Checkpoint):
            return located_recipe(self._source, self._root, request.base_model, request.find_denoiser, wanted)
        assert recipe, "a LoRA's file is opened with its base model"
        folders = [location.folder.resolve() for location in recipe.copies.values()]
        check_not_in(self._root, [*folders, *(folder.parent for folder in folders)])
        return recipe


def _refuse_partial_dora(exports: list[Export]) -> None:
    kinds = {(layer.prefix, layer.magnitudes is None) for export in exports for layer in layers_in(export)}
    if len(kinds) > len({prefix for prefix, _ in kinds}):
        raise ShardtrainError(
            "only some of the adapters are DoRA, which a file for diffusers cannot say. --merge folds them all in."
        )


def _check_destination(checkpoint: Checkpoint, root: Path) -> None:
    manifest = checkpoint.manifest
    if root.resolve().is_relative_to((checkpoint.path / SHARDS).resolve()):
        raise ShardtrainError(f"{root} holds the checkpoint's own shards: choose another --output_dir")
    if root.resolve().is_relative_to(checkpoint.path.resolve()) and manifest.total_limit and not manifest.milestone:
        when = "goes on and finds a better one" if Best.read(checkpoint.path) else "goes on"
        log.warning(
            f"the run has --checkpoints_total_limit {manifest.total_limit}, so if it {when} it will remove "
            f"{checkpoint.path} with these files in it. --output_dir writes them elsewhere."
        )


def _warn_of_other_weights(
    manifest: Manifest, models: dict[str, ModelLocation], fingerprint: Callable[[ModelLocation], str]
) -> None:
    # A checkpoint may record none.
    recorded = manifest.progress.get("base_fingerprints") or {}
    for name, location in models.items():
        if name in recorded and recorded[name] != fingerprint(location):
            log.warning(f"{location} does not have the files that the LoRA was trained on. It is merged all the same.")


def _warn_of_adapters(exports: list[Export]) -> None:
    if adapters := [export.filename for export in exports if not export.folder]:
        merging = ". --merge folds a LoRA in" if any(map(layers_in, exports)) else ""
        log.warning(
            f"the pipeline is the base model, with {' and '.join(adapters)} beside it: after `from_pretrained`, "
            f"call `load_lora_weights`, `load_textual_inversion` or `load_ip_adapter`{merging}"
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
        log.info(f"Using {found}, the {'newest' if found.parent == path else 'best'} checkpoint.")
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
    parts: list[Part], scratch: Path, options: ExportOptions, manifest: Manifest | None = None
) -> None:
    """Write each export from its source, unless the disk has no room for them all."""
    total = sum(source_bytes([export], source) for export, source in parts)
    needed, free = total // 2 if options.dtype in ("F16", "BF16") else total, shutil.disk_usage(scratch).free
    if needed > free:
        raise ShardtrainError(f"{scratch.parent}: {format_bytes(needed)} are needed, and {format_bytes(free)} are free")
    with progress_bar("gathering", total, "B") as bar:
        for export, source in parts:
            write_export(export, source, scratch / export.folder, replace(options, on_progress=bar.update), manifest)
