"""Stock pipelines are driven from here: around a run's own models, and in the code that users are shown."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.families.base_model import BaseModel
from shardtrain.families.latents import VAE
from shardtrain.families.own_denoiser import OwnDenoiser
from shardtrain.utils.torch_internals import tree_map_only


@contextmanager
def casting_inputs(pipeline: Any, denoisers: Iterable[str], dtype: torch.dtype) -> Iterator[None]:
    """Cast what a pipeline gives its models, since it expects one dtype throughout.

    Here the VAE may be fp32, and a sharded model reports the dtype that it is stored in, not its compute dtype.
    """
    with ExitStack() as stack:
        if dtype != torch.float32:
            for name in denoisers:
                hook = getattr(pipeline, name).register_forward_pre_hook(partial(_cast, dtype), with_kwargs=True)
                stack.enter_context(hook)
            # Keywords are left alone here, since a video VAE hands its parts caches that they change in place.
            vae: Any = getattr(pipeline, VAE, None)
            for part in (vae.encoder, vae.post_quant_conv or vae.decoder) if vae else ():
                stack.enter_context(
                    part.register_forward_pre_hook(lambda _, given: (given[0].to(vae.dtype), *given[1:]))
                )
        yield


def _cast(dtype: torch.dtype, module: nn.Module, arguments: Any, keywords: Any) -> Any:
    # Timesteps keep their precision. They have fewer dimensions, unless there is one for each token.
    cast, cast_keywords = tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() and t.ndim > 1 else t, (arguments, keywords)
    )
    return cast, cast_keywords | {name: value for name, value in keywords.items() if name == "timestep"}


def loading_code(
    config: TrainConfig, base: BaseModel, scheduler_config: dict[str, Any], pipeline: str, arguments: str
) -> list[str]:
    source = str(config.pretrained_model_name_or_path)
    options = "".join(f", {name}={value!r}" for name in ("revision", "variant") if (value := getattr(config, name)))
    loader = "from_single_file" if Path(source).is_file() else "from_pretrained"
    options += "".join(f", {name}=None" for name in base.absent)
    if config.single_file_config and Path(source).is_file():
        options += f", config={config.single_file_config!r}"
    classes = []
    if denoiser := base.own_denoiser:
        classes.append(base.index[denoiser.component][1])
        options += f", {denoiser.component}={classes[-1]}.{_denoiser_loader(config, denoiser)}"
    if vae := config.pretrained_vae_model_name_or_path:
        classes.append(base.index[VAE][1])
        subfolder = base.components[VAE].subfolder
        options += (
            f", vae={base.index[VAE][1]}.from_pretrained({vae!r}{f', subfolder={subfolder!r}' if subfolder else ''})"
        )
    lines = [
        f"from diffusers import {', '.join([*classes, pipeline])}",
        f"pipeline = {pipeline}.{loader}({source!r}{options}{arguments})",
    ]
    # Neither --prediction_type nor a single file's marks reach the scheduler that diffusers loads.
    schedule = "".join(
        f", {key}={value!r}"
        for key in ("prediction_type", "rescale_betas_zero_snr")
        if (value := scheduler_config.get(key))
    )
    is_marked = Path(source).is_file() or (denoiser and denoiser.schedule)
    if schedule and (scheduler_config != base.scheduler_config or is_marked):
        lines.append(f"pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config{schedule})")
    return lines


def _denoiser_loader(config: TrainConfig, denoiser: OwnDenoiser) -> str:
    given, location = str(config.denoiser_name_or_path), denoiser.location()
    options: dict[str, str | None]
    if denoiser.stock_file:
        base = str(config.pretrained_model_name_or_path)
        configs = denoiser.original.name_or_path if Path(base).is_file() else base
        call = f"from_single_file({given!r}"
        options = {"config": configs, "subfolder": denoiser.original.subfolder, "config_revision": config.revision}
    else:
        # A file in a layout that diffusers does not read is loaded from its conversion.
        call = f"from_pretrained({location.name_or_path if Path(given).is_file() else given!r}"
        variant = location.variant if location.variant and location.has_variant() else None
        options = {"subfolder": location.subfolder, "variant": variant}
    return call + "".join(f", {name}={value!r}" for name, value in options.items() if value) + ")"
