"""`doctor` passes every family, and names each fault that is planted in the way that we drive a model."""

import json
import re
import weakref
from dataclasses import replace

import pytest
import torch

from shardtrain.cli import main
from shardtrain.commands.doctor import stock_run
from shardtrain.commands.doctor.model import check_model
from shardtrain.families import qwen_image_edit
from shardtrain.families.base.codecs import VaeCodec
from shardtrain.families.flux import Flux
from shardtrain.sharding.weights import lazy as lazy_weights
from tests.support.inprocess import CPU
from tests.support.pairs import ALL_PAIRS, VARIANTS, model_of, side_of, text_settings
from tests.support.ranks import Job
from tests.support.tiers import full, tiered

FAMILIES = [*dict.fromkeys(family for family, method in ALL_PAIRS if method == "full"), "sd_v", "flux_schnell"]


def settings_of(family, base):
    own = VARIANTS.get(family, (family, {}))[1] | text_settings(family)
    return {"pretrained_model_name_or_path": str(base(model_of(family))), "resolution": side_of(family), **own}


def failures(settings):
    return {name: found.problems for name, found in check_model(settings, CPU).items() if found.problems}


@pytest.mark.parametrize(
    "family", tiered(FAMILIES, quick=["sd", "flux", "qwen_image_edit", "wan_i2v", "unconditional"])
)
def test_every_family_passes(family, base):
    findings = check_model(settings_of(family, base), CPU)
    assert not any(finding.problems for finding in findings.values()), findings
    assert {"latents", "denoiser inputs", *["text embeddings"] * (family != "unconditional")} <= findings.keys()


@pytest.mark.parametrize("family", ["sdxl", full("flux2"), full("wan_i2v"), full("unconditional")])
def test_half_precision_passes(family, base):
    assert failures(settings_of(family, base) | {"mixed_precision": "bf16"}) == {}


def test_it_catches_a_head_that_is_loaded_as_the_table_of_tokens(base, monkeypatch):
    monkeypatch.setattr(lazy_weights, "_untie_what_differs", lambda *_: None)
    found = failures(settings_of("flux2", base))
    assert found.keys() == {"weights", "text embeddings"}
    assert found["weights"][0].startswith("text_encoder: model.language_model.embed_tokens.weight ")
    assert found["text embeddings"][0].startswith("encoder_hidden_states differs")


def test_it_catches_a_pictures_tokens_in_a_row(base, monkeypatch):
    right = qwen_image_edit.QwenImageEdit.encode_text

    def unmarked(module, arguments, named):
        return arguments, named | {"mm_token_type_ids": None}

    def wrong(family, models, *given):
        with models["text_encoder"].register_forward_pre_hook(unmarked, with_kwargs=True):
            return right(family, models, *given)

    monkeypatch.setattr(qwen_image_edit.QwenImageEdit, "encode_text", wrong)
    assert failures(settings_of("qwen_image_edit", base)).keys() == {"text embeddings"}


def test_it_catches_latents_that_are_not_shifted(base, monkeypatch):
    normalized = VaeCodec.normalized
    monkeypatch.setattr(
        VaeCodec, "normalized", lambda codec, latents: normalized(replace(codec, shifts=False), latents)
    )
    assert failures(settings_of("flux", base)).keys() == {"latents"}


def test_it_catches_a_timestep_on_another_scale(base, monkeypatch):
    right = Flux.arguments
    monkeypatch.setattr(
        Flux, "arguments", lambda own, model, given: right(own, model, given) | {"timestep": given.timesteps}
    )
    assert [line.split()[0] for line in failures(settings_of("flux", base))["denoiser inputs"]] == ["timestep"]


def test_one_encoder_is_loaded_at_a_time_and_no_denoiser(base, monkeypatch):
    alive, seen, load = weakref.WeakValueDictionary(), [], stock_run._stock

    def watched(family, name, *others):
        alive[name] = model = load(family, name, *others)
        seen.append(set(alive) - {"vae"})
        return model

    monkeypatch.setattr(stock_run, "_stock", watched)
    check_model(settings_of("sd3", base), CPU)
    assert max(map(len, seen)) == 1
    assert set().union(*seen) == {"text_encoder", "text_encoder_2", "text_encoder_3"}


@pytest.mark.parametrize("is_sound", [full(True), False])
def test_the_command_reports_and_exits(base, tmp_path, is_sound):
    model = ["--pretrained_model_name_or_path", str(base("sd")), "--resolution", "16"]

    def work():
        if not is_sound:
            VaeCodec.normalized = lambda codec, latents: torch.zeros_like(latents)
        main(["doctor", *model, "--output_dir", str(tmp_path)])

    with Job(work, 2) as job:
        assert (set(job.wait()) == {0}) == is_sound, job.output
        assert re.search(rf"{'ok' if is_sound else 'FAILED'} +latents", job.output)
    assert json.loads((tmp_path / "doctor-model.json").read_text())["passed"] == is_sound


def test_a_guidance_of_zero_reaches_both_sides(base):
    assert failures(settings_of("flux", base) | {"guidance_scale": 0.0}) == {}
