"""The Python that users are shown for loading a base model with stock diffusers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema import TrainConfig
from shardtrain.families.base.codecs import VAE
from shardtrain.families.loading.base_model import BaseModel
from shardtrain.families.loading.own_denoiser import OwnDenoiser

# A pipeline with more weights than this would not fit whole on a card of 24 GiB, beside its activations.
_MOST_BYTES_AT_ONCE = 16 << 30
_MARKS = ("prediction_type", "rescale_betas_zero_snr")
_SAMPLING_KEYS = (*_MARKS, "flow_shift", "shift")


def dtype_code(dtypes: Mapping[str, torch.dtype]) -> str:
    """Return the argument of a pipeline's `from_pretrained`."""
    return f"dtype={dtypes['default'] if len(set(dtypes.values())) == 1 else dict(dtypes)}"


def placing_code(base: BaseModel) -> list[str]:
    models = [place for name, place in base.components.items() if name.startswith(("text_enc", "unet", "transformer"))]
    size = sum(path.stat().st_size for place in models if base.with_weights for path in place.weight_files().parts)
    move = "enable_model_cpu_offload()" if size > _MOST_BYTES_AT_ONCE else 'to("cuda")'
    return ["if torch.cuda.is_available():", f"    pipeline.{move}"]


def loading_code(
    config: TrainConfig,
    base: BaseModel,
    scheduler_config: dict[str, Any],
    pipeline: str,
    arguments: str,
    dtypes: Mapping[str, torch.dtype],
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
        options += (
            f", {denoiser.component}={classes[-1]}.{_denoiser_loader(config, denoiser)}, dtype={dtypes['default']})"
        )
    if vae := config.pretrained_vae_model_name_or_path:
        classes.append(base.index[VAE][1])
        place = f"{vae!r}, subfolder={subfolder!r}" if (subfolder := base.components[VAE].subfolder) else repr(vae)
        options += f", vae={classes[-1]}.from_pretrained({place}, dtype={dtypes.get(VAE, dtypes['default'])})"
    lines = [
        f"from diffusers import {', '.join([*classes, pipeline])}",
        "import torch",
        f"pipeline = {pipeline}.{loader}({source!r}{options}{arguments}, {dtype_code(dtypes)})",
    ]
    # Neither the flags nor a single file's marks reach the scheduler that diffusers loads.
    is_marked = Path(source).is_file() or (denoiser and denoiser.schedule)
    changed = [key for key in _SAMPLING_KEYS if scheduler_config.get(key) != base.scheduler_config.get(key)]
    keys = dict.fromkeys([*(_MARKS if is_marked else ()), *changed])
    if schedule := "".join(f", {key}={value!r}" for key in keys if (value := scheduler_config.get(key))):
        lines.append(f"pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config{schedule})")
    return lines


def _denoiser_loader(config: TrainConfig, denoiser: OwnDenoiser) -> str:
    """Return the call that loads it, without its closing bracket."""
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
    return call + "".join(f", {name}={value!r}" for name, value in options.items() if value)
