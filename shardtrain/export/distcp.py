"""Converting the `.distcp` checkpoints that accelerate's FSDP plugin and plain `dcp.save` write."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import diffusers
import torch

from shardtrain.checkpoint.manifest import Export
from shardtrain.export.gather import replacing, write_with_progress
from shardtrain.export.model_files import model_export
from shardtrain.export.writer import ExportOptions, is_model_weights
from shardtrain.sharding.weights.blueprint import empty_model
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.files import read_json
from shardtrain.utils.tensorfile import CHUNK_BYTES, Chunk, TensorSpec
from shardtrain.utils.tensors import TORCH_DTYPES, bytes_of, spec_of

_RECORDS = {
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
_VALUES = {"Size": tuple, **{str(dtype).removeprefix("torch."): dtype for dtype in TORCH_DTYPES.values()}}


class _Record:
    """A stand-in for every allowed class, so that reading the metadata runs none of their code."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return _Record
        if module == "torch" and name in _VALUES:
            return _VALUES[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not on the allow-list")


class DistcpSource:
    """A source that holds one whole tensor at a time, since these may be split along any dimension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.specs: dict[str, TensorSpec] = {}
        self._pieces: dict[str, list[tuple[tuple[int, ...], dict[str, Any]]]] = {}
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _AllowListUnpickler(file).load().state
            for name, entry in metadata["state_dict_metadata"].items():
                if "size" in getattr(entry, "state", ()):
                    dtype = entry.state["properties"].state[0]
                    self.specs[name] = spec_of(torch.empty(entry.state["size"], dtype=dtype, device="meta"))
            for index, where in metadata["storage_data"].items():
                self._pieces.setdefault(index.state["fqn"], []).append((index.state.get("offset"), where.state))
        except (pickle.UnpicklingError, OSError, EOFError, AttributeError, LookupError, TypeError) as error:
            raise ShardtrainError(f"{folder / '.metadata'} cannot be read: {error}") from error

    def spec(self, name: str) -> TensorSpec:
        return self.specs[name]

    def chunks(self, name: str) -> Iterator[Chunk]:
        spec = self.specs[name]
        whole = torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
        filled = 0
        for offsets, where in self._pieces[name]:
            piece = self._read(name, where)
            if piece.numel():
                whole[tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))] = piece
                filled += piece.numel()
        if filled != whole.numel():
            raise ShardtrainError(f"{self._folder}: the shards of {name} do not add up to the whole tensor")
        data = bytes_of(whole)
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]

    def _read(self, name: str, where: dict[str, Any]) -> torch.Tensor:
        path = self._folder / PurePosixPath(where["relative_path"]).name
        try:
            with path.open("rb") as file:
                file.seek(where["offset"])
                return torch.load(io.BytesIO(file.read(where["length"])), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, OSError, EOFError, RuntimeError, ValueError) as error:
            raise ShardtrainError(f"{path}: {name} cannot be read; the file is missing or damaged") from error


def convert(
    folder: Path, config: Path, output_dir: Path, *, key_prefix: str | None, options: ExportOptions, overwrite: bool
) -> None:
    """Write the model of `config` that is stored in `folder` as a diffusers model in `output_dir`."""
    model = _empty_model_from(config / "config.json" if config.is_dir() else config)
    source = DistcpSource(folder)
    export = _find_export(model, source, folder, key_prefix)
    names = ["config.json", export.filename, f"{export.filename}.index.json"]
    with replacing(output_dir, names, overwrite=overwrite, is_stale=is_model_weights) as scratch:
        write_with_progress([(export, source)], scratch, options)


def _empty_model_from(path: Path) -> Any:
    config = read_json(path)
    # A script that saved the config of a sharded model wrote the class name that FSDP2 made up.
    name = str(config.get("_class_name")).removeprefix("FSDP")
    model_class = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise ShardtrainError(f'{path}: _class_name "{name}" is not a diffusers model')
    return empty_model(model_class, config)


def _find_export(model: Any, source: DistcpSource, folder: Path, key_prefix: str | None) -> Export:
    """Find the model among the stored tensors, under whatever prefix the training script gave it."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stored = {name.replace("_orig_mod.", ""): name for name in source.specs}

    def misfits(prefix: str) -> list[str]:
        return [
            name
            for name, shape in shapes.items()
            if prefix + name not in stored or source.spec(stored[prefix + name]).shape != shape
        ]

    first = next(iter(shapes))
    prefixes = [name.removesuffix(first) for name in stored if name.endswith(first)]
    if key_prefix is not None:
        prefixes = [key_prefix.removesuffix(".") + "." if key_prefix else ""]
    fitting = [prefix for prefix in prefixes if not misfits(prefix)]
    if not fitting:
        raise ShardtrainError(
            f"{folder} does not hold the {type(model).__name__} of this config. Missing, or of another shape: "
            f"{first_few(min(map(misfits, prefixes or ['']), key=len))}"
        )
    if len(fitting) > 1:
        raise ShardtrainError(f"{folder} holds the model several times: pass --key_prefix with one of {fitting}")
    export = model_export(model, "", model.state_dict(keep_vars=True), fitting[0])
    return replace(export, keys={key: stored[name] for key, name in export.keys.items()})
