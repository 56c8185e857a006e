"""Every kind of control reaches the denoiser as its stock pipeline would pass it, from the files on."""

from copy import deepcopy

import diffusers
import pytest
import torch
from PIL import Image

from shardtrain import ShardtrainError
from shardtrain.data.batches import Collator
from shardtrain.data.sampling.stream import SampleStream
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.encoders import encode_batch
from shardtrain.families.base.family import Inputs
from shardtrain.training.setup.settings import allowed_contexts
from shardtrain.training.setup.sources import load_mixture
from tests.support import models as tiny
from tests.support.calls import assert_same_argument, assert_same_call, record_calls, recording, without_spread
from tests.support.controls import CONTROLS, controlled_clips, frames_of, pictures_with_holes
from tests.support.inprocess import CPU, config_and_method, method_for, random_batch, whole_models
from tests.support.pairs import pair_settings
from tests.support.runs import stored_group, train
from tests.support.tiers import tiered, tiered_cases

PIPELINES = {
    **dict.fromkeys(("sd_inpainting", "sd_inpaint"), "StableDiffusionInpaintPipeline"),
    **dict.fromkeys(("sdxl_inpainting", "sdxl_inpaint"), "StableDiffusionXLInpaintPipeline"),
    **dict.fromkeys(("flux_fill", "flux_inpaint"), "FluxFillPipeline"),
    **dict.fromkeys(("sd_pix2pix", "sd_concat"), "StableDiffusionInstructPix2PixPipeline"),
    "sdxl_concat": "StableDiffusionXLInstructPix2PixPipeline",
    **dict.fromkeys(("flux_canny", "flux_concat"), "FluxControlPipeline"),
    "sd3_inpaint": "StableDiffusion3ControlNetInpaintingPipeline",
    "qwen_image_inpaint": "QwenImageControlNetInpaintPipeline",
    "z_image_inpaint": "ZImageControlNetInpaintPipeline",
    "sdxl_union": "StableDiffusionXLControlNetUnionPipeline",
    "flux_union": "FluxControlNetPipeline",
    **dict.fromkeys(("wan_vace", "wan_vace_inpaint"), "WanVACEPipeline"),
}
WIDTH, HEIGHT = 32, 16


def settings_of(name, base, data, method=None):
    settings = pair_settings(name, method or CONTROLS[name].methods[0], base, data)
    return settings | {"train_text_encoder": False, "proportion_empty_prompts": 0.0, "conditioning_dropout_prob": 0.0}


def first_visit(settings, pool, wanted):
    """Return the run's method, and its first visit of the file named `wanted`, read as training reads it."""
    config, method = config_and_method(settings)
    stream = SampleStream(load_mixture(config, method, method.fields_for, 0, pool), [], 0, global_batch=1)
    visit = next(each for each in stream.visits(range(50)) if each.image.picture.picture.name == wanted)
    return method, visit, Collator(method.fields, "lanczos")([visit], 1)


def drawn_mask(batch):
    hole = batch.raw["inpaint_mask"][0, 0]
    return Image.fromarray((hole[0] if hole.ndim == 3 else hole).numpy()).convert("RGB")


