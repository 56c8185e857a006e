"""What the controls cost: python -m benchmarks.control updates|script"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import GIB, spread, torchrun, watch, work_folder
from shardtrain.commands.libraries import quiet_libraries

quiet_libraries()

import torch  # noqa: E402
from diffusers import AutoencoderKL, ControlNetUnionModel, FluxTransformer2DModel, UNet2DConditionModel  # noqa: E402
from torch.nn.functional import mse_loss  # noqa: E402

from benchmarks.architectures import ARCHITECTURES, clip_sizes, narrowed, write_pipeline  # noqa: E402
from benchmarks.host_bound import median_with_interval  # noqa: E402
from shardtrain.demo.circles import circles, write_dataset  # noqa: E402
from shardtrain.distributed.world import leave  # noqa: E402
from shardtrain.training.hooks import add_update_hook  # noqa: E402
from shardtrain.training.run import train  # noqa: E402

_RESOLUTION, _WARM_UP_STEPS, _FLUX_TOKENS = 64, 3, 16
_SIDE = _RESOLUTION // 8


def _flux(heads: int, head_width: int, vae_width: int) -> Any:
    """Narrow FLUX.1-dev, and keep all of its layers. T5 and CLIP are narrowed by about the transformer's factor."""
    width, axis = heads * head_width, head_width // 8
    text, pooled = width * 4 // 3 // 8 * 8, max(8, width // 4)
    return narrowed(
        ARCHITECTURES["flux"],
        transformer={"num_attention_heads": heads, "attention_head_dim": head_width}
        | {
            "axes_dims_rope": [2 * axis, 2 * axis, 4 * axis],
            "joint_attention_dim": text,
            "pooled_projection_dim": pooled,
        },
        vae={"block_out_channels": [vae_width * times for times in (1, 2, 4, 4)], "norm_num_groups": 4},
        text_encoder=clip_sizes(pooled, 12, 2),
        text_encoder_2={"d_model": text, "d_ff": text * 5 // 2, "num_heads": max(1, text // 64)},
    )


_MODELS = {name: ARCHITECTURES[f"narrow-{name}"] for name in ("sd15", "sdxl")} | {"flux": _flux(2, 8, 4)}
_FILES = {"inpaint": True, "inpaint_mask_column": "conditioning_image"}
# Each kind's model, its settings, and the channels that it adds to a latent position.
_KINDS: dict[str, tuple[str, dict[str, Any], int]] = {
    "SD inpainting, mask files": ("sd15", _FILES, 5),
    "SD inpainting, drawn holes": ("sd15", {"inpaint": True}, 5),
    "InstructPix2Pix": ("sd15", {"concat_conditioning": True, "conditioning_dropout_prob": 0.05}, 4),
    "Flux Fill": ("flux", _FILES | {"max_sequence_length": _FLUX_TOKENS}, 80),
    "Flux Control": ("flux", {"concat_conditioning": True, "max_sequence_length": _FLUX_TOKENS}, 16),
    "SDXL Union": ("sdxl", {"method": "controlnet", "control_modes": ("a", "b"), "control_mode": "b"}, 0),
}


def _flux_model(base: Path, added: int) -> tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    config = FluxTransformer2DModel.load_config(base / "transformer")
    model = FluxTransformer2DModel.from_config(config | {"in_channels": 4 * (16 + added), "out_channels": 64})
    given = {"encoder_hidden_states": torch.randn(1, _FLUX_TOKENS, config["joint_attention_dim"])}
    given |= {"pooled_projections": torch.randn(1, config["pooled_projection_dim"]), "guidance": torch.ones(1)}
    given |= {"img_ids": torch.zeros(_SIDE**2 // 4, 3), "txt_ids": torch.zeros(_FLUX_TOKENS, 3)}

    def predict(latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        tokens = torch.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
        output = model(tokens, timestep=timestep / 1000, **given).sample
        return torch.pixel_shuffle(output.transpose(1, 2).unflatten(2, (_SIDE // 2, -1)), 2)

    return model, predict


def _unet_model(base: Path, added: int) -> tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    config = UNet2DConditionModel.load_config(base / "unet")
    unet = UNet2DConditionModel.from_config(config | {"in_channels": 4 + added})
    given: dict[str, Any] = {"encoder_hidden_states": torch.randn(1, 77, config["cross_attention_dim"])}
    if added:
        return unet, lambda latents, timestep: unet(latents, timestep, **given).sample
    width, pixels = config["block_out_channels"][0], [torch.rand(1, 3, _RESOLUTION, _RESOLUTION)]
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_control_type": 2}
    usual = ControlNetUnionModel.from_unet(unet.requires_grad_(False), load_weights_from_unet=False).config
    union = ControlNetUnionModel(**{key: value for key, value in usual.items() if key[0] != "_"} | sizes)
    given["added_cond_kwargs"] = {"text_embeds": torch.randn(1, 8), "time_ids": torch.ones(1, 6)}
    mode = {"controlnet_cond": pixels, "control_type": torch.eye(2)[1:], "control_type_idx": [1], "return_dict": False}

    def predict(latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        down, middle = union(latents, timestep, **given, **mode)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return unet(latents, timestep, **given, **residuals).sample

    return union, predict


def _bare_update(kind: str, base: Path) -> Callable[[], float]:
    """Return an update with given encodings, fused AdamW and clipping. Only a drawn hole's picture is encoded."""
    name, _, added = _KINDS[kind]
    model, predict = (_flux_model if name == "flux" else _unet_model)(base, added)
    parameters, vae = [*model.parameters()], AutoencoderKL.from_pretrained(base / "vae").requires_grad_(False)
    optimizer, pixels = torch.optim.AdamW(parameters, 1e-5, fused=True), torch.rand(1, 3, _RESOLUTION, _RESOLUTION)
    clean, condition = (torch.randn(1, count, _SIDE, _SIDE) for count in (vae.config.latent_channels, added))

    def update() -> float:
        if "drawn" in kind:
            condition[:, 1:] = vae.encode(pixels).latent_dist.sample()
        noise, timestep = torch.randn_like(clean), torch.randint(1000, (1,))
        loss = mse_loss(predict(torch.cat([clean.lerp(noise, timestep / 1000), condition], dim=1), timestep), noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return update


def _time_updates(kind: str, steps: int) -> None:
    """Have a real run and the bare loop take turns, update by update, so that both meet the same noise."""
    (name, own, _), folder, marks = _KINDS[kind], work_folder(), []
    base = write_pipeline(_MODELS[name], folder / f"narrow-{name}", weights=True)
    bare = _bare_update(kind, base)

    @contextmanager
    def take_turns(state: object) -> Iterator[None]:
        started = time.perf_counter()
        bare()
        marks.append((started, time.perf_counter()))
        yield

    shutil.rmtree(folder / "run", ignore_errors=True)
    settings = {"pretrained_model_name_or_path": str(base), "train_data_dir": str(_data()), "method": "full", "seed": 0}
    settings |= {"output_dir": str(folder / "run"), "resolution": _RESOLUTION, "train_batch_size": 1}
    remove_hook = add_update_hook(take_turns)
    train(settings | {"max_train_steps": _WARM_UP_STEPS + steps + 1, "precompute": "on"} | own)
    remove_hook()
    pairs = [(later - ended, ended - started) for (started, ended), (later, _) in pairwise(marks)][_WARM_UP_STEPS:]
    low, middle, high = median_with_interval([ours / theirs for ours, theirs in pairs])
    ours, theirs = (1000 * median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"| {kind} | {ours:.0f} | {theirs:.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def _data() -> Path:
    """Write four samples, also as the JSON Lines of whole paths that diffusers' script reads."""
    write_dataset(folder := work_folder() / "control-data", chosen := circles()[:4])
    rows = (
        {
            "image": f"{folder}/images/{at}.png",
            "conditioning_image": f"{folder}/outlines/{at}.png",
            "text": each.caption,
        }
        for at, each in enumerate(chosen)
    )
    (work_folder() / "control.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def _time_jobs(script: Path, steps: int, rounds: int) -> None:
    """Time whole Flux Control jobs on two ranks, from cold caches, in turn with diffusers' script."""
    folder = _data().parent
    base = write_pipeline(_flux(2, 128, 12), folder / "flux-twelfth", weights=True)
    flags = [f"--pretrained_model_name_or_path={base}", f"--jsonl_for_train={folder / 'control.jsonl'}"]
    flags += [f"--output_dir={folder / 'run'}", "--resolution=256", "--train_batch_size=1", "--seed=0"]
    commands = {
        "script": ["-m", "benchmarks.observed", str(script.absolute())],
        "shardtrain": ["-m", "shardtrain", "train", "--method=full", "--concat_conditioning"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            for stale in ("run", "cache"):
                shutil.rmtree(folder / stale, ignore_errors=True)
            whole = [*torchrun(2), *command, *flags, f"--max_train_steps={steps}"]
            watched = watch(whole, folder / "log.txt", lambda seconds: False)
            seconds[name].append(watched.seconds)
            print(f"{name}: {watched.seconds:.0f} s, {watched.peak_bytes_a_process / GIB:.2f} GiB a rank", flush=True)
    print("Speed:", spread([theirs / ours for theirs, ours in zip(*seconds.values(), strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("updates", "script"), nargs="?", default="updates")
    parser.add_argument("--steps", type=int, help="By default 50 for updates, and 10 for a job.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock_script", type=Path, help="diffusers' train_control_flux.py.")
    options = parser.parse_args()
    if options.part == "script":
        _time_jobs(options.stock_script or sys.exit("script needs --stock_script"), options.steps or 10, options.rounds)
        return
    print("| Kind | Ours, ms | Bare, ms | Ratio |\n|---|--:|--:|--:|")
    for kind in _KINDS:
        _time_updates(kind, options.steps or 50)
    leave()


if __name__ == "__main__":
    main()
