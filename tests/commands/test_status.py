"""`shardtrain status` on live jobs, on what dead ones leave, and as a page."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from bs4 import BeautifulSoup
from PIL import Image

from shardtrain.cli import _parser
from shardtrain.training.reporting.job_record import FAILED, JobRecord, JobRecorder
from shardtrain.training.setup import build
from shardtrain.utils.errors import ShardtrainError
from tests.support.faults import before_calls, before_updates, open_gate, pause, poll_stop_file_always, waiting
from tests.support.runs import start

RELEASED = Path(__file__).parents[1] / "released/5803ed6"
MARKUP = '<img src=x onerror="alert(1)">\x1b[2J'


@pytest.fixture
def status(capsys):
    def run(*arguments):
        parsed = _parser().parse_args(["status", *map(str, arguments)])
        parsed.run(parsed)
        return " ".join(capsys.readouterr().out.split())

    return run


def write_run(folder, steps=10, *, host=None, idle=0, settings=None, **record):
    (folder / "checkpoint-4").mkdir(parents=True)
    (folder / "checkpoint-4/manifest.json").write_text("{}")
    (folder / ".lock").write_text(f"process 1 on {host or socket.gethostname()}\n")
    (folder / "run.yaml").write_text(yaml.safe_dump({"seed": 1, **(settings or {})}))
    rows = ({"step": n, "loss": 1 / n, "step_seconds": 60, "samples_per_second": 2} for n in range(1, steps + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    os.utime(folder / "metrics.jsonl", (time.time() - idle,) * 2)
    JobRecorder(folder).write(JobRecord(total_steps=2 * steps, **record))
    return folder


def test_a_job_is_followed_from_its_start_through_a_stop_to_a_kill(job, status, tmp_path):
    run, settings = job["output_dir"], {**job, "max_train_steps": 9, "resume_from_checkpoint": "latest"}

    def plant(rank):
        poll_stop_file_always()
        before_calls(build, "build_state", lambda *_: pause(tmp_path / "loading"))
        before_updates(lambda step: step == 2 and pause(tmp_path / "update-2"))

    with start(settings, 1, before=plant) as running:
        running.wait_until(lambda: waiting(tmp_path / "loading"))
        assert f"state starting (process {running.processes[0].pid} on " in status(run)
        open_gate(tmp_path / "loading")
        running.wait_until(lambda: waiting(tmp_path / "update-2"))
        said = status(run)
        assert all(text in said for text in ("state running (", "update 1 of 9", "time left", "checkpoint none"))
        (run / "STOP").touch()
        open_gate(tmp_path / "update-2")
        running.results()
    assert "state stopped on request" in status(run)

    with start(settings, 1, before=lambda rank: before_updates(lambda step: pause(tmp_path / "again"))) as running:
        running.wait_until(lambda: waiting(tmp_path / "again"))
        assert "state running (" in status(run)
    assert "state dead" in status(run)


def test_the_figures_come_from_whole_lines_only(status, tmp_path):
    run = write_run(tmp_path / "run", state=FAILED)
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff\n[1]\n{"step": "x"}\n{"step": 11, "loss": null, "lr": 1e999}\n{"step": 12, "lo')
    said = status(run, "--html", tmp_path / "page.html")
    assert "state failed" in said
    assert "update 11 of 20 (55%)" in said
    assert "loss not finite" in said
    assert "60 s an update, 2.00 samples/s time left 16 min of updates, once resumed checkpoint checkpoint-4" in said


def test_a_lock_that_another_node_may_hide_is_judged_by_the_last_update(status, tmp_path):
    assert "state probably running" in status(write_run(tmp_path / "fresh", host="node7"))
    assert "state dead" in status(write_run(tmp_path / "stale", host="node7", idle=3600))


def test_runs_of_the_first_release_are_read_without_torch_and_left_alone(tmp_path):
    program = "import sys; from shardtrain.cli import main; main(); assert 'torch' not in sys.modules"
    before = {path: path.stat().st_mtime_ns for path in RELEASED.rglob("*")}
    arguments = ["status", RELEASED / "lora", RELEASED / "lora-finished", "--html", tmp_path / "page.html"]
    said = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True, timeout=60)
    assert all(text in said for text in ("update 2 of 6", "checkpoint-2", "update 6", "1.192"))
    assert {path: path.stat().st_mtime_ns for path in RELEASED.rglob("*")} == before


def test_mistakes_are_named_and_hide_no_other_run(status, capsys, tmp_path):
    run = write_run(tmp_path / "run")
    (run / "run.yaml").write_text("a: [")
    with pytest.raises(ShardtrainError, match=r"gone: no such folder\n.* is not a run's output_dir"):
        status(tmp_path / "gone", tmp_path, run)
    assert "run.yaml, line 1: not valid YAML" in capsys.readouterr().out
    with pytest.raises(ShardtrainError, match=r"--html: cannot write .*: No such file"):
        status(run, "--html", tmp_path / "gone/page.html")
    with pytest.raises(ShardtrainError, match="is not named like a page"):
        status(run, "--html", run / "metrics.jsonl")


def test_the_page_is_self_contained_bounded_and_keeps_text_as_text(status, tmp_path):
    settings = {"validation_prompt": [MARKUP], "run_name": MARKUP, "learning_rate": 0.5, "hub_token": "hf_secret"}
    long, short = write_run(tmp_path / MARKUP, 20_000, settings=settings), write_run(tmp_path / "short")
    for step in range(1000, 20_001, 1000):
        (folder := long / f"validation/step-{step}").mkdir(parents=True)
        Image.new("RGB", (1000, 100), "red").save(folder / "contact-sheet.png")
    (long / "validation/step-1000/contact-sheet.png").write_text("torn")
    said = status(long, short, "--html", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "\x1b" not in said + text
    assert "hf_secret" not in text
    assert len(text) < 100_000
    page = BeautifulSoup(text, "html.parser")
    assert not page.select("script, link, [href], [onerror]")
    assert [image["src"][:15] for image in page.select("img")] == ["data:image/jpeg"] * 7
    assert page.li.text == MARKUP.replace("\x1b", "\\x1b")
    assert page.select("figcaption")[-1].text == "Step 20,000"
    assert [len(line["points"].split()) for line in page.figure.select("polyline")] == [400, 10]
    differing = [row.th.text for row in page.select("table")[1].select("tr")[1:]]
    assert differing == ["learning_rate", "run_name", "validation_prompt"]


@pytest.mark.parametrize("prompts", [100, 170])
def test_a_sheet_of_many_prompts_stays_readable_and_the_page_says_what_it_leaves_out(status, tmp_path, prompts):
    run = write_run(tmp_path / "run", settings={"validation_prompt": [f"prompt {n}" for n in range(prompts)]})
    (folder := run / "validation/step-10").mkdir(parents=True)
    Image.new("1", (4 * 512, prompts * 530)).save(folder / "contact-sheet.png")
    status(run, "--html", tmp_path / "page.html")
    page = BeautifulSoup((tmp_path / "page.html").read_text(), "html.parser")
    assert Image.open(io.BytesIO(base64.b64decode(page.img["src"].partition(",")[2]))).width == 768
    assert f"32 of {prompts} prompts are listed" in page.text
    assert re.search(r"Only the top \d+% of .*contact-sheet.png is shown", page.text)
