"""DMD2, DPO and NFT against plain loops, on any layout, and for every family."""

import json
import math
import os
import re
import shutil
import signal
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig
from PIL import Image

from benchmarks.plain_algorithms import PlainDmd2, PlainDpo, PlainNft
from shardtrain.cli import main
from shardtrain.commands.plan import planned_job
from shardtrain.optim.optimizer import Optimizer
from shardtrain.planning.auto import predictions
from shardtrain.planning.estimator import Estimator
from shardtrain.planning.job import Cluster
from shardtrain.training.hooks import add_update_hook
from shardtrain.utils.seeds import derive_seed
from tests.algorithms.post_training import OWN, WHOLE, paired, settings_for
from tests.support import emulated_gpu, models
from tests.support.faults import before_calls, before_updates
from tests.support.inprocess import method_for, whole_models
from tests.support.measuring import measure_updates
from tests.support.pairs import ALL_PAIRS, text_settings, validation_settings
from tests.support.ranks import on_ranks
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
from tests.support.tiers import full, slow, tiered
from tests.test_docs import blocks

PLAIN_FLOW = {"weighting_scheme": "none", "precondition_outputs": False}


def plain_loop(settings):
    """The trained weights at the start and the end, their first clipped gradients, and each update's metrics."""
    data, algorithm = settings["train_data_dir"], settings["algorithm"]
    pipeline = DiffusionPipeline.from_pretrained(settings["pretrained_model_name_or_path"])
    name = "unet" if hasattr(pipeline, "unet") else "transformer"
    model, vae = deepcopy(getattr(pipeline, name)), pipeline.vae
    if settings["method"] == "lora":
        model.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=["to_k", "to_q", "to_v", "to_out.0"]))
        # Only the adapter's random start is taken from the trainer.
        own = {key: settings[key] for key in ("pretrained_model_name_or_path", "method", "seed")}
        model.load_state_dict(whole_models(method_for(own))[name].state_dict())
    options = {"rate": settings["learning_rate"], "epsilon": settings["adam_epsilon"]}
    plain = {
        "dmd2": lambda: PlainDmd2(pipeline, model, steps=2, seed=settings["seed"], **options),
        "dpo": lambda: PlainDpo(pipeline, model, **options),
        "nft": lambda: PlainNft(pipeline, model, steps=2, group=2, beta=0.5, **options),
    }[algorithm]()

    def named(value_of):
        return {f"{name}.{key}": value_of(p).detach().clone() for key, p in model.named_parameters() if p.requires_grad}

    @torch.no_grad()
    def encoded(prompts):
        if name == "unet":
            return {"encoder_hidden_states": pipeline.encode_prompt(prompts, "cpu", 1, False)[0]}
        text = pipeline.encode_prompt(prompts, None, None, do_classifier_free_guidance=False, max_sequence_length=8)
        return {"encoder_hidden_states": text[0], "pooled_projections": text[2]}

    @torch.no_grad()
    def latents(files, seeds):
        found = vae.encode(2 * images(data / file for file in files) - 1).latent_dist
        drawn = found.mean + found.std * draw(seeds, "latent", torch.randn, found.mean.shape[1:])
        return (drawn - (vae.config.shift_factor or 0)) * vae.config.scaling_factor

    first, logged = named(lambda p: p), []
    for number, (rows, seeds) in enumerate(batches(data, settings, 6)):
        text, own = encoded([row["text"] for row in rows]), latents([row["file_name"] for row in rows], seeds)
        if algorithm == "dpo":
            others = [f"images/{(int(re.search('[0-9]+', row['file_name'])[0]) + 1) % 7}.png" for row in rows]
            logged.append(plain.update(torch.cat([own, latents(others, seeds)]), text, seeds, 20, 0.1))
        elif algorithm == "dmd2":
            logged.append(plain.update(number, own.shape[1:], (text, encoded([""] * 6)), seeds, 3.0, 2))
        else:
            logged.append(plain.update(number, own.shape[1:], text, seeds, lambda picture: np.asarray(picture).mean()))
        if not number:
            moments = named(lambda p: plain.optimizer.state[p].get("exp_avg", torch.zeros_like(p)))
    return first, named(lambda p: p), moments, logged


CASES = [(algorithm, "sd", "lora") for algorithm in OWN]


