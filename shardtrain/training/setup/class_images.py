"""DreamBooth's class images. The base model makes those that the user has not brought."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from shardtrain.data.dataset import class_image_names, load_class_images
from shardtrain.data.index.items import Item
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.distributed.launch.shared_folders import ranks_not_sharing
from shardtrain.families.base.family import CAPTIONS
from shardtrain.methods.roles import MODEL
from shardtrain.planning.auto import choose_layout
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Traces
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.evaluation.prompts import with_embeddings
from shardtrain.training.evaluation.sampling import Request, Sampler
from shardtrain.training.models import ModelSet
from shardtrain.training.runtime import Runtime
from shardtrain.training.setup.layout import cluster_of, out_of_memory_advice
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.log import log
from shardtrain.utils.seeds import derive_seed


def class_images(runtime: Runtime, job: Job, seed: int, traces: Traces) -> Sequence[Item]:
    """Return the class images, making any that are lacking."""
    config, world = runtime.config, runtime.world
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
        _sample(runtime, job, case, {folder / name: derive_seed(seed, name) for name in names}, traces)
    return load_class_images(config, job.method.fields, runtime.pool)


def _sample(runtime: Runtime, job: Job, case: Case, seeds: dict[Path, int], traces: Traces) -> None:
    """Make the images with copies of the models in a layout of their own, since the run's depends on the data."""
    config, world, family = runtime.config, runtime.world, job.method.family
    job = replace(
        job, precomputed_encoders=frozenset([CAPTIONS] if job.prompt_encoders else []), sampled=Bucket(case.size)
    )
    layout, _ = choose_layout(Estimator(job, config, cluster_of(world), traces), config)
    copies = {name: blueprint.copy() for name, blueprint in job.blueprints.items()}
    models, distilled = ModelSet(runtime, family, copies, layout), family.distillation(family.base)
    with out_of_memory_advice(runtime, layout, job.splits, lambda: True):
        (case,) = with_embeddings([case], job, models, world.device)
        requests = [Request(case, seed, path, distilled.steps if distilled else None) for path, seed in seeds.items()]
        models.load(name for name in models.names if name not in job.prompt_encoders)
        with models.data_parallel()[MODEL].computing():
            Sampler(runtime, job.method).from_models(models, requests)
    models.unload(models.names)
