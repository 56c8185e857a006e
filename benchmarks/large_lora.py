"""A Flux LoRA's passes with and without --fp8_training, on one device: python -m benchmarks.float8

The transformer has Flux.1's size and random weights, which are drawn on the device, so nothing is read from disk.
"""

import argparse
import time
from statistics import median
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

from benchmarks.processes import GIB
from shardtrain.distributed import device as devices
from shardtrain.families.flux import Flux
from shardtrain.families.support import LoraSupport
from shardtrain.sharding.blueprint import empty_model
from shardtrain.sharding.compiling import compile_blocks
from shardtrain.sharding.float8 import use_float8
from shardtrain.sharding.loading import assign
from shardtrain.sharding.recompute import checkpoint_activations

_MINIATURE = {
    **{"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16},
    **{"axes_dims_rope": (4, 6, 6), "joint_attention_dim": 32, "pooled_projection_dim": 16},
}
_WARM_UP_PASSES, _TIMED_PASSES = 2, 5


def _transformer(config: dict[str, Any], device: torch.device) -> Any:
    def drawn(name: str, empty: torch.Tensor) -> torch.Tensor:
        weight = torch.empty(empty.shape, dtype=torch.bfloat16, device=device)
        return weight.normal_(std=empty.shape[-1] ** -0.5) if empty.ndim > 1 else weight.fill_("bias" not in name)

    torch.manual_seed(0)
    model, support = empty_model(FluxTransformer2DModel, config).requires_grad_(False), Flux.support(LoraSupport)
    assert support is not None
    assert issubclass(support, LoraSupport)
    assign(model, drawn, device)
    model.add_adapter(LoraConfig(r=16, target_modules=list(support.denoiser_layers)))
    checkpoint_activations(model.train())
    return model


def _measure(model: Any, image_tokens: int, text_tokens: int, device: torch.device) -> tuple[float, float]:
    """Return the seconds of a forward and backward pass, and the norm of its gradients."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).bfloat16()

    torch.manual_seed(1)
    inputs = {
        "hidden_states": noise(1, image_tokens, model.config.in_channels),
        "encoder_hidden_states": noise(1, text_tokens, model.config.joint_attention_dim),
        "pooled_projections": noise(1, model.config.pooled_projection_dim),
        "timestep": torch.full((1,), 0.5, device=device),
        "img_ids": noise(image_tokens, 3).float(),
        "txt_ids": torch.zeros(text_tokens, 3, device=device),
    }
    seconds = []
    for _ in range(_WARM_UP_PASSES + _TIMED_PASSES):
        model.zero_grad()
        devices.synchronize(device)
        started = time.perf_counter()
        model(**inputs).sample.float().square().mean().backward()
        devices.synchronize(device)
        seconds.append(time.perf_counter() - started)
    norm = torch.nn.utils.get_total_norm([p.grad.float() for p in model.parameters() if p.grad is not None])
    return median(seconds[_WARM_UP_PASSES:]), norm.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="Compile the blocks, as the flag of that name does.")
    parser.add_argument("--rehearse", action="store_true", help="Take a miniature model, on any machine.")
    options = parser.parse_args()
    device = devices.claim_device(0)
    devices.require_float8(device)
    devices.configure(device, dtype=torch.bfloat16, deterministic=False, allow_tf32=False)
    config, tokens = (_MINIATURE, (9, 5)) if options.rehearse else ({}, (4096, 512))
    model = _transformer(config, device)
    if options.compile:
        compile_blocks(model)
    plain_seconds, plain_norm = _measure(model, *tokens, device)
    layers = use_float8(model)
    torch.compiler.reset()
    seconds, norm = _measure(model, *tokens, device)
    print(
        f"{sum(p.numel() for p in model.parameters()):,} parameters and {sum(tokens):,} tokens: {plain_seconds:.3f} s "
        f"a pass in bf16, {seconds:.3f} s with {layers} layers in float8, **{plain_seconds / seconds:.2f}x** the "
        f"speed; gradient norm {norm / plain_norm:.3f}x; at most {devices.peak_memory_bytes(device) / GIB:.1f} GiB"
    )


if __name__ == "__main__":
    main()
