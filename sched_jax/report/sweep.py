"""Joins runs into one table, with a column for each setting in which they differ."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..backend.digests import PREFIX, value_digest
from ..errors import printable

_FIRST = ("scenario", "trace", "workload.task", "load", "knowledge", "cluster.file")
_NOT_SETTINGS = ("policies", "replicas", "job_replicas", "seed", "batching", "metrics", "bound")
_KNOB = "policy."
_DRAWN = " (drawn)"  # marks a column of `vary` if the sweep has one of the same name
_MOST_NUMBERS = 8  # of a knob that a label spells out


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value) if isinstance(value, list) else value
    return flat


def _is_bulky(value: object) -> bool:
    """Says whether a knob holds a matrix or a long vector, as a network's weights do."""
    if isinstance(value, Mapping):
        return any(map(_is_bulky, value.values()))
    if isinstance(value, list):
        return len(value) > _MOST_NUMBERS or any(isinstance(x, list | Mapping) for x in value)
    return isinstance(value, str) and value.startswith("array(")


def _brief(knobs: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces a policy's weights by one digest."""

    def are_weights(knob: str, value: object) -> bool:
        return _is_bulky(value) or (knob == "params" and isinstance(value, list | Mapping))

    return {
        knob: value_digest(json.dumps(value, sort_keys=True)) if are_weights(knob, value) else value
        for knob, value in knobs.items()
    }


def _telling(
    table: pd.DataFrame, candidates: Sequence[str], given: Sequence[str] = ()
) -> list[str]:
    """Picks the keys that tell rows apart, leaving out any that follows from earlier ones."""
    if len(table) == 1:
        return []

    @functools.cache
    def text(key: str) -> list[str]:
        column = table[key]
        return ["" if lacks else repr(x) for x, lacks in zip(column, column.isna(), strict=True)]

    def distinct(keys: Sequence[str]) -> int:
        return max(len(set(zip(*map(text, keys), strict=True))), 1)

    keys = list(given)
    for key in candidates:
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return keys[len(given) :]


def _is_digest(column: pd.Series) -> bool:
    return str(column.name).endswith("_digest") or any(PREFIX in str(value) for value in column)


def _mixed_code(runs: Iterable[Mapping[str, Any]]) -> str | None:
    """Warns if some runs were made before an edit to the code, and others after it."""
    seen: dict[tuple[object, ...], object] = {}
    for run in runs:
        files: dict[tuple[object, ...], object]
        files = {("sched_jax",): run["versions"].get("sched_jax_digest")}
        for label, own in run.get("user_files", {}).items():
            files |= {(name, label): digest for name, digest in own.items()}
        for name, digest in run["config"].get("metrics", {}).items():
            files[f"the metric {name}",] = digest
        for key, digest in files.items():
            if seen.setdefault(key, digest) != digest:
                return (
                    f"These runs were made with different versions of {printable(str(key[0]))}; "
                    "run the sweep again, or remove its older runs."
                )
    return None


def shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)


def labels_of(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Names each config by the settings that tell it from the others."""
    table = pd.DataFrame([_flat(config) for config in configs], dtype=object)
    keys = _telling(table, sorted(table.columns, key=lambda key: _is_digest(table[key])))
    return [
        " ".join(f"{key}={shown(row[key])}" for key in keys) for row in table.to_dict("records")
    ]


@dataclass(frozen=True)
class Sweep:
    table: pd.DataFrame  # a row for each run, policy and replica
    settings: list[str]  # of the scenario, that differ
    knobs: list[str]  # that differ between runs of one policy in one setting
    varied: list[str]  # the columns of settings that each replica drew for itself
    own_metrics: list[str]  # the user's
    repeated: pd.Series  # the rows whose jobs an earlier row of that policy and setting has had
    warning: str | None  # if the runs may not be comparable

    @staticmethod
    def of(runs: Mapping[str, tuple[Mapping[str, Any], pd.DataFrame]]) -> "Sweep":
        """Builds a sweep from each run's name, `run.json` and replicas."""
        rows, is_trace_itself = [], []
        for name, (run, _) in runs.items():
            config = run["config"]
            settings = _flat({k: v for k, v in config.items() if k not in _NOT_SETTINGS})
            for label, knobs in config["policies"].items():
                labels = {"run": name, "policy": label, "seed": config["seed"]}
                rows.append(labels | settings | _flat(_brief(knobs), _KNOB))
        about = pd.DataFrame(rows)
        named = [key for key in about.columns[3:] if not _is_digest(about[key])]
        # A digest becomes a column only where nothing readable tells the runs apart. Older runs
        # lack some of the digests, which is no difference.
        digests = [
            key
            for key in about.columns[3:]
            if key not in named and not (key.endswith("_digest") and about[key].nunique() < 2)
        ]
        others = [key for key in (*named, *digests) if not key.startswith(_KNOB)]
        settings_kept = _telling(about, [*(key for key in _FIRST if key in about), *others])
        given = ["policy", *settings_kept]
        knobs = [key for key in named if key.startswith(_KNOB) and _telling(about, [key], given)]
        knobs += _telling(about, [key for key in digests if key not in others], [*given, *knobs])
        replicas = pd.concat({name: table for name, (_, table) in runs.items()}, names=["run"])
        replicas = replicas.reset_index("run").astype({"policy": str})
        keys = ["run", "policy", *settings_kept, *knobs, "seed"]
        table = about[keys].merge(replicas, on=["run", "policy"], suffixes=("", _DRAWN))
        for name, (run, own_rows) in runs.items():
            if run["config"]["trace"] is not None and not run["config"].get("vary"):
                copies = own_rows["replica"] if not run["config"]["resample"] else [0]
                is_trace_itself += [(name, replica) for replica in copies]
        itself = pd.MultiIndex.from_frame(table[["run", "replica"]]).isin(is_trace_itself)
        table["seed"] = table["seed"].astype(int)
        chance = (
            table[keys[1:-1]]
            .map(repr)
            .assign(seed=table["seed"].mask(itself, -1), replica=table["replica"].mask(itself, 0))
        )

        def names_under(section: str) -> list[str]:
            each = (name for run, _ in runs.values() for name in run["config"].get(section, ()))
            return [
                name + _DRAWN * (name in keys) for name in dict.fromkeys(each) if name in replicas
            ]

        varied, metrics = names_under("vary"), names_under("metrics")
        warning = _mixed_code(run for run, _ in runs.values())
        return Sweep(table, settings_kept, knobs, varied, metrics, chance.duplicated(), warning)

    def by_setting(self) -> dict[str, pd.DataFrame]:
        """Groups the replicas by setting, numbered so that the same jobs have the same number.

        A policy's label gains the knobs that set it apart, and `base` keeps the plain one.
        """
        table = self.table[~self.repeated]
        label = table["policy"]
        for knob in self.knobs:
            text = table[knob].map(shown)
            differs = text.groupby(
                [table["policy"], *(table[key].map(shown) for key in self.settings)]
            )
            suffix = f" {knob.removeprefix(_KNOB)}=" + text
            label = label + suffix.where(differs.transform("nunique") > 1, "")
        title = pd.Series("", table.index)
        for key in self.settings:
            title = title + f" {key}=" + table[key].map(shown)
        number = table.groupby(["seed", "replica"]).ngroup()
        table = table.assign(base=table["policy"], policy=label, replica=number)
        return {str(name).strip(): rows for name, rows in table.groupby(title, sort=False)}
