"""Finds the experiments' learned policies: in the shipped files, in a folder, or by training."""

import itertools
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..io.tensors import read_tensors
from ..learn.checkpoints import CHECKPOINT_FILE, WEIGHTS_VERSION
from ..learn.run import is_from_other_code, read_resume
from ..methods.dars.checkpoints import network_for
from ..methods.meta.checkpoints import shipped_file
from ..methods.meta.recipe import Recipe
from ..registry import POLICIES, make_policy
from ..run.training import log, train
from ..runtime.digests import file_digest, value_digest
from ..scenario.building import make_scenario
from ..scenario.provenance import versions
from ..sim.interface import Policy
from .stages import FIRST_STAGE, STAGES

STEADY, SHIFTED = (0, 1, 2, 3), (4, 5, 6, 7)  # test tasks; each shifts to its match in SHIFTED
SHIPPED = Path(__file__).parent / "shipped"
# The method, denoising steps and best rate of each learning curve. The rivals decide in one step.
LEARNERS = {
    "DARS, by PPO": ("ppo", 32, 0.008),
    "DARS, by actor-critic": ("actor_critic", 32, 0.003),
    "PPO": ("ppo", 1, 0.02),
    "SAC": ("sac", 1, 0.001),
}
_SEEDS = (0, 1, 2)
_CONTROL = {"episodes": 1600, "loads": [1, 2], "window": 32, "validations": 5}
_HARMONY_EPISODES = 49_152 // len(STEADY)


@dataclass(frozen=True)
class Controls:
    """The checkpoints that the experiments on meta-learning compare."""

    starts: dict[str, dict[int, Path]]  # of `meta`, by method and seed
    harmony: dict[tuple[int, int], Path]  # by task and seed

    @property
    def seeds(self) -> list[int]:
        return sorted(self.starts[Recipe.method])

    @property
    def steady(self) -> tuple[int, ...]:
        """The tasks in which `harmony` has been trained."""
        return tuple(task for task in STEADY if (task, self.seeds[0]) in self.harmony)

    @property
    def shifted(self) -> tuple[int, ...]:
        return tuple(SHIFTED[STEADY.index(task)] for task in self.steady)

    @staticmethod
    def under(folder: Path) -> "Controls":
        found = Controls(defaultdict(dict), {})
        for path in sorted(folder.rglob(CHECKPOINT_FILE)):
            header, _ = read_tensors(path, "weights", WEIGHTS_VERSION, "knobs", "config")
            config = header.get("training", {}).get("config", {})
            if config.get("scenario") == "interference" and header["policy"] == "meta":
                found.starts[config["train"]["method"]][config["seed"]] = path
            elif config.get("scenario") == "interference":
                found.harmony[config["workload"]["task"], config["seed"]] = path
        wanted = {(task, seed) for task in STEADY for seed in found.seeds}
        if not wanted or not wanted <= found.harmony.keys():
            raise InputError(
                f"controls={folder}: needs checkpoints of meta and, for each of their seeds, of "
                f"harmony in tasks {STEADY[0]} to {STEADY[-1]}; see docs/meta.md"
            )
        return found


class Shipped:
    """Gives the networks that ship with the package."""

    def policy(self, name: str, scenario: str, **knobs: Any) -> Policy:
        return make_policy(name, scenario, **knobs)

    def learning_curves(self) -> pd.DataFrame:
        """Gives DARS's validations, by learner and seed."""
        return pd.read_csv(SHIPPED / "dars_curves.csv")

    def controls(self) -> Controls:
        starts = {"reptile": shipped_file("meta", None)}
        starts["pooled"] = SHIPPED / "pooled_interference.safetensors"
        harmony = {(0, 0): shipped_file("harmony", None)}
        return Controls({method: {0: path} for method, path in starts.items()}, harmony)


@dataclass(frozen=True)
class Retrained(Shipped):
    """Trains each network on first use, under `folder`, and goes on from there after a kill."""

    folder: Path

    def policy(self, name: str, scenario: str, **knobs: Any) -> Policy:
        if name == "dars":
            space = make_policy(name, scenario, **knobs).space  # type: ignore[attr-defined]
            knobs["checkpoint"] = self._network(*network_for(space, scenario))
        elif POLICIES[name].trainer:
            home = scenario if (name, scenario) in STAGES else "interference"
            knobs["checkpoint"] = self._network(name, home)
        return make_policy(name, scenario, **knobs)

    def learning_curves(self) -> pd.DataFrame:
        curves, goal = [], {"space": "allocation", "objective": "jct", "bandwidth_weight": 0}
        for (learner, (method, steps, rate)), seed in itertools.product(LEARNERS.items(), _SEEDS):
            recipe = _CONTROL | {"method": method, "rate": rate}
            options = {"knobs": goal | {"steps": steps}, "recipe": recipe}
            label = f"curves/{method}_{steps}_{seed}"
            path = self._train(label, "dars", "pollux", replicas=64, seed=seed + 1, **options)
            curve = pd.read_csv(path.with_name("curve.csv"))[["episodes", "seconds", "mean_jct"]]
            curves.append(curve.assign(learner=learner, seed=seed + 1))
        return pd.concat(curves, ignore_index=True)

    def controls(self) -> Controls:
        for method, seed in itertools.product(("reptile", "pooled"), _SEEDS):
            label = f"controls/{method}_{seed}"
            self._train(label, "meta", "interference", recipe={"method": method}, seed=seed)
        for task, seed in itertools.product(STEADY, _SEEDS):
            scenario = make_scenario("interference", workload={"task": task})
            recipe, label = {"episodes": _HARMONY_EPISODES}, f"controls/harmony_{task}_{seed}"
            self._train(label, "harmony", scenario, recipe=recipe, seed=seed)
        return Controls.under(self.folder / "controls")

    def _network(self, name: str, scenario: str) -> Path:
        path = self._network("meta", scenario) if name == "least_interference" else None
        if name == "allocation":
            path = self._train(name, "dars", "pollux", knobs={"space": name}, **FIRST_STAGE)
        for number, stage in enumerate(STAGES[name, scenario], 1):
            knobs, stage = {} if path is None else {"checkpoint": path}, dict(stage)
            place = make_scenario(scenario, workload=stage.pop("workload", None))
            label, policy = f"{name}_{scenario}_{number}", "dars" if name == "allocation" else name
            path = self._train(label, policy, place, knobs=knobs, **stage)
        assert path is not None
        return path

    def _train(self, label: str, name: str, scenario: Any, **options: Any) -> Path:
        """Trains a network, unless this code has already trained it from the same start."""
        folder = self.folder / label
        marker, start = folder / "finished", options.get("knobs", {}).get("checkpoint")

        def record() -> bytes:
            files = [folder / CHECKPOINT_FILE, folder / "curve.csv", *([start] if start else [])]
            return value_digest([versions(), *map(file_digest, files)]).encode()

        if not (marker.exists() and marker.read_bytes() == record()):
            if marker.exists() or not _can_go_on(folder):
                shutil.rmtree(folder, ignore_errors=True)
            log(f"Training {label}")
            train(name, scenario, folder, progress=True, **options)
            marker.write_bytes(record())
        return folder / CHECKPOINT_FILE


def _can_go_on(folder: Path) -> bool:
    try:
        return not is_from_other_code(read_resume(folder)[0])
    except InputError:
        return False
