"""Tags, masks and conditioning transforms, which are all drawn from the seed and the position."""

import re
import textwrap
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.data.batches import Collator
from shardtrain.data.encodings.required import RequiredInputs
from shardtrain.data.media.images import to_image
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.sampling.stream import SampleStream
from tests.data.colours import jsonl, png, tar, write
from tests.support.fields import config_and_fields, mixture_of
from tests.support.inprocess import CPU, method_for, random_batch, whole_models
from tests.support.models import noise_image, write_data
from tests.support.pairs import pair_settings
from tests.support.runs import column, refused, train


@pytest.fixture
def batch(load):
    """`batch(folder, count, ...)` has the first so many visits."""

    def made(folder, count, **settings):
        config, fields = config_and_fields(**settings)
        stream = SampleStream(mixture_of(load(folder, **settings), fields, config), [], 0, 1)
        return Collator(fields, "nearest")(stream.visits(range(count)), count).raw

    return made


def test_tags_are_shuffled_and_dropped_after_those_that_are_kept(batch, tmp_path):
    write(tmp_path, {"a.png": png(), "a.txt": "sks,1girl , a,b, c,"})
    shuffled = Counter(batch(tmp_path, 600, pairs=False, shuffle_caption=True, keep_tokens=2)["caption"])
    assert shuffled == pytest.approx(
        {f"sks, 1girl, {', '.join(tags)}": 100 for tags in ("abc", "acb", "bac", "bca", "cab", "cba")}, abs=30
    )
    thinned = batch(tmp_path, 600, pairs=False, caption_tag_dropout_rate=0.25, keep_tokens=1)["caption"]
    assert all(re.fullmatch("sks(, 1girl)?(, a)?(, b)?(, c)?", caption) for caption in thinned)
    assert Counter(tag for caption in thinned for tag in caption.split(", ")[1:]) == pytest.approx(
        dict.fromkeys(("1girl", "a", "b", "c"), 450), abs=35
    )


def masked_sources():
    """The image's red channel is its mask, wherever that is kept."""
    image = np.array(noise_image(0, (40, 16)))
    picture, mask = Image.fromarray(image), Image.fromarray(image[..., 0])
    row = {"image": "a.png", "text": "a"}
    return {
        "alpha": ({"a.png": Image.fromarray(np.dstack([image, image[..., 0]]))}, {}),
        "label": ({"a.png": picture, "a-masklabel.png": mask}, {}),
        "label beside metadata": ({"a.png": picture, "a-masklabel.png": mask, "metadata.jsonl": jsonl([row])}, {}),
        "column": (
            {"a.png": picture, "m.png": mask, "metadata.jsonl": jsonl([row | {"matte": "m.png"}])},
            {"mask_column": "matte"},
        ),
        "masks folder": ({"images/a.png": picture, "masks/a.png": mask.resize((80, 32), 0)}, {}),
        "other folder": ({"a.png": picture, "../mattes/a.bmp": mask}, {"mask_data_dir": "mattes"}),
    }


