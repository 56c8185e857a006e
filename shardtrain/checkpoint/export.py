"""Writing the files that stock diffusers loads, a chunk at a time."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.files import write_json
from shardtrain.runtime.tensorfile import (
    Chunk,
    TensorSource,
    TensorSpec,
    encode_header,
    widest_first,
    write_file,
)

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_MODEL_WEIGHTS = re.compile(r"(diffusion_pytorch_model|model)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class ExportOptions:
    # A safetensors dtype code for the floating-point tensors, or None to keep theirs.
    dtype: str | None = None
    # diffusers' default.
    max_shard_bytes: int = 10**10
    # Told of the source bytes as they are read.
    on_progress: Callable[[int], object] = lambda count: None


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([A-Z]*)\s*", str(size).upper())
    if not match or match[2] not in _UNITS or float(match[1]) == 0:
        raise ShardtrainError(f'"{size}" is not a size: write it like 5GB or 500MiB')
    return int(float(match[1]) * _UNITS[match[2]])


def is_model_weights(path: Path) -> bool:
    """An earlier export may be split differently, and a loader would mix its files with the new ones."""
    return _MODEL_WEIGHTS.fullmatch(path.name) is not None


def components(checkpoint: Checkpoint, *, ema: bool) -> list[Export]:
    """The exports, as diffusers' scripts lay them out in a checkpoint."""
    manifest = checkpoint.manifest
    if not ema:
        return manifest.exports
    return [
        replace(
            export,
            folder=f"{export.folder}_ema" if export.folder else "ema",
            config=export.config and {**export.config, **(manifest.ema or {})},
        )
        for export in manifest.exports
    ]


def write_components(checkpoint: Checkpoint, root: Path, *, ema: bool, options: ExportOptions | None = None) -> None:
    for export in components(checkpoint, ema=ema):
        write_export(export, checkpoint.weights(ema), root / export.folder, options)


def source_bytes(exports: list[Export], source: TensorSource) -> int:
    return sum(source.spec(name).nbytes for export in exports for name in export.keys.values())


def write_export(export: Export, source: TensorSource, folder: Path, options: ExportOptions | None = None) -> None:
    options = options or ExportOptions()
    specs = {key: source.spec(name) for key, name in export.keys.items()}
    if options.dtype:
        specs = {key: replace(spec, dtype=options.dtype) if spec.is_float else spec for key, spec in specs.items()}
    specs |= {key: TensorSpec("F32", ()) for key in export.constants}

    def chunks(key: str) -> Iterator[Chunk]:
        if key in export.constants:
            yield struct.pack("<f", export.constants[key])
            return
        name, scale = export.keys[key], export.scales.get(key, 1.0)
        stored, wanted = source.spec(name).dtype, specs[key].dtype
        for chunk in source.chunks(name):
            options.on_progress(len(chunk))
            yield (
                chunk if not chunk or (stored == wanted and scale == 1) else _convert(key, chunk, stored, wanted, scale)
            )

    folder.mkdir(parents=True, exist_ok=True)
    files = _split(export, specs, options.max_shard_bytes)
    for filename, contents in files.items():
        write_file(folder / filename, encode_header(contents, {}), (c for key in contents for c in chunks(key)))
    if len(files) > 1:
        write_json(
            folder / f"{export.filename}.index.json",
            {
                "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
                "weight_map": {key: filename for filename, contents in files.items() for key in contents},
            },
        )
    if export.config is not None:
        write_json(folder / "config.json", export.config)


def _convert(key: str, chunk: Chunk, stored: str, wanted: str, scale: float) -> Chunk:
    # Imported only now, because importing torch takes longer than a plain export does.
    from shardtrain.runtime.tensors import bytes_of, converted

    values = converted(chunk, stored, wanted, scale)
    if wanted == "F16" and values.isinf().any():
        raise ShardtrainError(f"{key} has values too large for fp16: choose bf16 or fp32")
    return bytes_of(values)


def _split(export: Export, specs: dict[str, TensorSpec], limit: int) -> dict[str, dict[str, TensorSpec]]:
    files: list[dict[str, TensorSpec]] = [{}]
    filled = 0
    for key, spec in specs.items():
        if export.config is not None and files[-1] and filled + spec.nbytes > limit:
            files.append({})
            filled = 0
        files[-1][key] = spec
        filled += spec.nbytes
    if len(files) == 1:
        return {export.filename: widest_first(files[0])}
    stem = export.filename.removesuffix(".safetensors")
    return {
        f"{stem}-{number:05d}-of-{len(files):05d}.safetensors": widest_first(contents)
        for number, contents in enumerate(files, start=1)
    }
