"""A LoRA's file as the input of `gather`, with the base model that a checkpoint would have named."""

import argparse
from dataclasses import replace

from shardtrain.checkpoint.manifest import PipelineRecipe
from shardtrain.config.groups.model import ModelSource
from shardtrain.export.lora.file import LoraFile, header_of
from shardtrain.export.lora.keys import ENCODER_PREFIXES
from shardtrain.export.sources import DENOISERS, EXPERTS
from shardtrain.families.base.family import SCHEDULER
from shardtrain.families.loading.base_model import BaseModel, find_base_model
from shardtrain.sharding.weights.lazy import file_weights
from shardtrain.utils.errors import ShardtrainError


def open_lora_file(arguments: argparse.Namespace) -> LoraFile:
    path, uses_weights = arguments.checkpoint, arguments.merge or arguments.single_file or arguments.pipeline
    if path.suffix not in (".safetensors", ".bin", ".pt", ".pth", ".ckpt"):
        raise ShardtrainError(f"{path} is neither a checkpoint's folder nor a LoRA's file")
    file_weights(path)  # It explains a damaged file.
    header = header_of(path)
    if not (arguments.base_model and arguments.output_dir):
        named = f' Its header names "{header["base_model"]}".' if header.get("base_model") else ""
        raise ShardtrainError(
            f"{path} needs --output_dir and --base_model, of which a conversion reads only the configs.{named}"
        )
    if arguments.weights:
        raise ShardtrainError(f"--weights is for a checkpoint, and {path} is a file")
    if arguments.denoiser_name_or_path and not uses_weights:
        raise ShardtrainError("--denoiser_name_or_path is only used with --pipeline, --merge or --single_file")
    source = ModelSource(
        pretrained_model_name_or_path=arguments.base_model,
        variant=arguments.variant,
        single_file_config=arguments.single_file_config,
        denoiser_name_or_path=arguments.denoiser_name_or_path,
    )
    base = find_base_model(source, with_weights=uses_weights)
    denoiser = _denoiser(base, arguments, header.get("expert"), must_be_known=arguments.merge or arguments.single_file)
    base = base.with_own_denoiser_as(denoiser)
    index = {key: value for key, value in base.index.items() if key not in ("_module", "_name_or_path")}
    recipe = PipelineRecipe(
        documents={"model_index.json": index, "scheduler/scheduler_config.json": base.scheduler_config},
        copies={name: location for name, location in base.components.items() if name != SCHEDULER},
        base=arguments.base_model,
    )
    clips = [name for name in ENCODER_PREFIXES if name in base.components and index[name][1].startswith("CLIP")]
    skeletons = replace(base, with_weights=False)
    return LoraFile(path, recipe, {name: skeletons.blueprint(name).model for name in (denoiser, *clips)}, denoiser)


def _denoiser(base: BaseModel, arguments: argparse.Namespace, recorded: str | None, *, must_be_known: bool) -> str:
    """Return the component that the LoRA adapts. Two experts have the same layers, so its keys cannot say."""
    present = [name for name in DENOISERS if name in base.components]
    if not present:
        raise ShardtrainError(f"{arguments.base_model} has no unet or transformer")
    if len(present) == 1 and arguments.expert:
        raise ShardtrainError(f"--expert is for a model of two transformers, and {arguments.base_model} has one")
    expert = EXPERTS.get(arguments.expert or recorded or "") if present[1:] else present[0]
    if expert is None and must_be_known:
        raise ShardtrainError(f"{arguments.checkpoint} does not say which expert it adapts: pass --expert high or low")
    return expert or present[0]
