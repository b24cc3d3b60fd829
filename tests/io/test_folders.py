"""What killed writers leave behind is cleared, and what living ones are writing is not."""

import os
import subprocess
import sys

from sched_jax.io.folders import staged

WRITER = """
import pathlib, sys
from sched_jax.io.folders import staged
with staged(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "half").write_text("written")
    print(scratch.name, flush=True)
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
