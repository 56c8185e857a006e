"""`shardtrain doctor` on real ranks, healthy and with planted faults."""

import fcntl
import json
import os
import resource
import time

import pytest
import torch

from shardtrain.cli import main
from shardtrain.commands.doctor import network, rehearsal
from shardtrain.commands.doctor.finding import Finding
from tests.support.faults import alter_losses
from tests.support.ranks import Job


def doctor(folder, fault=lambda rank: None, ranks=2, *, trains=False, **options):
    """The exit codes, the output and the checks."""

    def work():
        if not trains:
            rehearsal.check_training = lambda *arguments: Finding("left out, to save time")
        os.chdir(folder)
        fault(int(os.environ["RANK"]))
        main(["doctor", "--output_dir", "report"])

    with Job(work, ranks, **options) as job:
        return set(job.wait()), job.output, json.loads((folder / "report/doctor.json").read_text())["checks"]


def failed(checks):
    """The machine that runs the tests may really have a busy core or a slow disk, so no timing counts."""
    names = {name for name, check in checks.items() if not check["passed"]} - {"speed", "write speed"}
    problems = checks.get("bandwidth", {}).get("problems")
    return names - {"bandwidth"} if problems and all("reaches only" in each for each in problems) else names


def test_healthy_ranks_pass_and_leave_only_the_report(tmp_path):
    codes, output, checks = doctor(tmp_path, trains=True)
    assert failed(checks) == set(), output
    assert codes == {int(not all(check["passed"] for check in checks.values()))}
    assert checks["training"]["details"]["relative_error"] < 1e-3
    assert checks["bandwidth"]["details"]["within a node"].keys() == {"all-gather GB/s", "reduce-scatter GB/s"}
    assert [rank["versions"]["torch"] for rank in checks["ranks"]["details"].values()] == [torch.__version__] * 2
    assert [path.name for path in (tmp_path / "report").iterdir()] == ["doctor.json"]


@pytest.mark.full
def test_bandwidth_is_measured_within_and_across_nodes(tmp_path):
    _, _, checks = doctor(tmp_path, ranks=4, ranks_on_node=2)
    assert checks["bandwidth"]["details"].keys() == {"within a node", "across nodes"}
    for rates in checks["bandwidth"]["details"].values():
        assert rates.keys() == {"all-gather GB/s", "reduce-scatter GB/s"}
        assert all(0 < rate < 1000 for rate in rates.values()), "no socket carries a terabyte a second"


@pytest.mark.full
def test_a_slow_rank_few_open_files_and_locks_that_do_not_hold_are_each_named(tmp_path):
    def plant(rank):
        if rank == 1:
            product = torch.mm
            torch.mm = lambda *matrices: (time.sleep(0.05 if len(matrices[0]) > 8 else 0), product(*matrices))
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            fcntl.lockf = lambda *arguments: None

    codes, output, checks = doctor(tmp_path, plant)
    assert (codes, failed(checks)) == ({1}, {"ranks", "locks"})
    for name, advice in (("speed", "exclude its node"), ("ranks", "ulimit -n"), ("locks", "mounted with locking")):
        problem = checks[name]["problems"][0]
        assert problem.startswith("rank 1 on ")
        assert advice in problem
        assert problem in output


def test_a_folder_that_is_not_shared_fails_and_what_depends_on_it_does_not_run(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    codes, output, checks = doctor(tmp_path, lambda rank: rank and os.chdir("elsewhere"))
    assert (codes, failed(checks)) == ({1}, {"shared folder"})
    assert "training" not in checks
    assert "Put --output_dir on a file system that all nodes share" in output


@pytest.mark.full
def test_a_rank_that_computes_wrongly_fails_the_comparison(tmp_path):
    def plant(rank):
        if rank == 1:
            alter_losses(lambda loss, batch: 0.9 * loss)

    codes, _, checks = doctor(tmp_path, plant, trains=True)
    assert (codes, failed(checks)) == ({1}, {"training"})


@pytest.mark.full
def test_the_report_names_the_check_in_which_the_job_died(tmp_path):
    def plant(rank):
        if rank == 1:
            network.all_gather_flat = lambda *arguments: os._exit(1)

    codes, output, checks = doctor(tmp_path, plant)
    assert (codes, failed(checks)) == ({1}, {"bandwidth"})
    assert "lost rank 1" in output


@pytest.mark.parametrize(
    ("ending", "transport"),
    [
        ("via P2P/CUMEM/read", "P2P"),
        ("via SHM/direct/direct", "SHM"),
        ("[send] via NET/Socket/0", "NET/Socket"),
        ("[receive] via NET/IB/2/GDRDMA", "NET/IB/GDRDMA"),
        ("[send] via NET/AWS Libfabric/0(1)/GDRDMA/Shared", "NET/AWS Libfabric/GDRDMA"),
    ],
)
def test_transports_are_read_from_nccls_log_and_only_tcp_beside_an_adapter_fails(ending, transport):
    log = f"n1:7:7 [0] NCCL INFO Using network IB\nn1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] {ending}\n"
    assert network.transports_in(log) == {transport}
    assert bool(network.transport_problems([transport], has_adapter=True, locks_freely=True)) == ("Socket" in ending)
    assert network.transport_problems([transport], has_adapter=False, locks_freely=False) == []
