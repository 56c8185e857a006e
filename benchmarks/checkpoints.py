"""Saving and gathering a UNet of SD 1.5's size, and one a tenth as large: python -m benchmarks.checkpoints"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.processes import GIB, hide_gpus, spread, torchrun, watch, work_folder

_WIDTHS = {"large": (320, 640, 1280, 1280), "small": (96, 192, 384, 384)}
_ROUNDS = 3


def save(folder: Path, size: str) -> None:
    """Make blocking and background saves in turn on two ranks, and save the same weights as accelerate would."""
    import diffusers
    import torch
    import torch.distributed.checkpoint as dcp

    import shardtrain
    from shardtrain.checkpoint.manifest import Manifest
    from shardtrain.checkpoint.saver import Saver
    from shardtrain.distributed.world import join, leave
    from shardtrain.export.model_files import model_export
    from shardtrain.sharding.shards import LocalRows, local
    from shardtrain.sharding.weights.blueprint import empty_model
    from shardtrain.sharding.weights.loading import assign

    world = join()
    unet = empty_model(
        diffusers.UNet2DConditionModel, {"block_out_channels": _WIDTHS[size], "cross_attention_dim": 768}
    )
    assign(shardtrain.shard(unet), lambda name, empty: torch.rand(local(empty).shape), world.device)
    state = unet.state_dict(keep_vars=True)
    parts = {f"model/unet.{name}": LocalRows.of(tensor) for name, tensor in state.items()}
    manifest, saver = Manifest(1, [model_export(unet, "unet", state, "unet.")]), Saver(world)
    # As a run does after its first update. Here the first blocking save stands in for the updates that follow.
    saver.prepare(parts)
    seconds: dict[str, list[float]] = {"blocking": [], "background": []}
    for kind in list(seconds) * (_ROUNDS + 1):
        world.channel.on_main(lambda: shutil.rmtree(folder / "checkpoint-1", ignore_errors=True))
        world.channel.on_main(os.sync)
        started = time.perf_counter()
        saver.save(folder / "checkpoint-1", parts, manifest, blocking=kind == "blocking")
        seconds[kind].append(time.perf_counter() - started)
        saver.wait()
    dcp.save({"model": unet.state_dict()}, checkpoint_id=folder / "distcp")
    world.channel.on_main(lambda: (folder / "seconds.json").write_text(json.dumps(seconds)))
    leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", choices=_WIDTHS, help=argparse.SUPPRESS)
    hide_gpus()
    folder, size = work_folder() / "checkpoints", parser.parse_args().save
    if size:
        save(folder, size)
        return
    for size in _WIDTHS:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        watch([*torchrun(2), "-m", "benchmarks.checkpoints", "--save", size], folder / "log.txt", interval=0.5)
        _report(folder)
    shutil.rmtree(folder)


def _report(folder: Path) -> None:
    checkpoint, out = folder / "checkpoint-1", folder / "out"
    print(f"\nA UNet of {sum(path.stat().st_size for path in checkpoint.rglob('*.safetensors')) / GIB:.2f} GiB")
    blocking, (first, *later) = json.loads((folder / "seconds.json").read_text()).values()
    print(f"blocking save: {spread(blocking)} s")
    print(f"stall of a background save: {spread(later)} s, {median(later) / median(blocking):.2f} of that")
    print(f"stall of the first: {first:.2f} s, {first / median(blocking):.2f} of that")
    gather = [sys.executable, "-m", "shardtrain", "gather", checkpoint, "--output_dir", out]
    commands: dict[str, list[object]] = {
        "accelerate merge-weights": [sys.executable, "-m", "accelerate.commands.merge", folder / "distcp", out],
        "shardtrain gather": gather,
        "shardtrain gather --dtype bf16": [*gather, "--dtype", "bf16"],
        "cp": ["cp", "-r", "--reflink=never", checkpoint, out],
        "cp, then sync": ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', checkpoint, out],
    }
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for name in list(commands) * _ROUNDS:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        watched = watch(commands[name], folder / "log.txt", interval=0.02)
        runs[name].append((watched.seconds, watched.peak_private_bytes))
    reference = median(seconds for seconds, _ in runs["accelerate merge-weights"])
    for name, measured in runs.items():
        seconds, peaks = zip(*measured, strict=True)
        print(
            f"{name}: {spread(seconds)} s, {median(seconds) / reference:.2f} of accelerate's; "
            f"{max(peaks) / 2**20:.0f} MiB private"
        )


if __name__ == "__main__":
    main()
