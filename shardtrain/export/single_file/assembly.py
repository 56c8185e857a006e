"""A pipeline's components joined into one file, with their tensors renamed, fused and reshaped as they stream."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.export.lora.keys import UNET
from shardtrain.export.single_file import layouts
from shardtrain.export.sources import DENOISERS
from shardtrain.export.writer import Part
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log
from shardtrain.utils.tensorfile import Chunk, TensorSource, TensorSpec
from shardtrain.utils.tensors import bytes_of, converted

SINGLE_FILENAME = "model.safetensors"

# diffusers has this layer's scale before its shift, and Flux's authors have it after.
_SWAPPED = "final_layer.adaLN_modulation.1."
_TRANSPOSED = ".text_projection"


class _Tensor(NamedTuple):
    spec: TensorSpec
    source: TensorSource
    # The source's tensors that it joins, in the order of its rows.
    names: list[str]


def single_file_components(manifest: Manifest, changed: list[str]) -> list[str]:
    """List the components that the file holds, its denoiser first, given those that training changed."""
    index = manifest.pipeline.documents.get("model_index.json", {}) if manifest.pipeline else {}
    classes = {name: entry[1] for name, entry in index.items() if isinstance(entry, list) and entry[1:] and entry[1]}
    own = {export.folder: (export.config or {}).get("_class_name") for export in manifest.exports}
    denoiser = next((name for name in (*changed, *classes) if name in DENOISERS), "")
    if not changed or not denoiser or not all(name.startswith(("text_encoder", *DENOISERS)) for name in changed):
        held = " and ".join(export.folder or export.filename for export in manifest.exports) or "no result"
        raise ShardtrainError(f"--single_file is for a full fine-tune or a LoRA, and this checkpoint holds {held}")
    kind = classes.get(denoiser) or own.get(denoiser)
    if kind == UNET:
        if not {"vae", "text_encoder"} <= classes.keys():
            raise ShardtrainError("--single_file joins a UNet with its VAE and text encoder, and this model names none")
        return [denoiser, *(name for name in ("vae", "text_encoder", "text_encoder_2") if name in classes)]
    if kind not in layouts.TRANSFORMERS:
        raise ShardtrainError(
            f"--single_file knows ComfyUI's layout for SD, SDXL, Flux.1, Qwen-Image and Wan, and not for a {kind}. "
            "Without it, the model is written in diffusers' folders."
        )
    if denoiser not in changed:
        raise ShardtrainError(f"--single_file holds the {denoiser} alone, and only the {changed[0]} has changed")
    if others := [name for name in changed if name != denoiser]:
        log.warning(
            f"the file holds the {denoiser} alone, and the {' and '.join(others)} changed too. "
            "Gather without --single_file for that."
        )
    return [denoiser]


class SingleFile:
    """A source of the file's tensors, with the export that writes them."""

    def __init__(self, parts: list[Part], scheduler: Mapping[str, Any]) -> None:
        """Join the components that `single_file_components` lists, in its order."""
        by_folder, config = {export.folder: (export, source) for export, source in parts}, parts[0][0].config or {}
        self._tensors: dict[str, _Tensor] = {}
        for folder, (prefix, layout) in _places(list(by_folder), config).items():
            self._add(*by_folder[folder], prefix, layout)
        for mark in _marks(list(by_folder), config, scheduler):
            self._tensors[mark] = _Tensor(TensorSpec("F32", (0,)), self, [])
        self.export = Export("", SINGLE_FILENAME, {key: key for key in self._tensors})

    def spec(self, name: str) -> TensorSpec:
        return self._tensors[name].spec

    def chunks(self, name: str) -> Iterator[Chunk]:
        spec = self.spec(name)
        if name.startswith(_SWAPPED):
            yield from self._bytes_between(name, spec.nbytes // 2, spec.nbytes)
            yield from self._bytes_between(name, 0, spec.nbytes // 2)
        elif name.endswith(_TRANSPOSED):
            whole: torch.Tensor = converted(b"".join(map(bytes, self._joined(name))), spec.dtype, spec.dtype, 1)
            yield bytes_of(whole.view(spec.shape[::-1]).T)
        else:
            yield from self._joined(name)

    def _add(self, export: Export, source: TensorSource, prefix: str, layout: layouts.Layout) -> None:
        for key, own in layouts.grouped_keys(export.keys, layout).items():
            if key is None:
                raise ShardtrainError(f"--single_file has no place for {first_few(own, 3)} of the {export.folder}")
            key, names = prefix + key, [export.keys[each] for each in own]
            first = source.spec(names[0])
            shape = (sum(source.spec(name).rows for name in names), *first.shape[1:]) if first.shape else ()
            if key.endswith(_TRANSPOSED):
                shape = shape[::-1]
            elif ".mid.attn_1." in key and len(shape) == 2:
                shape = (*shape, 1, 1)  # The original VAE's attention has convolutions.
            self._tensors[key] = _Tensor(TensorSpec(first.dtype, shape), source, names)

    def _joined(self, key: str) -> Iterator[Chunk]:
        spec, source, names = self._tensors[key]
        for name in names:
            stored = source.spec(name).dtype
            for chunk in source.chunks(name):
                yield chunk if stored == spec.dtype else bytes_of(converted(chunk, stored, spec.dtype, 1))

    def _bytes_between(self, key: str, start: int, stop: int) -> Iterator[Chunk]:
        position = 0
        for chunk in self._joined(key):
            yield chunk[max(0, start - position) : max(0, stop - position)]
            position += len(chunk)


def _places(folders: list[str], config: Mapping[str, Any]) -> dict[str, tuple[str, layouts.Layout]]:
    """Return what each component's keys begin with, and their layout. `config` is the denoiser's."""
    if config["_class_name"] != UNET:
        return {folders[0]: ("", layouts.TRANSFORMERS[config["_class_name"]])}
    places: dict[str, tuple[str, layouts.Layout]] = {
        "unet": ("model.diffusion_model.", layouts.unet),
        "vae": ("first_stage_model.", layouts.vae),
    }
    if "text_encoder_2" in folders:
        places["text_encoder"] = "conditioner.embedders.0.transformer.", layouts.clip
        places["text_encoder_2"] = "conditioner.embedders.1.model.", layouts.open_clip
    elif config.get("use_linear_projection"):  # As ComfyUI tells SD 2 from SD 1.
        places["text_encoder"] = "cond_stage_model.model.", layouts.open_clip
    else:
        places["text_encoder"] = "cond_stage_model.transformer.", layouts.clip
    return places


def _marks(folders: list[str], config: Mapping[str, Any], scheduler: Mapping[str, Any]) -> list[str]:
    """List the empty tensors that tell a loader what the weights do not show."""
    if config.get("zero_cond_t"):
        return ["__index_timestep_zero__"]
    if config["_class_name"] != UNET or scheduler.get("prediction_type") != "v_prediction":
        return []
    if "text_encoder_2" not in folders:
        log.warning(
            "the model predicts v, and ComfyUI reads that mark only for SDXL: use its ModelSamplingDiscrete node"
        )
    return ["v_pred", *(["ztsnr"] if scheduler.get("rescale_betas_zero_snr") else [])]
