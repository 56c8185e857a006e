"""Trying each attention backend on this GPU, for its error against fp32 and for its speed."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.attention import restore_flash_attention_impl
from torch.nn.functional import scaled_dot_product_attention

from shardtrain.commands.doctor.finding import LEAST_GAIN, Finding, calls_per_second
from shardtrain.distributed.device import activate_flash3, avoid_cudnn_attention
from shardtrain.distributed.world import World
from shardtrain.sharding.attention_kernels import TOLERANCE, Attend, cudnn_attention, error_against_fp32
from shardtrain.utils.errors import ShardtrainError

# Samples, tokens, heads and the size of a head, at 1024 pixels.
_SHAPES = {"SDXL": (2, 4096, 10, 64), "Flux": (1, 4608, 24, 128)}


def check_attention(world: World) -> Finding:
    """Report each backend's largest error on any rank, and rank 0's speeds."""
    avoid_cudnn_attention()
    lines, details, gains = [], dict[str, Any](), {}
    for backend in ("flash", "cudnn", "flash3"):
        results = world.channel.gather(_measure(backend, world.device))
        if refusal := next((each["refusal"] for each in results if "refusal" in each), None):
            details[backend] = {"passed": False, "refusal": refusal}
            lines.append(f"{backend}: {refusal}")
            continue
        error, rates = torch.tensor([each["errors"] for each in results]).max().item(), results[0]["rates"]
        details[backend] = {"passed": error <= TOLERANCE, "error": error, "passes_per_second": rates}
        speeds = {name: rates[name] / details["flash"].get("passes_per_second", rates)[name] for name in rates}
        verdict = ", ".join(f"{speed:.2f}x on {name}'s shape" for name, speed in speeds.items())
        lines.append(f"{backend}: {error:.1e} from fp32; {verdict if error <= TOLERANCE else 'WRONG, do not use it'}")
        if error <= TOLERANCE and min(speeds.values()) >= LEAST_GAIN:
            gains[backend] = min(speeds.values())
    problem = "torch's default attention does not work on this GPU. Do not train in half precision here."
    best = max(gains, key=gains.__getitem__, default=None)
    flags = {f"--attention_backend {best}": f"attention at {gains[best]:.2f}x or more"} if best else {}
    return Finding("\n".join(lines), [] if details["flash"]["passed"] else [problem], details, flags)


def _measure(backend: str, device: torch.device) -> dict[str, Any]:
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    errors, rates = [], {}
    attend = cudnn_attention if backend == "cudnn" else scaled_dot_product_attention
    try:
        with ExitStack() as stack:
            if backend == "flash3":
                activate_flash3(device)
                stack.callback(restore_flash_attention_impl)
            for name, shape in _SHAPES.items():
                # The tokens lie before the heads in memory, as they do in the models.
                inputs = [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for _ in range(3)]
                errors.append(error_against_fp32(attend, inputs, {}))
                rates[name] = _passes_per_second(attend, [tensor.requires_grad_() for tensor in inputs])
    except (ShardtrainError, RuntimeError) as error:
        return {"refusal": str(error).strip().partition("\n")[0]}
    return {"errors": errors, "rates": rates}


def _passes_per_second(attend: Attend, inputs: list[torch.Tensor]) -> float:
    incoming = torch.randn_like(inputs[0])
    return calls_per_second(lambda: torch.autograd.grad(attend(*inputs), inputs, incoming), 4, incoming.device)
