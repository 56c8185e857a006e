"""Models with the published configs and names of weights are loaded and driven as their publishers meant."""

import json
import logging
import math
import re
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.architectures import narrowed
from benchmarks.published import PUBLISHED
from shardtrain import ShardtrainError
from shardtrain.families.base.draws import Draws
from shardtrain.sharding.weights.blueprint import pretrained_blueprint
from shardtrain.sharding.weights.loading import materialize, set_storage_dtypes
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation
from tests.support.inprocess import CPU, config_and_method, method_for
from tests.support.pairs import pair_settings, text_settings
from tests.support.runs import train
from tests.support.tiers import full, tiered
from tests.support.tiny import TINY
from tests.test_docs import ROOT

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def assert_loads_as_stock(model_class, path, dtype=torch.float32):
    blueprint = pretrained_blueprint(model_class, ModelLocation(str(path)))
    set_storage_dtypes(blueprint.model.requires_grad_(False), frozen=dtype)
    materialize(blueprint, CPU)
    ours, stock = (
        {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}
        for model in (blueprint.model, model_class.from_pretrained(path, dtype=dtype))
    )
    # Gemma casts this one itself, at each use.
    ours |= {name: each.to(dtype) for name, each in ours.items() if name.endswith("embed_scale")}
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in stock.items()}
    assert [name for name in stock if not torch.equal(ours[name], stock[name])] == []
    assert len(set(map(id, ours.values()))) == len(set(map(id, stock.values()))), "the same are tied"


def models_in(folder):
    for name, entry in json.loads((folder / "model_index.json").read_text()).items():
        if list((folder / name).glob("*.safetensors")):
            yield getattr({"diffusers": diffusers, "transformers": transformers}[entry[0]], entry[1]), folder / name


