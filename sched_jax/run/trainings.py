"""Finds the trainings in a folder, and joins those that differ only in their seed."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..errors import InputError
from ..io.folders import folders_with
from ..learn.checkpoints import CHECKPOINT_FILE, read_weights
from ..report.sweep import labels_of

# These follow from the seed.
_DRAWN = ("seed", "initial_weights")


class Training(NamedTuple):
    path: Path  # of its checkpoint
    seed: int
    curve: list[dict[str, float]]


def find_trainings(folder: Path) -> dict[str, list[Training]]:
    """Groups the trainings by their settings. A label has those that set its group apart."""
    paths = [own / CHECKPOINT_FILE for own in folders_with(folder, CHECKPOINT_FILE, "trainings")]
    headers = [read_weights(path, "config")[0] for path in paths]
    groups: dict[str, list[Training]] = {}
    for path, header, label in zip(
        paths, headers, labels_of([*map(_settings, headers)]), strict=True
    ):
        training = Training(path, header["config"]["seed"], header.get("curve", []))
        groups.setdefault(label or header["policy"], []).append(training)
    # A copy of a training is no further evidence.
    return {label: [*{own.seed: own for own in group}.values()] for label, group in groups.items()}


def _settings(header: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in header["config"].items() if key not in _DRAWN}
    own, *_ = config.pop("policies").values()
    # The weights that a training starts from may follow from its seed too.
    knobs = {knob: value for knob, value in own.items() if knob != "params"}
    return {"policy": {"name": header["policy"], **knobs}, **config}


def seeds_in(folder: Path) -> list[Path]:
    """Gives the checkpoints of a sweep over seeds, and refuses a sweep over anything else."""
    groups = find_trainings(folder)
    if len(groups) != 1:
        found = "; ".join(list(groups)[:4]) or f"no {CHECKPOINT_FILE}"
        raise InputError(
            f"{folder}: must hold trainings that differ only in their seed, but holds {found}"
        )
    return [training.path for group in groups.values() for training in group]


def curves_of(groups: dict[str, list[Training]]) -> pd.DataFrame:
    """Gives a row for each training and validation."""
    return pd.DataFrame(
        {"training": label, "seed": own.seed, **row}
        for label, group in groups.items()
        for own in group
        for row in own.curve
    )
