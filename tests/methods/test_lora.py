import diffusers
import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from shardtrain import ShardtrainError
from tests.support.inprocess import method_for, whole_models
from tests.support.pairs import pair_settings
from tests.support.runs import assert_identical, refused, stored, stored_group, train
from tests.support.tiers import full

LAYERS = ["to_q,to_v", "to_out.0", "conv1", "conv_shortcut", "proj_in", "ff.net.2"]
FILE = "pytorch_lora_weights.safetensors"


def outputs(unet, text_encoder):
    torch.manual_seed(0)
    with torch.no_grad():
        return unet.eval()(torch.randn(1, 4, 8, 8), 5, text_encoder.eval()(torch.randint(50, (1, 9)))[0]).sample


def adapted(*models):
    return [name for model in models for name, module in model.named_modules() if isinstance(module, LoraLayer)]


def trained_models(settings, checkpoint):
    """The models as training had them, with alpha and rank as they were given."""
    given = {name: settings[name] for name in settings if name != "output_dir"}
    models = whole_models(method_for({**given, "lora_layers": tuple(settings.get("lora_layers", ()))}))
    for name, tensor in stored_group(checkpoint).items():
        component, _, key = name.partition(".")
        models[component].get_parameter(key).data = tensor
    return models["unet"], models["text_encoder"]


@pytest.mark.parametrize("dora", [False, full(True)])
def test_every_module_loads_at_its_trained_strength_with_or_without_the_header(base, data, tmp_path, dora):
    settings = {
        **pair_settings("sd", "lora", base, data),
        "lora_layers": LAYERS,
        "use_dora": dora,
        "output_kohya_format": not dora,
    }
    train({**settings, "output_dir": tmp_path, "learning_rate": 0.05})
    trained = trained_models(settings, tmp_path / "checkpoint-3")
    assert any("conv1" in name for name in adapted(*trained))

    sources = [
        tmp_path / FILE,
        load_file(tmp_path / FILE),
        *([] if dora else [tmp_path / "pytorch_lora_weights_kohya.safetensors"]),
    ]
    for source in sources:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
        untrained = outputs(pipeline.unet, pipeline.text_encoder)
        pipeline.load_lora_weights(source if isinstance(source, dict) else str(source))
        assert adapted(pipeline.unet, pipeline.text_encoder) == adapted(*trained)
        found = outputs(pipeline.unet, pipeline.text_encoder)
        torch.testing.assert_close(found, outputs(*trained), atol=1e-5, rtol=1e-4)
        assert (found - untrained).abs().max() > 0.01


@pytest.mark.parametrize("dora", [False, True])
def test_a_new_adapter_changes_nothing(base, data, dora):
    models = whole_models(
        method_for({**pair_settings("sd", "lora", base, data), "lora_layers": tuple(LAYERS), "use_dora": dora})
    )
    stock = diffusers.DiffusionPipeline.from_pretrained(base("sd"))
    torch.testing.assert_close(outputs(models["unet"], models["text_encoder"]), outputs(stock.unet, stock.text_encoder))
    downs = torch.cat([p.flatten() for name, p in models["unet"].named_parameters() if "lora_A" in name])
    assert downs.std().item() == pytest.approx(1 / 4, rel=0.1)


@pytest.mark.parametrize("family", [full("sdxl"), "flux"])
def test_training_starts_from_an_existing_lora(base, data, tmp_path, family):
    settings = pair_settings(family, "lora", base, data)
    kohya = family == "sdxl"
    train({**settings, "rank": 3, "output_dir": tmp_path / "first", "output_kohya_format": kohya}, ranks=1)
    source = tmp_path / "first" / ("pytorch_lora_weights_kohya.safetensors" if kohya else "")
    # The first update of a warm-up has a learning rate of zero.
    again = {
        "rank": None,
        "lora_alpha": None,
        "lora_model_name_or_path": source,
        "lr_scheduler": "linear",
        "max_train_steps": 1,
    }
    train({**settings, **again, "output_dir": tmp_path / "second"})
    assert_identical(load_file(tmp_path / "second" / FILE), load_file(tmp_path / "first" / FILE))
    frozen_text = {**settings, **again, "train_text_encoder": None, "output_dir": tmp_path / "third"}
    assert "pass --train_text_encoder" in refused(frozen_text)


@pytest.mark.full
def test_dropout_resumes_bit_identically_and_the_text_encoder_has_its_own_rate(base, data, tmp_path):
    settings = {
        **pair_settings("sd", "lora", base, data),
        "lora_dropout": 0.3,
        "checkpointing_steps": 1,
        "output_dir": tmp_path,
        "adam_epsilon": 1e-12,
    }
    train(settings)
    # Adam's first step moves a weight by the learning rate, and these start at zero.
    first = stored_group(tmp_path / "checkpoint-1")
    for component, rate in (("unet", 1e-2), ("text_encoder", 5e-3)):
        moved = max(
            t.abs().max().item() for name, t in first.items() if name.startswith(component) and "lora_B" in name
        )
        assert moved == pytest.approx(rate, rel=1e-3)
    unbroken = stored(tmp_path / "checkpoint-3")
    train({**settings, "resume_from_checkpoint": "checkpoint-1"})
    assert_identical(stored(tmp_path / "checkpoint-3"), unbroken)


def test_a_layer_name_that_matches_nothing_is_refused(base, data):
    with pytest.raises(ShardtrainError, match=r'"to_qq".*did you mean "to_q"'):
        whole_models(method_for({**pair_settings("sd", "lora", base, data), "lora_layers": ("to_k", "to_qq")}))
