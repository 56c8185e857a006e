"""The product as it is installed, away from the checkout."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.runs import flags

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed(source, job, tmp_path):
    """Both install the last commit. The dependencies are borrowed from this environment."""
    requirement, scripts = f"git+{ROOT.as_uri()}", tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    if source == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", requirement, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run(scripts / "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run(scripts / "python", "-c", "import shardtrain; print(shardtrain.__file__)", cwd=tmp_path)

    torchrun = (scripts / "python", "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2")
    run(*torchrun, "-m", "shardtrain", "train", *flags(job), cwd=tmp_path)
    assert (job["output_dir"] / "config.json").exists()
    if source == "wheel":
        output = run("env", "-u", "OMP_NUM_THREADS", scripts / "shardtrain", "demo", cwd=tmp_path)
        print(output)
        before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
        assert before < 0.4 < 0.7 <= after
        assert (tmp_path / "demo-output/result.png").exists()
        first, *_, last = map(float, re.findall(r"Step +\d+: control (\S+)", output))
        assert first + 0.3 < last
        assert (tmp_path / "demo-output/page.html").exists()
