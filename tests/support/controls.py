"""Every kind of control: its tiny model, its settings, its data and its stock pipeline's pictures."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardtrain.data.media.video import read_frames
from tests.support.models import noise_image, write_data
from tests.support.videos import write_video


class Kind(NamedTuple):
    model: str
    settings: dict
    # The stock pipeline's argument for each validation flag.
    arguments: dict
    methods: tuple = ("full", "lora")


_FILES, _DRAWN = {"inpaint_mask_column": "hole"}, {"inpaint": True}
_DROPOUT = {"conditioning_dropout_prob": 0.2}
_CONCAT = {"concat_conditioning": True, **_DROPOUT}
_UNION = {"control_modes": ("depth", "pose", "edges")}
_INPAINTING = {"validation_image": "image", "validation_mask": "mask_image"}
_MASKED = {"validation_image": "control_image", "validation_mask": "control_mask"}
_EDITED, _CONTROLLED = {"validation_image": "image"}, {"validation_image": "control_image"}
_WITH_MODE = _CONTROLLED | {"validation_control_mode": "control_mode"}
_VIDEO = {"validation_image": "video", "validation_mask": "mask"}
_CONTROLNET = ("controlnet",)
CONTROLS = {
    "sd_inpainting": Kind("sd_inpainting", _FILES, _INPAINTING),
    "sd_inpaint": Kind("sd", _DRAWN, _INPAINTING),
    "sdxl_inpainting": Kind("sdxl_inpainting", _FILES | _DROPOUT, _INPAINTING),
    "sdxl_inpaint": Kind("sdxl", _DRAWN, _INPAINTING),
    "flux_fill": Kind("flux_fill", _FILES, _INPAINTING),
    "flux_inpaint": Kind("flux", _DRAWN, _INPAINTING),
    "sd_pix2pix": Kind("sd_pix2pix", {}, _EDITED),
    "sd_concat": Kind("sd", _CONCAT, _EDITED),
    "sdxl_concat": Kind("sdxl", _CONCAT, _EDITED),
    "flux_canny": Kind("flux_canny", {}, _CONTROLLED),
    "flux_concat": Kind("flux", _CONCAT, _CONTROLLED),
    "sd3_inpaint": Kind("sd3", _DRAWN | _FILES | _DROPOUT, _MASKED, _CONTROLNET),
    "qwen_image_inpaint": Kind("qwen_image", _DRAWN, _MASKED, _CONTROLNET),
    "z_image_inpaint": Kind(
        "z_image", _DRAWN | _FILES, _INPAINTING | {"validation_conditioning_image": "control_image"}, _CONTROLNET
    ),
    "sdxl_union": Kind("sdxl", _UNION, _WITH_MODE, _CONTROLNET),
    "flux_union": Kind("flux", _UNION | _DROPOUT, _WITH_MODE, _CONTROLNET),
    "wan_vace": Kind(
        "wan_vace",
        _FILES | _DROPOUT | {"reference_image_column": "references", "conditioning_image_column": "control"},
        _VIDEO | {"validation_reference_image": "reference_images"},
    ),
    "wan_vace_inpaint": Kind("wan_vace", _DRAWN, _VIDEO, ("lora",)),
}


def mask_image(seed, size=(16, 16)):
    """Single pixels, so that no way of scaling it down equals another."""
    return Image.fromarray(np.random.default_rng(seed).random(size[::-1]) < 0.4).convert("RGB")


def write_rows(folder, rows):
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@cache
def pictures_with_holes(data, size=(16, 16)):
    """The usual samples, each with a mask and a mode."""
    folder = write_data(data.with_name(f"{data.name}-holes-{size[0]}-{size[1]}"), sizes=(size,))
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    for index, row in enumerate(rows):
        mask_image(index, size).save(folder / f"hole-{index}.png")
        row |= {"hole": f"hole-{index}.png", "control_mode": ["pose", 2, "Depth"][index % 3]}
    return write_rows(folder, rows)


@cache
def controlled_clips(data):
    """Six clips, each with a control video and two references, and a mask that moves or stands still."""
    (folder := data.with_name(f"{data.name}-controlled")).mkdir()
    rows = []
    for index, count in enumerate([9, 5, 9, 20, 6, 9]):
        for name, start in (("clip", 0), ("control", 5000)):
            frames = [np.asarray(noise_image(start + 100 * index + number)) for number in range(count)]
            write_video(folder / f"{name}-{index}.mkv", frames)
        hole = f"hole-{index}.{'png' if index % 2 else 'mkv'}"
        if index % 2:
            mask_image(index).save(folder / hole)
        else:
            write_video(folder / hole, [np.asarray(mask_image(100 * index + number)) for number in range(count)])
        references = [f"reference-{index}-{number}.png" for number in (0, 1)]
        for number, size in enumerate([(43, 21), (9, 14)]):
            noise_image(9000 + 10 * index + number, size).save(folder / references[number])
        row = {"video": f"clip-{index}.mkv", "control": f"control-{index}.mkv", "hole": hole, "references": references}
        rows.append(row | {"text": "a clip " + "x" * index})
    return write_rows(folder, rows)


def control_data(name, data):
    if name.startswith("wan"):
        return {"train_data_dir": controlled_clips(data), "num_frames": (5, 9)}
    return {"train_data_dir": pictures_with_holes(data), "center_crop": True}


def control_validation(name, data):
    folder = control_data(name, data)["train_data_dir"]
    files = {
        "validation_image": folder / ("control-0.mkv" if name.startswith("wan") else "edges/0.png"),
        "validation_mask": folder / "hole-1.png",
        "validation_conditioning_image": folder / "edges/1.png",
        "validation_reference_image": folder / "reference-0-0.png",
        "validation_control_mode": "pose",
    }
    return {flag: files[flag] for flag in CONTROLS[name].arguments}


def frames_of(path, count=9):
    if path.suffix == ".png":
        return [Image.open(path).convert("RGB")] * count
    return list(read_frames(path.read_bytes(), 0, count, 16))


def stock_pictures(name, given):
    """What the stock pipeline is passed for these validation flags."""
    pictures = {}
    for flag, argument in CONTROLS[name].arguments.items():
        if argument == "control_mode":
            pictures[argument] = CONTROLS[name].settings["control_modes"].index(given[flag])
        else:
            pictures[argument] = frames_of(given[flag]) if argument in ("video", "mask") else Image.open(given[flag])
    if name == "wan_vace_inpaint":
        grey = Image.new("RGB", (16, 16), "gray")
        pairs = zip(pictures["video"], pictures["mask"], strict=True)
        pictures["video"] = [Image.composite(grey, frame, mask.convert("L")) for frame, mask in pairs]
    return pictures
