"""What killed writers leave behind is cleared, and what living ones are writing is not."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sched_jax import InputError
from sched_jax.io.folders import claimed, staged

WRITER = """
import pathlib, sys
from sched_jax.io.folders import staged
with staged(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "half").write_text("written")
    print(scratch.name, flush=True)
    input()
"""
HOLDER = """
import pathlib, sys
from sched_jax.io.folders import claimed
with claimed(pathlib.Path(sys.argv[1])):
    print("claimed", flush=True)
    input()
"""


def write(folder):
    with staged(folder) as scratch:
        (scratch / "whole").touch()


def test_a_scratch_folder_is_cleared_once_its_process_is_dead(tmp_path):
    words = [sys.executable, "-c", WRITER, str(tmp_path / "sweep/killed")]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as writer:
        scratch = tmp_path / writer.stdout.readline().strip()
        for path in (scratch / "half", scratch):
            os.utime(path, (0, 0))
        write(tmp_path / "sweep/first")
        assert (scratch / "half").exists()
        writer.kill()
    write(tmp_path / "sweep/second")
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]


def test_one_from_another_machine_is_cleared_only_when_it_is_old(tmp_path):
    recent, old = (tmp_path / f".partial-00000000-999999999-{digit * 32}" for digit in "ab")
    users = tmp_path / ".partial-notes"
    for folder in (recent, old, users):
        folder.mkdir()
    for folder in (old, users):
        os.utime(folder, (0, 0))
    write(tmp_path)
    assert recent.exists() and users.exists() and not old.exists()


def test_a_claim_holds_until_its_process_is_killed(tmp_path):
    path = tmp_path / "out/checkpoint"
    words = [sys.executable, "-c", HOLDER, str(path)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(InputError, match="another run is working on"), claimed(path):
            pass
        with claimed(path.with_name("another")):
            pass
        holder.kill()
    with claimed(path), claimed(path):
        path.touch()
    assert os.listdir(path.parent) == ["checkpoint"]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("train policy=dars", "checkpoint.safetensors"),
        ("train policy=meta overwrite=true", "checkpoint.safetensors"),
        ("train policy=tiresias", "checkpoint.json"),
        ("compare overwrite=true", "run.json"),
        ("report runs=out", "run.json"),
        ("inspect", "inspect.json"),
        ("fit steps=steps.csv", "profiles.json"),
        ("leaderboard", "pollux.md"),
        ("figures", "denoising"),
        ("bench parts=[scaling]", "scaling.png"),
    ],
)
def test_no_command_works_where_another_does(arguments, name, command, tmp_path):
    claim = claimed(tmp_path / "out" / name)
    with ThreadPoolExecutor(1) as other:
        other.submit(claim.__enter__).result()
        status, _, err = command(*arguments.split(), "out=out")
        other.submit(claim.__exit__, None, None, None).result()
    assert status == 1 and "another run is working on out/" in err
    assert not os.listdir(tmp_path)


def test_commands_of_the_same_second_get_folders_of_their_own(command, monkeypatch):
    folders = set()
    monkeypatch.setattr("time.strftime", lambda *_: "noon")
    monkeypatch.setattr(
        "sched_jax.experiments.commands.train.run", lambda config: folders.add(config.out)
    )
    assert command("train")[0] == command("train")[0] == 0
    assert len(folders) == 2
