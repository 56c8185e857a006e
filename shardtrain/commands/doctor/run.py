"""Running the checks in turn, and reporting each as it ends."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import Any

from shardtrain.commands.doctor import attention, folder, network, ranks, rehearsal
from shardtrain.commands.doctor.finding import Finding
from shardtrain.commands.doctor.model import check_model
from shardtrain.config.parsing import Settings
from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.device import is_host
from shardtrain.distributed.world import World, join
from shardtrain.utils.errors import explain_os_errors
from shardtrain.utils.files import atomic_write, scratch_path, write_json
from shardtrain.utils.log import show_messages
from shardtrain.utils.terminal import printable

REPORT, MODEL_REPORT = "doctor.json", "doctor-model.json"
# No check takes a tenth of this, and a hang is what a user most needs to hear of.
_TIMEOUT_SECONDS = 300


def doctor(output_dir: Path) -> bool:
    """Return whether every check passed. Every rank must call this."""
    # It is kept, since after a failure or a hang it holds NCCL's own account of the cause.
    nccl_log = network.log_transports()
    world = join(_TIMEOUT_SECONDS)
    show_messages(world.is_main)
    report = _Report(output_dir / REPORT, world)
    if has_gpu := not is_host(world.device):
        report.say(f"Each rank's NCCL log is on its own node. Rank 0's is {nccl_log}\n")
    report.run("ranks", ranks.check_ranks)
    report.run("speed", ranks.check_speed)
    if has_gpu:
        report.run("attention", attention.check_attention)
    report.run("bandwidth", network.check_bandwidth)
    report.run("transport", network.check_transport, nccl_log)
    if report.run("shared folder", folder.check_sharing, output_dir):
        scratch = world.channel.on_main(lambda: scratch_path(output_dir))
        scratch.mkdir(exist_ok=True)
        can_write = report.run("write speed", folder.check_writing, scratch)
        report.run("locks", folder.check_locks, scratch)
        if report.run("renames", folder.check_renames, scratch) and can_write:
            trains = report.run("training", rehearsal.check_training, scratch)
            if trains and has_gpu:
                report.run("CUDA graphs", rehearsal.check_graphs, scratch)
        world.channel.any(False)
        world.channel.on_main(lambda: shutil.rmtree(scratch, ignore_errors=True))
    return report.finish("" if "training" in report.checks else " The checks that depend on these did not run.")


def doctor_for_model(given: Settings, output_dir: Path) -> bool:
    """Return whether training drives the model as its stock pipeline does. Rank 0 alone does the work."""
    world = join(given.get("timeout_seconds", TrainConfig.timeout_seconds))
    show_messages(world.is_main)
    report = _Report(output_dir / MODEL_REPORT, world)
    for name, finding in world.channel.on_main(lambda: check_model(given, world.device)).items():
        report.record(name, finding)
    return report.finish()


class _Report:
    """The JSON report, rewritten around each check so that it names the one in which a job hangs or dies."""

    def __init__(self, path: Path, world: World) -> None:
        self._path, self._world = path, world
        self.checks: dict[str, dict[str, Any]] = {}

    def run(self, name: str, check: Callable[..., Finding], *arguments: Any) -> bool:
        self.checks[name] = {"passed": False, "summary": "did not finish: see the job's output"}
        self._write(passed=False)
        return self.record(name, check(*arguments, self._world))

    def record(self, name: str, finding: Finding) -> bool:
        self.checks[name] = {"passed": not finding.problems, **asdict(finding)}
        text = "\n".join([finding.summary, *finding.problems])
        self.say(f"{'FAILED' if finding.problems else 'ok':<8}{name:<17}{indent(text, ' ' * 25).lstrip()}")
        return not finding.problems

    def finish(self, note: str = "") -> bool:
        failed = [name for name, check in self.checks.items() if not check["passed"]]
        self._write(passed=not failed)
        verdict = f"Failed: {', '.join(failed)}." if failed else "All checks passed."
        gains = [f"  {flag}: {gain}" for check in self.checks.values() for flag, gain in check["flags"].items()]
        if gains:
            self.say("\n".join(["\nThese flags passed here, and were faster:", *gains]))
        self.say(f"\n{verdict}{note} The report is {printable(str(self._path))}")
        return not failed

    def say(self, text: str) -> None:
        if self._world.is_main:
            print("\n".join(map(printable, text.split("\n"))), flush=True)

    def _write(self, *, passed: bool) -> None:
        def write() -> None:
            with explain_os_errors(f"cannot write {self._path}", "See --output_dir."), atomic_write(self._path) as file:
                write_json(file, {"passed": passed, "ranks": self._world.size, "checks": self.checks})

        self._world.channel.on_main(write)
