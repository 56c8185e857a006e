"""A pipeline's component in its own files, read a few rows at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.model_files import stored_spec
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.tensorfile import CHUNK_BYTES, FLOAT_CODES, Chunk, TensorSpec
from shardtrain.utils.tensors import TORCH_DTYPES, bytes_of


class StoredModel:
    """A source of one component's tensors, with the export that writes them all."""

    def __init__(self, component: str, location: ModelLocation, dtype: str | None) -> None:
        """Open the model. `dtype` is the code for floating-point tensors, which by default keep theirs."""
        self._location, self._dtype = location, dtype
        self._config = config = {key: value for key, value in location.config().items() if key != "_name_or_path"}
        if config.get("quantization_config"):
            raise ShardtrainError(f"{location}: its weights are quantised. Use the model that it was made from.")
        if dtype:
            # transformers would load the weights in the dtype that the config names.
            for key in ("dtype", "torch_dtype"):
                config.pop(key, None)
        self._base = {key: lazy for path in location.weight_files().parts for key, lazy in file_weights(path).items()}
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        self.export = Export(component, f"{stem}.safetensors", {key: key for key in self._base}, config)

    def spec(self, name: str) -> TensorSpec:
        spec = stored_spec(self._base[name])
        return replace(spec, dtype=self._dtype) if self._dtype and spec.is_float else spec

    def chunks(self, name: str) -> Iterator[Chunk]:
        dtype = self.spec(name).dtype
        for _, values in self._values(name):
            result = values.to(TORCH_DTYPES[dtype])
            if dtype == FLOAT_CODES["fp16"] and result.isinf().any():
                raise ShardtrainError(f"{name} has values too large for fp16: pass --dtype bf16 or fp32")
            yield bytes_of(result)

    def _values(self, name: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield successive rows of a tensor, each with its place."""
        spec = self.spec(name)
        count = max(1, CHUNK_BYTES * spec.rows // max(1, spec.nbytes))
        for start in range(0, spec.rows, count):
            rows = slice(start, min(start + count, spec.rows))
            yield rows, self._base[name].read(rows)
