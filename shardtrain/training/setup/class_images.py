"""The base model makes those of DreamBooth's class images that the user has not brought."""

from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import class_image_names, load_class_images
from shardtrain.data.items import Item
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.shared_folders import ranks_not_sharing
from shardtrain.distributed.stop import StopRequest
from shardtrain.distributed.world import World
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Traces
from shardtrain.training.evaluation.sampling import Request, Sampler
from shardtrain.training.models import ModelSet
from shardtrain.training.setup.layout import cluster_of, out_of_memory_advice
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log
from shardtrain.utils.seeds import derive_seed


def class_images(
    job: Job, config: TrainConfig, seed: int, traces: Traces, pool: RankPool, world: World, stop: StopRequest
) -> Sequence[Item]:
    """Return the class images, making any that are lacking. Every rank must call this."""
    if not config.with_prior_preservation:
        return []
    folder, suffix = Path(config.class_data_dir or ""), job.method.family.sample_suffix
    present = set(world.channel.on_main(lambda: class_image_names(config)))
    if lacking := config.num_class_images - len(present):
        if hosts_without_folder := ranks_not_sharing(folder, world.channel):
            raise ShardtrainError(f"--class_data_dir {folder} is not shared with {first_few(hosts_without_folder)}")
        log.info(f"Making {lacking} class images in {folder}.")
        size = (config.resolution, config.resolution)
        # A name always gets the same seed, so an interrupted run ends up with the same images.
        names = islice((name for number in count() if (name := f"class-{number:05d}{suffix}") not in present), lacking)
        requests = [
            Request(config.class_prompt or "", {}, size, derive_seed(seed, name), folder / name) for name in names
        ]
        _sample(requests, job, config, traces, world, stop)
    return load_class_images(config, job.method.fields, pool)


def _sample(
    requests: list[Request], job: Job, config: TrainConfig, traces: Traces, world: World, stop: StopRequest
) -> None:
    """The run's own layout depends on the data, so these copies of the models get one of their own."""
    layout, _ = choose_layout(Estimator(job, config, cluster_of(world), traces), config)
    copies = {name: blueprint.copy() for name, blueprint in job.blueprints.items()}
    models = ModelSet(job.method.family, copies, config, layout, world, stop)
    with out_of_memory_advice(config, layout, job.splits, lambda: True, world):
        models.load(models.names)
        with models.data_parallel().computing():
            Sampler(job.method, world, stop).from_models(models, requests)
    models.unload(models.names)
