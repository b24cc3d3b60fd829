"""`sched-jax fit`: model profiles from measurements."""

import json
from pathlib import Path

from omegaconf import DictConfig

from sched_jax import InputError
from sched_jax.errors import check_flag
from sched_jax.io.folders import staged
from sched_jax.io.measurements import fit_catalog
from sched_jax.report.table import grid

from .common import out_folder, settings, show


def run(config: DictConfig) -> None:
    values = settings(config, ("data", "out", "overwrite"))
    if not values["data"]:
        raise InputError("give data=FOLDER, the folder that holds pollux/ and sia/")
    path = out_folder(values["out"]) / "profiles.json"
    if path.exists() and not check_flag("overwrite", values["overwrite"]):
        raise InputError(f"{path} exists; choose another out, or set overwrite=true")
    catalog = fit_catalog(Path(values["data"]).expanduser())
    with staged(path.parent, marker=path.name) as scratch:
        (scratch / path.name).write_text(json.dumps(catalog, indent=1) + "\n")
    rows = [
        [name, f"{errors['step_time']:.1%}", f"{errors['steps']:.1%}"]
        for name, errors in catalog["errors"].items()
    ]
    show(grid(["model", "step time, held out (mean)", "steps to converge (worst)"], rows))
    show(f"\nWrote {path}")
