"""The Dockerfile, built by buildah on a Debian base made here, with the CPU build of torch. Needs root."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.runs import column, flags
from tests.support.system import apt_install

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(torch.version.cuda is not None, reason="the image takes this torch, and CUDA's is several GB"),
]

ROOT = Path(__file__).parents[2]
ISOLATION = ("--isolation", "chroot")


def run(*command):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


class Builder:
    """buildah with a store of its own in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.context = folder / "context"
        driver = os.environ.get("STORAGE_DRIVER", "overlay")
        self._options = ["--storage-driver", driver, "--root", folder / "store", "--runroot", folder / "state"]

    def __call__(self, *arguments):
        return run("buildah", *self._options, *arguments)

    def make_base(self):
        tree = self.folder / "base"
        run("debootstrap", "--variant=minbase", "bookworm", tree)
        # pip in the image must trust what this machine trusts.
        shutil.copy(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, tree / "etc/pip.crt")
        (tree / "etc/pip.conf").write_text("[global]\ncert = /etc/pip.crt\ntimeout = 180\n")
        container = self("from", "scratch").split()[-1]
        self("add", container, tree, "/")
        self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self("commit", "--rm", container, "base")

    def build(self):
        (wheel,) = (self.folder / "wheels").iterdir()
        return self(
            *("bud", *ISOLATION, "--pull-never", "--layers", "--volume", f"{wheel.parent}:/wheels:ro"),
            *("--build-arg", "BASE=localhost/base", "--build-arg", f"TORCH=/wheels/{wheel.name}"),
            *("--build-arg", "EXTRAS=8bit,datasets"),
            *("--file", self.context / "docker/Dockerfile", "--tag", "shardtrain", self.context),
        )

    def run_inside(self, *command, volumes=()):
        container = self("from", "--pull-never", "shardtrain").split()[-1]
        # torchrun needs a host name that resolves, and unlike Docker, buildah leaves its own out of /etc/hosts.
        options = [*ISOLATION, "--hostname=localhost", *(f"--volume={volume}" for volume in volumes)]
        try:
            return self("run", *options, container, "--", "timeout", "--kill-after=10", 300, *command)
        finally:
            self("rm", container)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    apt_install("buildah", "debootstrap")
    builder = Builder(tmp_path_factory.mktemp("image"))
    shutil.copytree(ROOT, builder.context, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache"))
    (builder.context / "secret.env").touch()
    run(
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version=3.11"),
        *("--dest", builder.folder / "wheels", f"torch=={torch.__version__}"),
    )
    try:
        builder.make_base()
        builder.build()
        yield builder
    finally:
        builder("rm", "--all")
        subprocess.run(["umount", builder.folder / "store/overlay"], capture_output=True)
        shutil.rmtree(builder.folder)


def test_the_command_runs_as_an_ordinary_user(image):
    assert "usage: shardtrain" in image.run_inside("shardtrain", "--help")
    assert image.run_inside("id", "--user").split()[-1] == "1000"


def test_the_image_holds_the_launchers_and_no_stray_file(image):
    listed = image.run_inside("ls", "/opt/shardtrain").split()
    assert "launch" in listed
    assert "secret.env" not in listed


def test_the_image_has_the_verbs_libraries_and_the_chosen_extras(image):
    image.run_inside("python", "-c", "import ctypes, datasets, torchao; ctypes.CDLL('libibverbs.so.1')")
    assert "mlx5.driver" in image.run_inside("ls", "/etc/libibverbs.d")


@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer")
def test_apptainer_converts_and_runs_the_image_without_a_docker_daemon(image):
    archive, converted = image.folder / "shardtrain.tar", image.folder / "sandbox"
    image("push", "--disable-compression", "shardtrain", f"oci-archive:{archive}")
    # A folder instead of a .sif file, which needs a loop device or FUSE to run.
    run("apptainer", "build", "--disable-cache", "--sandbox", converted, f"oci-archive:{archive}")
    assert "usage: shardtrain" in run("apptainer", "exec", converted, "python", "-m", "shardtrain", "--help")


def test_two_ranks_train_for_two_steps(image, base, data, tmp_path):
    shutil.copytree(base("sd"), tmp_path / "base")
    shutil.copytree(data, tmp_path / "data")
    run("chown", "--recursive", "1000", tmp_path)
    settings = {"pretrained_model_name_or_path": "base", "train_data_dir": "data", "output_dir": "out"}
    image.run_inside(
        *("torchrun", "--standalone", "--nproc-per-node", 2, "/opt/shardtrain/launch/train.py"),
        *flags({**settings, "max_train_steps": 2}),
        volumes=[f"{tmp_path}:/workspace"],
    )
    assert column(tmp_path / "out", "step") == [1, 2]
    assert (tmp_path / "out/diffusion_pytorch_model.safetensors").stat().st_uid == 1000


def test_a_change_to_the_source_installs_no_dependency_again(image):
    with (image.context / "shardtrain/__init__.py").open("a") as file:
        file.write("# Changed.\n")
    installed = [line for line in image.build().splitlines() if line.startswith("Successfully installed")]
    assert [line.split()[2].split("-")[0] for line in installed] == ["shardtrain"]
