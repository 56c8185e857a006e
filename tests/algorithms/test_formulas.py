"""What can be seen of DMD2, DPO and NFT in one process: their identities, their samplers and their refusals."""

import json
import math
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.schedulers import scheduling_flow_match_euler_discrete, scheduling_lcm
from PIL import Image
from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel, CLIPProcessor

from shardtrain import ShardtrainError
from shardtrain.algorithms.rewards import JpegSize
from shardtrain.commands.plan import planned_job
from shardtrain.config.idle import idle_notes
from shardtrain.data.sampling.buckets import usual_bucket
from shardtrain.demo.miniature import letter_tokenizer
from shardtrain.families.base.draws import Draws
from shardtrain.families.registry import FAMILIES
from shardtrain.methods.context import ROLLOUT
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster
from shardtrain.planning.layout import Layout
from shardtrain.training.setup.settings import resolve_config
from tests.config.test_parsing import settings_of
from tests.support import models
from tests.support.inprocess import CPU, algorithm_for, random_batch, whole_models
from tests.support.pairs import side_of, text_settings
from tests.support.tiers import tiered


def built(base, family, name, **settings):
    own = {"pretrained_model_name_or_path": base(family), "method": "full", "algorithm": name}
    algorithm = algorithm_for(own | text_settings(family) | settings)
    return algorithm, whole_models(algorithm)


def gradient(algorithm, loaded, batch):
    loaded["unet"].zero_grad()
    loss = algorithm.loss(algorithm.phases(0)[0], loaded, batch, CPU)
    loss.value.backward()
    return loss, torch.cat([p.grad.flatten() for p in loaded["unet"].parameters() if p.grad is not None])


def test_dmd2_has_no_gradient_while_the_critic_is_the_unguided_teacher(base):
    algorithm, loaded = built(base, "sd", "dmd2", teacher_guidance_scale=1)
    alike = gradient(algorithm, loaded, random_batch())[1].norm()
    models.perturbed(loaded["critic:unet"])
    assert alike < 1e-4 * gradient(algorithm, loaded, random_batch())[1].norm()


@pytest.mark.parametrize("quantize", ["no", "nf4"])
def test_dpo_starts_at_ln_2_and_swapping_the_pair_negates_its_gradient(base, quantize):
    (algorithm, loaded), batch = built(base, "sd", "dpo", quantize_frozen=quantize), random_batch()
    first, second = batch.raw["image"], batch.raw["conditioning"]
    (loss, forward), (_, backward) = (
        gradient(algorithm, loaded, batch._replace(raw=batch.raw | {"image": preferred, "rejected": rejected}))
        for preferred, rejected in ((first, second), (second, first))
    )
    # Beta magnifies the rounding of two copies of the model.
    assert loss.value.item() == pytest.approx(math.log(2), rel=5e-3)
    assert forward.norm() > 0
    assert (forward + backward).norm() < 1e-2 * forward.norm()


def test_nft_has_no_gradient_if_all_rewards_are_equal(base):
    algorithm, loaded = built(base, "sd", "nft", reward=("jpeg_size",))

    def norm(rewards):
        made = {"latents": torch.randn(2, 4, 8, 8), "advantages": algorithm.advantages(torch.tensor([rewards]))[0]}
        return gradient(algorithm, loaded, random_batch()._replace(encoded={ROLLOUT: made}))[1].norm()

    assert norm([3.0, 3.0]) < 1e-3 * norm([3.0, 4.0])


_SAMPLED = ["sd", "sdxl", "sd3", "flux", "qwen_image", "z_image", "flux2", "flux2_klein", "sana", "wan"]