def split_in_three(folder):
    (path,) = folder.glob("*.safetensors")
    tensors, places = {key: tensor.clone() for key, tensor in load_file(path).items()}, {}
    for number in range(3):
        part = dict(list(tensors.items())[number::3])
        save_file(part, folder / (name := f"{path.stem}-0000{number + 1}-of-00003.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(part, name)
    (folder / f"{path.name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    path.unlink()


def rewritten(source, target, change):
    (path,) = shutil.copytree(source, target).glob("*.safetensors")
    save_file(
        {key: tensor.clone() for key, tensor in change(load_file(source / path.name)).items()}, path, {"format": "pt"}
    )
    return target


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.mark.parametrize("name", tiered(TINY, quick=("sd", "flux2", "qwen_image", "sana", "wan_i2v", "z_image")))
def test_every_component_loads_as_from_pretrained_does(name, base, tmp_path):
    for model_class, folder in models_in(base(name)):
        for dtype in DTYPES:
            assert_loads_as_stock(model_class, folder, dtype)
        # As the library itself saves it today, which has other names than many a published file, and in parts.
        model_class.from_pretrained(folder).bfloat16().save_pretrained(again := tmp_path / folder.name)
        split_in_three(again)
        assert_loads_as_stock(model_class, again)


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("keys", [("shared",), ("encoder.embed_tokens",), ("shared", "encoder.embed_tokens")])
def test_a_table_of_tokens_may_be_stored_under_either_name_or_both(name, keys, base, tmp_path):
    ((model_class, folder),) = (each for each in models_in(base(name)) if "T5" in each[0].__name__)

    def change(tensors):
        table = tensors.pop("shared.weight")
        return tensors | {f"{key}.weight": table for key in keys}

    assert_loads_as_stock(model_class, rewritten(folder, tmp_path / "encoder", change))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("model_class", "repository"),
    [
        ("T5EncoderModel", "google/flan-t5-small"),
        ("T5ForConditionalGeneration", "google/flan-t5-small"),
        ("LlamaModel", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_download_loads_as_from_pretrained_does(model_class, repository, dtype):
    assert_loads_as_stock(getattr(transformers, model_class), repository, dtype)


def test_no_stored_tensor_is_passed_over_in_silence(base, tmp_path, said):
    def load(name, change):
        folder = rewritten(base("sd") / "vae", tmp_path / name, lambda tensors: tensors | change(tensors))
        pretrained_blueprint(diffusers.AutoencoderKL, ModelLocation(str(folder)))

    old, new = (f"encoder.mid_block.attentions.0.{layer}.weight" for layer in ("query", "to_q"))
    load("surplus", lambda tensors: {"encoder.extra.weight": torch.ones(1)})
    assert (said.records[-1].levelname, "encoder.extra.weight" in said.messages[-1]) == ("WARNING", True)
    load("equal", lambda tensors: {new: tensors[old]})
    assert "a second copy of" in said.messages[-1]
    with pytest.raises(ShardtrainError, match=rf"{old} in .* and {new} in .* and they differ"):
        load("different", lambda tensors: {new: tensors[old] + 1})


def test_narrowing_changes_only_sizes():
    with pytest.raises(ValueError, match="tie_word_embeddings is not a size"):
        narrowed(PUBLISHED["black-forest-labs/FLUX.2-dev"], text_encoder={"tie_word_embeddings": False})


def test_the_table_has_every_model_that_the_docs_and_configs_name():
    owners = "|".join({name.partition("/")[0] for name in PUBLISHED})
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("configs/*.yaml")]
    named = {name for path in paths for name in re.findall(rf"\b(?:{owners})/[\w.-]*\w", path.read_text())}
    assert named - PUBLISHED.keys() <= {"google/flan-t5-small"}


@pytest.mark.parametrize(
    ("name", "teacher", "steps", "guidance"),
    [
        ("flux_schnell", "FLUX.1-dev", 4, 0),
        full("flux2_klein_distilled", "klein-base", 4, 1),
        full("z_image_turbo", "Z-Image", 8, 0),
    ],
)
def test_a_distilled_model_gets_a_warning_and_its_own_sampling(name, teacher, steps, guidance, base, data, tmp_path):
    family = name.rpartition("_")[0]
    settings = {**pair_settings(family, "lora", base, data), "validation_prompt": ("a",), "num_validation_images": 1}
    distilled = {**settings, "pretrained_model_name_or_path": base(name)}
    config, method = config_and_method(distilled)
    assert (config.validation_inference_steps, method.call_arguments("a", 16, 16)["guidance_scale"]) == (
        steps,
        guidance,
    )
    assert config_and_method({**distilled, "validation_inference_steps": 7})[0].validation_inference_steps == 7
    assert config_and_method(settings)[1].family.distillation(method_for(settings).family.base) is None
    output = train({**distilled, "output_dir": tmp_path, "max_train_steps": 1}, 1)
    assert re.search(f"warning: .* distilled to .* Train on .*{teacher}", output)
    assert f"num_inference_steps={steps}" in (tmp_path / "README.md").read_text()


def test_flux2s_shift_is_smooth_in_the_size(base):
    settings = {"pretrained_model_name_or_path": base("flux2"), "method": "lora", **text_settings("flux2")}
    shifted, plain = (
        method_for(settings | each).family.objective
        for each in ({"dynamic_shift": True}, {"dynamic_shift": False, "flow_shift": 1.0})
    )

    def shift(pixels):
        clean = torch.zeros(1, 1, pixels // 16, pixels // 16)
        after, before = (each.noised(clean, Draws([3], CPU)).timesteps.item() / 1000 for each in (shifted, plain))
        return after / (1 - after) * (1 - before) / before

    assert shift(1024) == pytest.approx(3.16, abs=0.01)
    assert math.log(shift(1056) / shift(1024)) == pytest.approx(0.044, abs=0.005)


@pytest.mark.parametrize("side", ["left", "right"])
def test_flux2_pads_where_the_stock_pipeline_does_and_stores_the_two_apart(base, tmp_path, side):
    def family_in(folder):
        return method_for({"pretrained_model_name_or_path": folder, "method": "lora", **text_settings("flux2")}).family

    path = shutil.copytree(base("flux2"), tmp_path / "base") / "tokenizer/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding_side": side}))
    family, pipeline = family_in(tmp_path / "base"), diffusers.DiffusionPipeline.from_pretrained(tmp_path / "base")
    stock = pipeline.encode_prompt("a", device=CPU, **text_settings("flux2") | {"max_sequence_length": 24})[0]
    torch.testing.assert_close(family.encode_text(pipeline.components, ["a"], CPU)["tokens"], stock)
    assert side in family.text_options()


@pytest.mark.full
def test_wan_validates_at_the_shift_that_it_trains_at_and_the_card_says_so(base, data, tmp_path):
    settings = {**pair_settings("wan", "lora", base, data), "flow_shift": 7.0}
    _, method = config_and_method(settings)
    stock = diffusers.DiffusionPipeline.from_pretrained(base("wan"))
    models = {name: stock.components[name] for name in method.family.model_names}
    assert method.make_pipeline(models, method.family.tokenizers).scheduler.config.flow_shift == 7
    assert method.call_arguments("a", 16, 16)["negative_prompt"].startswith("色调艳丽")
    train({**settings, "output_dir": tmp_path, "max_train_steps": 1}, 1)
    assert "flow_shift=7.0" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("family", tiered(["sdxl", "flux2", "wan"], quick=["sdxl"]))
def test_a_cards_snippet_loads_in_the_runs_dtype_and_runs_as_pasted(family, base, data, tmp_path):
    settings = {**pair_settings(family, "lora", base, data), "mixed_precision": "bf16", "max_train_steps": 1}
    train({**settings, "output_dir": tmp_path, "validation_inference_steps": 1}, 1)
    code, namespace = re.search("```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code, namespace)
    assert '"cuda"' in code
    assert getattr(namespace["pipeline"], "unet" if family == "sdxl" else "transformer").dtype == torch.bfloat16
