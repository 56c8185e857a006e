"""The `check-data` command, which runs training's checks of the data on their own."""

from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from shardtrain.algorithms.registry import ALGORITHMS
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.data.batches import load_value
from shardtrain.data.conditions import guessed_control_fields, refuse_unused_settings
from shardtrain.data.fields import (
    KEPT,
    MOST_REFERENCES,
    Fields,
    asks_for_references,
    caption_field,
    image_field,
    picture_fields,
    reference_field,
    text_fields,
    video_field,
    with_mask,
)
from shardtrain.data.index.items import BadSamples
from shardtrain.data.media.images import to_image
from shardtrain.data.media.sheet import contact_sheet
from shardtrain.data.media.video import require_pyav
from shardtrain.data.sampling.crops import crops_among
from shardtrain.data.sampling.mixture import Mixture
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.data.sources import source_name
from shardtrain.distributed.faults.stop import Stopped, StopRequest
from shardtrain.distributed.parallel_map import RankPool
from shardtrain.distributed.world import join
from shardtrain.families.base.text_to_image import REFERENCE_SETTINGS
from shardtrain.families.loading.base_model import find_base_model
from shardtrain.methods.method import Method
from shardtrain.methods.registry import METHODS
from shardtrain.training.setup.long_captions import warn_of_long_captions
from shardtrain.training.setup.settings import family_of, make_algorithm, methods_for, resolve_config
from shardtrain.training.setup.sources import load_mixture
from shardtrain.training.setup.startup import complete_settings
from shardtrain.utils.errors import ShardtrainError, explain_os_errors
from shardtrain.utils.log import log, show_messages
from shardtrain.utils.terminal import printable

_SAMPLES_SHOWN = 16
_IMAGES_ACROSS = 4
_USUAL_FPS = 16
# Without a model or a method, these suggest that the run trains no ControlNet.
_TUNING = (
    "num_frames",
    "concat_conditioning",
    "inpaint",
    "inpaint_mask_column",
    "inpaint_mask_dir",
    *REFERENCE_SETTINGS,
)


def check_data(given: Settings, sheet: Path) -> None:
    """Check the data, and draw a sheet of samples. With a base model, the defaults are those of its family."""
    world = join(given.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    # It is here to find what a lazy or trusting run would not.
    thorough = {"lazy_scan": False, "trust_index": False}
    given = given | thorough | {"datasets": tuple(entry | thorough for entry in given.get("datasets", ()))}
    config, method = _resolve(given)
    with StopRequest(world.channel, config.stop_path) as stop:
        pool, fields_of = RankPool(world, stop), method.fields_for if method else _fields_without_model
        try:
            mixture = load_mixture(config, method, fields_of, config.seed or 0, pool, skip_bad=True)
            if method:
                warn_of_long_captions(config, method, mixture, pool)
            else:
                log.info("The lengths of captions are not checked without --pretrained_model_name_or_path.")
        except BadSamples as error:
            raise BadSamples(error.problems, limit=len(error.problems)) from None
        except Stopped:
            raise ShardtrainError("stopped. What has been checked is remembered.") from None
    world.channel.on_main(lambda: _report(mixture, config, sheet))
    strict = [source for source in mixture.one_of_each_entry() if not source.config.skip_bad_samples]
    if problems := [problem for source in strict for problem in source.dataset.skipped]:
        raise BadSamples(problems, limit=len(problems))


def _resolve(given: Settings) -> tuple[TrainConfig, Method | None]:
    source, algorithm = group_from(ModelSource, given), given.get("algorithm", TrainConfig.algorithm)
    if not (source.pretrained_model_name_or_path or source.model_config_name_or_path):
        sources = [given, *given.get("datasets", ())]
        is_tuned = any(name in each for each in sources for name in _TUNING)
        return resolve_config({"method": "lora" if is_tuned else methods_for(None, algorithm)[0]} | given, None), None
    base = find_base_model(source, with_weights=False)
    family = family_of(base)
    usual = "lora" if family.control_for(base, given) else methods_for(family, algorithm)[0]
    config = complete_settings({"method": usual} | given, base)
    return config, make_algorithm(config, base, seed=0).method


def _fields_without_model(config: TrainConfig) -> Fields:
    fields: Fields = (video_field(config, _USUAL_FPS) if config.num_frames else image_field(config),)
    if config.num_frames:
        require_pyav()
    if asks_for_references(config):
        fields += (reference_field(config, MOST_REFERENCES),)
    method = METHODS[config.method]
    fields = with_mask((*fields, caption_field(config)), config)
    if method.takes_control:
        fields = method.data_fields(guessed_control_fields(fields, config), config, None)
    else:
        fields = guessed_control_fields(fields, config) if config.inpaint else method.data_fields(fields, config, None)
    refuse_unused_settings(fields, config)
    return ALGORITHMS[config.algorithm].data_fields(fields, config, None)


def _report(mixture: Mixture, config: TrainConfig, sheet: Path) -> None:
    if config.seed is None and any(source.config.max_train_samples for source in mixture.sources):
        log.warning("--max_train_samples chooses by the seed, so without --seed a run takes other samples than these")
    for source in mixture.sources:
        dataset, usable = source.dataset, source.dataset.distinct_count()
        if config.datasets:
            share = f"{mixture.share_of(source):.1%} of the updates"
            print(f"{printable(source_name(source.config))} at {source.config.resolution}: {share}")
        print(f"{usable:,} of {usable + len(dataset.skipped):,} samples are usable:")
        for bucket, items in dataset.buckets.items():
            small = dataset.enlarged[bucket]
            print(f"  {len(items.distinct()):,} at {bucket}" + (f", {small:,} of them enlarged" if small else ""))
        if config.masked_loss:
            print(f"{dataset.masked:,} have a mask or an alpha channel.")
        if dataset.skipped and source.config.skip_bad_samples:
            print("Skipped:\n  " + "\n  ".join(map(printable, dataset.skipped)))
    if sum(source.dataset.distinct_count() for source in mixture.sources) < len(mixture):
        print(f"With repeats, an epoch has {len(mixture):,}.")
    with explain_os_errors(f"cannot write {sheet}"):
        sheet.parent.mkdir(parents=True, exist_ok=True)
        _sample_sheet(mixture, config).save(sheet, "PNG")
    print(f"Samples as the model will see them: {printable(str(sheet))}", flush=True)


def _sample_sheet(mixture: Mixture, config: TrainConfig) -> Image.Image:
    stream, fields, rows = SampleStream(mixture, [], config.seed or 0, global_batch=1), mixture.sources[0].fields, []
    for visit in stream.visits(range(min(_SAMPLES_SHOWN, len(mixture)))):
        pixels: list[Any] = []
        for crop in crops_among(visit.values[field.name] for field in picture_fields(fields)):
            loaded = load_value(crop, config.image_interpolation_mode)
            loaded = loaded.float().expand(3, *loaded.shape[1:])
            frames = loaded.unbind(1) if crop.window else [loaded]
            pixels += frames[:: max(1, (len(frames) - 1) // (_IMAGES_ACROSS - 1))]
        name = PureWindowsPath(visit.image.picture.picture.name).name
        texts = " | ".join(visit.values[field.name] for field in text_fields(fields))
        dropped = " (conditions dropped)" if visit.values.get(KEPT) == 0 else ""
        rows.append((f"{name}{dropped}: {texts}", [to_image(values.numpy()) for values in pixels]))
    return contact_sheet(rows, columns=max(1, _IMAGES_ACROSS // max(len(images) for _, images in rows)))
