import sys

import pytest
from paths import ROOT

sys.path.append(str(ROOT))

from sched_jax.experiments.remake import steps
from sched_jax.experiments.remake.__main__ import run


def test_it_goes_on_after_a_kill_and_repeats_a_step_whose_inputs_changed(tmp_path):
    made, inputs, fails = [], {"a": "1", "b/c": "1", "d": "1"}, ["b/c"]

    def step(name):
        def make():
            if name in fails:
                raise KeyboardInterrupt
            made.append(name)

        return steps.RemakeStep(name, make, lambda: inputs[name])

    def remake(dry=False):
        shown = []
        run([*map(step, inputs)], tmp_path, shown.append, dry=dry)
        return shown

    with pytest.raises(KeyboardInterrupt):
        remake()
    assert made == ["a"] and remake(dry=True) == ["b/c", "d"]
    fails.clear()
    remake()
    assert made == ["a", "b/c", "d"] and not remake()
    inputs["a"] = "2"
    remake()
    assert made[3:] == ["a"]


@pytest.mark.parametrize(
    ("folder", "commands"), [("leaderboards", steps.TABLES), ("benchmarks", steps.BENCHMARKS)]
)
def test_each_page_of_results_has_a_step_and_names_its_command(folder, commands):
    pages = {path.stem: path.read_text() for path in ROOT.glob(f"docs/{folder}/*.md")}
    assert pages.keys() == commands.keys()
    for name, page in pages.items():
        command = page.split("Written by `sched-jax ")[1].split("`")[0].split()
        assert {key for key in commands[name].split() if "{" not in key} <= set(command), name
        assert "(code `" in page, name


@pytest.mark.parametrize("peer", [None, "python simulator.py"])
def test_a_benchmarks_page_names_the_code_and_the_peer_that_ran(peer, tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(steps, "DOCS", tmp_path)
    monkeypatch.setattr(steps, "_command", lambda *words, stdout: ran.extend(words) or "times")
    step = next(step for step in steps.all_steps(tmp_path, peer) if step.name == "benchmarks/peers")
    monkeypatch.setattr(steps, "package_digest", lambda: "after_tuning")
    step.make()
    page = (tmp_path / "benchmarks/peers.md").read_text()
    assert "(code `after_tuning`)" in page
    assert ("peer=" in page) == ('peer="python simulator.py"' in ran) == (peer is not None)


def test_another_data_folder_makes_due_the_steps_that_read_it(tmp_path):
    names = ("fit", "tables/pollux", "tables/pollux_paper", "figures", "benchmarks/peers")
    before, after = (
        {step.name: step.inputs() for step in steps.all_steps(folder, None) if step.name in names}
        for folder in (tmp_path / "a", tmp_path / "b")
    )
    assert [name for name in names if before[name] == after[name]] == ["tables/pollux"]
