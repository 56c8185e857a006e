"""Every family with every method that it has, and the settings that exercise each."""

PAIRS = [
    *((family, method) for family in ("sd", "sdxl") for method in ("controlnet", "full", "lora", "textual_inversion")),
    *((family, method) for family in ("sd3", "flux") for method in ("controlnet", "full", "lora")),
    ("unconditional", "full"),
]
WORD = "<toy>"


def pair_settings(family, method, base, data):
    settings = {"pretrained_model_name_or_path": base(family), "train_data_dir": data, "method": method}
    if family in ("sd3", "flux"):
        settings["max_sequence_length"] = 8
    if method in ("full", "lora") and family != "unconditional":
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