@pytest.fixture(
    scope="module",
    params=[*CASES, *(full((algorithm, "sd3", "full")) for algorithm in OWN)],
    ids="-".join,
)
def on_three(request, base, data, tmp_path_factory):
    """Three updates of six samples on three sharded ranks, with accumulation and recomputation."""
    algorithm, family, _ = request.param
    settings = {**COMMON, **settings_for(*request.param, base, data), **(PLAIN_FLOW if family == "sd3" else {})}
    settings |= {"global_batch_size": 6, "train_batch_size": 1, "recompute": "full", "checkpointing_steps": 1}
    settings |= {"output_dir": tmp_path_factory.mktemp(algorithm), "adam_weight_decay": 0, "precompute": "auto"}
    settings |= {"teacher_guidance_scale": 3} if algorithm == "dmd2" else {}
    settings |= {"learning_rate": 1e-3, "center_crop": True}
    train(settings, ranks=3)
    return settings


def test_three_ranks_match_a_plain_loop_in_loss_gradients_and_weights(on_three):
    run, (first, last, moments, logged) = on_three["output_dir"], plain_loop(on_three)
    for row, expected in zip(metrics(run), logged, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=5e-3)
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    found = stored_group(run / "checkpoint-1", "optimizer")
    zeros = {name: torch.zeros_like(moment) for name, moment in moments.items()}
    assert_same_training({name: found[f"{name}.exp_avg"] for name in moments}, moments, zeros, tolerance=5e-3)
    weights = stored_group(run / "checkpoint-3")
    assert_same_training({name: weights[name] for name in last}, last, first, tolerance=1e-2)


def test_a_run_that_is_killed_within_an_update_resumes_on_one_rank(on_three, tmp_path):
    def plant(rank):
        before_calls(Optimizer, "step", lambda count, *_: count == last_step and os._exit(9))

    source, last_step = on_three["output_dir"], 6 if on_three["algorithm"] == "dmd2" else 2
    shutil.copytree(source / "checkpoint-1", tmp_path / "checkpoint-1")
    settings = {**on_three, **WHOLE, "output_dir": tmp_path, "resume_from_checkpoint": "latest", "recompute": "off"}
    settings |= {"train_batch_size": 6, "async_checkpointing": False}
    with start(settings, ranks=1, before=plant) as job:
        assert job.wait() == [9], job.output
    assert "at step 2" in train(settings, ranks=1)
    paths = tmp_path / "checkpoint-3", source / "checkpoint-3", source / "checkpoint-1"
    for group in ("model", "optimizer"):
        assert_same_training(*(stored_group(path, group) for path in paths), tolerance=1e-2)


@pytest.mark.full
def test_a_resume_on_the_same_ranks_gives_the_same_bits(on_three, tmp_path):
    source = on_three["output_dir"]
    train({**on_three, "output_dir": tmp_path, "resume_from_checkpoint": source / "checkpoint-2"}, ranks=3)
    assert_identical(stored(tmp_path / "checkpoint-3"), stored(source / "checkpoint-3"))


@pytest.mark.full
@pytest.mark.parametrize("algorithm", OWN)
def test_a_quantised_base_with_divided_tokens_gives_one_ranks_result(base, data, tmp_path, algorithm):
    settings = {**settings_for(algorithm, "flux", "lora", base, data), "quantize_frozen": "int8"}
    settings |= {"global_batch_size": 2, "train_batch_size": 1, "checkpointing_steps": 1, "learning_rate": 1e-3}
    train({**settings, **WHOLE, "output_dir": tmp_path / "one"}, ranks=1)
    train({**settings, "context_parallel_size": 2, "recompute": "full", "output_dir": tmp_path / "two"}, ranks=2)
    paths = "two/checkpoint-3", "one/checkpoint-3", "one/checkpoint-1"
    assert_same_training(*(stored_group(tmp_path / path) for path in paths), tolerance=1e-2)


def _family_cases():
    some = {("dmd2", "wan_ti2v_i2v"), ("dpo", "wan"), ("nft", "wan_i2v"), ("dmd2", "qwen_image"), ("dpo", "flux2_edit")}
    some |= {("nft", "flux2"), ("dmd2", "unconditional"), ("dpo", "z_image")}
    some |= {("dmd2", "sd_inpainting"), ("nft", "flux_concat")}
    for family in dict(pair for pair in ALL_PAIRS if pair[1] in ("full", "lora") and "vace" not in pair[0]):
        for algorithm in OWN if family not in ("wan_high", "wan_i2v_low") else ["dpo"]:
            if not (algorithm == "dmd2" and family.endswith(("_inpaint", "_concat"))):
                yield (full if (algorithm, family) in some else slow)(algorithm, family)


