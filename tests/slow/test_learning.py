"""Whether DMD2, DPO and NFT learn, on seeds that training never saw. Pictures go to build/learning/."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DiffusionPipeline
from diffusers.utils import make_image_grid
from PIL import Image

from shardtrain.cli import main
from shardtrain.demo.circles import COLOURS, Circle, circles
from shardtrain.demo.miniature import trained_pipeline
from tests.support.runs import metrics, train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
PICTURES = Path(__file__).parents[2] / "build/learning"
PLAIN = {"sharding_strategy": "none", "shard_frozen": "off", "adam_epsilon": 1e-8, "precompute": "auto"}
PLAIN |= {"resolution": 32, "num_validation_images": 0}


class Unnamed(Circle):
    """A circle whose caption does not give its colour away, so that the colours are modes of one distribution."""

    caption = "circle"


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniature")
    trained_pipeline([Unnamed(*circle) for circle in circles()]).save_pretrained(folder / "model")
    (folder / "prompts.txt").write_text("circle\n" * 64)
    return {**PLAIN, "pretrained_model_name_or_path": folder / "model", "prompt_file": folder / "prompts.txt"}


def load(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def circles_of(pipeline, steps, count, seed):
    options = {"num_images_per_prompt": count, "guidance_scale": 0, "generator": torch.Generator().manual_seed(seed)}
    return pipeline("circle", num_inference_steps=steps, **options).images


def show(name, *rows):
    PICTURES.mkdir(parents=True, exist_ok=True)
    grid = make_image_grid([picture for row in rows for picture in row[:12]], len(rows), 12)
    grid.resize((2 * grid.width, 2 * grid.height), Image.Resampling.NEAREST).save(PICTURES / f"{name}.png")


def pixels(pictures):
    return torch.from_numpy(np.stack(pictures)).float() / 255


def distance(pictures, others):
    """The Wasserstein distance between the two sets' pixel values, which blur and faded colours both raise."""
    first, second = (pixels(each).flatten(0, 2).sort(dim=0).values for each in (pictures, others))
    return (first - second).square().mean().sqrt().item()


def shares_of_colours(pictures):
    values = pixels(pictures).flatten(1, 2)
    brightest = values.gather(1, values.sum(dim=2).topk(40).indices[..., None].expand(-1, -1, 3)).mean(dim=1)
    nearest = torch.cdist(brightest, torch.tensor([*COLOURS.values()]) / 255).argmin(dim=1)
    return (nearest.bincount(minlength=len(COLOURS)) / len(pictures)).tolist()


@pytest.mark.parametrize(("method", "rate"), [("full", 5e-5), ("lora", 5e-4)])
def test_dmd2_brings_four_steps_close_to_fifty_and_keeps_every_mode(miniature, tmp_path, method, rate):
    settings = {**miniature, "method": method, "algorithm": "dmd2", "teacher_guidance_scale": 1, "output_dir": tmp_path}
    settings |= {"train_batch_size": 8, "max_train_steps": 150, "learning_rate": rate, "critic_learning_rate": 4 * rate}
    train(
        settings | ({"rank": 8, "lora_layers": ["all-linear", "conv1", "conv2"]} if method == "lora" else {}),
        1,
        timeout=3000,
    )
    main(
        [
            "gather",
            str(tmp_path),
            "--pipeline",
            *["--merge"] * (method == "lora"),
            "--output_dir",
            str(tmp_path / "student"),
        ]
    )
    teacher = load(miniature["pretrained_model_name_or_path"])
    wanted, again = (circles_of(teacher, 50, 256, seed) for seed in (1, 2))
    before, after = circles_of(teacher, 4, 256, 3), circles_of(load(tmp_path / "student"), 4, 256, 3)
    show(f"dmd2-{method}", wanted, before, after)
    floor, far, near = (distance(wanted, each) for each in (again, before, after))
    shares, wanted_shares = shares_of_colours(after), shares_of_colours(wanted)
    print(
        f"to 50 steps: teacher in 4 {far:.4f}, student {near:.4f}, other seeds {floor:.4f}; {shares} of {wanted_shares}"
    )
    assert near <= far / 2
    assert all(share > usual / 2 for share, usual in zip(shares, wanted_shares, strict=True))


def test_nft_makes_smaller_files(miniature, tmp_path):
    def kilobytes(pictures):
        files = [io.BytesIO() for _ in pictures]
        for picture, file in zip(pictures, files, strict=True):
            picture.save(file, "JPEG", quality=95)
        return np.array([file.tell() / 1000 for file in files])

    settings = {**miniature, "method": "lora", "algorithm": "nft", "reward": "jpeg_size", "output_dir": tmp_path}
    settings |= {"train_batch_size": 8, "samples_per_prompt": 4, "max_train_steps": 60, "learning_rate": 3e-3}
    train(settings, ranks=1, timeout=3000)
    pipeline = load(miniature["pretrained_model_name_or_path"])
    before = circles_of(pipeline, 10, 256, 1)
    pipeline.load_lora_weights(tmp_path)
    show("nft", before, after := circles_of(pipeline, 10, 256, 1))
    gains = kilobytes(before) - kilobytes(after)
    error = gains.std(ddof=1) / len(gains) ** 0.5
    print(f"{kilobytes(before).mean():.3f} kB, less {gains.mean():.3f}: {gains.mean() / error:.1f} standard errors")
    assert gains.mean() > 3 * error


def test_dpo_ranks_unseen_pairs_and_moves_the_samples(tmp_path):
    def sample(model, count, seed):
        pipeline = DDIMPipeline.from_pretrained(model)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(count, torch.Generator().manual_seed(seed), num_inference_steps=10).images

    def redness(pictures):
        return (pixels(pictures)[..., 0] - pixels(pictures)[..., 2]).mean(dim=(1, 2))

    # Each pair is one of the model's own pictures, tinted towards red and towards blue.
    model, data, rows = "google/ddpm-cifar10-32", tmp_path / "data", []
    data.mkdir()
    for number, picture in enumerate(sample(model, 32, seed=0)):
        for view in range(4):
            rows.append({"image": f"{number}-{view}-red.png", "rejected_image": f"{number}-{view}-blue.png"})
            for file, sign in zip(rows[-1].values(), (1, -1), strict=True):
                tinted = np.rot90(picture, view) + sign * np.array([25, 0, -25])
                Image.fromarray(tinted.clip(0, 255).astype(np.uint8)).save(data / file)
    (data / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {**PLAIN, "pretrained_model_name_or_path": model, "method": "full", "algorithm": "dpo"}
    settings |= {"train_data_dir": data, "output_dir": tmp_path / "out", "validation_samples": 48, "beta_dpo": 2500}
    train({**settings, "train_batch_size": 2, "max_train_steps": 30, "learning_rate": 2e-6}, ranks=2, timeout=3000)
    show("dpo", before := sample(model, 16, seed=1), after := sample(tmp_path / "out", 16, seed=1))
    accuracy, gains = metrics(tmp_path / "out")[-1]["validation_accuracy"], redness(after) - redness(before)
    print(f"{accuracy:.1%} of held-out pairs; red minus blue {redness(before).mean():.3f}, plus {gains.mean():.3f}")
    assert accuracy > 0.8
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5
