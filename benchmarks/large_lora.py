"""The share of a device's peak that a large LoRA's update reaches, with each option: python -m benchmarks.large_lora

The transformer has Flux.1's or Wan 14B's size and random weights, which are drawn on the device, so nothing is read
from disk. Recomputed work does not count.
"""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from peft import LoraConfig
from torch.nn.attention import restore_flash_attention_impl

from benchmarks.processes import GIB
from shardtrain.distributed import device as devices
from shardtrain.families.base.support import LoraSupport
from shardtrain.families.flux import Flux
from shardtrain.families.wan import Wan
from shardtrain.planning.meter import Meter
from shardtrain.sharding.attention_kernels import CheckedKernel
from shardtrain.sharding.fsdp.policies import innermost_blocks
from shardtrain.sharding.quantization.float8 import cast_frozen_weights, use_float8
from shardtrain.sharding.transforms import Placement, apply_transforms
from shardtrain.sharding.weights.blueprint import empty_model
from shardtrain.sharding.weights.loading import assign
from shardtrain.utils.errors import ShardtrainError

Noise = Callable[..., torch.Tensor]


def _flux_inputs(config: Any, noise: Noise, *, small: bool) -> dict[str, torch.Tensor]:
    """Make the inputs for a picture of 1024 px."""
    image, text = (9, 5) if small else (4096, 512)
    return {
        "hidden_states": noise(1, image, config.in_channels),
        "encoder_hidden_states": noise(1, text, config.joint_attention_dim),
        "pooled_projections": noise(1, config.pooled_projection_dim),
        "timestep": noise(1).float().sigmoid(),
        "img_ids": noise(image, 3).float(),
        "txt_ids": 0 * noise(text, 3).float(),
    }


def _wan_inputs(config: Any, noise: Noise, *, small: bool) -> dict[str, torch.Tensor]:
    """Make the inputs for 49 frames of 832 x 480, which are 20,280 tokens."""
    return {
        "hidden_states": noise(1, config.in_channels, *((2, 4, 4) if small else (13, 60, 104))),
        "encoder_hidden_states": noise(1, 5 if small else 512, config.text_dim),
        "timestep": 1000 * noise(1).float().sigmoid(),
    }


@dataclass(frozen=True)
class Model:
    stock_class: Any
    family: Any
    inputs: Callable[..., dict[str, torch.Tensor]]
    # The class's defaults are the real size.
    miniature: dict[str, Any]
    target: float
    # The least recomputation that 80 GiB allow, as `options` names it.
    leanest: str