@pytest.mark.parametrize("family", tiered(_SAMPLED, quick=["sdxl", "flux", "wan"]))
@pytest.mark.parametrize("steps", [1, 4])
def test_the_stock_pipeline_with_the_exported_scheduler_is_trainings_own_sampler(base, monkeypatch, family, steps):
    side, frames = 2 * side_of(family), {"num_frames": (5,)} if family == "wan" else {}
    algorithm, loaded = built(base, family, "dmd2", student_steps=steps, resolution=side, **frames)
    method, own = algorithm.method, algorithm.family
    batch = own.example_batch(method.fields, 1, usual_bucket(method.fields, algorithm._config))
    raw = {"image": torch.zeros_like(batch.raw["image"]), "caption": ["a cat"], "negative": [""]}
    batch = batch._replace(raw=raw, geometry=torch.tensor([[side, side, 0, 0, side, side]]).float())
    with torch.no_grad():
        context = algorithm.context(None, loaded, method.to_device(loaded, batch, CPU), Draws([0], CPU))
        latents = algorithm.sample(steps - 1, context)
        pixels = own.codec.decode(loaded, latents).clamp(0, 1)

    # The pipeline gets the same noise, in its own layout.
    in_tokens = family in ("flux", "qwen_image", "flux2", "flux2_klein")
    first, *later = (context.draws.normal(f"step {step} noise", latents.shape[1:]) for step in range(steps))
    later = [own.pack_latents(each) if in_tokens else each for each in (*later, first)]
    for module in (scheduling_lcm, scheduling_flow_match_euler_discrete):
        monkeypatch.setattr(module, "randn_tensor", lambda *arguments, **keywords: later.pop(0))
    config = method.pipeline_recipe(method.exports(algorithm.make_blueprints())).documents[
        "scheduler/scheduler_config.json"
    ]
    scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(family), scheduler=scheduler)
    start = own.pack_latents(first) if family in ("flux", "qwen_image") else first
    made = pipeline(**method.call_arguments("a cat", side, side), latents=start, output_type="pt")[0]
    torch.testing.assert_close(pixels.transpose(1, 2) if frames else pixels.view_as(made), made, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (
            "sd",
            {"algorithm": "dpo", "method": "controlnet"},
            "has no meaning for --method controlnet: choose full or lora",
        ),
        (
            "sd",
            {"algorithm": "dmd2", "validation_samples": 2},
            "--validation_samples is for --algorithm supervised or dpo",
        ),
        ("sd", {"algorithm": "dpo", "prompt_file": "a.txt"}, "--prompt_file is for --algorithm dmd2 or nft"),
        ("sd", {"algorithm": "dpo", "student_steps": 2}, "--student_steps is for --algorithm dmd2"),
        ("sd", {"algorithm": "nft"}, "needs --reward: jpeg_size, clip"),
        ("sd", {"algorithm": "nft", "reward": ("jpeg_size:much",)}, '"much" is not a number'),
        ("sd", {"algorithm": "nft", "reward": ("jpeg_size", "jpeg_size:2")}, "is given twice"),
        ("sd", {"algorithm": "nft", "reward": ("jpg_size",)}, 'did you mean "jpeg_size"'),
        ("sd", {"algorithm": "nft", "reward": ("clip",)}, "needs --reward_model"),
        ("wan_experts", {"algorithm": "dmd2", "expert": "high", "num_frames": (5,)}, "has two experts"),
        ("unconditional", {"algorithm": "dmd2", "teacher_guidance_scale": 3}, "has no prompts to guide by"),
    ],
)
def test_what_cannot_be_done_is_refused_at_the_start(base, family, settings, message):
    with pytest.raises(ShardtrainError, match=message):
        algorithm_for({"pretrained_model_name_or_path": base(family), "method": "full", **settings})


def test_a_step_distilled_base_is_no_teacher(base, tmp_path):
    shutil.copytree(base("sdxl"), tmp_path / "sdxl-turbo")
    with pytest.raises(ShardtrainError, match="distilled to 4 steps already"):
        algorithm_for({"pretrained_model_name_or_path": tmp_path / "sdxl-turbo", "method": "lora", "algorithm": "dmd2"})


def test_a_student_is_no_teacher(base, tmp_path):
    path = shutil.copytree(base("sd3"), tmp_path / "student") / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stochastic_sampling": True}))
    with pytest.raises(ShardtrainError, match="has a student's scheduler"):
        algorithm_for({"pretrained_model_name_or_path": tmp_path / "student", "method": "lora", "algorithm": "dmd2"})


def test_an_optimizers_own_rate_wins_and_idle_settings_are_noted():
    given = {"method": "lora", "algorithm": "nft", "optimizer": "prodigy", "snr_gamma": 5.0}
    config = resolve_config(given, FAMILIES["sd"])
    assert (config.learning_rate, idle_notes(config, given)) == (1, ["--snr_gamma has no effect with --algorithm nft"])


def test_a_reward_model_without_its_weights_is_refused_at_the_start(base, clip, tmp_path):
    (shutil.copytree(clip, tmp_path / "clip") / "model.safetensors").unlink()
    with pytest.raises(ShardtrainError, match=f"{tmp_path}/clip"):
        algorithm_for(
            {"pretrained_model_name_or_path": base("sd"), "method": "lora", "algorithm": "nft"}
            | {"reward": ("clip",), "reward_model": tmp_path / "clip"}
        )


