"""The part of `shardtrain plan` that says how many devices a run needs, for how long, and how much disk."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from shardtrain.config.batch_size import batch_splits
from shardtrain.config.schema import TrainConfig
from shardtrain.data.encodings.required import RequiredInputs
from shardtrain.data.fields import Field, PictureField
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import SampleStream, Unlistable
from shardtrain.planning.auto import predictions
from shardtrain.planning.estimator import Estimator, Prediction, Traffic, Work
from shardtrain.planning.job import Cluster, Job
from shardtrain.planning.timing import MATMUL_SHARE, Speeds, update_seconds
from shardtrain.planning.traces import Traces
from shardtrain.training.progress import Duration
from shardtrain.training.setup.disk import disk_use
from shardtrain.training.setup.settings import allowed_contexts
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json
from shardtrain.utils.log import format_bytes

DEVICE_COUNTS = [2**power for power in range(10)]
# An H100's peaks in fp32, without and with TF32.
_FP32_TFLOPS = {False: 67, True: 494}


class Hardware(NamedTuple):
    """The user's description of the devices. Each part that is None takes a default."""

    device_bytes: int
    devices: int | None = None
    devices_per_node: int | None = None
    doctor_report: Path | None = None
    within_node: float | None = None
    across_nodes: float | None = None

    def cluster(self, devices: int) -> Cluster:
        return Cluster(devices, min(devices, self.devices_per_node or 8), self.device_bytes)


def speeds_of(hardware: Hardware, config: TrainConfig) -> Speeds:
    """Return the speeds to assume: those of flags, else `doctor`'s measurements, else the defaults."""
    is_fp32 = config.mixed_precision == "no"
    known = {"tflops": _FP32_TFLOPS[config.allow_tf32] * MATMUL_SHARE} if is_fp32 else {}
    if path := hardware.doctor_report:
        try:
            checks = read_json(path)["checks"]
            links = {place: min(rates.values()) for place, rates in checks["bandwidth"]["details"].items()}
            names = {"within_node": "within a node", "across_nodes": "across nodes"}
            known |= {name: float(links[place]) for name, place in names.items() if place in links}
            # It measures a GPU in half precision, and the CPU in fp32.
            if is_fp32 == (checks["transport"]["details"] == ["gloo"]):
                known["tflops"] = median(float(rank["tflops"]) for rank in checks["speed"]["details"].values())
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ShardtrainError(f"{path} is not the report of a `shardtrain doctor` that finished") from error
    given = {"within_node": hardware.within_node, "across_nodes": hardware.across_nodes}
    given["tflops"] = config.peak_tflops and config.peak_tflops * MATMUL_SHARE
    return Speeds(**known | {name: value for name, value in given.items() if value})


def fitting(
    estimator: Estimator, job: Job, config: TrainConfig, cluster: Cluster
) -> tuple[Estimator, Prediction] | None:
    """Return what `auto` would choose on these devices, unless they cannot share the batch or hold the run."""
    try:
        splits = batch_splits(config, cluster.ranks, allowed_contexts(config, job.method.family.base, cluster.ranks))
        there = estimator.elsewhere(cluster, splits)
        return next(((there, each) for each in predictions(there, config) if each.fits(cluster)), None)
    except ShardtrainError:
        return None


def forecast(
    estimator: Estimator, job: Job, config: TrainConfig, hardware: Hardware, data: Mixture | int
) -> Iterator[str]:
    """Describe the whole run, on the planned devices and on others. `data` may be just a number of samples."""
    samples = (data if isinstance(data, int) else len(data)) - config.validation_samples
    if samples < 1:
        raise ShardtrainError(f"--validation_samples {config.validation_samples} would leave no samples to train on")
    # Only the largest bucket is traced, and the others are taken to cost in proportion to their pixels.
    groups = [] if isinstance(data, int) else data.groups
    share = float(sum(group.bucket.pixels * group.share for group in groups) / job.bucket.pixels) or 1
    speeds, planned, rows, first_rates = speeds_of(hardware, config), estimator.cluster.ranks, {}, None

    def updates(global_batch: int) -> int:
        return Duration.of(config, samples * config.repeats, global_batch).total_steps

    for devices in sorted({*DEVICE_COUNTS, planned}):
        if not (found := fitting(estimator, job, config, hardware.cluster(devices))):
            continue
        there, prediction = found
        layout, traffic = prediction.layout, prediction.traffic or Traffic(0, 0, 0)
        batch, work = there.splits[0].global_batch(devices), there.work(layout)
        work = Work(work.model_flops * share, work.repeated_flops * share, work.operations)
        seconds = update_seconds(work, traffic._replace(context=traffic.context * share), layout, there.cluster, speeds)
        rates = [batch / each / devices for each in seconds]
        first_rates = first_rates or rates
        low, high = sorted(rate / first for rate, first in zip(rates, first_rates, strict=True))
        name = f"{layout.strategy}, recompute {layout.recomputation}"
        name += f", context {layout.context}" * (layout.context > 1)
        hours = " to ".join(f"{each * updates(batch) / 3600:.3g}" for each in seconds)
        flops = work.model_flops * devices * updates(batch)
        efficiency = f"{low:.0%} to {high:.0%}"
        rows[devices] = f"{batch:>7}{updates(batch):>12,}{flops:>10.2g}{hours:>22}{efficiency:>14}  {name}"

    steps = updates(estimator.splits[0].global_batch(planned))
    disk, stored = disk_use(job, config, steps), _encoding_bytes(estimator.traces, job, config, data)
    yield (
        f"\n{samples:,} samples, in {steps:,} updates. Disk: {disk.checkpoints:,} x "
        f"{format_bytes(disk.checkpoint_bytes)} of checkpoints, {format_bytes(disk.result_bytes)} for the result, "
        f"and up to {format_bytes(stored)} of encodings."
    )
    if not rows:
        yield f"It fits on no number of these devices up to {DEVICE_COUNTS[-1]}."
        return
    yield f"The fewest devices that fit, of those tried: {min(rows)}\n"
    yield f"{'devices':>7}{'batch':>7}{'updates':>12}{'FLOPs':>10}{'hours':>22}{'efficiency':>14}  layout"
    yield from (f"{devices:>7}{row}" for devices, row in rows.items())
    yield (
        f"\nThese assume {speeds.tflops:.3g} TFLOP/s in matrix products, {speeds.within_node:.3g} GB/s within a node, "
        f"and {speeds.across_nodes:.3g} across nodes.\nThe hours leave out start-up, precompute, validation and "
        "offloading. Efficiency is a device's speed against the first row's."
    )


def _encoding_bytes(traces: Traces, job: Job, config: TrainConfig, data: Mixture | int) -> int:
    fields = job.method.fields

    def entry_count(field: Field) -> int:
        if isinstance(data, int):
            sees_pictures = isinstance(field, PictureField) or bool(field.encoder_also_reads)
            return data * (2 if config.random_flip and sees_pictures else 1)
        with suppress(Unlistable):
            return RequiredInputs(SampleStream(data, [], 0, 1), [field.name]).estimated_count()
        return 0

    def entry_bytes(field: Field) -> int:
        # The example has all of a sample's references, and the data's are counted one by one.
        return traces.encoding_bytes(field, job.bucket.frames) // len(field.encoder_calls([job.bucket.references]))

    return sum(entry_count(field) * entry_bytes(field) for field in fields if field.encoder in job.precomputed_encoders)
