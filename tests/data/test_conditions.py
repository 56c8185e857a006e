"""Holes, control videos, modes and dropped conditions, from the files to the batch and to validation."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from shardtrain import ShardtrainError
from shardtrain.commands.check_data import check_data
from shardtrain.data.batches import Collator, load_value
from shardtrain.data.encodings.store import encoding_key
from shardtrain.data.media.holes import Hole
from shardtrain.data.sampling.stream import DrawnAnew, SampleStream, possible_inputs
from shardtrain.training.evaluation.cases import validation_cases
from shardtrain.training.evaluation.held_out import hold_out
from shardtrain.training.output.usage import usage
from shardtrain.training.setup.sources import load_mixture
from tests.support.controls import controlled_clips, frames_of, mask_image, pictures_with_holes, write_rows
from tests.support.inprocess import config_and_method
from tests.support.models import noise_image
from tests.support.videos import write_video


@pytest.fixture
def opened(base, pool):
    def stream_of(model, method="lora", **settings):
        config, made = config_and_method({"pretrained_model_name_or_path": base(model), "method": method, **settings})
        stream = SampleStream(load_mixture(config, made, made.fields_for, 0, pool), [], 0, global_batch=1)
        return stream, Collator(made.fields, "nearest")

    return stream_of


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]


def hole_in(visit):
    return load_value(visit.values["inpaint_mask"], "nearest")[0]


@given(st.sampled_from(["box", "stroke", "border"]), st.integers(0, 2**62), st.integers(16, 96), st.integers(16, 96))
def test_a_drawn_hole_is_neither_nothing_nor_all_and_depends_on_its_seed_alone(kind, seed, width, height):
    mask = np.asarray(Hole(kind, seed).mask((width, height)))
    assert mask.shape == (height, width)
    assert set(np.unique(mask)) == {0, 255}
    assert (mask == np.asarray(Hole(kind, seed).mask((width, height)))).all()
    if kind == "border":
        rows, columns = np.nonzero(mask == 0)
        assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1), "what is kept is one box"


def test_holes_are_drawn_anew_at_each_visit_and_only_of_the_kinds_asked_for(opened, data):
    stream, collate = opened("sd", train_data_dir=data, inpaint=True)
    visits = stream.visits(range(28))
    assert {visit.values["inpaint_mask"].drawn.kind for visit in visits} == {"box", "stroke", "border"}
    assert len({hole_in(visit).numpy().tobytes() for visit in visits}) > 24
    raw = collate(visits, 28).raw
    assert torch.equal(raw["masked"], torch.where(raw["inpaint_mask"], 0.5, raw["image"]))
    with pytest.raises(DrawnAnew):
        next(possible_inputs(stream.distinct_groups()[0], 0, "masked"))
    stream, _ = opened("sd", train_data_dir=data, inpaint=True, inpaint_holes=("border",))
    assert {visit.values["inpaint_mask"].drawn.kind for visit in stream.visits(range(9))} == {"border"}


@pytest.mark.parametrize("saved", ["L", "1", "RGBA", "I;16", "larger"])
def test_a_mask_shares_its_image_s_crop_and_flip_however_it_was_saved(saved, opened, tmp_path):
    mask = mask_image(0, (24, 16))
    for name in ("images", "inpaint_masks"):
        (tmp_path / name).mkdir()
    mask.save(tmp_path / "images/a.png")
    grey = mask.convert("L")
    forms = {
        "RGBA": Image.merge("RGBA", (*Image.new("RGB", mask.size, "white").split(), grey)),
        "I;16": Image.fromarray(np.asarray(grey).astype(np.uint16) * 257),
        "larger": grey.resize((48, 32), Image.Resampling.NEAREST),
    }
    (forms.get(saved) or mask.convert(saved)).save(tmp_path / "inpaint_masks/a.png")
    stream, collate = opened("sd_inpainting", train_data_dir=tmp_path, default_caption="", random_flip=True)
    raw = collate(stream.visits(range(12)), 12).raw
    assert len(raw["image"].unique(dim=0)) > 6
    assert torch.equal(raw["inpaint_mask"], raw["image"][:, :1] == 1)


def test_a_control_video_shares_its_clip_s_frames_crop_and_flip(opened, tmp_path):
    frames = [np.asarray(noise_image(number, (24, 16))) for number in range(30)]
    for name, shown in (("videos", frames), ("conditioning_videos", [255 - frame for frame in frames])):
        (tmp_path / name).mkdir()
        write_video(tmp_path / name / "a.mkv", shown)
    settings = {"train_data_dir": tmp_path, "num_frames": (5,), "default_caption": "", "random_flip": True}
    stream, collate = opened("wan_vace", **settings, center_crop=False)
    visits = stream.visits(range(10))
    assert len({visit.image.window for visit in visits}) > 2
    raw = collate(visits, 10).raw
    torch.testing.assert_close(raw["conditioning"], 1 - raw["image"])
    assert raw["inpaint_mask"].all()
    assert (raw["masked"] == 0.5).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"control": "control-3.mkv"}, r'"clip-0.mkv" lasts 0.56 s, but control video "control-3.mkv" 1.25 s'),
        ({"control": "hole-1.png"}, r'of "clip-0.mkv" and its control video "hole-1.png", only one is a video'),
        ({"control": "gone.mkv"}, r'row 1: control video "gone.mkv" not found'),
        ({"hole": "hole-4.mkv"}, r'but inpainting mask "hole-4.mkv" 0.38 s'),
        ({"hole": None}, "row 1: no inpainting mask"),
        ({"hole": "reference-0-0.png"}, r'inpainting mask "reference-0-0.png" is 43w x 21h, another shape'),
    ],
)
@pytest.mark.parametrize("has_model", [True, False])
def test_check_data_names_a_missing_or_mismatched_file(change, message, has_model, base, data, tmp_path):
    folder = shutil.copytree(controlled_clips(data), tmp_path / "data")
    write_rows(folder, [rows_of(folder)[0] | change, rows_of(folder)[1]])
    settings = {"train_data_dir": str(folder), "num_frames": (5, 9), "resolution": 16}
    settings |= {"conditioning_image_column": "control", "inpaint_mask_column": "hole"}
    settings |= {"pretrained_model_name_or_path": str(base("wan_vace"))} if has_model else {}
    with pytest.raises(ShardtrainError, match=message):
        check_data(settings, tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").exists()


def test_check_data_shows_the_hole_as_the_model_will_see_it(base, data, tmp_path, monkeypatch):
    rows = []
    monkeypatch.setattr(
        "shardtrain.commands.check_data.contact_sheet", lambda made, **_: rows.extend(made) or made[0][1][0]
    )
    settings = {"pretrained_model_name_or_path": str(base("sd_inpainting")), "resolution": 16}
    folder = pictures_with_holes(data)
    check_data(settings | {"train_data_dir": str(folder), "inpaint_mask_column": "hole"}, tmp_path / "sheet.png")
    image, masked, mask = map(np.asarray, next(shown for label, shown in rows if label.startswith("3.png")))
    assert (mask == np.asarray(Image.open(folder / "hole-3.png"))).all()
    assert (masked == np.where(mask, 128, image)).all()


def test_a_mode_comes_from_a_column_by_name_or_by_number(opened, data, tmp_path):
    folder, modes = pictures_with_holes(data), ("depth", "pose", "edges")
    stream, collate = opened("sdxl", "controlnet", train_data_dir=folder, control_modes=modes)
    visits = sorted(stream.visits(range(7)), key=lambda visit: visit.image.picture.picture.name)
    assert collate(visits, 7).raw["control_mode"].tolist() == [1, 2, 0, 1, 2, 0, 1]

    rows = rows_of(own := shutil.copytree(folder, tmp_path / "data"))
    write_rows(own, [rows[0] | {"control_mode": "3"}, rows[1] | {"control_mode": None}])
    with pytest.raises(ShardtrainError) as refusal:
        opened("sdxl", "controlnet", train_data_dir=own, control_modes=modes)
    assert 'row 1: control mode "3" is none of the modes depth, pose, edges' in str(refusal.value)
    assert 'row 2: no control mode for "images/1.png" (--control_mode supplies one)' in str(refusal.value)


def two_modes(folder):
    gray = {"train_data_dir": str(folder), "conditioning_transform": "gray"}
    return {
        "control_modes": ("soft", "gray"),
        "datasets": (gray, gray | {"conditioning_transform": "blur", "control_mode": "soft"}),
    }


def test_one_folder_feeds_several_modes(opened, data):
    stream, collate = opened("sdxl", "controlnet", **two_modes(data))
    raw = collate(stream.visits(range(14)), 14).raw
    is_gray = (raw["conditioning"][:, 0] == raw["conditioning"][:, 1]).flatten(1).all(dim=1)
    assert raw["control_mode"].tolist() == is_gray.int().tolist()
    assert is_gray.sum() == 7


def test_a_held_out_picture_is_trained_on_in_no_mode(opened, data):
    stream, _ = opened("sdxl", "controlnet", **two_modes(data))
    kept, held_out = hold_out(stream.mixture, 3, seed=0)
    visits = held_out, SampleStream(kept, [], 0, global_batch=1).visits(range(len(kept)))
    unseen, seen = ({visit.image.picture.picture.name for visit in each} for each in visits)
    assert (len(unseen | seen), unseen & seen) == (7, set())
    with pytest.raises(ShardtrainError, match="would leave none"):
        hold_out(stream.mixture, 13, seed=0)


def test_validation_shows_each_photograph_in_every_mode_that_a_transform_makes(base, data):
    photo = data / "images/0.png"
    settings = {"pretrained_model_name_or_path": base("sdxl"), **two_modes(data)}
    settings |= {"validation_prompt": ("a",), "validation_image": (str(photo),)}
    config, method = config_and_method(settings)
    gray, soft = validation_cases(config, method.fields)
    assert (gray.pictures["control_mode"], soft.pictures["control_mode"]) == (1, 0)
    assert gray.pictures["control_image"] == Image.open(photo).convert("L").convert("RGB")
    assert soft.shown() == [Image.open(photo).filter(ImageFilter.GaussianBlur(16 / 64))]
    assert soft.transform == ("control_image", "blur")

    config, method = config_and_method(settings | {"datasets": (), "train_data_dir": data})
    with pytest.raises(ShardtrainError, match="--validation_control_mode must say what each --validation_image is"):
        validation_cases(config, method.fields)


def test_validation_draws_a_mask_if_it_is_given_none_and_names_a_clip_that_is_too_short(base, data):
    folder = controlled_clips(data)
    settings = {"pretrained_model_name_or_path": base("wan_vace"), "method": "lora", "inpaint": True}
    settings |= {"num_frames": (9,), "validation_prompt": ("a",), "validation_image": (str(folder / "clip-0.mkv"),)}
    config, method = config_and_method(settings)
    (case,) = validation_cases(config, method.fields)
    video, mask = (np.stack(case.pictures[name]) for name in ("video", "mask"))
    assert 0 < mask.mean() < 255
    assert (video == np.where(mask, 128, np.stack(frames_of(folder / "clip-0.mkv")))).all()

    for flags, message in [
        ({"validation_image": (str(folder / "clip-1.mkv"),)}, r'clip-1.mkv" ends before frame 5'),
        ({"validation_image": ()}, "1 --validation_prompt and 0 --validation_image"),
        ({"validation_control_mode": ("a",)}, "--validation_control_mode is for Union ControlNets"),
    ]:
        config, method = config_and_method(settings | flags)
        with pytest.raises(ShardtrainError, match=message):
            validation_cases(config, method.fields)


@pytest.mark.parametrize(
    ("model", "settings", "shares"),
    [
        # Of dropped captions alone, of dropped conditions alone, and of both.
        ("sd_pix2pix", {"conditioning_dropout_prob": 0.1}, (0.1, 0.1, 0.1)),
        ("flux_canny", {"conditioning_dropout_prob": 0.2}, (0, 0.2, 0)),
        ("sd_inpainting", {"conditioning_dropout_prob": 0.2, "proportion_empty_prompts": 0.2}, (0.1, 0.1, 0.1)),
        ("flux_canny", {"conditioning_dropout_prob": 1.0, "proportion_empty_prompts": 0.3}, (0, 0.7, 0.3)),
    ],
)
def test_conditions_and_captions_are_dropped_at_their_rates(model, settings, shares, opened, data):
    stream, collate = opened(model, train_data_dir=data, **settings)
    visits = stream.visits(range(2000))
    drops = [(visit.values["caption"] == "", visit.values["kept"] == 0) for visit in visits]
    found = [drops.count(kind) / len(drops) for kind in ((True, False), (False, True), (True, True))]
    assert found == pytest.approx(shares, abs=0.025)
    raw = collate([next(visit for visit in visits if visit.values["kept"] == 0)], 1).raw
    assert raw["inpaint_mask"].all() if "inpaint_mask" in raw else not raw["conditioning"].any()


@pytest.mark.parametrize("model", ["sd3", "wan_vace"])
def test_all_that_a_visit_can_give_an_encoder_is_listed_and_has_a_key_of_its_own(model, opened, data):
    settings = {"inpaint_mask_column": "hole", "random_flip": True, "conditioning_dropout_prob": 0.3}
    if model == "sd3":
        settings |= {"method": "controlnet", "inpaint": True, "train_data_dir": pictures_with_holes(data)}
    else:
        settings |= {
            "train_data_dir": controlled_clips(data),
            "num_frames": (5,),
            "conditioning_image_column": "control",
        }
    stream, _ = opened(model, **settings)
    (group,), names = stream.distinct_groups(), ["image", "masked", *["conditioning"] * (model != "sd3")]
    listed = [each for name in names for at in range(len(group.items)) for each in possible_inputs(group, at, name)]
    by_key = {}
    for inputs in listed:
        pixels = load_value(inputs[0], "nearest")
        assert torch.equal(by_key.setdefault(encoding_key(inputs), pixels), pixels)
    for visit in stream.visits(range(30)):
        for name in names:
            assert torch.equal(by_key[encoding_key([visit.values[name]])], load_value(visit.values[name], "nearest"))


def one_clip(folder, **others):
    frames = [np.asarray(noise_image(number)) for number in range(5)]
    for name, shown in {"videos": frames, **others}.items():
        (folder / name).mkdir()
        write_video(folder / name / "a.mkv", shown)
    return {"train_data_dir": folder, "num_frames": (5,), "default_caption": ""}


@pytest.mark.parametrize("colour", [(255, 255, 255), (255, 0, 0), (0, 0, 120), (1, 1, 1)])
def test_a_mask_video_means_the_same_in_any_colour(colour, opened, base, tmp_path):
    holes = np.stack([np.asarray(mask_image(number)) > 0 for number in range(5)])
    settings = one_clip(tmp_path, inpaint_masks=list(holes * np.array(colour, np.uint8))) | {"inpaint": True}
    stream, _ = opened("wan_vace", **settings)
    assert (hole_in(stream.visits(range(1))[0]).numpy() == holes[..., 0]).all()
    files = {"validation_image": (str(tmp_path / "videos/a.mkv"),), "validation_prompt": ("a",), "method": "lora"}
    files |= {"validation_mask": (str(tmp_path / "inpaint_masks/a.mkv"),)}
    config, method = config_and_method({"pretrained_model_name_or_path": base("wan_vace"), **settings, **files})
    assert (np.stack(validation_cases(config, method.fields)[0].pictures["mask"]) == 255 * holes).all()


def test_control_videos_that_no_flag_names_get_a_warning(opened, tmp_path, caplog):
    settings = one_clip(tmp_path, conditioning_videos=[np.asarray(noise_image(9))] * 5)
    opened("wan_vace", **settings, inpaint=True)
    assert "the control videos are used where a sample has one" in caplog.text
    opened("wan", **settings)
    assert '"conditioning_videos/a.mkv" is trained on as an image. Only VACE' in caplog.text


def test_a_flag_counts_even_at_its_default(opened, data):
    with pytest.raises(ShardtrainError, match='no column "inpaint_mask"'):
        opened("sd_inpainting", train_data_dir=data, inpaint_mask_column="inpaint_mask")
    settings = {"train_data_dir": controlled_clips(data), "num_frames": (5,)}
    stream, _ = opened("wan_vace", **settings, inpaint_holes=("box", "stroke", "border"))
    assert not hole_in(stream.visits(range(1))[0]).all()


def test_validation_applies_a_transform_that_all_sources_have(base, data):
    source, photo = {"train_data_dir": str(data), "conditioning_transform": "gray"}, data / "images/0.png"
    settings = {"pretrained_model_name_or_path": base("sd"), "datasets": (source, source)}
    config, method = config_and_method(settings | {"validation_prompt": ("a",), "validation_image": (str(photo),)})
    assert validation_cases(config, method.fields)[0].shown() == [Image.open(photo).convert("L").convert("RGB")]


@pytest.mark.parametrize(
    "flags",
    [{"inpaint_mask_column": "hole"}, {"method": "controlnet", "inpaint": True, "conditioning_transform": "blur"}],
)
def test_check_data_needs_no_model_for_holes(flags, data, tmp_path, capsys):
    check_data({"train_data_dir": str(pictures_with_holes(data)), "resolution": 16, **flags}, tmp_path / "sheet.png")
    assert "7 of 7 samples are usable" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize("model", ["sd_inpainting", "wan_vace"])
def test_the_printed_code_runs_without_a_mask_s_file(model, base, data):
    picture = controlled_clips(data) / "clip-0.mkv" if model == "wan_vace" else data / "images/0.png"
    settings = {"pretrained_model_name_or_path": base(model), "method": "full", "inpaint": True}
    settings |= {"validation_prompt": ("a",), "validation_image": (str(picture),), "validation_inference_steps": 2}
    config, method = config_and_method(settings | ({"num_frames": (5,)} if model == "wan_vace" else {}))
    exec(usage(config, method, validation_cases(config, method.fields), str(base(model))), made := {})
    assert np.shape(made.get("frames", made.get("image")))[-3:] == (16, 16, 3)
