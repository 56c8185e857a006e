"""`kid` with facebook/dinov2-small, on samples of google/ddpm-cifar10-32. Both are downloaded."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline
from PIL import Image, ImageFilter

from shardtrain.config.schema import TrainConfig
from shardtrain.metrics.features import Kid
from shardtrain.training.evaluation.cases import Case

COUNT, STEPS = 40, 10


def blurred(pictures, radius):
    return [picture.filter(ImageFilter.GaussianBlur(radius)) for picture in pictures]


def noised(pictures, deviation):
    pixels = np.array(pictures) + deviation * np.random.default_rng(0).normal(size=np.shape(pictures))
    return [*map(Image.fromarray, pixels.round().clip(0, 255).astype(np.uint8))]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@torch.no_grad()
def test_kid_is_near_zero_for_one_model_and_rises_with_blur_and_with_noise():
    pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipeline.set_progress_bar_config(disable=True)
    real, made = (
        pipeline(COUNT, torch.Generator().manual_seed(seed), num_inference_steps=STEPS).images for seed in (0, 1)
    )
    kid = Kid(TrainConfig())
    kid.check_files()
    kid.load(torch.device("cpu"))

    def features(pictures):
        return [kid.measure(picture, Case("", {}, picture.size)) for picture in pictures]

    references = features(real)
    clean, error = kid.summarize(features(made), references)
    print(f"\nclean: {clean:.2f} ± {error:.2f}")
    series = {}
    for damage, strengths in ((blurred, (0.5, 1, 2)), (noised, (8, 16, 32))):
        series[damage] = [kid.summarize(features(damage(made, strength)), references) for strength in strengths]
        print(
            damage.__name__,
            *(f"{by}: {v:.2f} ± {e:.2f}" for by, (v, e) in zip(strengths, series[damage], strict=True)),
            sep="   ",
        )
    assert abs(clean) < 3 * error
    for scores in series.values():
        assert all(lower < higher for lower, higher in pairwise([clean, *(value for value, _ in scores)]))
        assert scores[-1][0] > 3 * scores[-1][1]
