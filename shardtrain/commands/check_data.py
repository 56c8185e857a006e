"""`shardtrain check-data` runs the checks that training starts with, on their own."""

from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from shardtrain.config.parsing import Settings
from shardtrain.config.schema import ModelSource, TrainConfig, group_from
from shardtrain.data.batches import load_value
from shardtrain.data.crops import crops_among
from shardtrain.data.dataset import Dataset, load_dataset
from shardtrain.data.fields import (
    MOST_REFERENCES,
    Fields,
    asks_for_references,
    caption_field,
    image_field,
    picture_fields,
    reference_field,
    text_fields,
    video_field,
)
from shardtrain.data.images import to_image
from shardtrain.data.items import BadSamples
from shardtrain.data.repeats import without_copies
from shardtrain.data.sheet import contact_sheet
from shardtrain.data.stream import SampleStream
from shardtrain.data.video import require_pyav
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.stop import Stopped, StopRequest
from shardtrain.distributed.world import join
from shardtrain.families.base_model import find_base_model
from shardtrain.methods.method import Method
from shardtrain.methods.registry import METHODS
from shardtrain.training.setup.long_captions import warn_of_long_captions
from shardtrain.training.setup.settings import family_of, make_method, resolve_config
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log, show_messages

_SAMPLES_SHOWN = 16
_IMAGES_ACROSS = 4
_USUAL_FPS = 16


def check_data(given: Settings, sheet: Path) -> None:
    """Check the data, and draw a sheet of samples. With a base model, the defaults are those of its family."""
    world = join(given.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    config, fields, method = _resolve(given)
    with StopRequest(world.channel, config.stop_path) as stop:
        pool = RankPool(world, stop)
        try:
            dataset = load_dataset(config, fields, config.seed or 0, pool, skip_bad=True)
            if method:
                warn_of_long_captions(config, method, dataset, pool)
            else:
                log.info("The lengths of captions are not checked without --pretrained_model_name_or_path.")
        except BadSamples as error:
            raise BadSamples(error.problems, limit=len(error.problems)) from None
        except Stopped:
            raise ShardtrainError("stopped. What has been checked is remembered.") from None
    world.channel.on_main(lambda: _report(dataset, fields, config, sheet))
    if dataset.skipped and not config.skip_bad_samples:
        raise BadSamples(dataset.skipped, limit=len(dataset.skipped))


def _resolve(given: Settings) -> tuple[TrainConfig, Fields, Method | None]:
    source = group_from(ModelSource, given)
    if source.pretrained_model_name_or_path or source.model_config_name_or_path:
        base = find_base_model(source, with_weights=False)
        config = resolve_config(given, family_of(base))
        method = make_method(config, base, seed=0)
        return config, method.fields, method
    config = resolve_config(given, None)
    fields: Fields = (video_field(config, _USUAL_FPS) if config.num_frames else image_field(config),)
    if config.num_frames:
        require_pyav()
    if asks_for_references(config):
        fields += (reference_field(config, MOST_REFERENCES),)
    return config, METHODS[config.method].data_fields((*fields, caption_field(config)), config, None), None


def _report(dataset: Dataset, fields: Fields, config: TrainConfig, sheet: Path) -> None:
    usable = dataset.distinct_count()
    print(f"{usable:,} of {usable + len(dataset.skipped):,} samples are usable:")
    for bucket, with_copies in dataset.buckets.items():
        items, (width, height) = list(without_copies(with_copies)), bucket.size
        small = sum(item.image.facts.size[0] < width or item.image.facts.size[1] < height for item in items)
        print(f"  {len(items):,} at {bucket}" + (f", {small:,} of them enlarged" if small else ""))
    if usable < len(dataset):
        print(f"With repeats, an epoch has {len(dataset):,}.")
    if dataset.skipped and config.skip_bad_samples:
        print("Skipped:\n  " + "\n  ".join(dataset.skipped))
    try:
        sheet.parent.mkdir(parents=True, exist_ok=True)
        _sample_sheet(dataset, fields, config).save(sheet, "PNG")
    except OSError as error:
        raise ShardtrainError(f"cannot write {sheet}: {error.strerror}") from error
    print(f"Samples as the model will see them: {sheet}", flush=True)


def _sample_sheet(dataset: Dataset, fields: Fields, config: TrainConfig) -> Image.Image:
    stream, rows = SampleStream(dataset, [], fields, config, config.seed or 0, global_batch=1), []
    for visit in stream.visits(range(min(_SAMPLES_SHOWN, len(dataset)))):
        pixels: list[Any] = []
        for crop in crops_among(visit.values[field.name] for field in picture_fields(fields)):
            loaded = load_value(crop, config.image_interpolation_mode)
            frames = loaded.unbind(1) if crop.window else [loaded]
            pixels += frames[:: max(1, (len(frames) - 1) // (_IMAGES_ACROSS - 1))]
        name = PureWindowsPath(visit.image.picture.picture.name).name
        texts = " | ".join(visit.values[field.name] for field in text_fields(fields))
        rows.append((f"{name}: {texts}", [to_image(values.numpy()) for values in pixels]))
    return contact_sheet(rows, columns=max(1, _IMAGES_ACROSS // max(len(images) for _, images in rows)))
