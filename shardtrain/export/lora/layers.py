"""The layers of a LoRA, read from the description of its file with no model and no torch."""

from dataclasses import replace
from typing import NamedTuple

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.utils.errors import ShardtrainError

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
# The layers whose adapter may have more inputs than the base model's weight, which then gets zeros for them.
INPUT_LAYERS = frozenset({"conv_in", "x_embedder"})


class WiderPipelines(NamedTuple):
    """The stock pipelines for a denoiser that also takes a picture's latents, or those and a mask."""

    conditioned: str
    inpainting: str


WIDER_PIPELINES = {
    "StableDiffusionPipeline": WiderPipelines(
        "StableDiffusionInstructPix2PixPipeline", "StableDiffusionInpaintPipeline"
    ),
    "StableDiffusionXLPipeline": WiderPipelines(
        "StableDiffusionXLInstructPix2PixPipeline", "StableDiffusionXLInpaintPipeline"
    ),
    "FluxPipeline": WiderPipelines("FluxControlPipeline", "FluxFillPipeline"),
}


class LoraLayer(NamedTuple):
    # The folder of its model in a pipeline.
    component: str
    # Its keys in the file begin with "<prefix>.<name>".
    prefix: str
    name: str
    # The keys of its tensors. Only some layers have a bias, and only DoRA has magnitudes.
    down: str
    up: str
    bias: str | None
    magnitudes: str | None

    @property
    def in_text_encoder(self) -> bool:
        return self.prefix.startswith("text_encoder")


def layers_in(export: Export) -> list[LoraLayer]:
    """List the layers of a file for `load_lora_weights`. Any other file has none."""

    def present(*keys: str) -> str | None:
        return next((key for key in keys if key in export.keys), None)

    def layer(stem: str) -> LoraLayer:
        prefix, _, name = stem.partition(".")
        component = export.keys[stem + DOWN].partition(".")[0]
        magnitudes = present(f"{stem}.lora_magnitude_vector", f"{stem}.lora_magnitude_vector.weight")
        return LoraLayer(component, prefix, name, stem + DOWN, stem + UP, present(f"{stem}.lora_B.bias"), magnitudes)

    return [layer(key.removesuffix(DOWN)) for key in export.keys if key.endswith(DOWN)]


def adapted_components(lora: Export) -> list[str]:
    return list(dict.fromkeys(layer.component for layer in layers_in(lora)))


def scaled(lora: Export, factor: float) -> Export:
    """Multiply a LoRA's strength, as `fuse_lora(lora_scale=...)` does."""
    keys = [key for layer in layers_in(lora) for key in (layer.up, layer.bias) if key]
    return replace(lora, scales={key: factor * lora.scales.get(key, 1.0) for key in keys})


def lora_of(manifest: Manifest, purpose: str) -> Export:
    """Return a checkpoint's file for `load_lora_weights`. `purpose` begins the message if it has none."""
    for export in manifest.exports:
        if layers_in(export):
            return export
    held = " and ".join(export.folder or export.filename for export in manifest.exports) or "no result"
    raise ShardtrainError(f"{purpose} is for a LoRA, and this checkpoint holds {held}")
