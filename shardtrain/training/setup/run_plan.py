"""The stage that decides all that remains before a model loads: what is precomputed, and the layout."""

from dataclasses import dataclass, replace

from shardtrain.checkpoint.manifest import Export
from shardtrain.checkpoint.restore import CheckpointTensors
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.distributed.dims import ParallelDims
from shardtrain.optim.registry import OPTIMIZERS
from shardtrain.planning.job import Job
from shardtrain.training.checkpointing.resume import continue_from
from shardtrain.training.evaluation.cases import largest_sample
from shardtrain.training.output.hub_upload import create_repository
from shardtrain.training.progress import Progress
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.base_content import begin_fingerprints
from shardtrain.training.setup.class_images import class_images
from shardtrain.training.setup.disk import check_disk_space
from shardtrain.training.setup.layout import Decision, Planner
from shardtrain.training.setup.precompute_plan import EncodingPlan, plan_encodings
from shardtrain.training.setup.startup import Data, Start, make_skeletons


@dataclass
class RunPlan:
    start: Start
    data: Data
    job: Job
    exports: list[Export]
    progress: Progress
    stream: SampleStream
    decision: Decision
    dims: ParallelDims
    # The Hub's repository for the result.
    repository: str | None
    # These two hold mapped files, and are cleared once the models are loaded.
    encodings: dict[str, EncodingPlan]
    stored: CheckpointTensors | None

    @property
    def total_steps(self) -> int:
        return self.data.duration.total_steps


def plan_run(runtime: Runtime, start: Start, data: Data) -> RunPlan:
    """Check the run on the models' skeletons, and settle how it goes. Only class images make this load a model."""
    config, world, total_steps = runtime.config, runtime.world, data.duration.total_steps
    blueprints, exports = make_skeletons(runtime, start.algorithm)
    job = Job(start.algorithm, blueprints, OPTIMIZERS[config.optimizer], start.splits, data.mixture.largest_bucket())
    sampled = largest_sample(start.cases, start.method.fields, config)
    job = replace(job, sampled=sampled, metric_bytes=start.metrics.memory_bytes())
    base_hashes = begin_fingerprints(start.method.family, runtime.pool)
    planner = Planner(runtime, job, start.resumed, start.settings)
    planner.check_model([*data.mixture.buckets], start.cases)

    fresh = Progress(start.global_batch, data.fingerprint, base_hashes(), start.order_version, config.reading_version)
    with world.channel.together():
        stored, progress = continue_from(start.resumed, fresh, start.settings, total_steps, blueprints, exports)
    progress.use_loss_scaling(config.mixed_precision == "fp16")
    world.channel.on_main(lambda: check_disk_space(job, config, total_steps - start.step))
    repository = world.channel.on_main(lambda: create_repository(config)) if config.push_to_hub else None

    class_items = class_images(runtime, job, start.seed, planner.traces)
    stream, with_held_out = (
        SampleStream(mixture, class_items, start.seed, start.global_batch, start.order_version)
        for mixture in (data.mixture, data.whole)
    )
    encodings = plan_encodings(runtime, job, with_held_out, total_steps * start.global_batch, planner.traces)
    filled = frozenset(name for name, plan in encodings.items() if not plan.missing)
    job = replace(job, precomputed_encoders=frozenset(encodings), filled_encoders=filled)

    decision = planner.decide(job)
    dims = world.dims(decision.layout.strategy, decision.layout.shard_group_size, decision.layout.context)
    return RunPlan(start, data, job, exports, progress, stream, decision, dims, repository, encodings, stored)
