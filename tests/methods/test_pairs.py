"""What must hold for every family with every method."""

import re
import shutil
import textwrap
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from shardtrain.cli import main
from shardtrain.data.media.video import read_frames, write_mp4
from shardtrain.families import wan
from shardtrain.utils.seeds import derive_seed
from tests.support.controls import CONTROLS, stock_pictures
from tests.support.pairs import (
    EDITING,
    VIDEO,
    WORD,
    from_first_frame,
    model_of,
    pair_settings,
    side_of,
    text_settings,
    validation_settings,
)
from tests.support.runs import COMMON, assert_identical, assert_same_training, column, stored, stored_group, train
from tests.support.tiers import tiered_pairs

STOCK_ARGUMENTS = {
    "flux": {"guidance_scale": 3.5},
    **{name: {"guidance_scale": 30} for name in ("flux_fill", "flux_inpaint", "flux_canny", "flux_concat")},
    **{name: {"strength": 1.0} for name in ("sdxl_inpainting", "sdxl_inpaint")},
    "flux_union": {"guidance_scale": 3.5},
    "qwen_image_inpaint": {"negative_prompt": " "},
    "sana": {"use_resolution_binning": False},
    "flux_kontext": {"max_area": 16 * 16, "_auto_resize": False},
    **{name: {"negative_prompt": " "} for name in ("qwen_image", "qwen_image_edit", "qwen_image_edit_plus")},
    **{name: {"num_frames": 9} for name in VIDEO},
}
ON_TWO_RANKS = ("sd", "sdxl", "sd3", "flux", "unconditional")
QUICK = ("sd-textual_inversion", "sdxl-lora", "flux-controlnet", "wan-full")
FULL = ("sd-controlnet", "sd-full", "sdxl-controlnet", "sdxl-textual_inversion", "sd3-controlnet", "sd3-lora")
FULL += ("flux_kontext-full", "qwen_image-controlnet", "z_image-controlnet", "flux2_edit-lora", "wan_i2v_low-lora")
FULL += ("unconditional-full", "sd_inpaint-lora", "sdxl_inpainting-full", "flux_fill-lora", "flux_concat-lora")
FULL += ("sdxl_concat-full", "sdxl_union-controlnet", "sd3_inpaint-controlnet", "wan_vace-lora", "sdxl-ip_adapter")
FULL += ("sana-lora",)


@pytest.fixture(scope="module", params=tiered_pairs(quick=QUICK, also=FULL))
def pair(request, base, data, tmp_path_factory):
    """An unbroken run on two ranks, or three, with an EMA, checkpointed activations and validation."""
    family, method = request.param
    run = tmp_path_factory.mktemp("pair")
    settings = {**pair_settings(family, method, base, data), "use_ema": True, "checkpointing_steps": 1}
    validation, ranks = validation_settings(family, method, data), 2 if family in ON_TWO_RANKS else 3
    output = train({**settings, **validation, "output_dir": run, "gradient_checkpointing": True}, ranks)
    return SimpleNamespace(
        family=family, method=method, run=run, settings=settings, validation=validation, output=output, ranks=ranks
    )


def pixels(path):
    """Read a validation sample, given its path without the extension."""
    if (video := path.with_suffix(".mp4")).exists():
        return np.stack([np.asarray(frame, dtype=int) for frame in read_frames(video.read_bytes(), 0, 9, 16)])
    return np.asarray(Image.open(path.with_suffix(".png")), dtype=int)


def alike(first, second):
    """Videos have been through H.264, which may spread a change of one level in one pixel over a block."""
    return np.abs(first - second).max() <= 1 or (first.ndim == 4 and np.abs(first - second).mean() < 0.2)


def test_one_rank_equals_several(pair, tmp_path):
    """Also with nothing sharded, nothing recomputed, and precomputed encodings wherever they can be used."""
    alone = {
        "train_batch_size": 2 * pair.ranks,
        "sharding_strategy": "none",
        "shard_frozen": "off",
        "num_validation_images": 0,
    }
    precompute = "off" if pair.family == "unconditional" else "on"
    train(
        {
            **pair.settings,
            **alone,
            "precompute": precompute,
            "precompute_dir": tmp_path / "store",
            "output_dir": tmp_path,
        },
        ranks=1,
    )
    assert column(tmp_path, "loss") == pytest.approx(column(pair.run, "loss"), rel=1e-4)
    assert_same_training(
        stored_group(tmp_path / "checkpoint-3"),
        stored_group(pair.run / "checkpoint-3"),
        stored_group(pair.run / "checkpoint-1"),
    )


def test_resuming_is_bit_identical_and_sharded_validation_makes_the_same_images(pair, tmp_path):
    shutil.copytree(pair.run / "checkpoint-1", tmp_path / "checkpoint-1")
    resumed = {"resume_from_checkpoint": "latest", "recompute": "selective", "validation_mode": "sharded"}
    train({**pair.settings, **pair.validation, **resumed, "output_dir": tmp_path}, pair.ranks)
    assert_identical(stored(tmp_path / "checkpoint-3"), stored(pair.run / "checkpoint-3"))
    for step in (2, 3):
        image = f"validation/step-{step}/prompt-0-image-0"
        assert alike(pixels(tmp_path / image), pixels(pair.run / image))