def compare_with_pipeline(name, method, batch, pictures, base):
    """Return the arguments of each stock model's first call, which training's must equal."""
    family, models = method.family, whole_models(method)
    for trained in method.denoisers[:1]:
        tiny.perturbed(models[trained]).eval()
    encode = models["vae"].encode
    models["vae"].encode = lambda pixels: without_spread(encode(pixels))
    own = {each: deepcopy(models[each]) for each in method.denoisers}
    pipeline = getattr(diffusers, PIPELINES[name]).from_pretrained(base(CONTROLS[name].model), vae=models["vae"], **own)
    pipeline.set_progress_bar_config(disable=True)
    stock, ours, steps = record_calls(own, method.denoisers), record_calls(models, method.denoisers), {}
    recording(pipeline.scheduler, "step", steps)
    pipeline.scheduler.scale_model_input = lambda sample, *_: sample
    size = batch.geometry[0, [5, 4]].int().tolist()
    unguided = {family.guidance_argument: 0 if name.startswith("z_") else 1} if not name.startswith("flux") else {}
    pipeline(**method.call_arguments(batch.captions[0], *size) | unguided | pictures, num_inference_steps=2)
    _, timestep, noisy = steps["step"][0][:3]
    if noisy.ndim == 3:
        noisy = family.unpack_latents(noisy, torch.empty(1, 1, size[1] // 2, size[0] // 2))

    with torch.no_grad():
        encodings, draws = encode_batch(family.encoders, method.fields, models, batch, CPU), Draws([0], CPU)
        assert family.clean_latents(encodings, "image", draws).shape == noisy.shape
        method.predict(
            models, family.controlled(Inputs(noisy, timestep[None], encodings, batch.geometry), draws), draws
        )
    for component, (expected, output) in stock.items():
        found = ours[component][0]
        if "control_type_idx" in found:
            found["control_type_idx"], found["conditioning_scale"] = found["control_type_idx"][0].tolist(), [1.0]
        if "img_shapes" in found:
            # The stock class takes both forms, and a mask that hides nothing or none.
            expected |= {"img_shapes": [expected["img_shapes"]], "encoder_hidden_states_mask": None}
        assert_same_call(found, expected)
        assert_same_argument(component, ours[component][1], output.to_tuple() if hasattr(output, "sample") else output)
    return {component: arguments for component, (arguments, _) in stock.items()}


@pytest.mark.parametrize(
    "name",
    tiered(
        [name for name in CONTROLS if not name.startswith("wan")],
        quick=["sd_inpaint", "flux_fill", "sd_pix2pix", "sd3_inpaint", "sdxl_union"],
    ),
)
def test_the_models_get_what_the_stock_pipeline_gives_them(name, base, data, pool):
    folder = pictures_with_holes(data, (WIDTH, HEIGHT))
    settings = settings_of(name, base, data) | {"train_data_dir": folder, "bucket_list": f"{HEIGHT},{WIDTH}"}
    method, _, batch = first_visit(settings, pool, "images/1.png")
    arguments, pictures = CONTROLS[name].arguments, {}
    inpaints = "validation_mask" in arguments
    for flag, argument in arguments.items():
        is_photo = inpaints and flag == "validation_image"
        pictures[argument] = Image.open(folder / ("images/1.png" if is_photo else "edges/1.png"))
    if inpaints:
        has_file = "inpaint_mask_column" in settings
        pictures[arguments["validation_mask"]] = Image.open(folder / "hole-1.png") if has_file else drawn_mask(batch)
    pictures |= {"control_mode": 2} if "control_mode" in pictures else {}
    assert compare_with_pipeline(name, method, batch, pictures, base).keys() == {*method.denoisers}


_CONTROL = {"conditioning_image_column": "control"}
_HOLE, _REFERENCES = {"inpaint_mask_column": "hole"}, {"reference_image_column": "references"}


@pytest.mark.parametrize(
    ("task", "index"),
    tiered_cases(
        {
            "all": (_CONTROL | _HOLE | _REFERENCES, 0),
            "still mask": (_CONTROL | _HOLE, 5),
            "control": (_CONTROL, 0),
            "references": (_REFERENCES, 0),
            "drawn": ({"inpaint": True}, 0),
            "transform": ({"conditioning_transform": "gray"}, 0),
            "transform in a hole": ({"conditioning_transform": "gray"} | _HOLE, 0),
            "dropped": (_CONTROL | _HOLE | {"conditioning_dropout_prob": 1.0}, 0),
        },
        quick=["all"],
    ),
)
def test_vace_gets_what_the_stock_pipeline_gives_it(task, index, base, data, pool):
    folder = controlled_clips(data)
    settings = {"pretrained_model_name_or_path": base("wan_vace"), "method": "full", "train_data_dir": folder}
    settings |= {"num_frames": (5, 9), "max_sequence_length": 16, **task}
    method, _, batch = first_visit(settings, pool, f"clip-{index}.mkv")
    clip, pictures = frames_of(folder / f"clip-{index}.mkv"), {}
    if "inpaint_mask_column" in task:
        pictures["mask"] = frames_of(next(folder.glob(f"hole-{index}.*")))
    if "conditioning_image_column" in task:
        pictures["video"] = frames_of(folder / f"control-{index}.mkv")
    if "reference_image_column" in task:
        pictures["reference_images"] = [Image.open(path) for path in sorted(folder.glob(f"reference-{index}-*"))]
    if "conditioning_transform" in task:
        masks = (mask.convert("L") for mask in pictures.get("mask", [Image.new("L", (16, 16), 255)] * 9))
        pictures["video"] = [
            Image.composite(f.convert("L").convert("RGB"), f, m) for f, m in zip(clip, masks, strict=True)
        ]
    if "inpaint" in task:
        # No 8-bit grey is the exact middle, so the frames are tensors.
        mask = batch.raw["inpaint_mask"][0, :, 0]
        pictures["video"] = [frame.masked_fill(mask, 0.5) for frame in batch.raw["image"][0].unbind(1)]
        pictures["video"] = torch.stack(pictures["video"])[None]
        pictures["mask"] = mask.float().expand(1, 9, 3, 16, 16)
    pictures = {} if "conditioning_dropout_prob" in task else pictures
    given = compare_with_pipeline("wan_vace", method, batch, pictures, base)["transformer"]
    assert given["control_hidden_states"].shape[1:3] == (24, 3 + 2 * ("reference_image_column" in task))


def test_vace_learns_to_recover_its_references_in_the_places_where_it_is_shown_them(base, data, pool):
    method, _, batch = first_visit(settings_of("wan_vace", base, data), pool, "clip-0.mkv")
    family, models, draws = method.family, whole_models(method), Draws([0], CPU)
    calls, encodings = (
        record_calls(models, ["transformer"]),
        encode_batch(family.encoders, method.fields, models, batch, CPU),
    )
    method.loss(models, batch, CPU)
    shown = calls["transformer"][0]["control_hidden_states"][:, :4, :2]
    torch.testing.assert_close(family.clean_latents(encodings, "image", draws)[:, :, :2], shown)


def test_a_dropped_source_is_what_instruct_pix2pix_guides_against(base, data, pool):
    settings = settings_of("sd_concat", base, data) | {"conditioning_dropout_prob": 1.0}
    method, _, batch = first_visit(settings, pool, "images/1.png")
    models = whole_models(method)
    calls = record_calls(models, ["unet"])
    method.loss(models, batch, CPU)
    assert batch.captions == [""]
    assert calls["unet"][0]["sample"][:, :4].all()
    assert not calls["unet"][0]["sample"][:, 4:].any()


@pytest.mark.parametrize("method_name", ["full", "lora"])
@pytest.mark.parametrize(
    "name", tiered(["sd_inpaint", "sdxl_concat", "flux_inpaint", "flux_concat"], quick=["flux_concat"])
)
def test_a_widened_model_starts_as_its_base_and_learns_from_its_new_channels(name, method_name, base, data, pool):
    settings = settings_of(name, base, data, method_name) | ({"guidance_scale": 2.0} if "flux" in name else {})
    settings |= {"lora_layers": ("to_q",)} if method_name == "lora" else {}
    method, _, batch = first_visit(settings, pool, "images/1.png")
    plain = method_for({key: value for key, value in settings.items() if key not in ("inpaint", "concat_conditioning")})
    models = whole_models(method)
    loss = method.loss(models, batch, CPU).value
    torch.testing.assert_close(loss, plain.loss(whole_models(plain), batch, CPU).value)

    layer = models[method.family.denoiser].get_submodule("x_embedder" if "flux" in name else "conv_in")
    if method_name == "lora":
        torch.nn.init.normal_(layer.lora_B["default"].weight)
        layer, loss = layer.lora_A["default"], method.loss(models, batch, CPU).value
    loss.backward()
    assert layer.weight.grad[:, 16 if "flux" in name else 4 :].transpose(0, 1).flatten(1).any(dim=1).all()


def test_a_union_gives_each_sample_what_the_stock_class_gives_it_alone(base, data, tmp_path):
    method = method_for(settings_of("sdxl_union", base, data))
    models = whole_models(method)
    tiny.perturbed(models["controlnet"]).save_pretrained(tmp_path)
    stock, calls = diffusers.ControlNetUnionModel.from_pretrained(tmp_path), record_calls(models, ["controlnet"])
    batch = random_batch(["a", "b", "c"])
    method.loss(models, batch._replace(raw=batch.raw | {"control_mode": torch.tensor([2, 0, 1])}), CPU)
    given, (_, together) = calls["controlnet"]

    def middle(rows, modes):
        added = {name: value[rows] for name, value in given["added_cond_kwargs"].items()}
        parts = (given[name][rows] for name in ("sample", "timestep", "encoder_hidden_states"))
        conditions = [given["controlnet_cond"][0][rows]], torch.eye(3)[modes].view(-1, 3), [modes]
        return stock(*parts, *conditions, added_cond_kwargs=added).mid_block_res_sample

    alone = torch.cat([middle(slice(row, row + 1), mode) for row, mode in enumerate([2, 0, 1])])
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(middle(slice(3), torch.tensor([2, 0, 1])), alone, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name", tiered(["sd3_inpaint", "qwen_image_inpaint", "sdxl_union", "flux_union"], quick=["flux_union"])
)
def test_a_controlnet_to_start_from_decides_the_kind(name, base, data, tmp_path):
    settings = settings_of(name, base, data)
    whole_models(method_for(settings))["controlnet"].save_pretrained(tmp_path)
    plain = {key: value for key, value in settings.items() if key not in CONTROLS[name].settings}
    method = method_for(plain | {"controlnet_model_name_or_path": tmp_path})
    assert method.support.pipeline == PIPELINES[name]
    if "union" in name:
        assert method.fields[-1].names == ("0", "1", "2")
        assert allowed_contexts(method._config, method.family.base, 2) == [1]
        with pytest.raises(ShardtrainError, match=r"--control_modes names 4 modes, and .* has 3"):
            method_for(plain | {"controlnet_model_name_or_path": tmp_path, "control_modes": tuple("abcd")})

    whole_models(method_for(plain))["controlnet"].save_pretrained(tmp_path)
    with pytest.raises(ShardtrainError, match=r"is no (inpainting|Union) ControlNet"):
        method_for(settings | {"controlnet_model_name_or_path": tmp_path})


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("sd_inpainting", {"concat_conditioning": True}, "takes 9 channels, so it is an inpainting model"),
        ("sd_inpainting", {"inpaint": False}, "--inpaint is off, but the unet of .* takes 9 channels"),
        ("sd_inpainting", {"method": "controlnet"}, "which is an inpainting model, needs --method full or lora"),
        ("flux_canny", {"inpaint": True}, "takes 32 channels, so it is a model that takes a conditioning image"),
        ("sd", {"inpaint": True, "concat_conditioning": True}, "give only one of --inpaint and --concat_cond"),
        ("sd", {"inpaint": True, "method": "controlnet"}, "--inpaint needs --method full or lora"),
        ("sd", {"inpaint_mask_dir": "holes"}, "--inpaint_mask_dir has no use in this run"),
        ("sd", {"conditioning_transform": "blur"}, "--conditioning_transform has no use in this run"),
        ("sd", {"conditioning_dropout_prob": 0.1}, "--conditioning_dropout_prob has no use in this run"),
        ("sd", {"method": "controlnet", "control_modes": ("a",)}, "diffusers has no Union ControlNet for sd"),
        ("sd3", {"inpaint": True}, "--inpaint has no use in this run"),
        ("sd3", {"method": "controlnet", "concat_conditioning": True}, "--concat_conditioning has no use"),
        ("flux_kontext", {"concat_conditioning": True}, "--concat_conditioning has no use in this run"),
        ("sdxl", {"method": "controlnet", "control_mode": "a"}, "--control_mode has no use in this run"),
        ("sdxl", {"method": "controlnet", "control_modes": ("a", "A")}, '--control_modes has "A" twice'),
        ("sdxl", {"method": "controlnet", "control_modes": ("1", "a")}, '"1" cannot be the name of mode 0'),
        ("sdxl", {"method": "controlnet", "control_modes": ("pose",), "control_mode": "pos"}, 'did you mean "pose"'),
        ("wan_vace", {"concat_conditioning": True}, "--concat_conditioning has no use in this run"),
        ("sd", {"inpaint": True, "algorithm": "dmd2"}, "would ignore the condition"),
        ("wan_vace", {"algorithm": "dmd2"}, "cannot make its own clips from a control video"),
    ],
)
def test_a_flag_that_contradicts_the_model_is_refused_with_the_reason(model, settings, message, base):
    with pytest.raises(ShardtrainError, match=message):
        method_for({"pretrained_model_name_or_path": base(model), "method": "lora", **settings})


