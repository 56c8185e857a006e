"""The smallest stock model that takes an adapter, and the steps of a loop around it."""

import diffusers
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

import shardtrain

WAN = diffusers.WanTransformer3DModel


def wan(seed=0):
    torch.manual_seed(seed)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 9, "rope_max_seq_len": 4}
    return WAN(num_layers=1, num_attention_heads=1, attention_head_dim=12, **sizes)


def lora(**options):
    return LoraConfig(**{"r": 3, "lora_alpha": 6, "target_modules": ["to_q", "to_v"], **options})


def output(model, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    video, text = torch.randn(1, 4, 1, 4, 4, generator=generator), torch.randn(1, 3, 8, generator=generator)
    return model(video.to(dtype), torch.tensor([5]), text.to(dtype)).sample


def backward(model, seed=0, dtype=torch.float32):
    """Each rank has its own input."""
    output(model, 2 * seed + dist.get_rank(), dtype).float().square().mean().backward()


def update(model, optimizer, seed=0):
    backward(model, seed)
    optimizer.step()
    optimizer.zero_grad()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def refusal(text):
    return pytest.raises(shardtrain.ShardtrainError, match=text)