@pytest.mark.parametrize(("algorithm", "family"), [*_family_cases()])
def test_every_family_trains_and_validates(base, data, tmp_path, algorithm, family):
    method = "full" if family == "unconditional" else "lora"
    settings = settings_for(algorithm, family, method, base, data) | validation_settings(family, method, data)
    settings |= {"output_dir": tmp_path, "max_train_steps": 2, "checkpointing_steps": 1, "precompute": "auto"}
    train({**settings, **WHOLE, "train_batch_size": 1 if family.startswith("qwen_image_edit") else 2}, ranks=1)
    first, second = column(tmp_path, "grad_norm")
    # A critic starts as the teacher, so only guidance by a second pass gives the first update a gradient.
    is_one_pass = family in ("flux", "flux_kontext", "flux_fill", "flux_canny", "flux2", "flux2_edit", "unconditional")
    assert (first < 1e-3 * second, 0 < second < math.inf) == (algorithm == "dmd2" and is_one_pass, True)
    assert (tmp_path / "validation/step-2/contact-sheet.png").exists()
    if algorithm == "dpo":
        first = metrics(tmp_path)[0]
        assert first["loss"] - 0.1 * first["preferred_loss"] == pytest.approx(math.log(2), rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("algorithm", OWN)
def test_graphs_give_the_bits_of_the_eager_path_on_the_emulated_gpu(base, data, tmp_path, algorithm):
    settings = {**settings_for(algorithm, "sd", "lora", base, data), **WHOLE, "mixed_precision": "bf16"}
    settings |= {"max_train_steps": 4, "train_batch_size": 1}
    for mode in ("off", "on"):
        run = {**settings, "cuda_graphs": mode, "output_dir": tmp_path / mode}
        output = train(run, ranks=1, before=lambda rank: emulated_gpu.install())
    assert "Replaying CUDA graphs" in output
    assert "CUDA graphs are off" not in output
    assert_identical(stored(tmp_path / "on/checkpoint-4"), stored(tmp_path / "off/checkpoint-4"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "failed with KeyError: 'no such face'"),
        full("nan", "must give 2 finite numbers, and gave [nan, nan]"),
        full("hang", "gave no answer in 15 s"),
    ],
)
def test_a_reward_that_goes_wrong_on_one_rank_costs_no_finished_update(base, data, tmp_path, fault, message):
    settings = settings_for("nft", "sd", "lora", base, data) | {"reward": ["jpeg_size:0.5", "faulty"]}
    settings |= {"reward_fault": fault, "output_dir": tmp_path, "train_batch_size": 1, "timeout_seconds": 30}
    output = refused(settings, ranks=2)
    assert re.search(rf'--reward faulty, on the samples of "picture .", {re.escape(message)}', output)
    assert json.loads((tmp_path / "checkpoint-2/manifest.json").read_text())["step"] == 2
    for row in metrics(tmp_path):
        assert row["reward"] == pytest.approx(0.5 * row["reward_jpeg_size"] + row["reward_faulty"])


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["dmd2", "nft"])
def test_a_stop_is_heard_within_an_update_and_the_resume_has_the_same_bits(base, data, tmp_path, algorithm):
    def plant(rank):
        def request_stop(update):
            if update == 2 and rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)

        before_updates(request_stop)

    settings = {**settings_for(algorithm, "sd", "lora", base, data), "lora_dropout": 0.3, "train_batch_size": 1}
    train({**settings, "output_dir": tmp_path / "unbroken"})
    with start({**settings, "output_dir": tmp_path / "run"}, before=plant) as job:
        job.wait()
    progress = json.loads((tmp_path / "run/checkpoint-1/manifest.json").read_text())["progress"]
    assert len(progress.get("finished_phases", ())) == (algorithm == "dmd2")
    train({**settings, "output_dir": tmp_path / "run", "resume_from_checkpoint": "latest"})
    assert_identical(stored(tmp_path / "run/checkpoint-3"), stored(tmp_path / "unbroken/checkpoint-3"))


@pytest.mark.full
def test_samples_that_are_not_finite_lead_back_to_a_sound_checkpoint(base, data, tmp_path):
    def plant(rank):
        @contextmanager
        def ruin(state):
            yield
            for shard in state.roles["old"].parallel.parameters.values() if state.progress.step == 2 else ():
                shard.data.fill_(1e30)

        add_update_hook(ruin)

    settings = {
        **settings_for("nft", "sd", "lora", base, data),
        **WHOLE,
        "output_dir": tmp_path,
        "checkpointing_steps": 1,
    }
    assert "the samples after update 2 are not finite" in refused(settings, ranks=2, before=plant)
    assert "checkpoint-1, at step 1" in train({**settings, "resume_from_checkpoint": "latest"})