@pytest.mark.parametrize("kind", masked_sources())
def test_a_mask_follows_its_images_crop_and_flip(batch, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    files, settings = masked_sources()[kind]
    for name, content in files.items():
        path = write(tmp_path / "data", {name: content if isinstance(content, str) else b""}) / name
        if not isinstance(content, str):
            content.save(path)
    raw = batch(
        tmp_path / "data",
        12,
        pairs=False,
        default_caption="a",
        masked_loss=True,
        center_crop=False,
        random_flip=True,
        **settings,
    )
    assert len({image.sum().item() for image in raw["image"]}) > 6
    torch.testing.assert_close(raw["mask"], raw["image"][:, :1])


def test_an_image_with_no_mask_counts_whole_until_it_gets_one(batch, tmp_path):
    settings = {"pairs": False, "default_caption": "a", "masked_loss": True}
    assert batch(write(tmp_path, {"a.png": png()}), 1, **settings)["mask"].unique().tolist() == [1]
    assert batch(write(tmp_path, {"a-masklabel.png": png()}), 1, **settings)["mask"].unique().tolist() == [0]
    shard = write(tmp_path / "shards", {"0.tar": tar({"a.png": png(), "a.mask.png": png()})})
    assert batch(shard, 1, **settings)["mask"].unique().tolist() == [0]


def test_a_mask_of_zeros_and_ones_counts_fully(batch, tmp_path):
    write(tmp_path, {"a.png": png()})
    Image.new("L", Image.open(tmp_path / "a.png").size, 1).save(tmp_path / "a-masklabel.png")
    assert batch(tmp_path, 1, pairs=False, default_caption="a", masked_loss=True)["mask"].unique().tolist() == [1]


@pytest.mark.parametrize("family", ["sd", "flux2", "wan"])
def test_masked_out_latents_get_no_gradient_and_the_others_get_theirs(family, base, data):
    def gradient(**settings):
        method = method_for({**pair_settings(family, "full", base, data), "train_text_encoder": False, **settings})
        found, predict = [], method.predict
        method.predict = lambda *given: (out := predict(*given), out.register_hook(found.append))[0]
        batch = random_batch()
        batch.raw["mask"] = torch.tensor([0.0] * 8 + [0.5] * 4 + [1.0] * 4).expand(2, 1, 16, 16)
        if family == "wan":
            batch.raw["image"] = batch.raw["image"][:, :, None].expand(-1, -1, 5, -1, -1)
        method.loss(whole_models(method), batch, CPU).value.backward()
        return found[0]

    masked, plain = gradient(masked_loss=True), gradient()
    weights = torch.tensor([0, 0, 0.5, 1]).repeat_interleave(plain.shape[-1] // 4)
    torch.testing.assert_close(masked, plain * weights)
    assert plain.all()


@pytest.mark.full
def test_masked_loss_without_any_mask_is_refused_and_with_masks_survives_precompute(job, tmp_path):
    job = {**job, "train_data_dir": write_data(tmp_path / "data"), "masked_loss": True}
    assert "no image has a mask or an alpha channel" in refused(job)
    job |= {"mask_column": "conditioning_image"}
    for path in (tmp_path / "data/edges").iterdir():
        Image.open(path).convert("L").save(path)
    train({**job, "precompute": "on"})
    train({**job, "train_batch_size": 4, "output_dir": tmp_path / "alone"}, ranks=1)
    assert column(job["output_dir"], "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-4)


def test_conditioning_is_made_from_the_crop_at_each_strength(batch, tmp_path):
    noise_image(0, (8, 4)).resize((64, 32), Image.Resampling.BICUBIC).save(tmp_path / "a.png")
    settings = {"default_caption": "a", "resolution": 32, "center_crop": False, "random_flip": True}
    raw, used = batch(tmp_path, 20, conditioning_transform="canny", **settings), Counter()
    for image, edges in zip(raw["image"], raw["conditioning"], strict=True):
        pixels = np.asarray(to_image(image.numpy()))
        (low,) = [low for low in (50, 100, 150) if np.array_equal(cv2.Canny(pixels, low, 2 * low), edges[0] * 255)]
        used[low] += 1
    assert len(used) == 3
    raw = batch(tmp_path, 2, conditioning_transform="gray", **settings)
    luma = torch.einsum("bchw,c->bhw", raw["image"], torch.tensor([0.299, 0.587, 0.114]))
    torch.testing.assert_close(raw["conditioning"][:, 1], luma, atol=1 / 255, rtol=0)


def test_what_is_to_be_precomputed_follows_a_transforms_strengths(load, pool, tmp_path, monkeypatch):
    settings = {"default_caption": "a", "conditioning_transform": "blur"}
    config, fields = config_and_fields(**settings)
    stream = SampleStream(mixture_of(load(write(tmp_path, {"a.png": png()}), **settings), fields, config), [], 0, 1)
    assert len(RequiredInputs(stream, ["conditioning"]).table(pool)) == 3
    monkeypatch.setattr(TRANSFORMS["blur"], "strengths", (4, 8))
    assert len(RequiredInputs(stream, ["conditioning"]).table(pool)) == 2


@pytest.mark.parametrize("transform", list(TRANSFORMS), ids=lambda transform: transform.name)
def test_the_cards_code_makes_the_same_input(transform):
    photo, results = noise_image(0, (17, 16)).resize((136, 128), Image.Resampling.BICUBIC), set()
    for strength in transform.strengths:
        exec(
            "\n".join([*transform.imports, f"made = {transform.code('photo', strength)}"]),
            namespace := {"photo": photo},
        )
        assert namespace["made"] == transform.apply(photo, strength) != photo
        results.add(namespace["made"].tobytes())
    assert len(results) == len(transform.strengths)


@pytest.mark.full
def test_a_controlnet_trains_from_photographs_alone(base, data, tmp_path):
    settings = {**pair_settings("flux", "controlnet", base, data), "conditioning_transform": "downscale"}
    settings |= {"train_data_dir": data / "images", "default_caption": "a", "random_flip": True}
    validation = {"validation_prompt": "a", "validation_image": data / "images/0.png", "num_validation_images": 1}
    output = train(
        {**settings, **validation, "validation_inference_steps": 1, "precompute": "on", "output_dir": tmp_path}
    )
    train({**settings, "train_batch_size": 4, "output_dir": tmp_path / "alone"}, ranks=1)
    assert column(tmp_path, "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-4)

    code = textwrap.dedent(re.search(r"loads with:\n\n((    .*\n)+)", output)[1])
    assert "control_image=photo.reduce(4).resize(photo.size)" in (tmp_path / "README.md").read_text()
    exec(code, namespace := {})
    shown = np.asarray(Image.open(tmp_path / "validation/step-3/contact-sheet.png"))[20:116:6, 6:102:6]
    assert np.array_equal(shown, namespace["photo"].reduce(4).resize((16, 16)))
