"""The seam for algorithms, shown by a plug-in with two trained roles, a frozen one and an average."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from diffusers.optimization import get_scheduler
from peft import LoraConfig
from safetensors.torch import load_file

from shardtrain.algorithms.algorithm import Algorithm, Phase
from shardtrain.commands.plan import planned_job
from shardtrain.config.groups.families import DiffusionSettings, FlowMatchingSettings
from shardtrain.config.plugins import load_plugins
from shardtrain.families.base.draws import Draws
from shardtrain.families.base.objectives import Diffusion, FlowMatching
from shardtrain.methods.context import Context
from shardtrain.methods.full import Full
from shardtrain.methods.roles import FrozenRole, TrainedRole
from shardtrain.planning.auto import predictions
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.seeds import derive_seed
from tests.algorithms.post_training import WHOLE
from tests.support import emulated_gpu, models
from tests.support.faults import before_updates, fail_at
from tests.support.inprocess import CPU, config_and_method, method_for, whole_models
from tests.support.measuring import measure_updates
from tests.support.pairs import pair_settings
from tests.support.ranks import Job
from tests.support.reference import batches, draw, images
from tests.support.runs import (
    COMMON,
    assert_identical,
    assert_same_training,
    column,
    metrics,
    refused,
    start,
    stored,
    stored_group,
    train,
)

RIVALS = {"plugin": [Path(__file__).with_name("rivals.py")], "algorithm": "rivals", "lr_warmup_steps": 0}
RIVALS["train_text_encoder"] = None
full = pytest.mark.full


def plain_loop(settings, global_batch):
    """The plug-in's algorithm over four separate stock UNets. It returns their weights at the start and at the end."""
    data, is_lora = settings["train_data_dir"], settings["method"] == "lora"
    pipeline = DiffusionPipeline.from_pretrained(settings["pretrained_model_name_or_path"])
    scheduler, teacher = DDPMScheduler.from_config(pipeline.scheduler.config), pipeline.unet
    model = deepcopy(teacher)
    if is_lora:
        model.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_k", "to_q", "to_v", "to_out.0"]))
        # Only the adapter's random start is taken from the trainer.
        own = {name: settings[name] for name in ("pretrained_model_name_or_path", "method", "seed")}
        model.load_state_dict(whole_models(method_for(own))["unet"].state_dict())
    roles = {"model": model, "critic": deepcopy(model), "old": deepcopy(model)}

    def weights():
        def stored_name(role, name):
            prefix = "" if role == "model" else f"{role}:"
            return f"unet.{name.replace('default', f'{prefix}default')}" if is_lora else f"{prefix}unet.{name}"

        return {
            role: {stored_name(role, name): p.detach().clone() for name, p in net.named_parameters() if p.requires_grad}
            for role, net in roles.items()
        }

    optimizers, schedules, first, logged = {}, [], weights(), []
    for role, rate, schedule in (("model", settings["learning_rate"], "constant"), ("critic", 0.02, "linear")):
        trained = [parameter for parameter in roles[role].parameters() if parameter.requires_grad]
        optimizers[role] = torch.optim.AdamW(trained, rate, eps=settings["adam_epsilon"])
        schedules.append(get_scheduler(schedule, optimizers[role], None, 0, settings["max_train_steps"]))

    def step(role, loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(roles[role].parameters(), 1.0)
        optimizers[role].step()
        optimizers[role].zero_grad()
        return loss.item()

    def noised(latents, seeds, prefix=""):
        noise = draw(seeds, f"{prefix}noise", torch.randn, latents.shape[1:])
        timesteps = draw(seeds, f"{prefix}timestep", torch.randint, 1000, ())
        return scheduler.add_noise(latents, noise, timesteps), timesteps, noise

    for update, (rows, sample_seeds) in enumerate(batches(data, settings, global_batch)):
        with torch.no_grad():
            encoded = pipeline.vae.encode(2 * images(data / row["file_name"] for row in rows) - 1).latent_dist
            text = pipeline.encode_prompt([row["text"] for row in rows], "cpu", 1, False)[0]
        logged.append({})
        for place in range(1 if update % 2 else 3):
            seeds = [derive_seed(seed, "phase", place) if place else seed for seed in sample_seeds]
            latents = encoded.mean + encoded.std * draw(seeds, "latent", torch.randn, encoded.mean.shape[1:])
            noisy, timesteps, noise = noised(latents * pipeline.vae.config.scaling_factor, seeds)
            with torch.no_grad():
                said = {name: net(noisy, timesteps, text).sample for name, net in {**roles, "teacher": teacher}.items()}
            if place == 0:
                target = noise + said["critic"] + said["old"] - 2 * said["teacher"]
                logged[-1]["loss"] = step("model", (model(noisy, timesteps, text).sample - target).square().mean())
                logged[-1]["drift"] = (said["model"] - said["teacher"]).square().mean().item()
                continue
            variance = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
            clean = (noisy - (1 - variance).sqrt() * said["model"]) / variance.sqrt()
            noisy, timesteps, noise = noised(clean.tanh(), seeds, "again ")
            loss = step("critic", (roles["critic"](noisy, timesteps, text).sample - noise).square().mean())
            logged[-1]["critic_loss"] = logged[-1].get("critic_loss", 0) + loss / 2
        with torch.no_grad():
            for average, current in zip(roles["old"].parameters(), model.parameters(), strict=True):
                average.lerp_(current, 1 - 1 / (update + 2))
        for schedule in schedules:
            schedule.step()
    return first, weights(), logged


def assert_like_plain_loop(run, reference):
    first, last, logged = reference
    found = stored_group(run / "checkpoint-3")
    assert found.keys() == {name for weights in last.values() for name in weights}
    for role, expected in last.items():
        assert_same_training({name: found[name] for name in expected}, expected, first[role])
    for row, expected in zip(metrics(run), logged, strict=True):
        own = {name: row[name] for name in ("loss", "drift", "critic_loss") if name in row}
        assert own == pytest.approx(expected, rel=1e-3, abs=1e-9)


@pytest.fixture(scope="module", params=["lora", pytest.param("full", marks=full)])
def rivals(request, base, data):
    """The settings of three updates of six samples, and what the plain loop makes of them."""
    settings = {**COMMON, **RIVALS, "pretrained_model_name_or_path": base("sd"), "train_data_dir": data}
    settings |= {"method": request.param, "global_batch_size": 6, "train_batch_size": 1, "checkpointing_steps": 2}
    return settings, plain_loop(settings, 6)


@pytest.fixture(scope="module")
def on_three(rivals, tmp_path_factory):
    settings = {**rivals[0], "output_dir": tmp_path_factory.mktemp("three"), "recompute": "full", "use_ema": True}
    train(settings, ranks=3)
    return settings


def test_three_sharded_ranks_match_a_plain_loop(rivals, on_three):
    assert_like_plain_loop(on_three["output_dir"], rivals[1])


def test_only_the_model_is_averaged_and_exported(on_three):
    run, is_lora = on_three["output_dir"], on_three["method"] == "lora"
    averages = stored_group(run / "checkpoint-3", "ema")
    assert averages.keys() == {name for name in stored_group(run / "checkpoint-3") if ":" not in name}
    file = "pytorch_lora_weights.safetensors" if is_lora else "unet/diffusion_pytorch_model.safetensors"
    exported = {key.removeprefix("unet."): tensor for key, tensor in load_file(run / file).items()}
    assert_identical(exported, {re.sub(r"^unet\.|default\.", "", name): each for name, each in averages.items()})


def test_one_rank_resumes_from_three_with_every_role_and_optimizer(rivals, on_three, tmp_path):
    checkpoint = on_three["output_dir"] / "checkpoint-2"
    settings = {**on_three, **WHOLE, "output_dir": tmp_path, "resume_from_checkpoint": checkpoint}
    train({**settings, "train_batch_size": 6, "validation_prompt": "a", "validation_inference_steps": 1}, ranks=1)
    found, expected, before = map(stored, (tmp_path / "checkpoint-3", checkpoint.with_name("checkpoint-3"), checkpoint))
    for kind in ("model/", "optimizer/", "ema/"):
        for role in ("", "critic:", "old:"):
            names = [n for n in expected if n.startswith(kind) and "".join(re.findall(r"\w+:", n)) == role]
            assert bool(names) == (kind + role not in ("optimizer/old:", "ema/critic:", "ema/old:"))
            if names:
                assert_same_training(*({name: each[name] for name in names} for each in (found, expected, before)))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {**WHOLE, "train_batch_size": 6}),
        pytest.param(3, {**WHOLE, "precompute": "on", "recompute": "selective"}, marks=full),
        pytest.param(2, {"sharding_strategy": "grad_op", "defer_gradient_sync": "on"}, marks=full),
        pytest.param(2, {"cpu_offload": True, "shard_frozen": "off"}, marks=full),
        pytest.param(4, {"sharding_strategy": "hybrid", "shard_group_size": 2, "context_parallel_size": 1}, marks=full),
    ],
    ids=["one rank", "replicas", "deferred", "offloaded", "hybrid"],
)
def test_other_layouts_match_a_plain_loop(rivals, tmp_path, ranks, layout):
    settings, reference = {**rivals[0], **layout, "output_dir": tmp_path}, rivals[1]
    if ranks == 4:
        settings["global_batch_size"], reference = 8, plain_loop(settings, 8)
    train(settings, ranks)
    assert_like_plain_loop(tmp_path, reference)


