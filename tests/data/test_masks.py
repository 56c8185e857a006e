"""Where a sample's mask is found, and how its file is read."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from shardtrain.data.batches import Collator
from shardtrain.data.sampling.stream import SampleStream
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


def saved(values, kind="PNG", palette=False, **options):
    file, image = io.BytesIO(), Image.fromarray(values)
    (image.quantize() if palette else image).save(file, kind, **options)
    return file.getvalue()


def coloured(*colour):
    return (HALF[..., None] * colour).astype(np.uint8)


HALF = LEFT_HALF // 255
WAYS_TO_SAVE = {
    "8 bits of 0 and 255": saved(LEFT_HALF),
    "8 bits of 0 and 1": saved(HALF),
    "1 bit": saved(HALF.astype(bool)),
    "16 bits of 0 and 1": saved(HALF.astype(np.uint16)),
    "16 bits of 0 and 255": saved(LEFT_HALF.astype(np.uint16)),
    "16 bits of 0 and 65535": saved(HALF.astype(np.uint16) * 65535),
    "32 bits of 0 and 1": saved(HALF.astype(np.int32), "TIFF"),
    "floats": saved(HALF.astype(np.float32), "TIFF"),
    "the darkest red": saved(coloured(1, 0, 0)),
    "a dark blue": saved(coloured(0, 0, 45)),
    "an alpha channel that is all but opaque": saved(
        np.dstack([coloured(255, 255, 255), 255 - np.eye(16, dtype=np.uint8)])
    ),
    "red on black": saved(coloured(255, 0, 0)),
    "yellow on black": saved(coloured(255, 255, 0)),
    "a palette's dark red": saved(coloured(128, 0, 0), palette=True),
    "a JPEG of green": saved(coloured(0, 255, 0), "JPEG", subsampling=0, quality=95),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_mask_means_the_same_however_it_was_saved(batch, tmp_path, way):
    raw = batch(write(tmp_path, {"a.png": png(), "a-masklabel.png": WAYS_TO_SAVE[way]}))
    np.testing.assert_allclose(raw["mask"][0, 0], HALF, atol=0.02 * ("JPEG" in way))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (saved(coloured(255, 0, 0) + coloured(0, 0, 255)[:, ::-1]), "has several colours"),
        (saved(coloured(253, 231, 37) + coloured(68, 1, 84)[:, ::-1]), "has several colours"),
        (saved(coloured(255, 0, 0) + coloured(100, 100, 100)[:, ::-1]), "has several colours"),
        (saved(np.dstack([coloured(255, 255, 255), 255 - 255 * np.eye(16, dtype=np.uint8)])), "either may be the mask"),
        (saved(np.maximum(HALF, 255 * np.eye(16, dtype=np.uint8))), "may be the numbers of classes"),
        (saved(HALF * 3), "may be the numbers of classes"),
        (saved(HALF.astype(np.float32) - 0.5, "TIFF"), "its scale is unknown"),
    ],
    ids=["two colours", "viridis", "on grey", "two masks", "a border", "classes", "negative"],
)
def test_a_mask_whose_meaning_is_in_doubt_is_refused(refusal, tmp_path, mask, message):
    found = refusal(write(tmp_path, {"a.png": png(), "a-masklabel.png": mask}), **MASKED)
    assert "a-masklabel.png" in found
    assert message in found