@pytest.mark.full
@pytest.mark.parametrize("name", ["sd_inpaint", "flux_concat"])
def test_a_lora_of_a_widened_model_is_a_start_and_a_plain_one_is_not(name, base, data, tmp_path):
    settings = settings_of(name, base, data, "lora") | {"max_train_steps": 1}
    plain = {key: value for key, value in settings.items() if key not in ("inpaint", "concat_conditioning")}
    train(settings | {"output_dir": tmp_path / "wide"}, ranks=1)
    train(plain | {"output_dir": tmp_path / "plain"}, ranks=1)
    settings = {key: value for key, value in settings.items() if key not in ("rank", "lora_alpha")}
    method = method_for(settings | {"lora_model_name_or_path": tmp_path / "wide"})
    denoiser, trained = method.family.denoiser, stored_group(tmp_path / "wide/checkpoint-1")
    started = whole_models(method)[denoiser].get_submodule(layer := method.family.widened_layer)
    assert torch.equal(started.lora_A["default"].weight, trained[f"{denoiser}.{layer}.lora_A.default.weight"])
    with pytest.raises(ShardtrainError, match=f"does not adapt {layer}, which --\\w+ widens"):
        whole_models(method_for(settings | {"lora_model_name_or_path": tmp_path / "plain"}))
