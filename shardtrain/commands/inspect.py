"""The `inspect` command, which describes and verifies a checkpoint."""

import math
from collections import Counter
from collections.abc import Iterator

from shardtrain.checkpoint.manifest import EMA, MODEL, OPTIMIZER, DamagedCheckpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.utils.log import format_bytes


def inspect(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the lines of the report. If any files are damaged, raise after the summary and name them all."""
    manifest = checkpoint.manifest
    yield f"checkpoint  {checkpoint.path}{' (a milestone)' if manifest.milestone else ''}"
    yield f"step        {manifest.step}"
    layout = {name: value for name, value in manifest.layout.items() if value is not None and name != "traced"}
    yield "layout      " + ", ".join(f"{name} {value}" for name, value in layout.items())
    for plugin in manifest.run_config.get("plugin") or ():
        yield f"plug-in     {plugin!r}"
    for export in manifest.exports:
        kind = f" ({export.config.get('_class_name') or export.config['architectures'][0]})" if export.config else ""
        yield f"gathers to  {'/'.join(filter(None, (export.folder, export.filename)))}{kind}"

    problems = []
    # By group and component. The files are counted one by one, so that memory does not grow with their number.
    values: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for file in range(len(manifest.files)):
        try:
            for key, piece in checkpoint.files.verified_pieces(file):
                component = key.partition(".")[0]
                values[component] += math.prod(piece.spec.shape)
                sizes[component] += piece.spec.nbytes
        except DamagedCheckpoint as error:
            problems.append(str(error))
    if problems:
        raise DamagedCheckpoint("the checkpoint is damaged:\n  " + "\n  ".join(problems))

    for group in (MODEL, EMA, OPTIMIZER):
        for name in sorted(name for name in values if name.startswith(f"{group}/")):
            yield f"{group:<11} {name.partition('/')[2]}: {values[name]:,} values, {format_bytes(sizes[name])}"
    total = sum(file.size for file in manifest.files.values())
    yield f"verified    {len(manifest.files)} files, {format_bytes(total)}: all sizes and checksums match"
