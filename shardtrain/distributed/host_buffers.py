"""Host memory that a device can copy into while the host carries on."""

from collections.abc import Mapping

import torch

from shardtrain.distributed.device import use_in_this_thread, uses_pinned_memory

# torch rounds each pinned allocation up to a power of two, so tensors are packed into blocks of such sizes.
_BLOCK_BYTES = 256 << 20
_ALIGNMENT = 64


def host_buffers(like: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Allocate a host tensor for each of `like`, with its pages in place. Any thread may call this."""
    use_in_this_thread(device)
    pinned, buffers = uses_pinned_memory(device), {}
    for size, starts in _pack_into_blocks(like):
        # Pinning touches every page, and so does filling. Otherwise the first copy would pay for the page faults.
        block = (torch.empty if pinned else torch.zeros)(size, dtype=torch.uint8, pin_memory=pinned)
        for name, start in starts.items():
            tensor = like[name]
            buffers[name] = block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
    return {name: buffers[name] for name in like}


def _pack_into_blocks(tensors: Mapping[str, torch.Tensor]) -> list[tuple[int, dict[str, int]]]:
    """Pack the tensors, largest first. Return each block's size, and where its tensors start."""
    sizes = {name: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for name, tensor in tensors.items()}
    capacities: list[int] = []
    filled: list[int] = []
    starts: list[dict[str, int]] = []
    left = sum(sizes.values())
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        index = next((i for i, capacity in enumerate(capacities) if filled[i] + size <= capacity), len(capacities))
        if index == len(capacities):
            # The largest power of two that the remaining tensors can fill, if this one fits in it.
            fillable = min(_BLOCK_BYTES, 1 << left.bit_length() >> 1)
            capacities.append(max(fillable, 1 << (size - 1).bit_length()))
            filled.append(0)
            starts.append({})
        starts[index][name] = filled[index]
        filled[index] += size
        left -= size
    return list(zip(filled, starts, strict=True))
