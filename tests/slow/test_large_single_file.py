"""`gather --single_file` on Flux at its real width, which is the only one that `from_single_file` reads."""

import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.architectures import narrowed, write_pipeline
from benchmarks.processes import GIB, watch
from shardtrain.sharding.weights.blueprint import empty_model
from tests.support.tiny import TINY

pytestmark = pytest.mark.slow
FLUX, RANK = diffusers.FluxTransformer2DModel, 128


def drawn(*shape):
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)


@torch.no_grad()
def test_a_large_lora_is_merged_into_a_large_model_in_under_a_gibibyte(tmp_path):
    sizes = {"attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": [16, 56, 56], "num_layers": 3}
    base = write_pipeline(narrowed(TINY["flux"], transformer=sizes), tmp_path / "base", weights=False)
    expected = empty_model(FLUX, FLUX.load_config(base / "transformer"))
    weights, lora = base / "transformer/diffusion_pytorch_model.safetensors", tmp_path / "lora.safetensors"
    save_file({name: drawn(*tensor.shape) for name, tensor in expected.state_dict().items()}, weights)
    layers = {name: layer for name, layer in expected.named_modules() if isinstance(layer, torch.nn.Linear)}
    factors = {name: (drawn(RANK, each.in_features), drawn(each.out_features, RANK)) for name, each in layers.items()}
    save_file(
        {f"transformer.{n}.lora_{k}.weight": t for n in layers for k, t in zip("AB", factors[n], strict=True)}, lora
    )

    command = [sys.executable, "-m", "shardtrain", "gather", lora, "--single_file", "--base_model", base]
    watched = watch([*command, "--output_dir", tmp_path], tmp_path / "log.txt", interval=0.02, seconds=900)
    written, peak = (tmp_path / "model.safetensors").stat().st_size, watched.peak_bytes_a_process
    print(f"model {written / GIB:.2f} GiB, LoRA {lora.stat().st_size / 2**20:.0f} MiB, peak {peak / 2**20:.0f} MiB")
    assert peak < GIB < written / 2

    state = load_file(weights)
    for name, (down, up) in factors.items():
        state[f"{name}.weight"] = (state[f"{name}.weight"].float() + up.float() @ down.float()).bfloat16()
    expected.load_state_dict(state, assign=True)
    found = FLUX.from_single_file(
        tmp_path / "model.safetensors", config=str(base), subfolder="transformer", dtype=torch.bfloat16
    )
    for name, tensor in found.state_dict().items():
        # The two sums may round to neighbours in bf16.
        assert torch.allclose(tensor, state[name], atol=1e-6, rtol=2**-7), name
    inputs = {"hidden_states": drawn(1, 2, 16), "encoder_hidden_states": drawn(1, 1, 16)}
    inputs |= {"pooled_projections": drawn(1, 16), "timestep": drawn(1), "guidance": drawn(1)}
    inputs |= {"img_ids": torch.eye(3)[:2], "txt_ids": torch.zeros(1, 3)}
    first, second = (model(**inputs).sample.float() for model in (found, expected))
    assert (first - second).norm() < 0.02 * second.norm()
