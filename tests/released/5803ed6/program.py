"""This user's program calls every public name of the first release: program.py BASE OUT"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import UNet2DConditionModel
from diffusers.training_utils import EMAModel
from torch.distributed.fsdp import FSDPModule

import shardtrain

base, out = sys.argv[1], Path(sys.argv[2])
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)


def plain():
    return UNet2DConditionModel.from_pretrained(base, subfolder="unet")


def step(model, optimizer, rows):
    model(latents[rows], 3, text[rows]).sample.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


reference = plain()
step(reference, torch.optim.SGD(reference.parameters(), lr=0.1), slice(2))
mine = slice(accelerator.process_index, accelerator.process_index + 1)
for model in (
    shardtrain.shard(plain(), strategy="none"),
    shardtrain.shard(plain(), policy=shardtrain.size_policy(2000), strategy="grad_op"),
    shardtrain.shard(plain(), policy=shardtrain.class_policy("ResnetBlock2D"), strategy="hybrid", shard_group_size=1),
    shardtrain.load_sharded(UNet2DConditionModel, base, subfolder="unet", policy=shardtrain.block_policy(1)),
):
    assert isinstance(model, FSDPModule)
    step(model, torch.optim.SGD(model.parameters(), lr=0.1), mine)
    torch.testing.assert_close(shardtrain.full_state_dict(model), reference.state_dict())

shardtrain.save_pretrained(model, out / "saved", max_shard_size="100KB")
with shardtrain.summon_full_params(model) as whole:
    torch.testing.assert_close(whole.state_dict(), UNet2DConditionModel.from_pretrained(out / "saved").state_dict())

optimizer, ema = torch.optim.AdamW(model.parameters()), EMAModel(model.parameters())
shardtrain.register_state_hooks(accelerator, model, optimizer, ema, name="unet")
accelerator.save_state(out / "state")
step(model, optimizer, mine)
accelerator.load_state(out / "state")
torch.testing.assert_close(shardtrain.full_state_dict(model), reference.state_dict())

try:
    shardtrain.shard(model)
except shardtrain.ShardtrainError:
    USED = sorted(name for name in shardtrain.__all__ if f"shardtrain.{name}" in Path(__file__).read_text())
