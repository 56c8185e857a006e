"""Where a model's configs, its files and the flags disagree, start-up says so before any model loads."""

import json
import re
import shutil
import textwrap

import diffusers
import pytest

from shardtrain import ShardtrainError
from shardtrain.algorithms.supervised import Supervised
from shardtrain.data.sampling.buckets import usual_bucket
from shardtrain.export.pipeline import files_to_copy
from shardtrain.optim.adamw import AdamW
from shardtrain.planning.job import Job
from shardtrain.planning.traces import Traces
from shardtrain.training.evaluation.cases import validation_cases
from shardtrain.training.output.folder import check_paths
from shardtrain.training.setup.model_check import check_passes, unchecked_buckets
from tests.support import models
from tests.support.inprocess import config_and_method
from tests.support.pairs import pair_settings, validation_settings
from tests.support.runs import refused, train
from tests.support.tiers import full


def edit(name, **changes):
    def apply(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return apply


def replace_unet(**options):
    return lambda folder: models.unet(**options).save_pretrained(folder / "unet")


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def link_a_secret(folder):
    (folder.parent / "key").write_text("secret")
    (folder / "tokenizer/notes.txt").symlink_to(folder.parent / "key")


def start_up(settings):
    config, method = config_and_method({"method": "full", **settings})
    check_paths(config)
    blueprints = method.make_blueprints()
    files_to_copy(method.pipeline_recipe(method.exports(blueprints)))
    cases = validation_cases(config, method.fields)
    job = Job(Supervised(method, config, 0), blueprints, AdamW, [], usual_bucket(method.fields, config))
    check_passes(job, unchecked_buckets(job, config, [job.bucket], cases, [])[0], Traces(job, config), [])


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"
VALIDATING = {"validation_prompt": ("a",)}
CASES = {
    "too many steps": ("sd", None, {**VALIDATING, "validation_inference_steps": 1001}, "only 1000 timesteps"),
    "steps past the offset": ("sd", None, {**VALIDATING, "validation_inference_steps": 1000}, "too many for the PNDM"),
    "past the position table": ("sd3", None, {"resolution": 128}, "transformer fails in pos_embed.*pos_embed_max_size"),
    "another text width": ("sd", replace_unet(cross_attention_dim=24), {}, "Its unet fails in down_blocks.*to_k"),
    "an output that broadcasts": ("sd", replace_unet(out_channels=1), {}, r"predicts a shape of \[1, 8, 8\]"),
    "no length": ("sd", edit("tokenizer/tokenizer_config.json", model_max_length=None), {}, "Set model_max_length"),
    "a name that leads out": ("sd", edit("model_index.json", **{"../x": ["a", "b"]}), {}, "no name of a component"),
    "a link that leads out": ("sd", link_a_secret, {}, "notes.txt is a link that leads out of the model"),
    "no VAE": ("sd", edit("model_index.json", vae=[None, None]), {}, "lists no vae"),
    "a refiner": ("sdxl", edit("model_index.json", text_encoder=[None, None]), {}, "lists no text_encoder"),
    "a missing folder": ("sd3", lambda base: shutil.rmtree(base / "text_encoder_3"), {}, r"list it as \[null, null\]"),
    "a bad config": ("sd", edit("unet/config.json", layers_per_block="two"), {}, "does not describe a UNet2DCond"),
    "a bad tokenizer": ("sd", write("tokenizer/tokenizer.json", "{}"), {}, "the tokenizer cannot be loaded"),
    "LFS weights": ("sd", write("vae/diffusion_pytorch_model.safetensors", LFS), {}, "git lfs pull"),
    "LFS tokenizer": ("sd", write("tokenizer/tokenizer.json", LFS), {}, "git lfs pull"),
    "a folder to stop": ("sd", None, {"stop_file": "base"}, "--stop_file: base is in use"),
    "a document to stop": ("sd", None, {"stop_file": "base/model_index.json"}, "A run deletes it"),
    "a file for logs": ("sd", None, {"output_dir": "base", "logging_dir": "model_index.json"}, "--logging_dir: .*file"),
}


@pytest.mark.parametrize(("family", "damage", "settings", "message"), CASES.values(), ids=CASES)
def test_the_refusal_names_the_cause(base, tmp_path, monkeypatch, family, damage, settings, message):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(base(family), tmp_path / "base")
    if damage:
        damage(folder)
    with pytest.raises(ShardtrainError, match=message):
        start_up({"pretrained_model_name_or_path": folder, **settings})


def test_a_run_is_refused_without_a_traceback_and_before_any_model_loads(base, data, tmp_path):
    output = refused({**pair_settings("sd3", "lora", base, data), "resolution": 128, "output_dir": tmp_path}, 2)
    assert "cannot train at 128w x 128h" in output
    assert "Traceback" not in output
    assert "(frozen)" not in output


@pytest.mark.parametrize("method", [full("full"), "lora"])
def test_a_download_without_its_optional_parts_gives_a_result_that_loads(base, data, tmp_path, method):
    folder = shutil.copytree(base("sd"), tmp_path / "base")
    listed = {"feature_extractor": ["transformers", "CLIPImageProcessor"], "requires_safety_checker": True}
    edit("model_index.json", **listed, safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])(folder)
    settings = {"pretrained_model_name_or_path": folder, "train_data_dir": data, "output_dir": tmp_path / "out"}
    extreme = {"timeout_seconds": 1e10, "validation_inference_steps": 1, "max_train_steps": 1}
    output = train({**settings, **extreme, "method": method}, 1)
    assert "lacks files of feature_extractor or safety_checker" in output
    namespace = {}
    exec(textwrap.dedent(re.search(r"loads with:\n\n((    .*\n)+)", output)[1]), namespace)
    assert isinstance(namespace["pipeline"], diffusers.StableDiffusionPipeline)


