"""Every family with every method that it has, and the settings that exercise each."""

from tests.support.controls import CONTROLS, control_data, control_validation
from tests.support.models import editing_data, larger_data, video_data

_TUNED = ("flux_kontext", "flux2", "flux2_klein", "qwen_image_edit", "qwen_image_edit_plus", "wan", "wan_i2v")
PAIRS = [
    *((family, method) for family in ("sd", "sdxl") for method in ("controlnet", "full", "lora", "textual_inversion")),
    *(
        (family, method)
        for family in ("sd3", "flux", "qwen_image", "z_image", "sana")
        for method in ("controlnet", "full", "lora")
    ),
    *((family, method) for family in _TUNED for method in ("full", "lora")),
    ("unconditional", "full"),
    ("sd", "ip_adapter"),
    ("sdxl", "ip_adapter"),
]
# Other ways to run a family, which the tests take as families of their own: the tiny model, and the settings.
_REFERENCES = {"reference_image_column": "reference_image"}
VARIANTS = {
    "flux2_edit": ("flux2", _REFERENCES),
    "flux2_klein_edit": ("flux2_klein", _REFERENCES),
    "wan_high": ("wan_experts", {"expert": "high"}),
    "wan_i2v_low": ("wan_i2v_experts", {"expert": "low"}),
    "wan_ti2v": ("wan_ti2v", {"fps": 16}),
    "wan_ti2v_i2v": ("wan_ti2v", {"fps": 16, "image_to_video": True}),
}
ALL_PAIRS = [*PAIRS, *((variant, method) for variant in VARIANTS for method in ("full", "lora"))]
ALL_PAIRS += [(name, method) for name, kind in CONTROLS.items() for method in kind.methods]
VARIANTS |= {name: (kind.model, kind.settings) for name, kind in CONTROLS.items()}
WORD = "<toy>"
WITH_LANGUAGE_MODELS = ("qwen_image", "z_image", "flux2", "flux2_klein")
# Each with the most references that its data has.
EDITING = {"flux_kontext": 1, "qwen_image_edit": 1, "qwen_image_edit_plus": 2, "flux2_edit": 2, "flux2_klein_edit": 2}
VIDEO = ("wan", "wan_i2v", "wan_high", "wan_i2v_low", "wan_ti2v", "wan_ti2v_i2v")
VIDEO += tuple(name for name in CONTROLS if name.startswith("wan"))


def model_of(family):
    return VARIANTS.get(family, (family,))[0]


def from_first_frame(family):
    return "i2v" in family.split("_")


def side_of(family):
    """Flux.2's pipelines refuse references under 64 pixels, a Qwen editor's token covers 32, as does Sana's."""
    if family == "sana":
        return 32
    return 64 if family in EDITING and family != "flux_kontext" else 16


def text_settings(family):
    """What a tiny family's text encoders need. The stock pipelines take these under the same names."""
    if family.startswith(WITH_LANGUAGE_MODELS):
        length = 40 if family.startswith("qwen_image_edit") else 24
        return {"max_sequence_length": length} | ({"text_encoder_out_layers": (1, 2)} if "flux2" in family else {})
    if family in VIDEO:
        return {"max_sequence_length": 512 if family == "wan_i2v" else 16}
    return {"max_sequence_length": 8} if family.startswith(("sd3", "flux", "sana")) else {}


def data_settings(family, data):
    if family in CONTROLS:
        return control_data(family, data)
    if family in VIDEO:
        return {"train_data_dir": video_data(data, not from_first_frame(family)), "num_frames": (5, 9)}
    if family == "sana":
        return {"train_data_dir": larger_data(data, 32), "resolution": 32}
    if family not in EDITING:
        return {"train_data_dir": data}
    side = side_of(family)
    buckets = {"bucket_list": f"{side},{side};{side},{2 * side}", "center_crop": True}
    return {"train_data_dir": editing_data(data, EDITING[family]), "resolution": side, **buckets}


def image_encoder(base):
    """Wan's is the ViT-H that IP-Adapters use too."""
    return base("wan_i2v") / "image_encoder"


def pair_settings(family, method, base, data):
    model, own = VARIANTS.get(family, (family, {}))
    settings = {"pretrained_model_name_or_path": base(model), "method": method, **own}
    settings |= text_settings(family) | data_settings(family, data)
    if family.startswith(WITH_LANGUAGE_MODELS):
        # Captions then differ in length within a batch.
        settings |= {"proportion_empty_prompts": 0.4, "dynamic_shift": True}
    elif method in ("full", "lora") and family not in ("unconditional", "sana", *VIDEO):
        settings |= {"train_text_encoder": True, "text_encoder_lr": 5e-3}
    if method == "lora":
        # With the lower strength, three updates would not change a pixel of Qwen-Image's.
        settings |= {"rank": 4, "lora_alpha": 64 if model == "qwen_image" else 16}
    if method == "textual_inversion":
        settings |= {"placeholder_token": WORD, "initializer_token": "a", "num_vectors": 2}
    if method == "ip_adapter":
        settings |= {"image_encoder_name_or_path": image_encoder(base), "reference_image_column": "conditioning_image"}
        settings["conditioning_dropout_prob"] = 0.3
    if (model, method) == ("flux", "controlnet"):
        settings |= {"num_double_layers": 2, "num_single_layers": 1}
    return settings


def validation_settings(family, method, data):
    settings = {"num_validation_images": 1, "validation_inference_steps": 2, "validation_steps": 2}
    if family != "unconditional":
        settings["validation_prompt"] = f"a {WORD}" if method == "textual_inversion" else "a cat"
    if family in CONTROLS:
        return settings | control_validation(family, data)
    if method in ("controlnet", "ip_adapter") or family in EDITING or from_first_frame(family):
        settings["validation_image"] = (larger_data(data, 32) if family == "sana" else data) / "edges/0.png"
    return settings