@pytest.mark.full
@pytest.mark.parametrize("algorithm", OWN)
def test_the_plan_is_within_a_tenth_of_a_real_run(data, tmp_path, algorithm):
    model = models.write("sd", tmp_path / "model", unet={"block_out_channels": [64, 128]})
    settings = {**COMMON, **OWN[algorithm], "plugin": None, "reward": ("jpeg_size",) if algorithm == "nft" else None}
    settings |= {
        "pretrained_model_name_or_path": str(model),
        "method": "lora",
        "algorithm": algorithm,
        "resolution": 48,
    }
    # The measured update has the steps of the one that is traced only if there is no other.
    settings |= {"student_steps": 1} if algorithm == "dmd2" else {}
    source = {"train_data_dir": data, "jsonl_for_train": paired(data) if algorithm == "dpo" else None}
    output = train({**settings, **source, "output_dir": tmp_path / "run"}, before=measure_updates)
    measured = {name: int(value) for name, value in re.findall(r"measured (\w+) (\d+)", output)}
    given = {name: value for name, value in settings.items() if value is not None} | {"report_to": ()}
    job, config = planned_job(given, cluster := Cluster(2, 2, 2**30))
    predicted = next(predictions(Estimator(job, config, cluster), config))
    assert predicted.peak == pytest.approx(measured["resident"] + measured["extra"], rel=0.1)
    assert predicted.sent_bytes == pytest.approx(measured["sent"], rel=0.1)


CONFIGS = sorted((Path(__file__).parents[2] / "configs/post_training").iterdir())


@pytest.mark.parametrize("path", tiered(CONFIGS, quick=[CONFIGS[3]]), ids=lambda path: path.stem)
def test_each_config_trains_a_tiny_model_whose_snippet_makes_the_validation_sample(base, data, tmp_path, path):
    family, _, algorithm = path.stem.rpartition("_")
    tiny = {"pretrained_model_name_or_path": base(family), "output_dir": tmp_path / "out", "config": path}
    tiny |= {
        "resolution": 16,
        "bucket_list": "16,16",
        "global_batch_size": 2,
        "max_train_steps": 1,
        "mixed_precision": "no",
    }
    tiny |= {"validation_prompt": "a cat", "num_validation_images": 1, **text_settings(family)}
    tiny |= {"num_frames": 5} if family == "wan" else {}
    (prompts := tmp_path / "prompts.txt").write_text("a cat\na dog\n")
    tiny |= {
        "dmd2": {"prompt_file": prompts, "critic_updates": 1},
        "dpo": {"jsonl_for_train": paired(data), "train_data_dir": data, "validation_inference_steps": 2},
        "nft": {"prompt_file": prompts, "reward": "jpeg_size", "sampling_steps": 2, "validation_inference_steps": 2},
    }[algorithm]
    output = train({**dict.fromkeys(COMMON), **tiny}, ranks=1)
    snippet, namespace = dedent(output.rpartition("loads with:")[2]), {}
    assert ("num_inference_steps=4" in snippet) == (algorithm == "dmd2")
    assert snippet.strip() in (tmp_path / "out/README.md").read_text()
    seed = derive_seed(0, "validation", 0, 0)
    torch.manual_seed(seed)
    exec(snippet.replace("pipeline(", f"pipeline(generator=torch.Generator().manual_seed({seed}), "), namespace)
    if family == "wan":
        assert namespace["frames"].shape == (5, 16, 16, 3)
    else:
        validated = Image.open(tmp_path / "out/validation/step-1/prompt-0-image-0.png")
        assert np.abs(np.asarray(namespace["image"], int) - np.asarray(validated, int)).max() <= 1


@pytest.mark.full
@pytest.mark.parametrize("number", range(3))
def test_the_manuals_commands_run(base, data, tmp_path, monkeypatch, number):
    (tmp_path / "PROMPTS").write_text("a cat\n")
    (tmp_path / "configs").symlink_to(CONFIGS[0].parents[1])
    for name in ("images", "rejected"):
        shutil.copytree(data / "images", tmp_path / "PAIRS" / name)
    tiny = f"--pretrained_model_name_or_path {base('sdxl')} --resolution 16 --max_train_steps 1 --global_batch_size 1"
    tiny += [" --critic_updates 1", " --default_caption a", " --reward jpeg_size --sampling_steps 1"][number]
    monkeypatch.chdir(tmp_path)
    on_ranks(1, lambda: main([*blocks("post-training.md", "sh")[number].split()[1:], *tiny.split()]))
    (row,) = metrics(*tmp_path.glob("sdxl-*"))
    assert ["critic_loss", "validation_accuracy", "reward_jpeg_size"][number] in row
