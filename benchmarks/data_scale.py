"""Start-up time, memory and the cost of resuming, against the number of rows in metadata.jsonl.

    python benchmarks/data_scale.py [--rows 100000 1000000] [--scratch DIR]

Each row has its own caption and its own path, and the first scan opens, decodes and hashes every one. To save
inodes, the paths are hard links to 48 small PNG files. Nothing in the scan notices that, but the files are in the
page cache and decode at once: what is measured is shardtrain's cost for each row, not the disk's or the codec's.
Each start is a fresh process on one core, and times are CPU time, so other load on the machine matters little.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import Collator, updates
from shardtrain.data.dataset import load_dataset
from shardtrain.data.fields import caption_field, image_field
from shardtrain.data.stream import SampleStream
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.stop import StopRequest
from shardtrain.distributed.world import join, leave

SHAPES = ((16, 16), (32, 8), (8, 32))
ORIGINALS = 48
ROWS_IN_FOLDER = 1000
BATCH = 8
# Larger tables miss the processor's caches more often, which is not a change of order.
TOLERANCE = 1.5


def write_data(folder: Path, rows: int) -> None:
    folder.mkdir()
    for index in range(ORIGINALS):
        Image.new("RGB", SHAPES[index % len(SHAPES)], (index, 0, 0)).save(folder / f"{index}.png")
    with (folder / "metadata.jsonl").open("w") as metadata:
        for row in range(rows):
            if row % ROWS_IN_FOLDER == 0:
                (folder / str(row // ROWS_IN_FOLDER)).mkdir()
            name = f"{row // ROWS_IN_FOLDER}/{row}.png"
            os.link(f"{folder}/{row % ORIGINALS}.png", f"{folder}/{name}")
            metadata.write(
                json.dumps({"file_name": name, "text": f"a photograph of thing {row}, in soft light"}) + "\n"
            )


def start(folder: Path, with_resume: bool) -> dict[str, float]:
    """What the trainer does with its data before the first update."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    world = join()
    config = TrainConfig(
        train_data_dir=str(folder),
        resolution=16,
        aspect_ratio_buckets=True,
        bucket_step=8,
    )
    fields = (image_field(config), caption_field(config))
    pool = RankPool(world, StopRequest(world.channel, folder / "STOP"))
    resident, began = psutil.Process().memory_info().rss, time.process_time()
    dataset = load_dataset(config, fields, 0, pool, skip_bad=False)
    dataset.fingerprint()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {"start-up, s": time.process_time() - began, "peak memory, MiB": (peak - resident) / 2**20}

    def resume_milliseconds(share: float) -> float:
        position, began = int(share * len(dataset)) // BATCH * BATCH, time.process_time()
        stream, collate = SampleStream(dataset, [], fields, config, 0, BATCH), Collator(fields, "lanczos")
        next(updates(stream, collate, range(position, position + BATCH), BATCH, world.dims(), world))
        return (time.process_time() - began) * 1000

    for share in (0.01, 0.99) if with_resume else ():
        figures[f"first batch at {share:.0%} of an epoch, ms"] = min(resume_milliseconds(share) for _ in range(7))
    leave()
    return figures


def measure(rows: int, scratch: Path | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        os.environ["SHARDTRAIN_CACHE"] = f"{temporary}/cache"
        folder = Path(temporary, "data")
        write_data(folder, rows)
        for scan in ("first scan", "remembered scan"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found = process.submit(start, folder, scan != "first scan").result()
            figures |= {f"{scan}: {name}": value for name, value in found.items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs=2, default=(100_000, 1_000_000), metavar=("FEW", "MANY"))
    parser.add_argument("--scratch", type=Path, help="Where to write the data, which is removed afterwards.")
    arguments = parser.parse_args()
    few, many = arguments.rows
    small, large = (measure(rows, arguments.scratch) for rows in (few, many))

    print(f"{'':52}{few:>12,}{many:>12,}{'ratio':>8}")
    for name in small:
        print(f"{name:52}{small[name]:12.1f}{large[name]:12.1f}{large[name] / small[name]:8.1f}")
    early, late = ([figures[name] for figures in (small, large)] for name in list(small)[-2:])
    lateness = [after / before for before, after in zip(early, late, strict=True)]
    print(f"{'late / early':52}{lateness[0]:12.2f}{lateness[1]:12.2f}")
    too_steep = [name for name in small if large[name] / small[name] > TOLERANCE * many / few]
    if too_steep or max(lateness) > TOLERANCE:
        sys.exit(f"grows faster than it should: {'; '.join(too_steep) or 'the time to resume'}")


if __name__ == "__main__":
    main()