@pytest.mark.full
@pytest.mark.parametrize("rivals", ["lora"], indirect=True)
def test_a_failure_between_phases_loses_none_of_them(on_three, tmp_path):
    def plant(rank):
        before_updates(lambda update: update == 3 and fail_at(Context, "clean_estimate", 3))

    settings = {**on_three, "output_dir": tmp_path, "checkpointing_steps": 100}
    with start(settings, ranks=3, before=plant) as job:
        assert 0 not in job.wait()
    progress = json.loads((tmp_path / "checkpoint-2/manifest.json").read_text())["progress"]
    assert len(progress["finished_phases"]) == 2
    train({**settings, "resume_from_checkpoint": "latest"}, ranks=3)
    assert_identical(stored(tmp_path / "checkpoint-3"), stored(on_three["output_dir"] / "checkpoint-3"))
    assert column(tmp_path, "loss") == column(on_three["output_dir"], "loss")


@pytest.mark.parametrize("rivals", ["lora"], indirect=True)
def test_another_algorithm_does_not_resume(on_three, tmp_path):
    settings = {**on_three, "output_dir": tmp_path, "resume_from_checkpoint": on_three["output_dir"] / "checkpoint-2"}
    assert "was trained with --algorithm rivals, not supervised" in refused({**settings, "algorithm": None})


