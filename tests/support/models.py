"""Random-weight pipelines of the real classes, and data for them."""

import json
import string
from functools import cache

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from shardtrain.demo.miniature import clip_config, letter_tokenizer
from tests.support import language_models
from tests.support.vaes import shifted_vae, vae
from tests.support.video_models import wan
from tests.support.videos import write_video

WIDTH = 16


def unet(**options):
    return diffusers.UNet2DConditionModel(
        **{
            "sample_size": 8,
            "block_out_channels": (8, 16),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "layers_per_block": 1,
            "cross_attention_dim": WIDTH,
            "attention_head_dim": 2,
            "norm_num_groups": 4,
            **options,
        }
    )


def perturbed(model, scale=0.05):
    """A new ControlNet's zero convolutions would make most first gradients zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return model


def controlnet(denoiser=None):
    model = diffusers.ControlNetModel.from_unet(denoiser or unet(), conditioning_embedding_out_channels=(16, 32))
    return perturbed(model)


def clip(projection=False, suffix=""):
    tokenizer = letter_tokenizer(48)
    model_class = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return {f"text_encoder{suffix}": model_class(clip_config(tokenizer, WIDTH, 2)), f"tokenizer{suffix}": tokenizer}


def t5(suffix, width):
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(pieces),
        d_model=width,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return {f"text_encoder{suffix}": transformers.T5EncoderModel(config), f"tokenizer{suffix}": tokenizer}


def _scheduler(**options):
    return diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1, **options)


def sd(**scheduler):
    return diffusers.StableDiffusionPipeline(
        vae=vae(),
        unet=unet(),
        scheduler=_scheduler(**scheduler),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **clip(),
    )


def sdxl():
    denoiser = unet(
        cross_attention_dim=2 * WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(scaling_factor=0.5, latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[1.5, 0.5, 2.0, 1.0]),
        unet=denoiser,
        scheduler=_scheduler(),
        **clip(),
        **clip(projection=True, suffix="_2"),
    )


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=3 * WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=shifted_vae(),
        **clip(projection=True),
        **clip(projection=True, suffix="_2"),
        **t5("_3", 3 * WIDTH),
    )


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=shifted_vae(),
        **clip(),
        **t5("_2", WIDTH),
    )


def unconditional():
    denoiser = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return diffusers.DDPMPipeline(denoiser, diffusers.DDPMScheduler())


PIPELINES = {
    "sd": sd,
    "sd_v": lambda: sd(prediction_type="v_prediction"),
    "sdxl": sdxl,
    "sd3": sd3,
    "flux": flux,
    "flux_kontext": lambda: diffusers.FluxKontextPipeline(**flux().components),
    "flux2": language_models.flux2,
    "flux2_klein": language_models.flux2_klein,
    "qwen_image": language_models.qwen_image,
    "qwen_image_edit": language_models.qwen_image_edit,
    "qwen_image_edit_plus": language_models.qwen_image_edit_plus,
    "z_image": language_models.z_image,
    "wan": wan,
    "wan_i2v": lambda: wan(from_image=True),
    "wan_experts": lambda: wan(experts=True),
    "wan_i2v_experts": lambda: wan(from_image=True, experts=True),
    "wan_ti2v": lambda: wan(timed_tokens=True),
    "unconditional": unconditional,
}


def noise_image(seed, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def write_data(folder, count=7, sizes=((16, 16),)):
    """Seven samples by default, which no global batch in the tests divides."""
    for name in ("images", "edges"):
        (folder / name).mkdir(parents=True)
    rows = []
    for index in range(count):
        size = sizes[index % len(sizes)]
        noise_image(index, size).save(folder / f"images/{index}.png")
        noise_image(1000 + index, size).save(folder / f"edges/{index}.png")
        text = f"picture {string.ascii_lowercase[index % 26]}"
        rows.append({"file_name": f"images/{index}.png", "conditioning_image": f"edges/{index}.png", "text": text})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def _beside(data, name, rows):
    folder = data.with_name(f"{data.name}-{name}")
    folder.mkdir()
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(folder)))
    return folder


@cache
def editing_data(data, most):
    """Seven samples in two buckets: the first reference of some is wide, and those have up to `most` references."""

    def rows(folder):
        for index in range(7):
            sizes = [(16, 16)] if index % 2 else [(32, 16), (24, 24)][:most]
            for number, size in enumerate([(16, 16), *sizes]):
                noise_image(10 * index + number, size).save(folder / f"{index}-{number}.png")
            references = [f"{index}-{number + 1}.png" for number in range(len(sizes))]
            yield {"image": f"{index}-0.png", "reference_image": references, "text": "make it " + "x" * index}

    return _beside(data, f"edits-{most}", rows)


@cache
def video_data(data, images):
    """Clips of five frames, of nine, and of nine with several windows. With `images`, there is one of those too."""

    def rows(folder):
        for index, count in enumerate([5, 6, 9, 20, 27, 9]):
            write_video(folder / f"{index}.mkv", [np.asarray(noise_image(100 * index + n)) for n in range(count)])
            yield {"video": f"{index}.mkv", "text": "a clip " + "x" * index}
        if images:
            noise_image(0).save(folder / "still.png")
            yield {"video": "still.png", "text": "a still"}

    return _beside(data, f"videos-{images}", rows)
