"""A run's models, loaded once for sampling, into which each of its checkpoints is read in turn."""

from contextlib import suppress
from itertools import product

import torch
from torch.distributed.tensor import DTensor

from shardtrain.algorithms.algorithm import Algorithm
from shardtrain.checkpoint.manifest import EMA, MODEL
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.restore import stored_weights as lazy_weights
from shardtrain.config.batch_size import BatchSplit
from shardtrain.methods import roles
from shardtrain.methods.low_precision import can_shard_frozen
from shardtrain.optim.adamw import AdamW
from shardtrain.planning.footprint import value_bytes
from shardtrain.planning.job import Job
from shardtrain.planning.layout import Layout
from shardtrain.planning.traces import Traces, Untraceable, sampling_request
from shardtrain.planning.tracing import SamplingTrace
from shardtrain.sharding.weights.loading import overwrite
from shardtrain.training.checkpointing.resume import check_fit
from shardtrain.training.evaluation.cases import Case, largest_sample
from shardtrain.training.evaluation.prompts import with_embeddings
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.layout import cluster_of
from shardtrain.training.state import stored_weights
from shardtrain.utils.log import PATIENCE_SECONDS, format_bytes, log, progress_bar

# Models that take less of a device are not worth a trace.
_NEGLIGIBLE_SHARE = 0.02


class SampledModels:
    """The models as the run began, all frozen, and so held in the compute dtype as a stock pipeline holds them.

    Making this loads nothing. Every rank must call each method.
    """

    def __init__(self, runtime: Runtime, algorithm: Algorithm, cases: list[Case]) -> None:
        method, self._runtime, self.cases = algorithm.method, runtime, cases
        blueprints = runtime.world.node_by_node(method.make_blueprints)
        bucket = largest_sample(cases, method.fields, runtime.config)
        assert bucket is not None, "there are cases"
        self._job = Job(algorithm, blueprints, AdamW, [BatchSplit(1, 1)], bucket, sampled=bucket)
        stored = stored_weights(self._job.models, method.exports(blueprints))
        self._shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint of another model. Its other roles are not read."""
        with self._runtime.world.channel.together():
            group = checkpoint.group(MODEL)
            others = {name: group.spec(name).shape for name in group.pieces if roles.role_of(name) != roles.MODEL}
            check_fit(checkpoint, others | self._shapes)

    def load(self, beside: int) -> ModelSet:
        """Encode the prompts, and load the rest beside so many other bytes."""
        job, layout = self._job, self._layout(beside)
        # Known before anything is frozen, since an encoder that has trained differs between checkpoints.
        encoders = job.prompt_encoders
        for model in job.models.values():
            model.requires_grad_(False)
        models = ModelSet(self._runtime, job.method.family, job.blueprints, layout)
        self.cases = with_embeddings(self.cases, job, models, self._runtime.world.device)
        models.load(name for name in models.names if name not in encoders)
        for tensor in self._stored(models).values():
            if not isinstance(tensor, DTensor):
                tensor.data = tensor.data.clone()  # On the CPU, it may share a mapped file with the base model.
        return models

    @torch.no_grad()
    def read(self, checkpoint: Checkpoint, models: ModelSet) -> None:
        """Verify the weights that the run's result would have, and put them in the models."""
        world, ema = self._runtime.world, self._runtime.config.use_ema and checkpoint.manifest.ema is not None
        files = [
            checkpoint.files.names[file] for group in (MODEL, *[EMA] * ema) for file in checkpoint.files.of_group(group)
        ]
        with world.channel.together():
            mine = files[world.rank :: world.size]
            total = sum(checkpoint.manifest.files[name].size for name in mine)
            with progress_bar(f"verifying {checkpoint.path.name}", total, "B", delay=PATIENCE_SECONDS) as bar:
                checkpoint.verify(mine, bar.update)
            weights = lazy_weights(checkpoint.weights(ema))
            for name, tensor in self._stored(models).items():
                overwrite(tensor, weights[name])

    def _stored(self, models: ModelSet) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for component, model in models.loaded.items()
            for key, tensor in model.state_dict(keep_vars=True).items()
            if (name := f"{component}.{key}") in self._shapes
        }

    def _layout(self, beside: int) -> Layout:
        """Return the fastest way that fits, or else the smallest. Tiles come last, since they change pixels."""
        job, config, cluster = self._job, self._runtime.config, cluster_of(self._runtime.world)
        sizes = {
            name: sum(value_bytes(p, job.method.family.storage_dtype(name)) * p.numel() for p in model.parameters())
            for name, model in job.models.items()
        }
        encoding = sum(sizes[name] for name in job.prompt_encoders)
        weights, trace = sum(sizes.values()) - encoding, SamplingTrace(0, 0, 0)
        if weights > _NEGLIGIBLE_SHARE * cluster.device_bytes:
            with suppress(Untraceable):
                trace = Traces(job, config, self._runtime.pool).get(sampling_request(job.bucket))
        modes = ["summon", *["sharded"] * can_shard_frozen(config)]
        needed = {}
        for is_tiled, mode in product(
            (False, True), modes if config.validation_mode == "auto" else [config.validation_mode]
        ):
            is_sharded = mode == "sharded"
            share = 0 if config.cpu_offload else 1 / cluster.ranks if is_sharded else 1
            passing = max(trace.denoising, trace.decoding_in_tiles if is_tiled else trace.decoding)
            layout = Layout("full" if is_sharded else "none", is_sharded, validation_mode=mode, tiles_vae=is_tiled)
            needed[layout] = beside + max(share * encoding, share * weights + passing)
        best = min(needed, key=lambda layout: max(needed[layout], cluster.budget))
        log.info(
            f"The models are {'sharded over the ranks' if best.shard_frozen else 'whole on each rank'}"
            f"{', and decode in tiles' * best.tiles_vae}: about {format_bytes(needed[best])} of "
            f"{format_bytes(cluster.device_bytes)} a rank."
        )
        return best
