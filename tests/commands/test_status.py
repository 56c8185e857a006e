"""`shardtrain status` on live jobs, and on what dead ones leave."""

import subprocess
import sys
from pathlib import Path

import pytest

from shardtrain.cli import _parser
from shardtrain.training.reporting.job_record import FAILED
from shardtrain.training.setup import build
from shardtrain.utils.errors import ShardtrainError
from tests.support.faults import before_calls, before_updates, open_gate, pause, poll_stop_file_always, waiting
from tests.support.run_folders import MARKUP, write_run, write_validation
from tests.support.runs import start

RELEASED = Path(__file__).parents[1] / "released/5803ed6"


@pytest.fixture
def status(capsys):
    def run(*arguments):
        parsed = _parser().parse_args(["status", *map(str, arguments)])
        parsed.run(parsed)
        return " ".join(capsys.readouterr().out.split())

    return run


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


def test_the_best_checkpoint_is_named_and_its_scores_stand_between_the_first_and_the_last(status, tmp_path):
    run = write_run(tmp_path / MARKUP)
    for step, kid in {0: 0.8, 2: 0.6, 4: 0.2, 10: 0.4}.items():
        write_validation(run, step, kid=kid, is_best=step == 4)
    said = status(run)
    assert "\x1b" not in said
    assert "loss 0.1; mean of the last 10" in said
    assert said.endswith(
        "best checkpoint-4, by kid 0.2 ± 0.01 scores at update 0 4 (best) 10 "
        "validation_loss 0.4 0.1 0.2 lower is better kid 0.8 ± 0.01 0.2 ± 0.01 0.4 ± 0.01 lower is better"
    )
