"""Folding a LoRA into the weights of its base model, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.lora.layers import LoraLayer, layers_in
from shardtrain.export.model_files import stored_spec
from shardtrain.sharding.weights.lazy import LazyTensor, file_weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import CHUNK_BYTES, FLOAT_CODES, Chunk, TensorSource, TensorSpec
from shardtrain.utils.tensors import TORCH_DTYPES, bytes_of, converted

# The input layers that may have gained channels, whose weights start as zeros.
_INPUT_LAYERS = ("conv_in", "x_embedder")


class MergedModel:
    """A source of one component's tensors, as they are after `fuse_lora`."""

    def __init__(
        self, component: str, location: ModelLocation, lora: Export, adapters: TensorSource, dtype: str | None
    ) -> None:
        """Open the base model. `dtype` is the code for floating-point tensors, which by default keep theirs."""
        self._location, self._lora, self._adapters, self._dtype = location, lora, adapters, dtype
        config = {key: value for key, value in location.config().items() if key != "_name_or_path"}
        if config.get("quantization_config"):
            raise ShardtrainError(f"{location}: its weights are quantised. Merge into the model that it was made from.")
        if dtype:
            # transformers would load the weights in the dtype that the config names.
            config = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
        self._base = {key: lazy for path in location.weight_files().parts for key, lazy in file_weights(path).items()}
        layers = [layer for layer in layers_in(lora) if layer.component == component]
        for layer in layers:
            if layer.name in _INPUT_LAYERS:
                config |= self._widen(layer, config)
        self._weights = {self._fitting_weight(layer): layer for layer in layers}
        self._biases = {self._base_key(layer, "bias"): layer.bias for layer in layers if layer.bias}
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        self.export = Export(component, f"{stem}.safetensors", {key: key for key in self._base}, config)

    def spec(self, name: str) -> TensorSpec:
        spec = stored_spec(self._base[name])
        return replace(spec, dtype=self._dtype) if self._dtype and spec.is_float else spec

    def chunks(self, name: str) -> Iterator[Chunk]:
        spec, layer = self.spec(name), self._weights.get(name)
        keys = (layer.down, layer.up, layer.magnitudes) if layer else (self._biases.get(name),)
        adapter = {key: self._adapter_tensor(key) for key in keys if key}
        count = max(1, CHUNK_BYTES * spec.rows // max(1, spec.nbytes))
        for start in range(0, spec.rows, count):
            rows = slice(start, min(start + count, spec.rows))
            values = self._base[name].read(rows)
            if layer:
                # A convolution is merged as a matrix with a row for each output, since its second factor is 1 by 1.
                up, down = adapter[layer.up][rows].flatten(1), adapter[layer.down].flatten(1)
                values = torch.addmm(values.float().flatten(1), up, down)
                if layer.magnitudes:
                    values *= (adapter[layer.magnitudes].flatten()[rows] / values.norm(dim=1))[:, None]
            elif name in self._biases:
                values = values.float() + adapter[self._biases[name]][rows]
            result = values.to(TORCH_DTYPES[spec.dtype])
            if spec.dtype == FLOAT_CODES["fp16"] and result.isinf().any():
                raise ShardtrainError(f"{name} has values too large for fp16: pass --dtype bf16 or fp32")
            yield bytes_of(result)

    def _adapter_tensor(self, key: str) -> torch.Tensor:
        """Return one of the LoRA's tensors in fp32, with its scale applied."""
        name = self._lora.keys[key]
        spec, content = self._adapters.spec(name), b"".join(map(bytes, self._adapters.chunks(name)))
        return converted(content, spec.dtype, "F32", 1).view(spec.shape) * self._lora.scales.get(key, 1.0)

    def _base_key(self, layer: LoraLayer, part: str) -> str:
        # Whether a CLIP's keys have this prefix depends on the version of transformers that saved it.
        for name in (layer.name, layer.name.removeprefix("text_model.")):
            if f"{name}.{part}" in self._base:
                return f"{name}.{part}"
        raise ShardtrainError(f"{self._location} has no {layer.name}.{part}, so it is not the base of this LoRA")

    def _widen(self, layer: LoraLayer, config: dict[str, Any]) -> dict[str, int]:
        """Pad the input layer with zeros to the width of its adapter, and return what that changes in the config."""
        key = self._base_key(layer, "weight")
        narrow, width = self._base[key], self._adapters.spec(self._lora.keys[layer.down]).shape[1]
        _, inputs, *kernel = narrow.shape
        if width <= inputs:
            return {}
        padding = [0, 0] * len(kernel) + [0, width - inputs]
        self._base[key] = LazyTensor.of(torch.nn.functional.pad(narrow.whole(), padding))
        # Without this, Flux has as many outputs as inputs.
        return {"in_channels": width, "out_channels": config.get("out_channels") or inputs}

    def _fitting_weight(self, layer: LoraLayer) -> str:
        key = self._base_key(layer, "weight")
        down, up = (self._adapters.spec(self._lora.keys[each]) for each in (layer.down, layer.up))
        if (found := self._base[key].shape) != (wanted := (up.rows, *down.shape[1:])):
            raise ShardtrainError(
                f"{self._location} is not the base of this LoRA: {key} has shape {list(found)} instead of "
                f"{list(wanted)}"
            )
        return key
