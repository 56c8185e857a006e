"""Every family with every method that it has, and the settings that exercise each."""

import pytest

PAIRS = [
    *((family, method) for family in ("sd", "sdxl") for method in ("controlnet", "full", "lora", "textual_inversion")),
    *(
        (family, method)
        for family in ("sd3", "flux", "qwen_image", "z_image")
        for method in ("controlnet", "full", "lora")
    ),
    *((family, method) for family in ("flux2", "flux2_klein") for method in ("full", "lora")),
    ("unconditional", "full"),
]
WORD = "<toy>"
WITH_LANGUAGE_MODELS = ("qwen_image", "z_image", "flux2", "flux2_klein")


def text_settings(family):
    """What a tiny family's text encoders need. The stock pipelines take these under the same names."""
    if family in WITH_LANGUAGE_MODELS:
        return {"max_sequence_length": 24} | ({"text_encoder_out_layers": (1, 2)} if "flux2" in family else {})
    return {"max_sequence_length": 8} if family in ("sd3", "flux") else {}


def pair_settings(family, method, base, data):
    settings = {"pretrained_model_name_or_path": base(family), "train_data_dir": data, "method": method}
    settings |= text_settings(family)
    if family in WITH_LANGUAGE_MODELS:
        # Captions then differ in length within a batch.
        settings |= {"proportion_empty_prompts": 0.4, "dynamic_shift": True}
    elif method in ("full", "lora") and family != "unconditional":
        settings |= {"train_text_encoder": True, "text_encoder_lr": 5e-3}
    if method == "lora":
        settings |= {"rank": 4, "lora_alpha": 16}
    if method == "textual_inversion":
        settings |= {"placeholder_token": WORD, "initializer_token": "a", "num_vectors": 2}
    if (family, method) == ("flux", "controlnet"):
        settings |= {"num_double_layers": 2, "num_single_layers": 1}
    return settings


def validation_settings(family, method, data):
    settings = {"num_validation_images": 1, "validation_inference_steps": 2, "validation_steps": 2}
    if family != "unconditional":
        settings["validation_prompt"] = f"a {WORD}" if method == "textual_inversion" else "a cat"
    if method == "controlnet":
        settings["validation_image"] = data / "edges/0.png"
    return settings


def with_slow(*slow):
    """All pairs as parameters, of which those named like "sd-lora" are left to `make test-pairs`."""
    names = {"-".join(pair): pair for pair in PAIRS}
    assert set(slow) <= names.keys()
    return [pytest.param(pair, id=name, marks=[pytest.mark.slow] * (name in slow)) for name, pair in names.items()]
