"""What `shardtrain plan` predicts for quantised LoRAs on 24 GiB devices: python -m benchmarks.quantized_plans"""

from benchmarks.architectures import write_pipeline
from benchmarks.processes import GIB, work_folder
from shardtrain.commands.libraries import quiet_libraries

_SETTINGS = {
    **{"method": "lora", "rank": 16, "resolution": 1024, "center_crop": True, "train_batch_size": 1},
    **{"mixed_precision": "bf16", "gradient_checkpointing": True, "validation_prompt": ("a",)},
}
# The architecture, the number of devices, and the settings of each row.
_ROWS: list[tuple[str, int, dict[str, object]]] = [
    ("flux", 1, {"quantize_frozen": "int8"}),
    ("flux", 1, {"quantize_frozen": "nf4"}),
    ("qwen-image", 1, {"quantize_frozen": "nf4"}),
    ("qwen-image", 1, {"quantize_frozen": "int8", "cpu_offload": True}),
    ("flux2", 2, {"quantize_frozen": "nf4"}),
    ("flux2", 1, {"quantize_frozen": "nf4", "cpu_offload": True}),
]
_SIZED = ("sd15", "sdxl", "sd35", "flux", "qwen-image", "z-image", "flux2", "wan2.2-a14b")


def main() -> None:
    quiet_libraries()
    from shardtrain.commands.plan import planned_job
    from shardtrain.planning.auto import predictions
    from shardtrain.planning.estimator import Estimator
    from shardtrain.planning.footprint import value_bytes
    from shardtrain.planning.job import Cluster
    from shardtrain.sharding.quantization.formats import FORMATS

    def settings_of(name: str) -> dict[str, object]:
        folder = write_pipeline(name, work_folder() / f"{name}-configs", weights=False)
        return {"pretrained_model_name_or_path": str(folder), **_SETTINGS}

    def frozen_bytes(name: str, format_name: str) -> int:
        """Count every frozen weight of the run, the VAE's among them."""
        own = {"quantize_frozen": format_name} | ({"expert": "high"} if name.startswith("wan") else {})
        job, _ = planned_job(settings_of(name) | own, Cluster(1, 1, 24 * GIB))
        return sum(
            parameter.numel() * value_bytes(parameter, job.method.family.storage_dtype(component))
            for component, model in job.models.items()
            for parameter in model.parameters()
            if not parameter.requires_grad
        )

    print("| Model | Devices | Flags | Layout | Weights | Peak | Validation | Host | Sent an update | Fits |")
    print("|---|--:|---|---|--:|--:|--:|--:|--:|---|")
    for name, ranks, own in _ROWS:
        cluster = Cluster(ranks, ranks, 24 * GIB)
        job, config = planned_job(settings_of(name) | own, cluster)
        for best in predictions(Estimator(job, config, cluster), config):
            if best.fits(cluster):
                break
        sizes = (best.held.weights, best.peak, best.validation_peak, best.held.host, best.sent_bytes or 0)
        flags = " ".join(f"--{flag}" if value is True else f"--{flag} {value}" for flag, value in own.items())
        layout = best.layout.strategy + ", frozen sharded" * best.layout.shard_frozen
        columns = " | ".join(f"{size / GIB:.1f}" for size in sizes)
        print(
            f"| {name} | {ranks} | `{flags}` | {layout} | {columns} | {'yes' if best.fits(cluster) else 'no'} |",
            flush=True,
        )

    print(f"\n| Model | bf16, GiB | {' | '.join(FORMATS)} |\n|---|--:|{'--:|' * len(FORMATS)}")
    for name in _SIZED:
        plain = frozen_bytes(name, "no")
        ratios = " | ".join(f"{frozen_bytes(name, each) / plain:.3f}" for each in FORMATS)
        print(f"| {name} | {plain / GIB:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
