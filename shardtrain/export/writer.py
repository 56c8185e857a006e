"""Writing the files that stock diffusers loads, a chunk at a time."""

import operator
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.manifest import Export, Manifest
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.export.lora.header import lora_header
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import write_json
from shardtrain.utils.tensorfile import Chunk, TensorSource, TensorSpec, append_chunks, encode_header, widest_first

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_MODEL_WEIGHTS = re.compile(r"(diffusion_pytorch_model|model)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

# The tensors of each file of an export, in the order in which they are written.
Files = dict[str, dict[str, TensorSpec]]
# An export, with the source of its tensors.
Part = tuple[Export, TensorSource]


@dataclass(frozen=True)
class ExportOptions:
    # A safetensors dtype code for the floating-point tensors, or None to keep theirs.
    dtype: str | None = None
    # diffusers' default.
    max_shard_bytes: int = 10**10
    # Told of the source bytes as they are read.
    on_progress: Callable[[int], object] = lambda count: None
    # Entries for the header of a LoRA's file, besides those that the manifest gives.
    metadata: Mapping[str, str] = field(default_factory=dict)


DEFAULT_OPTIONS = ExportOptions()


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([A-Z]*)\s*", str(size).upper())
    if not match or match[2] not in _UNITS or float(match[1]) == 0:
        raise ShardtrainError(f'"{size}" is not a size: write it like 5GB or 500MiB')
    return int(float(match[1]) * _UNITS[match[2]])


def is_model_weights(path: Path) -> bool:
    """Recognise an earlier export's files. It may be split differently, and a loader would mix old with new."""
    return _MODEL_WEIGHTS.fullmatch(path.name) is not None


def components(manifest: Manifest, *, ema: bool) -> list[Export]:
    """Return the exports, as diffusers' scripts lay them out in a checkpoint."""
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


def write_components(checkpoint: Checkpoint, root: Path, *, ema: bool) -> None:
    for export in components(checkpoint.manifest, ema=ema):
        write_export(export, checkpoint.weights(ema), root / export.folder, manifest=checkpoint.manifest)


def write_all_components(path: Path, root: Path | None = None) -> None:
    """Gather the checkpoint at `path`, with its EMA if it has one, into `root` or into the checkpoint itself."""
    checkpoint = Checkpoint(path)
    for ema in {False, checkpoint.manifest.ema is not None}:
        write_components(checkpoint, root or path, ema=ema)


def source_bytes(exports: list[Export], source: TensorSource) -> int:
    return sum(source.spec(name).nbytes for export in exports for name in export.keys.values())


def write_export(
    export: Export,
    source: TensorSource,
    folder: Path,
    options: ExportOptions = DEFAULT_OPTIONS,
    manifest: Manifest | None = None,
    call: Callable[..., Any] = operator.call,
) -> None:
    """Write an export's files. A LoRA's header says where it came from, if there is a `manifest` to tell.

    Each write goes through `call`, so that all ranks can take part in reading the source while only one writes.
    """
    specs = {key: source.spec(name) for key, name in export.keys.items()}
    if options.dtype:
        specs = {key: replace(spec, dtype=options.dtype) if spec.is_float else spec for key, spec in specs.items()}
    specs |= {key: TensorSpec("F32", ()) for key in export.constants}
    files = _split_into_files(export, specs, options.max_shard_bytes)
    call(start_files, export, files, folder, manifest, options.metadata)
    for filename, contents in files.items():
        for key, spec in contents.items():
            call(append_chunks, folder / filename, _exported_chunks(export, key, spec, source, options))


def start_files(
    export: Export, files: Files, folder: Path, manifest: Manifest | None, metadata: Mapping[str, str]
) -> None:
    """Write all but the tensors' data, which is to be appended in the order of `files`."""
    folder.mkdir(parents=True, exist_ok=True)
    for filename, contents in files.items():
        (folder / filename).write_bytes(encode_header(contents, lora_header(export, contents, manifest, metadata)))
    if len(files) > 1:
        write_json(
            folder / f"{export.filename}.index.json",
            {
                "metadata": {"total_size": sum(spec.nbytes for specs in files.values() for spec in specs.values())},
                "weight_map": {key: filename for filename, contents in files.items() for key in contents},
            },
        )
    if export.config is not None:
        write_json(folder / "config.json", export.config)


def _exported_chunks(
    export: Export, key: str, spec: TensorSpec, source: TensorSource, options: ExportOptions
) -> Iterable[Chunk]:
    if key in export.constants:
        return [struct.pack("<f", export.constants[key])]
    name, scale = export.keys[key], export.scales.get(key, 1.0)
    stored = source.spec(name).dtype

    def convert(chunk: Chunk) -> Chunk:
        options.on_progress(len(chunk))
        if not chunk or (stored == spec.dtype and scale == 1):
            return chunk
        # Imported only now, because importing torch takes longer than a plain export does.
        from shardtrain.utils.tensors import bytes_of, converted

        values = converted(chunk, stored, spec.dtype, scale)
        if spec.dtype == "F16" and values.isinf().any():
            raise ShardtrainError(f"{key} has values too large for fp16: choose bf16 or fp32")
        return bytes_of(values)

    return map(convert, source.chunks(name))


def _split_into_files(export: Export, specs: dict[str, TensorSpec], limit: int) -> Files:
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
