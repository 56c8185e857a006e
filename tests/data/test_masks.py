"""Where a sample's mask is found, and how its file is read."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.data.batches import Collator
from shardtrain.data.stream import SampleStream
from tests.data.colours import jsonl, png, write
from tests.support.fields import config_and_fields, mixture_of

MASKED = {"pairs": False, "default_caption": "a", "masked_loss": True}
LEFT_HALF = np.repeat([[255] * 8 + [0] * 8], 16, axis=0).astype(np.uint8)


def with_alpha(grey, alpha):
    file, image = io.BytesIO(), Image.new("RGB", (16, 16), (grey,) * 3)
    image.putalpha(Image.fromarray(alpha))
    image.save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def batch(load):
    """`batch(folder, ...)` has each sample once."""

    def made(folder, **settings):
        config, fields = config_and_fields(**MASKED | settings)
        mixture = mixture_of(load(folder, **MASKED | settings), fields, config)
        visits = SampleStream(mixture, [], 0, 1).visits(range(len(mixture)))
        return Collator(fields, "nearest")(sorted(visits, key=lambda visit: visit.image.picture.picture.name), 1).raw

    return made


def test_only_some_images_need_a_mask_in_the_masks_folder(batch, refusal, said, tmp_path):
    files = {f"images/{name}.png": png() for name in "abc"} | {"images/d.png": with_alpha(9, LEFT_HALF)}
    write(tmp_path, files | {"masks/a.png": png(), "images/b-masklabel.png": png(), "masks/c_mask.png": png()})
    assert batch(tmp_path)["mask"].mean(dim=(1, 2, 3)).tolist() == [0, 0, 1, 0.5]
    assert '"c_mask.png" is named like no image' in said()
    assert 'image "b.png" has no mask' in refusal(tmp_path, mask_data_dir=tmp_path / "masks", **MASKED)


def test_a_masks_folder_that_a_metadata_file_does_not_name_is_pointed_out(load, said, tmp_path):
    files = {"images/a.png": with_alpha(9, LEFT_HALF), "masks/a.png": png()}
    load(write(tmp_path, files | {"metadata.jsonl": jsonl([{"image": "images/a.png"}])}), **MASKED)
    assert "Pass it as --mask_data_dir" in said()
    load(tmp_path, mask_data_dir=tmp_path / "masks", **MASKED)
    load(write(tmp_path, {"metadata.jsonl": jsonl([{"image": "images/a.png", "mask": "masks/a.png"}])}), **MASKED)
    assert not said()


@pytest.mark.parametrize("grey", [255, 100, 0])
def test_a_mask_that_is_painted_on_a_transparent_layer_is_what_is_painted(batch, tmp_path, grey):
    raw = batch(write(tmp_path, {"a.png": png(), "a-masklabel.png": with_alpha(grey, LEFT_HALF)}))
    assert np.array_equal(raw["mask"][0, 0] * 255, LEFT_HALF)


def test_an_opaque_alpha_channel_does_not_hide_a_masks_greys(batch, tmp_path):
    mask = with_alpha(51, np.full((16, 16), 255, np.uint8))
    raw = batch(write(tmp_path, {"a.png": png(), "a-masklabel.png": mask}))
    assert raw["mask"].unique().tolist() == pytest.approx([0.2])


def test_conditioning_is_made_from_the_pixels_that_are_learned(batch, tmp_path):
    raw = batch(write(tmp_path, {"a.png": with_alpha(51, LEFT_HALF)}), pairs=True, conditioning_transform="gray")
    torch.testing.assert_close(raw["conditioning"], raw["image"])
