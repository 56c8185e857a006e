"""`shardtrain inspect` says what a checkpoint holds, and whether it is intact."""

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
    yield "layout      " + ", ".join(f"{name} {value}" for name, value in manifest.layout.items() if value is not None)
    for export in manifest.exports:
        kind = f" ({export.config.get('_class_name') or export.config['architectures'][0]})" if export.config else ""
        yield f"gathers to  {'/'.join(filter(None, (export.folder, export.filename)))}{kind}"

    problems = []
    for filename in manifest.files:
        try:
            checkpoint.verify([filename])
        except DamagedCheckpoint as error:
            problems.append(str(error))
    if problems:
        raise DamagedCheckpoint("the checkpoint is damaged:\n  " + "\n  ".join(problems))

    for name in (MODEL, EMA, OPTIMIZER):
        group = checkpoint.group(name)
        values: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for key in group.pieces:
            component, spec = key.partition(".")[0], group.spec(key)
            values[component] += math.prod(spec.shape)
            sizes[component] += spec.nbytes
        for component in sorted(values):
            yield f"{name:<11} {component}: {values[component]:,} values, {format_bytes(sizes[component])}"
    total = sum(file.size for file in manifest.files.values())
    yield f"verified    {len(manifest.files)} files, {format_bytes(total)}: all sizes and checksums match"
