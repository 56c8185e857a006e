"""The settings for sampling a checkpoint: those that trained it, under the command's flags."""

from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from shardtrain.checkpoint.folder import RUN_CONFIG
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.groups.data import DataSource
from shardtrain.config.groups.model import ModelSource
from shardtrain.config.idle import idle_notes
from shardtrain.config.options import OPTIONS
from shardtrain.config.parsing import Settings, overridden, read_yaml, to_yaml
from shardtrain.config.schema import TrainConfig, group_from
from shardtrain.distributed.world import World
from shardtrain.families.loading.base_model import BaseModel, find_base_model
from shardtrain.training.setup.settings import family_of, foreign_settings, resolve_config
from shardtrain.utils.log import log

# What the first checkpoint decides for all, so that they make the same samples.
SHARED = ("validation_prompt", "validation_image", "num_validation_images")
# A checkpoint never gets code imported, and scores are made only on request.
_NOT_INHERITED = {"plugin", "validation_metrics", "validation_mode", "keep_best", "optimizer", "fp8_training"}
_BASE = "pretrained_model_name_or_path"


def inherited_settings(checkpoint: Checkpoint) -> Settings:
    """Return what the run recorded, but for how it was spread over its devices."""
    manifest, layout = checkpoint.manifest, OPTIONS["sharding_strategy"].section
    with TemporaryDirectory() as folder:
        # As a run.yaml, so that the records of older commits are read as a resume reads them.
        known = {name: value for name, value in manifest.run_config.items() if name in OPTIONS and name != "plugin"}
        (path := Path(folder, RUN_CONFIG)).write_text(to_yaml(known), encoding="utf-8")
        recorded = read_yaml(path)
    dropped = _NOT_INHERITED | {
        n for n, each in OPTIONS.items() if each.section == layout and not each.facts.changes_result
    }
    dropped |= set() if recorded.get("num_validation_images") else {"num_validation_images"}
    # The recipe's path holds from any directory.
    if manifest.pipeline and manifest.pipeline.base and Path(manifest.pipeline.base).is_dir():
        recorded[_BASE] = manifest.pipeline.base
    return {name: value for name, value in recorded.items() if name not in dropped}


def sampling_config(
    inherited: Settings, flags: Settings, checkpoint: Checkpoint, world: World
) -> tuple[TrainConfig, BaseModel]:
    """Find the base model, and complete the settings. Every rank must call this."""
    sources = {each.name for each in fields(DataSource)}
    replaced = (sources if sources & flags.keys() else set()) | ({"revision"} if _BASE in flags else set())
    if "validation_image" in flags:
        # The run's masks and other pictures belong to its own images.
        replaced |= {name for name, each in OPTIONS.items() if name.startswith("validation_") and each.facts.path}
    given = overridden({name: value for name, value in inherited.items() if name not in replaced}, flags)
    if given.get("cpu_offload"):
        given["validation_mode"] = "sharded"
    base = world.node_by_node(lambda: find_base_model(group_from(ModelSource, given)))
    family, algorithm = family_of(base), given.get("algorithm", TrainConfig.algorithm)
    unused = foreign_settings(family, given["method"], algorithm, "adamw", given.get("validation_metrics", ()))
    config = resolve_config(
        {name: value for name, value in given.items() if name in flags or name not in unused}, family, base
    )
    for note in idle_notes(config, flags):
        log.warning(note)
    return replace(config, reading_version=checkpoint.manifest.progress.get("reading_version", 1)), base
