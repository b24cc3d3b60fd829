"""`sched-jax leaderboard`: every policy on one scenario, and that scenario's own studies."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from sched_jax import InputError, make_scenario
from sched_jax.errors import check_choice, check_flag
from sched_jax.io.versioned import write_file
from sched_jax.ops.compiler import reusing_traces
from sched_jax.studies import asrpt, mapping, meta, pollux, prediction, ranking
from sched_jax.studies.dars import Study, find_controls
from sched_jax.studies.placers import Controls

from .common import new_file, show
from .config import keys_of, settings


@reusing_traces()
def run(config: DictConfig) -> None:
    values = settings(config, keys_of("leaderboard"))
    name, study = values["scenario"]["name"], values["study"]
    if values["scenario"].keys() - {"name", "preset"}:
        raise InputError("leaderboard takes a shipped scenario as it is; for others use compare")
    if study is not None:
        check_choice("study", study, _STUDIES)
    elif values["controls"] is not None:
        raise InputError("controls= goes with study=dars or study=meta")
    file_name = f"{study}_{name}.md" if study else f"{name}.md"
    path = new_file(values["out"], file_name, check_flag("overwrite", values["overwrite"]))
    used = {key: values[key] for key in ("study", "replicas", "seed") if values[key] is not None}
    used |= {key: "DIR" for key in ("data", "controls") if values[key]}
    command = " ".join(f"{key}={value}" for key, value in ({"scenario": name} | used).items())
    scenario = make_scenario(name)
    sections = _STUDIES[study](name, values) if study else _leaderboard(name, values)
    load = "each task's load" if study == "meta" else f"`load={scenario.load}`"
    heading = [
        f"# `{study}` in `{name}`" if study else f"# Leaderboard: `{name}`",
        f"Written by `sched-jax leaderboard {command}`, at\n"
        f"{load} and `knowledge={scenario.knowledge}`.\n"
        "Means over replicas with 95% intervals; changes are paired by replica.",
    ]
    write_file(path, "\n\n".join([*heading, *sections]))
    show("\n\n".join([*(sections if study else sections[:1]), f"Wrote {path}"]))


def _dars_study(name: str, values: dict[str, Any]) -> list[str]:
    study, workloads, controls = Study(name, values["replicas"], values["seed"]), [], None
    if values["data"] and name == "pollux":
        workloads = pollux.workloads(Path(values["data"]).expanduser() / pollux.FOLDER)
    if values["controls"]:
        controls = find_controls(Path(values["controls"]).expanduser(), name)
    return [
        *study.conditions(workloads),
        *(study.frontier() if name == "genai" else []),
        *(study.controls(controls) if controls else []),
        *study.sampling(),
    ]


def _meta_study(name: str, values: dict[str, Any]) -> list[str]:
    if name != "interference" or not values["controls"]:
        raise InputError("study=meta needs scenario=interference and controls=DIR")
    controls = Controls.under(Path(values["controls"]).expanduser())
    study = meta.Study(controls, values["replicas"], values["seed"])
    parts = (study.steady, study.shifted, study.starts, study.strengths, study.exploration)
    return [section for part in parts for section in part()]


def _asrpt_study(name: str, values: dict[str, Any]) -> list[str]:
    if name != "pipeline" or values["controls"]:
        raise InputError("study=asrpt needs scenario=pipeline, and takes no controls")
    errors = []
    if values["data"]:
        errors = prediction.sections(Path(values["data"]).expanduser() / prediction.HELIOS)
    sweeps = asrpt.Study(values["replicas"], values["seed"]).sections()
    return [*sweeps, *mapping.sections(_MAPPED_JOBS, values["seed"]), *errors]


_MAPPED_JOBS = 500
_STUDIES = {"dars": _dars_study, "meta": _meta_study, "asrpt": _asrpt_study}


def _leaderboard(name: str, values: dict[str, Any]) -> list[str]:
    published = []
    if name == "pollux_paper" and values["data"]:
        published = pollux.sections(Path(values["data"]).expanduser() / pollux.FOLDER)
    return ranking.sections(name, values["replicas"], values["seed"], published)
