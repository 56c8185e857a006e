"""Folding a LoRA into the weights of its base model, a few rows at a time."""

from collections.abc import Iterator

import torch

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.lora.layers import INPUT_LAYERS, LoraLayer, layers_in
from shardtrain.export.stored_model import StoredModel
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import TensorSource
from shardtrain.utils.tensors import converted


class MergedModel(StoredModel):
    """A source of one component's tensors, as they are after `fuse_lora`."""

    def __init__(
        self, component: str, location: ModelLocation, lora: Export, adapters: TensorSource, dtype: str | None
    ) -> None:
        super().__init__(component, location, dtype)
        self._lora, self._adapters = lora, adapters
        layers = [layer for layer in layers_in(lora) if layer.component == component]
        for layer in layers:
            if layer.name in INPUT_LAYERS:
                self._widen(layer)
        self._weights = {self._fitting_weight(layer): layer for layer in layers}
        self._biases = {self._base_key(layer, "bias"): layer.bias for layer in layers if layer.bias}

    def _values(self, name: str) -> Iterator[tuple[slice, torch.Tensor]]:
        layer = self._weights.get(name)
        keys = (layer.down, layer.up, layer.magnitudes) if layer else (self._biases.get(name),)
        adapter = {key: self._adapter_tensor(key) for key in keys if key}
        for rows, values in super()._values(name):
            if layer:
                # A convolution is merged as a matrix with a row for each output, since its second factor is 1 by 1.
                up, down = adapter[layer.up][rows].flatten(1), adapter[layer.down].flatten(1)
                values = torch.addmm(values.float().flatten(1), up, down)
                if layer.magnitudes:
                    values *= (adapter[layer.magnitudes].flatten()[rows] / values.norm(dim=1))[:, None]
            elif name in self._biases:
                values = values.float() + adapter[self._biases[name]][rows]
            yield rows, values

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

    def _widen(self, layer: LoraLayer) -> None:
        """Pad the input layer with zeros to the width of its adapter."""
        key = self._base_key(layer, "weight")
        narrow, width = self._base[key], self._adapters.spec(self._lora.keys[layer.down]).shape[1]
        _, inputs, *kernel = narrow.shape
        if width > inputs:
            padding = [0, 0] * len(kernel) + [0, width - inputs]
            self._base[key] = LazyTensor.of(torch.nn.functional.pad(narrow.whole(), padding))
            # Without the second, Flux has as many outputs as inputs.
            self._config |= {"in_channels": width, "out_channels": self._config.get("out_channels") or inputs}

    def _fitting_weight(self, layer: LoraLayer) -> str:
        key = self._base_key(layer, "weight")
        down, up = (self._adapters.spec(self._lora.keys[each]) for each in (layer.down, layer.up))
        if (found := self._base[key].shape) != (wanted := (up.rows, *down.shape[1:])):
            raise ShardtrainError(
                f"{self._location} is not the base of this LoRA: {key} has shape {list(found)} instead of "
                f"{list(wanted)}"
            )
        return key