@full
@pytest.mark.parametrize(
    ("family", "method", "options", "layout"),
    [
        ("sd", "controlnet", {}, {}),
        ("sd", "lora", {"use_dora": True, "mixed_precision": "no"}, {"validation_mode": "sharded"}),
        ("flux", "lora", {"quantize_frozen": "int8"}, {"context_parallel_size": 2}),
        ("flux", "full", {"quantize_frozen": "int8"}, {"context_parallel_size": 2, "recompute": "full"}),
    ],
)
def test_other_pairs_give_one_ranks_result_on_two(base, data, tmp_path, family, method, options, layout):
    settings = {**pair_settings(family, method, base, data), **RIVALS, **options, "global_batch_size": 2}
    settings |= {"train_batch_size": 1, "checkpointing_steps": 1, "validation_samples": 1}
    train({**settings, **WHOLE, "output_dir": tmp_path / "one"}, ranks=1)
    train({**settings, **layout, "output_dir": tmp_path / "two"}, ranks=2)
    paths = "two/checkpoint-3", "one/checkpoint-3", "one/checkpoint-1"
    assert_same_training(*(stored_group(tmp_path / path) for path in paths), tolerance=1e-2)
    losses = [metrics(tmp_path / run)[-1]["validation_loss"] for run in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("rivals", ["lora"], indirect=True)
def test_the_frozen_role_includes_a_starting_lora_also_after_a_resume(on_three, tmp_path):
    settings = {**on_three, **WHOLE, "output_dir": tmp_path, "lora_model_name_or_path": on_three["output_dir"]}
    train({**settings, "train_batch_size": 6, "max_train_steps": 1}, ranks=1)
    train({**settings, "train_batch_size": 6, "max_train_steps": 2, "resume_from_checkpoint": "latest"}, ranks=1)
    first, second = column(tmp_path, "drift")
    assert first < 1e-4 * second
    found = stored_group(tmp_path / "checkpoint-2")
    teacher = {name.replace("teacher:", ""): tensor for name, tensor in found.items() if "teacher:" in name}
    assert_identical(teacher, stored_group(on_three["output_dir"] / "checkpoint-3", "ema"))


@full
@pytest.mark.parametrize("method", ["lora", "full"])
def test_graphs_replay_every_phase_with_the_bits_of_the_eager_path(base, data, tmp_path, method):
    def emulate(rank):
        emulated_gpu.install()
        before_updates(lambda update: print(f"\nreplays: {len(emulated_gpu.replays)}"))

    settings = {**pair_settings("sd", method, base, data), **RIVALS, **WHOLE, "mixed_precision": "bf16"}
    settings |= {"max_train_steps": 6, "train_batch_size": 1, "recompute": "full"}
    output = train({**settings, "cuda_graphs": "on", "output_dir": tmp_path / "on"}, ranks=1, before=emulate)
    train({**settings, "output_dir": tmp_path / "off"}, ranks=1, before=emulate)
    assert_identical(stored(tmp_path / "on/checkpoint-6"), stored(tmp_path / "off/checkpoint-6"))
    *_, third, fourth, fifth = map(int, re.findall(r"replays: (\d+)", output))
    assert (fourth - third, fifth - fourth) == (1, 3)


def predicted(settings):
    """Plan in a process of its own, since a plug-in stays registered."""

    def work():
        load_plugins([str(path) for path in RIVALS["plugin"]])
        own = {name: value for name, value in settings.items() if name != "plugin" and value is not None}
        job, config = planned_job({**own, "report_to": ()}, cluster := Cluster(2, 2, 2**30))
        return next(predictions(Estimator(job, config, cluster), config))

    with Job(work, 1) as job:
        return job.results(120)[0]


@full
@pytest.mark.parametrize(
    "layout", [{"method": "lora"}, {"method": "full"}, {**WHOLE, "method": "full"}], ids=["lora", "full", "whole"]
)
def test_the_plan_counts_every_role_and_phase(data, tmp_path, layout):
    model = models.write("sd", tmp_path / "model", unet={"block_out_channels": [64, 128]})
    settings = {**COMMON, **RIVALS, **layout, "pretrained_model_name_or_path": str(model), "resolution": 48}
    output = train({**settings, "train_data_dir": data, "output_dir": tmp_path / "run"}, before=measure_updates)
    measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
    prediction = predicted(settings)
    assert prediction.held.resident == pytest.approx(measured["resident"], rel=0.01)
    assert prediction.peak == pytest.approx(measured["resident"] + measured["extra"], rel=0.1)
    assert prediction.sent_bytes == pytest.approx(measured["sent"], rel=0.1)


def algorithm_with(base, roles=(), phases=None, **settings):
    class Sketch(Algorithm):
        name = "sketch"

    Sketch.roles = lambda self: roles
    Sketch.phases = lambda self, update: phases or [Phase("only", self.method.denoising_loss)]
    Sketch.__abstractmethods__ = frozenset()
    config, method = config_and_method({"pretrained_model_name_or_path": base("sd"), "method": "lora", **settings})
    return Sketch(method, config, 0)


def test_a_frozen_role_beside_a_new_lora_has_no_weights(base):
    def shapes(*roles):
        blueprints = algorithm_with(base, roles).make_blueprints()
        return {name: [p.shape for p in blueprint.model.parameters()] for name, blueprint in blueprints.items()}

    assert shapes(FrozenRole("teacher")) == shapes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"roles": [FrozenRole("model")]}, 'the role "model" needs a name of its own'),
        ({"roles": [FrozenRole("my teacher")]}, "of lower-case letters"),
        ({"roles": [TrainedRole("critic")]}, 'no phase of the first update trains the role "critic"'),
        ({"roles": [FrozenRole("teacher")], "phases": [Phase("a", print, "teacher")]}, "which is no TrainedRole"),
        ({"roles": [TrainedRole("critic")], "phases": [Phase("a", print, "critic")]}, 'update 0 trains "model"'),
        ({"roles": [FrozenRole("teacher")], "train_text_encoder": True}, "cannot train the text_encoder"),
    ],
)
def test_roles_and_phases_that_cannot_work_are_refused(base, arguments, message):
    with pytest.raises(ShardtrainError, match=message):
        algorithm_with(base, **arguments).make_blueprints()


def test_a_methods_own_loss_terms_are_not_dropped_in_silence(base, monkeypatch):
    monkeypatch.setattr(Full, "loss_terms", lambda *arguments: {})
    with pytest.raises(ShardtrainError, match="would pass over the `loss_terms` of --method full"):
        algorithm_with(base, method="full").make_blueprints()


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "flow"])
def test_a_perfect_prediction_implies_the_clean_latents(kind):
    if kind == "flow":
        objective = FlowMatching(dict(FlowMatchEulerDiscreteScheduler(shift=3).config), FlowMatchingSettings())
    else:
        objective = Diffusion(dict(DDPMScheduler(prediction_type=kind).config), DiffusionSettings())
    clean = torch.randn(8, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    noised = objective.noised(clean, Draws(list(range(8)), CPU))
    torch.testing.assert_close(objective.clean_estimate(noised.target, noised), clean, rtol=0, atol=1e-4)
