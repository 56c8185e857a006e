"""The lines that differ between CUDA and the CPU."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn.attention import activate_flash_attention_impl

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import format_bytes
from shardtrain.utils.torch_internals import empty_pinned_cache, is_tracing, tree_map_only

DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Uncapturable(RuntimeError):
    """The reason why a pass cannot be replayed as a CUDA graph."""


def claim_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if torch.version.cuda and any(Path("/dev").glob("nvidia[0-9]*")) and not is_hidden:
            raise ShardtrainError(
                f"this node has a GPU, but torch cannot use it. Does the driver support CUDA {torch.version.cuda}? "
                'To train on the CPU, set CUDA_VISIBLE_DEVICES="".'
            )
        return torch.device("cpu")
    if torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        local_rank = 0  # srun has shown this task only the GPU that is its own.
    if local_rank >= torch.cuda.device_count():
        raise ShardtrainError(
            f"process {local_rank} of this node has no GPU: only {torch.cuda.device_count()} are visible. "
            "Lower --nproc_per_node."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def device_of(backend: str) -> torch.device:
    """Return the device that goes with a process group that the caller made."""
    if backend in ("gloo", "fake") or not torch.cuda.is_available():
        return torch.device("cpu")
    if not torch.cuda.is_initialized() and "LOCAL_RANK" in os.environ:
        # The caller has chosen no device, and asking for the current one would put every rank on the first.
        return claim_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def avoid_cudnn_attention() -> None:
    """Leave attention to torch's other kernels, in this whole process.

    cuDNN's, the default on an H100, gives wrong gradients once it has seen one shape with two layouts of the incoming
    gradient. Flux's two kinds of block do that, and the values are not always NaN. docs/limits.md has the evidence.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def configure(device: torch.device, *, dtype: torch.dtype, deterministic: bool, allow_tf32: bool) -> None:
    if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise ShardtrainError(f"{torch.cuda.get_device_name()} has no bf16: pass --mixed_precision fp16")
    avoid_cudnn_attention()
    if deterministic:
        # cuBLAS reads this when it starts, and is not repeatable without it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if allow_tf32:
        torch.set_float32_matmul_precision("high")


def activate_flash3(device: torch.device) -> None:
    """Put FlashAttention-3 behind torch's flash kernel, in this whole process."""
    if torch.cuda.get_device_properties(device).major != 9:
        raise ShardtrainError(
            f"--attention_backend flash3 needs a Hopper GPU, which {torch.cuda.get_device_name()} is not"
        )
    try:
        activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError) as error:
        raise ShardtrainError(f"--attention_backend flash3 needs FlashAttention-3 installed: {error}") from error


def has_float8(device: torch.device) -> bool:
    """Say whether the device has float8 matrix products. torch emulates them on the CPU."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return properties is None or (properties.major, properties.minor) >= (8, 9)


def require_float8(device: torch.device) -> None:
    if not has_float8(device):
        raise ShardtrainError(
            f"--fp8_training needs compute capability 8.9 (Ada, Hopper or later), and {torch.cuda.get_device_name()} "
            "has less. To save memory on it, see --quantize_frozen."
        )


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU"
    return f"{torch.cuda.get_device_name(device)}, {format_bytes(memory_bytes(device, 1))}"


def driver_versions(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {}
    return {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def half_precision_tflops(device: torch.device) -> float | None:
    """Return the device's peak for dense bf16 and fp16, from NVIDIA's data sheets."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    peaks = {"H100 PCIe": 756.0, "H100 NVL": 835.0, "H200 NVL": 835.0, "H100": 989.0, "H200": 989.0, "A100": 312.0}
    return next((peak for model, peak in peaks.items() if model in name), None)


def uses_pinned_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for the work queued there."""
    if tensor.is_cpu and uses_pinned_memory(device):
        if torch.cuda.is_current_stream_capturing():
            raise Uncapturable("the loss sends a tensor from the host, whose values a graph would freeze")
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def send_all(tree: Any, device: torch.device) -> Any:
    """Send every tensor in nested lists, tuples and dicts."""
    return tree_map_only(torch.Tensor, lambda tensor: send(tensor, device), tree)


def constant(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """Return values that stay on the device, so that no pass has to send them."""
    return send(torch.tensor(values), device) if is_tracing() else _cached_constant(tuple(values), device)


@cache
def _cached_constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return send(torch.tensor(values), device)


def receive(tensor: torch.Tensor) -> list[float]:
    """Wait for the device, and return the tensor's values."""
    return tensor.tolist()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def mark_queue(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the work queued on the device so far. Any thread may call it."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


@contextmanager
def beside_queue(mark: Any = None) -> Iterator[None]:
    """Queue a block's work on a second CUDA stream, to start at the event `mark`, or else after all queued so far."""
    stream = _side_stream()
    stream.wait_event(mark or torch.cuda.current_stream().record_event())
    with torch.cuda.stream(stream):
        yield


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def mark_time(device: torch.device, spare: Any = None) -> Any:
    """Note when the device comes to this point of its work, which may be long after the host has. This never waits.

    `spare` is an earlier result that is no longer needed, whose event is then used again.
    """
    if device.type != "cuda":
        return time.perf_counter()
    event = spare or torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(first: Any, second: Any) -> float:
    """Return the time between two results of `mark_time`. The device must have passed both."""
    return second - first if isinstance(first, float) else first.elapsed_time(second) / 1000


def use_in_this_thread(device: torch.device) -> None:
    """Select the device in a new thread. It starts on GPU 0, where every rank would then create a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def release_cached_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def release_pinned_memory(device: torch.device) -> None:
    if uses_pinned_memory(device):
        empty_pinned_cache()


def seed_global_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for a block, and put their state back after it."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_global_generators(seed, device)
        yield


def memory_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Return the memory that one rank can call its own."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks_on_node


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
