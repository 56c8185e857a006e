"""Tiny models on their own, and data for them."""

import json
import string
from functools import cache

import diffusers
import numpy as np
import torch
from PIL import Image

from benchmarks.architectures import config_of, narrowed, new_part, write_pipeline
from tests.support.tiny import TINY, WIDTH, enliven  # noqa: F401
from tests.support.videos import write_video


def write(family, folder, **sizes):
    """Write a tiny pipeline, with other sizes for the named parts."""
    return write_pipeline(narrowed(TINY[family], **sizes), folder, weights=True, adjust=enliven)


def part(family, name, **sizes):
    return new_part(narrowed(TINY[family], **{name: sizes}), name)


def unet(**options):
    return diffusers.UNet2DConditionModel.from_config(config_of(TINY["sd"], "unet") | options)


def vae():
    return part("sd", "vae")


def perturbed(model, scale=0.05):
    """A new ControlNet's zero convolutions would make most first gradients zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return model


def controlnet(denoiser=None):
    model = diffusers.ControlNetModel.from_unet(denoiser or unet(), conditioning_embedding_out_channels=(16, 32))
    return perturbed(model)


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
def larger_data(data, side):
    """The usual samples, at another size."""
    return write_data(data.with_name(f"{data.name}-{side}"), sizes=((side, side),))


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
