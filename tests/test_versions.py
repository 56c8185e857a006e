"""One set of versions for `make`, CI and the image."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOCKED = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())


def test_every_dependency_is_locked_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = {canonicalize_name(name): version for name, version in LOCKED.items()}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != "shardtrain":
                assert locked[canonicalize_name(requirement.name)] in requirement.specifier


def test_ci_and_the_image_choose_no_other_torch():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] == "make test"
    assert re.search("ARG TORCH=torch==(.*)", (ROOT / "docker/Dockerfile").read_text())[1] == LOCKED["torch"]


def test_every_locked_version_installs_on_the_oldest_supported_python():
    # Debian 12 has Python 3.11.2, so a lock made on a later patch release may not install there.
    oldest = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(">=")
    locked = [each for each in importlib.metadata.distributions() if LOCKED.get(each.name) == each.version]
    assert locked
    assert [each.name for each in locked if oldest not in SpecifierSet(each.metadata["Requires-Python"] or "")] == []
