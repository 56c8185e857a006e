"""What a run leaves around its result: trackers, the held-out loss, the model card and the Hub."""

import re

import pytest
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.hub import TOKEN
from tests.support.pairs import validation_settings
from tests.support.runs import column, metrics, refused, start, train


def test_the_real_clients_get_the_metrics_and_the_images_offline(job, data, tmp_path):
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    run, settings = (
        job["output_dir"],
        {**job, **validation_settings("sd", "controlnet", data), "report_to": ["tensorboard", "wandb", "mlflow"]},
    )
    with start(settings, env=environment) as running:
        running.results()
        assert (running._folder / "1.log").read_text() == "", "only rank 0 speaks"

    required = {"step", "loss", "grad_norm", "lr", "step_seconds", "samples_per_second", "peak_memory_bytes"}
    assert all(required <= row.keys() for row in metrics(run))
    events = EventAccumulator(str(run / "logs/shardtrain")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(run, "loss"))
    assert [image.step for image in events.Images("validation")] == [2, 3]
    (losses,) = (tmp_path / "mlruns").rglob("metrics/loss")
    assert [float(line.split()[1]) for line in losses.read_text().splitlines()] == column(run, "loss")
    assert len(list((run / "logs").rglob("artifacts/validation/step-*.png"))) == 2
    (record,) = (run / "logs/wandb").glob("offline-run-*/*.wandb")
    assert b"grad_norm" in record.read_bytes()
    assert len(list(record.parent.rglob("validation*.png"))) == 2


@pytest.mark.full
def test_the_held_out_loss_is_at_fixed_noise_and_the_same_at_any_rank_count(job, tmp_path):
    # Warm-up's first update has a learning rate of zero.
    settings = {**job, "validation_samples": 3, "validation_steps": 1, "lr_scheduler": "linear", "lr_warmup_steps": 1}
    assert "4 samples (4 at 16w x 16h), and 3 held out" in train({**settings, "precompute": "on"})
    train({**settings, "output_dir": tmp_path / "one", "train_batch_size": 4}, ranks=1)
    train({**settings, "output_dir": tmp_path / "still", "learning_rate": 1e-30}, ranks=1)
    losses = column(job["output_dir"], "validation_loss")
    assert losses == pytest.approx(column(tmp_path / "one", "validation_loss"), rel=1e-4)
    assert column(tmp_path / "still", "validation_loss") == pytest.approx([losses[0]] * 3, rel=1e-5)
    assert losses[2] != pytest.approx(losses[0], rel=1e-4)


def test_the_model_card_keeps_users_text_as_text_and_its_snippet_runs(job, data):
    prompt = "a cat\"'\n```\n<script>alert(1)</script>"
    train({**job, **validation_settings("sd", "controlnet", data), "validation_prompt": prompt}, ranks=1)
    card = ModelCard.load(job["output_dir"] / "README.md")
    assert card.data.library_name == "diffusers"
    fence, snippet = re.search(r"^(`{3,})python\n(.*?)\n\1$", card.text, re.DOTALL | re.MULTILINE).groups()
    assert len(fence) == 4
    assert "<script>" not in card.text.replace(snippet, "")
    namespace = {}
    exec(snippet, namespace)
    assert namespace["image"].size == (16, 16)
    assert (job["output_dir"] / re.search(r"!\[.*\]\((.*)\)", card.text)[1]).exists()

    (job["output_dir"] / "README.md").write_text("mine")
    train({**job, "resume_from_checkpoint": "latest"}, ranks=1)
    assert (job["output_dir"] / "README.md").read_text() == "mine"


def test_push_to_hub_uploads_the_result_and_no_checkpoint_or_token(job, data, hub):
    use_stand_in, files = hub
    run = job["output_dir"]
    settings = {**job, **validation_settings("sd", "controlnet", data), "push_to_hub": True, "report_to": "tensorboard"}
    denied = refused({**settings, "hub_token": "hf_wrong"}, before=use_stand_in)
    assert "cannot create out" in denied
    assert "hf_wrong" not in denied
    assert not metrics(run)

    output = train({**settings, "hub_token": TOKEN}, before=use_stand_in)
    assert sorted(files) == ["README.md", "config.json", "diffusion_pytorch_model.safetensors", "samples.png"]
    assert all(content == (run / name).read_bytes() for name, content in files.items())
    assert b"from_pretrained('someone/out'," in files["README.md"]
    assert TOKEN not in output
    assert not [path for path in run.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
