"""Whether inpainting and a Union ControlNet learn, on circles that training never saw."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from diffusers import (
    ControlNetUnionModel,
    StableDiffusionInpaintPipeline,
    StableDiffusionXLControlNetUnionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from PIL import Image, ImageDraw
from transformers import CLIPTextModelWithProjection

from shardtrain.demo.circles import SIZE, circles, write_dataset
from shardtrain.demo.miniature import trained_pipeline
from tests.slow.test_learning import PLAIN, load, pixels, show
from tests.support.runs import train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
HELD_OUT, SEEN = circles()[:128], circles()[128:]
# In the second mode, an outline lies so many pixels outside its disc. The picture alone cannot tell the two apart.
MARGIN = 3


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniature")
    trained_pipeline(SEEN).save_pretrained(folder / "model")
    write_dataset(folder / "data", SEEN)
    settings = {"train_batch_size": 16, "learning_rate": 2e-3, "lr_scheduler": "cosine", "lr_warmup_steps": 20}
    settings |= {"pretrained_model_name_or_path": folder / "model", "train_data_dir": folder / "data"}
    return PLAIN | settings | {"center_crop": True, "checkpointing_steps": 10**4}


def sample(pipeline, wanted, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 10, "guidance_scale": 1, "generator": torch.Generator().manual_seed(0)}
    return pipeline([circle.caption for circle in wanted], height=SIZE, width=SIZE, **options, **arguments).images


@torch.no_grad()
def without_spread(pipeline):
    """A published VAE's latents are all but certain. The miniature's noise would drown the masked picture."""
    log_variance = slice(pipeline.vae.config.latent_channels, None)
    pipeline.vae.quant_conv.weight[log_variance], pipeline.vae.quant_conv.bias[log_variance] = 0, -12
    return pipeline


def test_a_widened_model_learns_to_fill_holes(miniature, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    without_spread(load(miniature["pretrained_model_name_or_path"])).save_pretrained(base)
    settings = {"pretrained_model_name_or_path": base, "method": "full", "inpaint": True}
    train({**miniature, **settings, "max_train_steps": 2400, "output_dir": run}, 1, timeout=3000)

    # Each hole hides the right half of its disc.
    discs, masks = [circle.disc() for circle in HELD_OUT], [Image.new("L", (SIZE, SIZE)) for _ in HELD_OUT]
    for mask, circle in zip(masks, HELD_OUT, strict=True):
        ImageDraw.Draw(mask).rectangle((circle.x, 0, SIZE, SIZE), fill=255)
    # Given a plain model, the stock pipeline pastes what is known back in at every step.
    pipelines = StableDiffusionInpaintPipeline.from_pretrained(base), load(run)
    made = [sample(pipeline, HELD_OUT, image=discs, mask_image=masks) for pipeline in pipelines]
    show("inpainting", [*map(Image.composite, masks, discs, masks)], *made)

    def overlap_in_hole(pictures):
        found, wanted = ((pixels(each).amax(dim=-1) > 0.5) & (pixels(masks) > 0) for each in (pictures, discs))
        return ((found & wanted).sum(dim=(1, 2)) / (found | wanted).sum(dim=(1, 2))).mean().item()

    before, after = map(overlap_in_hole, made)
    print(f"overlap in the hole: {before:.2f} before, {after:.2f} after")
    assert after > before + 0.15


def miniature_sdxl(sd):
    """The miniature's VAE, with a new UNet that takes SDXL's inputs."""
    width = sd.text_encoder.config.hidden_size
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "cross_attention_dim": 2 * width}
    config = {key: value for key, value in sd.unet.config.items() if key[0] != "_"}
    torch.manual_seed(0)
    unet = UNet2DConditionModel(**config | added | {"projection_class_embeddings_input_dim": 6 * 8 + width})
    encoders = sd.text_encoder, CLIPTextModelWithProjection(deepcopy(sd.text_encoder.config))
    return StableDiffusionXLPipeline(sd.vae, *encoders, sd.tokenizer, sd.tokenizer, unet, sd.scheduler)


def test_a_union_follows_two_modes(miniature, tmp_path):
    new, base, data, union = (tmp_path / name for name in ("new", "base", "data", "union"))
    miniature_sdxl(load(miniature["pretrained_model_name_or_path"])).save_pretrained(new)
    from_scratch = {"pretrained_model_name_or_path": new, "method": "full", "learning_rate": 4e-3}
    train({**miniature, **from_scratch, "max_train_steps": 500, "output_dir": base}, 1, timeout=3000)

    write_dataset(data, SEEN)
    rows = [json.loads(line) for line in (data / "metadata.jsonl").read_text().splitlines()]
    for number, (row, circle) in enumerate(zip(rows, SEEN, strict=True)):
        row["control_mode"] = ("outline", "halo")[number % 2]
        circle._replace(radius=circle.radius + number % 2 * MARGIN).outline().save(data / row["conditioning_image"])
    (data / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"pretrained_model_name_or_path": base, "train_data_dir": data, "control_modes": ["outline", "halo"]}
    train({**miniature, **settings, "max_train_steps": 500, "output_dir": union}, 1, timeout=3000)

    drawn = [circle for circle in HELD_OUT if circle.radius >= 5 + MARGIN]
    meant = drawn, [circle._replace(radius=circle.radius - MARGIN) for circle in drawn]
    controlnet, outlines = ControlNetUnionModel.from_pretrained(union), [circle.outline() for circle in drawn]
    pipeline = StableDiffusionXLControlNetUnionPipeline.from_pretrained(base, controlnet=controlnet)
    made = [
        [sample(pipeline, [each], control_image=[each.outline()], control_mode=mode)[0] for each in drawn]
        for mode in (0, 1)
    ]
    # An untrained ControlNet adds zeros.
    untrained = sample(load(base), drawn)
    show("union", outlines, untrained, *made)
    for mode, wanted in enumerate(meant):
        before, right, other = (
            np.mean([circle.overlap(picture) for circle, picture in zip(wanted, pictures, strict=True)])
            for pictures in (untrained, made[mode], made[1 - mode])
        )
        print(f"mode {mode}, {len(drawn)} circles: {before:.2f} before, {right:.2f} after, {other:.2f} in the other")
        assert right > 2 * before
        assert right > other + 0.15
