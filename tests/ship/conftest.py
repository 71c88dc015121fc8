import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.servers import ROOT

_SHIPPED = ("sglang_drama3", "kernels", "server_configs")
_METADATA = ("pyproject.toml", "README.md", "LICENSE", ".gitignore")


@dataclass
class Installation:
    """A new environment that borrows this one's dependencies, but cannot see the checkout."""

    folder: Path

    @classmethod
    def create(cls, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self = cls(folder)
        # A folder named in a .pth joins the path, but its own .pth files do not run.
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for name in ("sgl-omni", "sgl-omni-router-py", "sglang"):
            script = Path(sysconfig.get_path("scripts"), name)
            self.bin(name).write_text(f'#!/bin/sh\nexec "{self.bin("python")}" "{script}" "$@"\n')
            self.bin(name).chmod(0o755)
        return self

    @property
    def packages(self):
        return next(self.folder.glob("lib/python*/site-packages"))

    @property
    def presets(self):
        return self.packages / "sglang_drama3" / "server_configs"

    @property
    def env(self):
        # With a safe path, `python -m` leaves out the working directory, which is the checkout.
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "PYTHONPATH": "", "PYTHONSAFEPATH": "1"}

    def bin(self, name):
        return self.folder / "bin" / name

    def install(self, requirement):
        flags = ("--no-deps", "--no-build-isolation", "--no-cache", "--no-config", "--offline")
        run("uv", "pip", "install", "--python", self.bin("python"), *flags, requirement)
        return self


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_clip(path, hertz=220):
    """Half a second of a tone, at the rate of Seed-TTS's clips."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.3 * np.sin(2 * np.pi * hertz * np.arange(12_000) / 24_000), 24_000)
    return path


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository that holds a copy of the working tree."""
    if not (shutil.which("uv") and shutil.which("git")):
        pytest.skip("needs uv and git")
    folder = tmp_path_factory.mktemp("source")
    for name in _SHIPPED:
        shutil.copytree(ROOT / name, folder / name)
    for name in _METADATA:
        shutil.copy(ROOT / name, folder)
    settings = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ("git", "-C", folder, *(word for setting in settings for word in ("-c", setting)))
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="session")
def installed(source, tmp_path_factory):
    """The project, built as a wheel and installed outside the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=source)
    return Installation.create(folder / "env").install(next(folder.glob("*.whl")))
