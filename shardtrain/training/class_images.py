"""DreamBooth's class images: the base model makes those that the user has not brought."""

from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Item, class_image_names, load_class_images
from shardtrain.data.workers import Workers
from shardtrain.runtime.errors import ShardtrainError, first_few
from shardtrain.runtime.log import log
from shardtrain.runtime.seeds import derive_seed
from shardtrain.runtime.shared import hosts_without
from shardtrain.training.models import ModelSet
from shardtrain.training.sampling import Request, Sampler


def class_images(config: TrainConfig, untrained_models: Callable[[], ModelSet], workers: Workers) -> list[Item]:
    """Every rank must call this. The models are asked for only if images are lacking."""
    world = workers.world
    if not config.with_prior_preservation:
        return []
    folder = Path(config.class_data_dir or "")
    present = set(world.channel.on_main(lambda: class_image_names(config)))
    if lacking := config.num_class_images - len(present):
        if strangers := hosts_without(folder, world.channel):
            raise ShardtrainError(f"--class_data_dir {folder} is not shared with {first_few(strangers)}")
        log.info(f"Making {lacking} class images in {folder}.")
        size = (config.resolution, config.resolution)
        # A name always gets the same seed, so an interrupted run ends up with the same images.
        names = islice((name for number in count() if (name := f"class-{number:05d}.png") not in present), lacking)
        requests = [
            Request(config.class_prompt or "", None, size, derive_seed(config.run_seed, name), folder / name)
            for name in names
        ]
        models = untrained_models()
        models.load(models.names)
        with models.data_parallel().computing():
            Sampler(models.family, world, workers.stop).from_models(models, requests)
        models.unload(models.names)
    return load_class_images(config, workers)
