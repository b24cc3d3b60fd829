"""`sched-jax fit`: model profiles from measurements."""

import json
from pathlib import Path

from omegaconf import DictConfig

from sched_jax import InputError
from sched_jax.errors import check_flag
from sched_jax.io.versioned import write_file
from sched_jax.report.table import grid

from ..fitting.catalog import fit_catalog, fit_own_model
from .common import new_file, show
from .config import keys_of, settings

_OWN_KEYS = ("name", "gpu_type", "inside_node_gbps", "nic_gbps")


def run(config: DictConfig) -> None:
    values = settings(config, keys_of("fit"))
    if bool(values["steps"]) == bool(values["data"]):
        raise InputError("give steps=FILE for your own model, or data=FOLDER for the built-in ones")
    path = new_file(values["out"], "profiles.json", check_flag("overwrite", values["overwrite"]))
    if values["data"]:
        catalog = fit_catalog(Path(values["data"]).expanduser())
    else:
        steps = Path(values["steps"]).expanduser()
        own = {key: values[key] for key in _OWN_KEYS}
        own |= {
            "name": str(own["name"] or steps.name.split(".")[0]),
            "gpu_type": str(own["gpu_type"]),
        }
        catalog = fit_own_model(steps, **own)
    write_file(path, json.dumps(catalog, indent=1))

    rows = [
        [name, f"{errors['step_time']:.1%}", f"{errors['steps']:.1%}" if "steps" in errors else ""]
        for name, errors in catalog["errors"].items()
    ]
    header = ["model", "step time: mean error, held out", "steps to converge: worst error"]
    show(grid(header if values["data"] else header[:2], rows if values["data"] else [rows[0][:2]]))
    rows = [
        [log, share, f"{errors['epochs']:+.1%}", f"{errors['loss']:.1%}"]
        for log, by_share in catalog.get("convergence_errors", {}).items()
        for share, errors in by_share.items()
    ]
    if rows:
        show("\n" + grid(["loss curve", "seen", "end epoch: error", "later losses: error"], rows))
    show(f"\nWrote {path}" + ("" if values["data"] else "; use it with workload.profiles="))
