"""The package as users get it: installed, and run from another folder."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import jax
import pytest
from paths import ROOT

pytestmark = pytest.mark.slow
PACKAGES = {
    "sched_jax": "sched_jax",
    "conf": "sched_jax/conf",
    "experiments": "sched_jax/experiments",
}
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, shutil.copytree(source, folder / "build"))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_the_whole_tree(source, wheel):
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in PACKAGES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_the_commands_run_when_installed(origin, request, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python, script = tmp_path / "env/bin/python", tmp_path / "env/bin/sched-jax"
    # Borrows the dependencies; a folder named in a .pth file does not bring its editable installs.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(jax.__file__).parents[1]))
    target = request.getfixturevalue(origin)
    run(*PIP, "--python", python, "install", *OFFLINE, "--ignore-installed", target)
    probe = "import sys, sched_jax as sj; sj.compare; print(sj.__file__, 'hydra' in sys.modules)"
    assert run(python, "-c", probe, cwd=tmp_path).split() == [
        str(site / "sched_jax/__init__.py"),
        "False",
    ]

    small = ["replicas=4", "workload.jobs=32"]
    if origin == "wheel":
        assert "srtf" in run(script, "compare", "policies=[fifo,srtf]", *small, cwd=tmp_path)
    else:
        run(script, "simulate", "-m", "policy=fifo,srtf", *small, "out=sweep", cwd=tmp_path)
        assert len(list(tmp_path.glob("sweep/*/summary.csv"))) == 2