_NARROW = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_NARROW_FLUX = {"num_single_layers": 1, "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 32}
MODELS = {
    "flux": Model(FluxTransformer2DModel, Flux, _flux_inputs, _NARROW | _NARROW_FLUX, 0.50, "half"),
    "wan": Model(WanTransformer3DModel, Wan, _wan_inputs, _NARROW | {"ffn_dim": 64, "text_dim": 32}, 0.45, "keep"),
}


def _options(model: Model) -> list[list[str]]:
    """List the runs: each option alone, then together. `keep` and `half` stand for less recomputation."""
    alone = dict.fromkeys(("keep", model.leanest, "cudnn", "flash3", "compile"))
    together = [model.leanest, "compile"]
    combined = [together, [*together, "cudnn"], [*together, "flash3"], ["float8"], ["float8", "compile"]]
    return [[], *([each] for each in alone), *combined]


def _transformer(model: Model, options: list[str], device: torch.device, *, small: bool) -> tuple[Any, str]:
    """Return the model, and the flags that stand for `options`."""

    def drawn(name: str, empty: torch.Tensor) -> torch.Tensor:
        if not empty.is_meta:
            return empty.to(device)
        weight = torch.empty(empty.shape, dtype=torch.bfloat16, device=device)
        return weight.normal_(std=empty.shape[-1] ** -0.5) if empty.ndim > 1 else weight.fill_("bias" not in name)

    torch.manual_seed(0)
    transformer = empty_model(model.stock_class, model.miniature if small else {}).requires_grad_(False)
    assign(transformer, drawn, device)
    transformer.add_adapter(LoraConfig(r=16, target_modules=list(model.family.support(LoraSupport).denoiser_layers)))
    backend = next((each for each in options if each in ("cudnn", "flash3")), None)
    placement = Placement(
        torch.bfloat16,
        recompute="all_but_attention" if {"keep", "half"} & set(options) else "full",
        recompute_blocks=len(innermost_blocks(transformer)) // 2 if "half" in options else None,
        compile="compile" in options,
        attention_kernel=CheckedKernel(backend) if backend else None,
    )
    if "float8" in options:
        devices.require_float8(device)
        use_float8(transformer)
        if model.leanest == "half":  # Wan's casts would not fit.
            cast_frozen_weights(transformer)
    apply_transforms(transformer, placement)
    for parameter in transformer.parameters():
        parameter.data = parameter.data.bfloat16()  # As a run casts what trains, for computing.
    flags = [
        f"--recompute {placement.recompute}",
        *[f"--recompute_blocks {placement.recompute_blocks}"] * ("half" in options),
        *["--compile"] * placement.compile,
        *[f"--attention_backend {backend}"] * bool(backend),
        *["--fp8_training"] * ("float8" in options),
    ]
    return transformer, " ".join(flags)


def _updater(model: Model, transformer: Any, device: torch.device, *, small: bool) -> Callable[[], float]:
    """Return a function that makes one update at a rate of zero, and returns the norm of its gradients."""
    torch.manual_seed(1)
    inputs = model.inputs(transformer.config, lambda *shape: torch.randn(shape, device=device).bfloat16(), small=small)
    trained = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

    def update() -> float:
        optimizer.zero_grad()
        transformer(**inputs).sample.float().square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return norm.item()

    return update


def _measure(model: Model, options: list[str], device: torch.device, *, small: bool) -> dict[str, Any]:
    transformer, flags = _transformer(model, options, device, small=small)
    update, seconds = _updater(model, transformer, device, small=small), []
    # The plain run's warm-up counts the arithmetic.
    with Meter() if not options else torch.enable_grad() as meter:
        norm = update()
    for _ in range(3):
        started = time.perf_counter()
        update()
        seconds.append(time.perf_counter() - started)
    return {"flags": flags, "seconds": median(seconds), "norm": norm, "flops": meter and meter.model_flops}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rehearse", action="store_true", help="Take a miniature model, on any machine.")
    arguments, device = parser.parse_args(), devices.claim_device(0)
    devices.configure(device, dtype=torch.bfloat16, deterministic=False, allow_tf32=False)
    model, peak, plain = MODELS[arguments.model], devices.half_precision_tflops(device), None
    print(f"The target on an H100 is {model.target:.0%} of the peak.\n")
    print("| Flags | Seconds | Speed | TFLOP/s | Of the peak | Gradient norm | GiB |\n|---|--:|--:|--:|--:|--:|--:|")
    for options in _options(model):
        torch.compiler.reset()
        gc.collect()
        try:
            if not devices.is_host(device):
                torch.cuda.reset_peak_memory_stats()
                if "flash3" in options:
                    devices.activate_flash3(device)
            found = _measure(model, options, device, small=arguments.rehearse)
        except (ShardtrainError, torch.OutOfMemoryError) as error:
            if not options:
                raise
            print(f"| {', '.join(options)}: {str(error)[:90]} | | | | | | |", flush=True)
            continue
        if "flash3" in options and not devices.is_host(device):
            restore_flash_attention_impl()
        plain = plain or found
        tflops = plain["flops"] / found["seconds"] / 1e12
        print(
            f"| `{found['flags']}` | {found['seconds']:.3f} | {plain['seconds'] / found['seconds']:.2f} | {tflops:.3g} "
            f"| {f'{tflops / peak:.0%}' if peak else '-'} | {found['norm'] / plain['norm']:.3f} "
            f"| {devices.peak_memory_bytes(device) / GIB:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
