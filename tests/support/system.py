"""Debian's packages, for the slow checks."""

import os
import subprocess
from pathlib import Path


def apt_install(*packages):
    """Install what is missing, without starting any service. Needs root."""
    query = ["dpkg-query", "--show", "--showformat", "${db:Status-Status} ", *packages]
    if subprocess.run(query, capture_output=True, text=True).stdout.split() == ["installed"] * len(packages):
        return
    policy = Path("/usr/sbin/policy-rc.d")
    ours = not policy.exists()
    if ours:
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
    try:
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update"], timeout=300)
        install = ["apt-get", "-o", "DPkg::Lock::Timeout=120", "install", "--yes", "--no-install-recommends"]
        subprocess.run([*install, *packages], env=environment, check=True, timeout=600)
    finally:
        if ours:
            policy.unlink()