@pytest.mark.full
def test_an_unconditional_model_validates_in_bf16_and_shows_its_steps(base, data, tmp_path):
    def show_at_once(rank):
        from shardtrain.training.evaluation import sampling

        make = sampling.progress_bar
        sampling.progress_bar = lambda *given, delay: _eager(make(*given))

    settings = pair_settings("unconditional", "full", base, data) | validation_settings("unconditional", "full", data)
    output = train({**settings, "mixed_precision": "bf16", "output_dir": tmp_path}, 1, before=show_at_once)
    assert re.search(r"0/1 .*2 denoising steps", output)
    assert len(list(tmp_path.glob("validation/step-*/prompt-0-image-0.png"))) == 2


def _eager(bar):
    bar.mininterval = 0
    return bar


def test_weights_that_change_under_a_run_are_not_read(base, tmp_path):
    folder = shutil.copytree(base("sd"), tmp_path / "base")
    _, method = config_and_method({"method": "full", "pretrained_model_name_or_path": folder})
    weights = method.make_blueprints()["vae"].weights
    models.vae().save_pretrained(folder / "vae")
    with pytest.raises(ShardtrainError, match=r"(changed|cut short) after it was opened"):
        weights["quant_conv.weight"].whole()
    with pytest.raises(ShardtrainError, match="moved or changed since this run began"):
        method.family.blueprint("vae")


@pytest.mark.parametrize("store", ["models--a--b/blobs/0123", "blobs/01/0123"])
def test_links_into_the_hubs_cache_are_copied(base, tmp_path, store):
    folder, blob = shutil.copytree(base("sd"), tmp_path / "models--a--b/snapshots/1"), tmp_path / store
    blob.parent.mkdir(parents=True)
    link = folder / "tokenizer/tokenizer.json"
    link.symlink_to(link.rename(blob))
    _, method = config_and_method({"method": "full", "pretrained_model_name_or_path": folder})
    assert files_to_copy(method.pipeline_recipe([]))["tokenizer/tokenizer.json"] == link
