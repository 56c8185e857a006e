"""`shardtrain check-data`: the checks that training starts with, on their own."""

from dataclasses import replace
from pathlib import Path

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.data.dataset import Dataset, load_dataset
from shardtrain.data.items import BadSamples
from shardtrain.data.report import sample_sheet
from shardtrain.data.samples import Needs
from shardtrain.data.workers import Workers
from shardtrain.methods.recipe import complete_config, config_for, find_base_model, make_method
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.log import show_messages
from shardtrain.runtime.stop import Stopped, StopRequest
from shardtrain.runtime.world import join


def check_data(settings: Settings, sheet: Path) -> None:
    """The base model is optional. With it, the defaults are those that training would have."""
    world = join(settings.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    config, needs = _config_and_needs(settings)
    with StopRequest(world.channel, config.stop_path) as stop:
        try:
            dataset = load_dataset(replace(config, skip_bad_samples=True), needs, Workers(world, stop))
        except BadSamples as error:
            raise BadSamples(error.problems, limit=len(error.problems)) from None
        except Stopped:
            raise ShardtrainError("stopped. What has been checked is remembered.") from None
    world.channel.on_main(lambda: _report(dataset, config, sheet))
    if dataset.skipped and not config.skip_bad_samples:
        raise BadSamples(dataset.skipped, limit=len(dataset.skipped))


def _report(dataset: Dataset, config: TrainConfig, sheet: Path) -> None:
    count = len(dataset) + len(dataset.skipped)
    print(f"{len(dataset):,} of {count:,} samples are usable:")
    for (width, height), items in dataset.buckets.items():
        small = sum(item.image.facts.size[0] < width or item.image.facts.size[1] < height for item in items)
        print(f"  {len(items):,} at {width}x{height}" + (f", {small:,} of them enlarged" if small else ""))
    if dataset.skipped and config.skip_bad_samples:
        print("Skipped:\n  " + "\n  ".join(dataset.skipped))
    try:
        sheet.parent.mkdir(parents=True, exist_ok=True)
        sample_sheet(dataset, config).save(sheet, "PNG")
    except OSError as error:
        raise ShardtrainError(f"cannot write {sheet}: {error.strerror}") from error
    print(f"Samples as the model will see them: {sheet}", flush=True)


def _config_and_needs(settings: Settings) -> tuple[TrainConfig, Needs]:
    settings = {**settings, "seed": settings.get("seed") or 0}
    if settings.get("pretrained_model_name_or_path") or settings.get("model_config_name_or_path"):
        base = find_base_model(settings, with_weights=False)
        config = config_for(settings, base)
        return config, make_method(config, base).needs()
    config = complete_config(settings, None)
    caption = config.instance_prompt if config.placeholder_token is None else config.placeholder_token
    return config, Needs(conditioning=config.method == "controlnet", captions=None if caption is None else (caption,))
