"""The base model makes those of DreamBooth's class images that the user has not brought."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import class_image_names, load_class_images
from shardtrain.data.index.items import Item
from shardtrain.distributed.faults.stop import StopRequest
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import World
from shardtrain.families.base.family import CAPTIONS
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Traces
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.evaluation.prompts import with_embeddings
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
        case = Case(config.class_prompt or "", {}, size)
        _sample(case, {folder / name: derive_seed(seed, name) for name in names}, job, config, traces, world, stop)
    return load_class_images(config, job.method.fields, pool)


def _sample(
    case: Case, seeds: dict[Path, int], job: Job, config: TrainConfig, traces: Traces, world: World, stop: StopRequest
) -> None:
    """The run's own layout depends on the data, so these copies of the models get one of their own."""
    family = job.method.family
    job = replace(job, precomputed_encoders=frozenset([CAPTIONS] if job.prompt_encoders else []))
    layout, _ = choose_layout(Estimator(job, config, cluster_of(world), traces), config)
    copies = {name: blueprint.copy() for name, blueprint in job.blueprints.items()}
    models, distilled = ModelSet(family, copies, config, layout, world, stop), family.distillation(family.base)
    with out_of_memory_advice(config, layout, job.splits, lambda: True, world):
        (case,) = with_embeddings([case], job, models, world.device)
        requests = [Request(case, seed, path, distilled.steps if distilled else None) for path, seed in seeds.items()]
        models.load(name for name in models.names if name not in job.prompt_encoders)
        with models.data_parallel().computing():
            Sampler(job.method, world, stop).from_models(models, requests)
    models.unload(models.names)
