"""What `shardtrain plan` predicts for public models on 80 GiB devices: python -m benchmarks.plans"""

import time

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, work_folder
from shardtrain.commands.libraries import quiet_libraries

MODELS = {"sd15": ("SD 1.5", 512), "sdxl": ("SDXL", 1024), "sd35": ("SD3.5 Large", 1024), "flux": ("Flux.1", 1024)}
LARGE_MODELS = {"flux2-klein": "Flux.2 klein 4B", "z-image": "Z-Image", "qwen-image": "Qwen-Image", "flux2": "Flux.2"}
_SETTINGS = {"mixed_precision": "bf16", "train_batch_size": 1, "gradient_checkpointing": True, "center_crop": True}


def main() -> None:
    quiet_libraries()
    from shardtrain.commands.plan import planned_job, report
    from shardtrain.planning.auto import predictions
    from shardtrain.planning.estimator import Estimator, Prediction
    from shardtrain.planning.job import Cluster

    def base(name: str) -> dict[str, object]:
        return {
            "pretrained_model_name_or_path": str(write_pipeline(name, work_folder() / f"{name}-configs", weights=False))
        }

    def fastest(settings: dict[str, object], cluster: Cluster) -> Prediction | None:
        job, config = planned_job(settings, cluster)
        return next((each for each in predictions(Estimator(job, config, cluster), config) if each.fits(cluster)), None)

    print("| Model | Devices | Layout | Weights | Optimizer | Peak | Sent an update |\n|---|--:|---|--:|--:|--:|--:|")
    for name, (title, resolution) in MODELS.items():
        for ranks in (1, 8, 64, 512):
            cluster = Cluster(ranks, min(ranks, 8), 80 * GIB)
            best = fastest({**base(name), **_SETTINGS, "method": "full", "resolution": resolution}, cluster)
            if best:
                sizes = (best.held.weights, best.held.optimizer, best.peak, best.sent_bytes or 0)
                columns = " | ".join(f"{size / GIB:.1f}" for size in sizes)
                print(f"| {title} | {ranks} | {best.layout.strategy} | {columns} |", flush=True)
            else:
                print(f"| {title} | {ranks} | does not fit | | | | |", flush=True)

    print("\n| Model | Method | Devices | Layout | Weights | Peak | Sent an update |\n|---|---|--:|---|--:|--:|--:|")
    for name, title in LARGE_MODELS.items():
        for method in ("lora", "full") if "flux2" in name else ("lora", "controlnet", "full"):
            job, config = planned_job(
                {**base(name), **_SETTINGS, "method": method, "resolution": 1024}, Cluster(1, 1, 80 * GIB)
            )
            for ranks in (1, 2, 4, 8, 16, 32):
                cluster = Cluster(ranks, min(ranks, 8), 80 * GIB)
                if best := next(
                    (p for p in predictions(Estimator(job, config, cluster), config) if p.fits(cluster)), None
                ):
                    columns = " | ".join(
                        f"{size / GIB:.1f}" for size in (best.held.weights, best.peak, best.sent_bytes or 0)
                    )
                    layout = best.layout.strategy + ", frozen sharded" * best.layout.shard_frozen
                    print(f"| {title} | {method} | {ranks} | {layout} | {columns} |", flush=True)
                    break

    inversion = {"method": "textual_inversion", "placeholder_token": "<toy>", "initializer_token": "a"}
    cluster = Cluster(1, 1, 80 * GIB)
    settings = {**base("sd15"), **_SETTINGS, **inversion, "mixed_precision": "fp16", "center_crop": False}
    first = fastest(settings, cluster)
    assert first is not None
    print(
        f"\nSD 1.5 textual inversion, 512 px, batch 1, fp16, checkpointing, no precompute: {first.peak / 1e6:.0f} MB\n"
    )

    started = time.process_time()
    flux = {**base("flux"), **_SETTINGS, "method": "full", "resolution": 1024, "validation_prompt": ("a",)}
    print(*report(flux, Cluster(8, 8, 80 * GIB)), sep="\n")
    print(f"That plan took {time.process_time() - started:.0f} s of CPU time.")


if __name__ == "__main__":
    main()
