"""Folders as a run leaves them, written without training."""

import json
import os
import socket
import time

import yaml
from PIL import Image

from shardtrain.checkpoint.best import Best, Score
from shardtrain.training.evaluation.record import CaseFiles, Record, validation_folder
from shardtrain.training.reporting.job_record import JobRecord, JobRecorder
from tests.support.videos import numbered_frames, write_video

MARKUP = '<img src=x onerror="alert(1)">\x1b[2J'


def write_run(folder, steps=10, *, host=None, idle=0, settings=None, **record):
    (folder / "checkpoint-4").mkdir(parents=True)
    (folder / "checkpoint-4/manifest.json").write_text("{}")
    (folder / ".lock").write_text(f"process 1 on {host or socket.gethostname()}\n")
    (folder / "run.yaml").write_text(yaml.safe_dump({"seed": 1, **(settings or {})}))
    rows = ({"step": n, "loss": 1 / n, "step_seconds": 60, "samples_per_second": 2} for n in range(1, steps + 1))
    log_rows(folder, rows)
    os.utime(folder / "metrics.jsonl", (time.time() - idle,) * 2)
    JobRecorder(folder).write(JobRecord(total_steps=2 * steps, **record))
    return folder


def log_rows(run, rows):
    with (run / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_validation(run, step, prompts=("a cat",), *, kid=0.5, suffix=".png", seeds=2, is_best=False):
    """Leave samples with a condition each, and scores in the record and the log."""
    (folder := validation_folder(run, step)).mkdir(parents=True)
    cases = []
    for number, prompt in enumerate(prompts):
        samples = [f"prompt-{number}-image-{seed}{suffix}" for seed in range(seeds)]
        cases.append(CaseFiles(prompt, [f"prompt-{number}-condition-0.png"], samples))
        for name in (*cases[-1].conditions, *samples):
            if name.endswith(".png"):
                Image.new("RGB", (32, 32), "teal").save(folder / name)
            else:
                write_video(folder / name, numbered_frames(16, (48, 32)))
    scores = {"validation_loss": Score(kid / 2, None, False), "kid": Score(kid, 0.01, False)}
    Record(step, scores, {"20": kid / 4}, cases).write(folder)
    logged = {"loss": kid / 2, "denoising_loss_at_20": kid / 4, "kid": kid, "kid_error": 0.01}
    log_rows(run, [{"step": step, **{f"validation_{name}": value for name, value in logged.items()}}])
    if is_best:
        Best(run / f"checkpoint-{step}", "kid", scores["kid"]).write()
    return folder