def test_a_teacher_that_takes_its_guidance_gets_it_in_one_pass(base):
    algorithm, loaded = built(base, "flux", "dmd2", teacher_guidance_scale=2.5)
    seen = []
    for name in ("teacher:transformer", "transformer"):
        loaded[name].register_forward_pre_hook(
            lambda _, a, k, n=name: seen.append((n, k["guidance"][0])), with_kwargs=True
        )
    algorithm.loss(algorithm.phases(0)[0], loaded, random_batch(), CPU)
    assert seen == [*[("transformer", 2.5)] * 3, ("teacher:transformer", 2.5)]
    assert algorithm.method.call_arguments("a", 16, 16)["guidance_scale"] == 2.5


_SCRIPT = """--output_dir=out --mixed_precision=fp16 --dataset_name=kashif/pickascore --gradient_accumulation_steps=2
    --gradient_checkpointing --use_8bit_adam --rank=8 --report_to=wandb --lr_scheduler=constant --lr_warmup_steps=0
    --run_validation --validation_steps=200 --seed=0 --push_to_hub --dataset_split_name=validation
    --vae_encode_batch_size=8 --tracker_name=dpo --method lora --algorithm dpo"""


@pytest.mark.parametrize(
    ("family", "flags", "beta"),
    [
        ("sd", "--loss_type=sigmoid", 2500),
        ("sd", "--beta_dpo=1000 --no_hflip --random_crop", 1000),
        ("sdxl", "", 2500),
        ("sdxl", "--beta_dpo=1000 --is_turbo --resolution 512", 500),
    ],
)
def test_the_flags_of_diffusers_dpo_scripts_keep_their_meaning(base, family, flags, beta):
    given = settings_of(*_SCRIPT.split(), *flags.split())
    config, is_plain = resolve_config(given, FAMILIES[family]), "--no_hflip" not in flags
    assert (config.random_flip, config.center_crop, config.learning_rate) == (is_plain, is_plain, 5e-4)
    assert algorithm_for({**given, "pretrained_model_name_or_path": base(family)})._beta == beta


def test_turbo_trains_its_four_timesteps(base):
    (algorithm, loaded), batch, seen = built(base, "sd", "dpo", is_turbo=True), random_batch(["a"] * 24), set()
    loaded["unet"].register_forward_pre_hook(lambda _, given: seen.update(given[1].tolist()))
    algorithm.loss(
        algorithm.phases(0)[0], loaded, batch._replace(raw=batch.raw | {"rejected": batch.raw["image"]}), CPU
    )
    assert seen == {249, 499, 749, 999}


def test_jpeg_size_prefers_the_smaller_file_and_averages_a_clip():
    plain, noisy = Image.new("RGB", (16, 16)), models.noise_image(0)
    first, second, clip = JpegSize(None).score([plain, noisy, [plain, noisy]], "")
    assert first > second
    assert clip == pytest.approx((first + second) / 2)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("clip"), letter_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 16, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    CLIPModel(CLIPConfig(text_config=sizes | text, vision_config=sizes, projection_dim=8)).save_pretrained(folder)
    CLIPProcessor(CLIPImageProcessorPil(), tokenizer).save_pretrained(folder)
    return folder


def test_clip_scores_as_the_stock_model_does(base, clip):
    (reward,) = built(base, "sd", "nft", reward=("clip",), reward_model=clip)[0].rewards
    reward.load(CPU)
    pictures, model = [models.noise_image(0), Image.new("RGB", (24, 16), "red")], CLIPModel.from_pretrained(clip)
    inputs = CLIPProcessor.from_pretrained(clip)(text=["a cat"], images=pictures, return_tensors="pt")
    expected = (model(**inputs).logits_per_text[0] / model.logit_scale.exp()).tolist()
    assert reward.score([*pictures, pictures], "a cat") == pytest.approx([*expected, np.mean(expected)], abs=1e-5)
    assert reward.memory_bytes() == sum(parameter.nbytes for parameter in model.parameters())


def test_the_plan_counts_the_reward_model_and_the_sampling(base, clip):
    def estimator(**settings):
        own = {"pretrained_model_name_or_path": str(base("sd")), "method": "lora", "algorithm": "nft", "resolution": 16}
        job, config = planned_job(own | {"reward": ("jpeg_size",)} | settings, cluster := Cluster(1, 1, 2**30))
        return Estimator(job, config, cluster)

    layout, few, many = Layout("none", False), estimator(sampling_steps=1), estimator(sampling_steps=5)
    with_model = estimator(reward=("clip",), reward_model=str(clip)).held(layout).weights
    assert with_model - few.held(layout).weights == 4 * CLIPModel.from_pretrained(clip).num_parameters()
    # An update with one step has four forward passes for each sample, and a backward pass of one to two times that.
    forward = (many.work(layout).model_flops - few.work(layout).model_flops) / 4
    assert 4.5 < few.work(layout).model_flops / forward < 6.5
    assert "vae" not in few._job.unloaded_models