def test_the_printed_snippet_loads_the_trained_model_in_stock_diffusers(pair, base, tmp_path):
    # A run of one more step validates, at step 3, the live model that the finished run exported.
    shutil.copytree(pair.run / "checkpoint-2", tmp_path / "checkpoint-2")
    longer = {"resume_from_checkpoint": "latest", "max_train_steps": 4, "validation_steps": 3}
    train({**pair.settings, **pair.validation, **longer, "output_dir": tmp_path}, ranks=1)
    live = pixels(tmp_path / "validation/step-3/prompt-0-image-0")

    namespace = {}
    exec(textwrap.dedent(re.search(r"loads with:\n\n((    .*\n)+)", pair.output)[1]), namespace)
    assert np.shape(namespace["frames" if pair.family in VIDEO else "image"]) == live.shape
    assert live.shape[-3:] == (side_of(pair.family), side_of(pair.family), 3)
    assert alike(_generate(namespace["pipeline"], pair), live)

    loader = type(namespace["pipeline"]) if pair.family in VIDEO else diffusers.DiffusionPipeline
    untrained = loader.from_pretrained(base(model_of(pair.family)))
    if is_widened(pair):
        # Only what it has learned can make it heed its picture.
        other = {
            name: ImageOps.invert(picture) for name, picture in stock_pictures(pair.family, pair.validation).items()
        }
        assert (_generate(namespace["pipeline"], pair, **other) != _generate(namespace["pipeline"], pair)).any()
    elif pair.method == "controlnet":
        assert np.abs(_generate(namespace["pipeline"], pair, controlnet_conditioning_scale=0.0) - live).max() > 1
    else:
        assert not alike(_generate(untrained, pair), live)


def is_widened(pair):
    return pair.method != "controlnet" and pair.family.endswith(("_inpaint", "_concat")) and pair.family not in VIDEO


def is_merged(pair):
    return pair.method == "lora" and is_widened(pair) and pair.family.startswith("sd")


def _generate(pipeline, pair, **arguments):
    if pair.family != "unconditional":
        prompt = pair.validation["validation_prompt"]
        # The base model lacks the new word, so it gets what the word started as.
        known = pair.method != "textual_inversion" or WORD in pipeline.tokenizer.get_vocab()
        side = side_of(pair.family)
        arguments |= {"prompt": prompt if known else prompt.replace(WORD, "a a"), "width": side, "height": side}
    if pair.family in EDITING or from_first_frame(pair.family):
        arguments["image"] = Image.open(pair.validation["validation_image"]).resize(
            (side, side), Image.Resampling.BILINEAR
        )
    if pair.family in VIDEO:
        arguments["negative_prompt"] = wan._NEGATIVE_PROMPT
    arguments = text_settings(pair.family) | STOCK_ARGUMENTS.get(pair.family, {}) | arguments
    if pair.method == "ip_adapter" and pipeline.image_encoder:
        arguments["ip_adapter_image"] = Image.open(pair.validation["validation_image"])
    if pair.method == "controlnet":
        arguments.setdefault("controlnet_conditioning_scale", 1.0)
    if pair.family in CONTROLS:
        arguments = stock_pictures(pair.family, pair.validation) | arguments
    elif pair.method == "controlnet":
        name = "image" if pair.family in ("sd", "sdxl") else "control_image"
        arguments[name] = Image.open(pair.validation["validation_image"])
    seed = derive_seed(COMMON["seed"], "validation", 0, 0)
    torch.manual_seed(seed)
    pipeline.set_progress_bar_config(disable=True)
    made = pipeline(**arguments, num_inference_steps=2, generator=torch.Generator().manual_seed(seed))
    if pair.family not in VIDEO:
        return np.asarray(made.images[0], dtype=int)
    path = pair.run.with_name(f"{pair.run.name}-stock.mp4")
    write_mp4((made.frames[0] * 255).round().astype(np.uint8), 16, path)
    return pixels(path)


def test_gather_writes_what_the_run_left(pair, tmp_path):
    main(["gather", str(pair.run), "--output_dir", str(tmp_path), "--weights", "ema"])
    gathered = sorted(tmp_path.rglob("*.safetensors"))
    assert gathered
    for path in gathered:
        if is_merged(pair):
            assert_identical(load_file(path), load_file(pair.run / path.relative_to(tmp_path)))
            continue
        folder = path.parent.name.removesuffix("ema").rstrip("_") if pair.method == "full" else ""
        assert_identical(load_file(path), load_file(pair.run / folder / path.name))


def test_gather_assembles_a_pipeline_that_loads(pair, base, tmp_path, capsys):
    main(["gather", str(pair.run), "--output_dir", str(tmp_path), "--pipeline"])
    assert ("is the base model" in capsys.readouterr().err) == (
        pair.method in ("lora", "textual_inversion", "ip_adapter") and not is_merged(pair)
    )
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert ("ControlNet" in type(pipeline).__name__) == (pair.method == "controlnet")
    if pair.family != "unconditional":
        weights = "vae/diffusion_pytorch_model.safetensors"
        assert (tmp_path / weights).read_bytes() == (base(model_of(pair.family)) / weights).read_bytes()
